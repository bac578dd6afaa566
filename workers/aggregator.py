"""Big: hosts only SummarizeLog, whose exact percentiles need a whole log's latencies in memory."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

import dtpg

LOGS = Path(os.environ.get("LOGS_FOLDER") or "logs").resolve()

# One at a time: the machine is sized for the largest log, and a second could exhaust it.
worker = dtpg.Worker(name="aggregator", max_activities=1)


class Request(BaseModel):
    path: str
    ms: float = Field(strict=True, ge=0, allow_inf_nan=False)


@dataclass
class Latency:
    requests: int
    p50: float
    p99: float


# In a child process, so that a log that is too large costs an attempt, and not the worker.
@worker.activity(name="SummarizeLog", process=True)
def summarize_log(ctx: dtpg.ActivityContext, log: str) -> dict[str, Latency]:
    latencies: defaultdict[str, list[float]] = defaultdict(list)
    for request in read_requests(log):
        latencies[request.path].append(request.ms)
    return {path: summarize(values) for path, values in sorted(latencies.items())}


def summarize(values: list[float]) -> Latency:
    values.sort()
    p50, p99 = (values[math.ceil(len(values) * percent / 100) - 1] for percent in (50, 99))
    return Latency(len(values), p50, p99)


def read_requests(log: str) -> Iterator[Request]:
    file = (LOGS / log).resolve()
    # Whoever can start a workflow chooses the name.
    if not file.is_relative_to(LOGS) or not file.exists() or file.is_dir():
        raise dtpg.NonRetryableError(f"{LOGS} has no log {log}. Check the name and LOGS_FOLDER.")
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield parse_request(line.rstrip(), f"{log}, line {number}")
    except UnicodeError:
        raise dtpg.NonRetryableError(f"{log} is not UTF-8 text. Save it as UTF-8.") from None


def parse_request(line: str, place: str) -> Request:
    try:
        return Request.model_validate_json(line)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ", ".join([place, *map(str, problem["loc"])])
        cause = problem["msg"].replace("line 1 ", "")  # the parser saw only this line
        raise dtpg.NonRetryableError(
            f'{where}: {cause}. Each line must be like {{"path": "/cart", "ms": 12.5}}.'
        ) from None


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    worker.run()
