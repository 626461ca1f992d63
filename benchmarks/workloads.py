"""The workloads: a model, and seeded inputs of one size."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}x{self.length}"

    def feeds(self, padded: bool = False) -> dict[str, np.ndarray]:
        """With `padded`, each row after the first is shorter than the batch."""
        rng = np.random.default_rng(0)
        tokens = rng.integers(1000, 20000, (self.batch, self.length))
        mask = np.ones_like(tokens)
        if padded:
            mask[1:] = np.arange(self.length) < rng.integers(1, self.length + 1, (self.batch - 1, 1))
        if self.model == "gpt2":
            return {"input_ids": tokens * mask}
        return {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}


WORKLOADS = (Workload("minilm", 1, 16), Workload("minilm", 1, 128), Workload("minilm", 16, 64), Workload("gpt2", 1, 64))


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64)))
