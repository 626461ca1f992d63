"""A checkpoint's tensors in a graph: its norms and its products. Each value is named after its tensor's role."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Matrix
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import Array


class Affine(NamedTuple):
    matrix: Matrix
    bias: Array

    def rows(self, index: slice | Array) -> "Affine":
        return Affine(Matrix(self.matrix.blocks[index], self.matrix.format), self.bias[index])


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    builder: Builder
    eps: float  # Of the norms.
    norm_offset: float = 0  # It is added to their weights.

    def has(self, name: str) -> bool:
        return self.checkpoint.has(name)

    def values(self, name: str, *shape: int) -> Tensor:
        return self.constant(name, self.checkpoint.values(name, *shape))

    def matrix(self, name: str, *shape: int) -> Tensor:
        return self.dequantize(name, self.checkpoint.matrix(f"{name}.weight", *shape))

    def constant(self, name: str, value: Array) -> Tensor:
        return self.builder.name(name, self.builder.constant(value))

    def dequantize(self, name: str, matrix: Matrix) -> Tensor:
        return ops.dequantize(self.constant(f"{name}.weight", matrix.blocks), matrix.format)

    def norm(self, name: str, x: Tensor) -> Tensor:
        with self.builder.scope(name):
            scale = self.checkpoint.values(f"{name}.weight", width_of(x)) + np.float32(self.norm_offset)
            return self.builder.name(name, rms_norm(x, self.constant(f"{name}.weight", scale), eps=self.eps))

    def linear(self, name: str, x: Tensor, rows: int) -> Tensor:
        return self.apply(name, x, self.read(name, rows, width_of(x)))

    def read(self, name: str, rows: int, columns: int, biased: bool = False) -> Affine:
        """Any matrix may have a bias. One that is `biased` must."""
        matrix = self.checkpoint.matrix(f"{name}.weight", rows, columns)
        if biased or self.has(f"{name}.bias"):
            return Affine(matrix, self.checkpoint.values(f"{name}.bias", rows))
        return Affine(matrix, np.zeros(rows, np.float32))

    def apply(self, name: str, x: Tensor, affine: Affine) -> Tensor:
        with self.builder.scope(name):
            y = x @ self.dequantize(name, affine.matrix).transpose()
            return self.builder.name(name, y + self.constant(f"{name}.bias", affine.bias) if affine.bias.any() else y)

    def read_parts(self, prefix: str, columns: int, rows: Mapping[str, int], biased: bool = False) -> dict[str, Affine]:
        """Weights that take one input, such as `attn_q`, `attn_k` and `attn_v`. A file may have them as `attn_qkv`."""
        joint = _joint_name(prefix, list(rows))
        if not self.has(f"{joint}.weight"):
            return {part: self.read(f"{prefix}_{part}", count, columns, biased) for part, count in rows.items()}
        whole = self.read(joint, sum(rows.values()), columns, biased)
        spans = pairwise(accumulate(rows.values(), initial=0))
        return {part: whole.rows(slice(*span)) for part, span in zip(rows, spans, strict=True)}

    def project(self, prefix: str, x: Tensor, parts: Mapping[str, Affine]) -> list[Tensor]:
        """The result of each part. Neighbours in one format are one product."""
        results = []
        for format, run in groupby(parts, lambda part: parts[part].matrix.format):
            members = list(run)
            matrices, biases = zip(*map(parts.__getitem__, members), strict=True)
            joined = Matrix(np.concatenate([matrix.blocks for matrix in matrices]), format)
            y = self.apply(_joint_name(prefix, members), x, Affine(joined, np.concatenate(biases)))
            results += [y[:, a:b] for a, b in pairwise(accumulate(map(len, biases), initial=0))]
        return results


def width_of(x: Tensor) -> int:
    return dims.fixed(x.shape[-1])


def _joint_name(prefix: str, parts: list[str]) -> str:
    """Letters run together, as in `attn_qkv`, and words do not, as in `ssm_beta_alpha`."""
    return f"{prefix}_{('' if len(parts[0]) == 1 else '_').join(parts)}"
