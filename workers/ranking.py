"""Small: hosts only RankPassages. It needs neither the model nor its libraries."""

import logging
from dataclasses import dataclass
from datetime import timedelta

import dtpg

worker = dtpg.Worker(name="ranking")


@dataclass
class Search:
    query: str
    passages: list[str]


@dataclass
class Pair:
    query: str
    passage: str


@dataclass
class Match:
    passage: str
    similarity: float


SCORE = dtpg.ActivityRef[Pair, float](
    "ScorePassage",
    retry_policy=dtpg.RetryPolicy(
        first_retry_interval=timedelta(seconds=5), max_number_of_attempts=3
    ),
)


@worker.orchestrator(name="RankPassages")
async def rank_passages(ctx: dtpg.OrchestrationContext, search: Search) -> list[Match]:
    pairs = [Pair(search.query, passage) for passage in search.passages]
    # The window keeps one long search from queueing all of its passages ahead of the others.
    scores = await ctx.map(SCORE, pairs, max_concurrency=128)
    matches = map(Match, search.passages, scores)
    return sorted(matches, key=lambda match: match.similarity, reverse=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    worker.run()
