"""A file's tensors in a graph: its norms and its products. Each value is named after its tensor."""

from collections.abc import Callable, Mapping
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.checkpoints.checkpoint import Matrix
from graphkiln.frontends.gguf.config import Config
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.frontends.ops.basic import silu
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import Array

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": silu,
    "geglu": lambda x: ops.gelu(x, approximate=True),
}


class Affine(NamedTuple):
    matrix: Matrix
    bias: Array

    def rows(self, index: slice | Array) -> "Affine":
        return Affine(Matrix(self.matrix.blocks[index], self.matrix.format), self.bias[index])


class Weights:
    def __init__(self, file: GgufFile, config: Config, builder: Builder) -> None:
        self.file, self.config, self.builder = file, config, builder

    def has(self, name: str) -> bool:
        return name in self.file.unread

    def values(self, name: str, *shape: int) -> Tensor:
        return self.constant(name, self.file.values(name, *shape))

    def matrix(self, name: str, *shape: int) -> Tensor:
        return self._dequantize(name, self.file.matrix(f"{name}.weight", *shape))

    def constant(self, name: str, value: Array) -> Tensor:
        return self.builder.name(name, self.builder.constant(value))

    def norm(self, name: str, x: Tensor) -> Tensor:
        with self.builder.scope(name):
            return self.builder.name(name, rms_norm(x, self.values(f"{name}.weight", _width(x)), eps=self.config.eps))

    def linear(self, name: str, x: Tensor, rows: int) -> Tensor:
        return self._apply(name, x, self._read(name, rows, _width(x)))

    def activate(self, layer: str, gate: Tensor, up: Tensor, suffix: str = "") -> Tensor:
        activation = self.config.architecture.activation
        with self.builder.scope(f"{layer}.ffn_{activation}{suffix}") as name:
            return self.builder.name(name, _ACTIVATIONS[activation](gate) * up)

    def read_parts(self, prefix: str, columns: int, **rows: int) -> dict[str, Affine]:
        """Weights that take one input, such as `attn_q`, `attn_k` and `attn_v`. A file may have them as `attn_qkv`."""
        if not self.has(f"{(joint := _joint_name(prefix, list(rows)))}.weight"):
            return {part: self._read(f"{prefix}_{part}", count, columns) for part, count in rows.items()}
        whole, spans = self._read(joint, sum(rows.values()), columns), pairwise(accumulate(rows.values(), initial=0))
        return {part: whole.rows(slice(*span)) for part, span in zip(rows, spans, strict=True)}

    def project(self, prefix: str, x: Tensor, parts: Mapping[str, Affine]) -> list[Tensor]:
        """The result of each part. Neighbours in one format are one product."""
        results = []
        for format, run in groupby(parts, lambda part: parts[part].matrix.format):
            members = list(run)
            matrices, biases = zip(*map(parts.__getitem__, members), strict=True)
            joined = Matrix(np.concatenate([matrix.blocks for matrix in matrices]), format)
            y = self._apply(_joint_name(prefix, members), x, Affine(joined, np.concatenate(biases)))
            results += [y[:, a:b] for a, b in pairwise(accumulate(map(len, biases), initial=0))]
        return results

    def _read(self, name: str, rows: int, columns: int) -> Affine:
        matrix = self.file.matrix(f"{name}.weight", rows, columns)
        biased = name.rpartition(".")[2] in self.config.architecture.biased or self.has(f"{name}.bias")
        return Affine(matrix, self.file.values(f"{name}.bias", rows) if biased else np.zeros(rows, np.float32))

    def _apply(self, name: str, x: Tensor, affine: Affine) -> Tensor:
        with self.builder.scope(name):
            y = x @ self._dequantize(name, affine.matrix).transpose()
            return self.builder.name(name, y + self.constant(f"{name}.bias", affine.bias) if affine.bias.any() else y)

    def _dequantize(self, name: str, matrix: Matrix) -> Tensor:
        return ops.dequantize(self.constant(f"{name}.weight", matrix.blocks), matrix.format)


def _joint_name(prefix: str, parts: list[str]) -> str:
    """Letters run together, as in `attn_qkv`, and words do not, as in `ssm_beta_alpha`."""
    return f"{prefix}_{('' if len(parts[0]) == 1 else '_').join(parts)}"


def _width(x: Tensor) -> int:
    return dims.fixed(x.shape[-1])
