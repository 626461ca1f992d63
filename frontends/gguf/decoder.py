"""The graph of a Llama-family model: from new tokens and their first position to the last one's logits."""

from functools import cached_property
from itertools import accumulate, groupby, pairwise
from pathlib import Path

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.gguf.batch import Batch
from graphkiln.frontends.gguf.config import read_config
from graphkiln.frontends.gguf.file import GgufFile, Matrix
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.ops.rotary import rope
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph


def import_gguf(path: Path, context: int, sequences: int = 1, kv: str = "float32") -> Graph:
    """The KV cache holds `context` positions for each of `sequences`, in the type `kv`."""
    file = GgufFile(path)
    graph = _Decoder(file, context, sequences, kv).build()
    if file.unread:
        raise GraphkilnError(f"tensor {next(iter(file.unread))!r} has no place in the {graph.name} architecture")
    return graph


class _Decoder:
    """Values are named after the file's tensors, such as `blk.3.attn_norm`."""

    def __init__(self, file: GgufFile, context: int, sequences: int, kv: str) -> None:
        self.file, self.config = file, read_config(file, context)
        self.builder = Builder(self.config.name)
        self.batch = Batch(self.builder, context, sequences, kv)
        self.n = self.batch.rows

    def build(self) -> Graph:
        file, builder, width = self.file, self.builder, self.config.width
        vocabulary = file.rows("token_embd.weight")
        with builder.scope("token_embd"):
            table = self.weight("token_embd", file.matrix("token_embd.weight", vocabulary, width))
            x = builder.name("token_embd", ops.take(table, self.batch.tokens))
        for layer in (f"blk.{number}" for number in range(self.config.layers)):
            x = self.residual(f"{layer}.ffn_in", x, self.attention(layer, self.norm(f"{layer}.attn_norm", x)))
            x = self.residual(f"{layer}.out", x, self.feed_forward(layer, self.norm(f"{layer}.ffn_norm", x)))
        with builder.scope("output"):
            last = self.norm("output_norm", ops.take(x, self.batch.wanted))
            tied = "output.weight" not in file.unread
            logits = last @ table.transpose() if tied else self.linear("output", last, vocabulary)
            return builder.build({"logits": logits.reshape(last.shape[0] * vocabulary)})

    def attention(self, layer: str, x: Tensor) -> Tensor:
        heads, kv_heads, size = self.config.heads, self.config.kv_heads, self.config.head_size
        name = f"{layer}.attn"
        with self.builder.scope(name):
            q, k, v = self.project(name, x, q=heads, k=kv_heads, v=kv_heads)
            if self.config.architecture.head_norms:
                q, k = self.norm(f"{name}_q_norm", q), self.norm(f"{name}_k_norm", k)
            q, k = self.rotate(f"{name}_q_rope", q), self.rotate(f"{name}_k_rope", k)
            y = self.batch.attend(layer, q, k, v, scale=size**-0.5).reshape(self.n, heads * size)
        return self.linear(f"{name}_output", self.builder.name(name, y), self.config.width)

    def feed_forward(self, layer: str, x: Tensor) -> Tensor:
        gate, up = (self.linear(f"{layer}.ffn_{part}", x, self.config.hidden) for part in ("gate", "up"))
        with self.builder.scope(name := f"{layer}.ffn_swiglu"):
            hidden = self.builder.name(name, gate * ops.sigmoid(gate) * up)
        return self.linear(f"{layer}.ffn_down", hidden, self.config.width)

    def residual(self, name: str, x: Tensor, change: Tensor) -> Tensor:
        with self.builder.scope(name):
            return self.builder.name(name, x + change)

    def norm(self, name: str, x: Tensor) -> Tensor:
        with self.builder.scope(name):
            scale = self.constant(f"{name}.weight", self.file.vector(f"{name}.weight", _width(x)))
            return self.builder.name(name, rms_norm(x, scale, eps=self.config.eps))

    def rotate(self, name: str, x: Tensor) -> Tensor:
        cos, sin = self.rope_tables
        with self.builder.scope(name):
            return self.builder.name(name, rope(x, cos[:, None], sin[:, None]))

    @cached_property
    def rope_tables(self) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [n, head size]. The angles of the first half are negated, which signs the sines."""
        half = self.config.head_size // 2
        rates = self.config.rope_base ** (-np.arange(half) / half) / self.config.rope_factor
        if "rope_freqs.weight" in self.file.unread:
            rates /= self.file.vector("rope_freqs.weight", half)
        with self.builder.scope("rope"):
            angles = self.batch.positions.astype("float32")[:, None] * np.concatenate([-rates, rates], dtype=np.float32)
            return self.builder.name("rope.cos", ops.cos(angles)), self.builder.name("rope.sin", ops.sin(angles))

    def project(self, name: str, x: Tensor, **heads: int) -> list[Tensor]:
        """q, k and v, as [n, heads, head size]. Neighbours in one format are one product."""
        size, results = self.config.head_size, []
        parts = {part: self.read(f"{name}_{part}", count * size, _width(x)) for part, count in heads.items()}
        for format, run in groupby(parts, lambda part: parts[part][0].format):
            members = list(run)
            matrices, biases = zip(*map(parts.__getitem__, members), strict=True)
            joined = Matrix(np.concatenate([matrix.blocks for matrix in matrices]), format)
            y = self.affine(f"{name}_{''.join(members)}", x, joined, np.concatenate(biases))
            ends = accumulate((heads[part] * size for part in members), initial=0)
            results += [y[:, a:b].reshape(self.n, (b - a) // size, size) for a, b in pairwise(ends)]
        return results

    def linear(self, name: str, x: Tensor, rows: int) -> Tensor:
        return self.affine(name, x, *self.read(name, rows, _width(x)))

    def affine(self, name: str, x: Tensor, matrix: Matrix, bias: Array) -> Tensor:
        with self.builder.scope(name):
            y = x @ self.weight(name, matrix).transpose()
            return self.builder.name(name, y + self.constant(f"{name}.bias", bias) if bias.any() else y)

    def read(self, name: str, rows: int, columns: int) -> tuple[Matrix, Array]:
        """A weight and its bias. Rows that the file interleaves for RoPE come back in halves."""
        architecture, role = self.config.architecture, name.rpartition(".")[2]
        matrix = self.file.matrix(f"{name}.weight", rows, columns)
        biased = role in architecture.biased or f"{name}.bias" in self.file.unread
        bias = self.file.vector(f"{name}.bias", rows) if biased else np.zeros(rows, np.float32)
        if architecture.interleaved and role in ("attn_q", "attn_k"):
            order = np.arange(rows).reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2).ravel()
            return Matrix(matrix.blocks[order], matrix.format), bias[order]
        return matrix, bias

    def weight(self, name: str, matrix: Matrix) -> Tensor:
        return ops.dequantize(self.constant(f"{name}.weight", matrix.blocks), matrix.format)

    def constant(self, name: str, value: Array) -> Tensor:
        return self.builder.name(name, self.builder.constant(value))


def _width(x: Tensor) -> int:
    return dims.fixed(x.shape[-1])
