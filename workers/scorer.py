"""Hosts only ScorePassage, on a model that it loads once, onto a GPU where there is one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

import dtpg

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # the model reads no further
PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")  # in order of preference

logger = logging.getLogger("scorer")


class Encoder:
    def __init__(self) -> None:
        # Otherwise onnxruntime reports its use to its maker. It must be set before the import.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime  # type: ignore[import-untyped]

        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
        self.session = onnxruntime.InferenceSession(
            hf_hub_download(MODEL, "onnx/model.onnx"),
            providers=[name for name in PROVIDERS if name in onnxruntime.get_available_providers()],
        )

    def embed(self, texts: list[str]) -> NDArray[np.float64]:
        """Return a unit vector for each text: the direction of its tokens' mean."""
        encoded = self.tokenizer.encode_batch(
            texts, padding=Padding(), truncation=Truncation(MAX_TOKENS)
        )
        ids = np.array([text.ids for text in encoded], dtype=np.int64)
        mask = np.array([text.attention_mask for text in encoded], dtype=np.int64)
        [tokens] = self.session.run(
            ["last_hidden_state"],
            {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)},
        )
        sums = (tokens * mask[:, :, np.newaxis]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


@contextmanager
def load_model() -> Iterator[Encoder]:
    encoder = Encoder()
    logger.info("Loaded %s on %s", MODEL, encoder.session.get_providers()[0])
    yield encoder


worker = dtpg.Worker(name="scorer", lifespan=load_model)


@dataclass
class Pair:
    query: str
    passage: str


@worker.batch_activity(
    name="ScorePassage",
    max_size=64,
    max_wait=timedelta(milliseconds=10),
    max_concurrency=1,  # a batch already fills the device
    split_on_error=True,  # scoring has no side effects, so a failed batch may run again in halves
)
def score_passages(ctx: dtpg.BatchContext, pairs: list[Pair]) -> list[float]:
    encoder: Encoder = ctx.resources
    texts = list({text for pair in pairs for text in (pair.query, pair.passage)})
    vectors = dict(zip(texts, encoder.embed(texts), strict=True))
    return [round(float(vectors[pair.query] @ vectors[pair.passage]), 4) for pair in pairs]


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    worker.run()
