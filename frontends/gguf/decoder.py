"""The graph of a Llama-family model: from new tokens and their first position to the last one's logits."""

from functools import cached_property
from itertools import accumulate, groupby, pairwise
from pathlib import Path

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.gguf.config import read_config
from graphkiln.frontends.gguf.file import GgufFile, Matrix
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.ops.rotary import rope
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph


def import_gguf(path: Path, context: int) -> Graph:
    """`context` is how many positions the KV cache holds."""
    file = GgufFile(path)
    graph = _Decoder(file, context).build()
    if file.unread:
        raise GraphkilnError(f"tensor {next(iter(file.unread))!r} has no place in the {graph.name} architecture")
    return graph


class _Decoder:
    """Values are named after the file's tensors, such as `blk.3.attn_norm`."""

    def __init__(self, file: GgufFile, context: int) -> None:
        self.file, self.context, self.config = file, context, read_config(file, context)
        self.builder = builder = Builder(self.config.name)
        self.tokens, start = builder.input("tokens", "int64", ["n"]), builder.input("start", "int64", [])
        (self.n,), group = self.tokens.shape, self.config.heads // self.config.kv_heads
        with builder.scope("positions"):
            self.positions = builder.name("positions", start + builder.arange(self.n))
            self.lengths = (self.positions + 1)[:, None].broadcast_to([self.n, group]).reshape(self.n * group)

    def build(self) -> Graph:
        file, builder, width = self.file, self.builder, self.config.width
        vocabulary = file.rows("token_embd.weight")
        with builder.scope("token_embd"):
            table = self.weight("token_embd", file.matrix("token_embd.weight", vocabulary, width))
            x = builder.name("token_embd", ops.take(table, self.tokens))
        for layer in (f"blk.{number}" for number in range(self.config.layers)):
            x = self.residual(f"{layer}.ffn_in", x, self.attention(layer, self.norm(f"{layer}.attn_norm", x)))
            x = self.residual(f"{layer}.out", x, self.feed_forward(layer, self.norm(f"{layer}.ffn_norm", x)))
        with builder.scope("output"):
            last = self.norm("output_norm", x[-1][None])
            tied = "output.weight" not in file.unread
            logits = last @ table.transpose() if tied else self.linear("output", last, vocabulary)
            return builder.build({"logits": logits.reshape(vocabulary)})

    def attention(self, layer: str, x: Tensor) -> Tensor:
        """The heads that share keys and values are folded into the rows of q, so that neither is broadcast."""
        n, heads, kv_heads, size = self.n, self.config.heads, self.config.kv_heads, self.config.head_size
        group, name = heads // kv_heads, f"{layer}.attn"
        with self.builder.scope(name):
            q, k, v = self.project(name, x, q=heads, k=kv_heads, v=kv_heads)
            if self.config.architecture.head_norms:
                q, k = self.norm(f"{name}_q_norm", q), self.norm(f"{name}_k_norm", k)
            q, k = self.rotate(f"{name}_q_rope", q), self.rotate(f"{name}_k_rope", k)
            q = q.reshape(n, kv_heads, group, size).swapaxes(0, 1).reshape(kv_heads, n * group, size)
            keys, values = self.remember(f"{layer}.k_cache", k), self.remember(f"{layer}.v_cache", v)
            y = ops.attention(q, keys, values, scale=size**-0.5, lengths=self.lengths)
            y = y.reshape(kv_heads, n, group, size).swapaxes(0, 1).reshape(n, heads * size)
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
            angles = self.positions.astype("float32")[:, None] * np.concatenate([-rates, rates], dtype=np.float32)
            return self.builder.name("rope.cos", ops.cos(angles)), self.builder.name("rope.sin", ops.sin(angles))

    def remember(self, name: str, x: Tensor) -> Tensor:
        """Writes the new positions into a cache, and returns all of it."""
        zeros = np.broadcast_to(np.float32(0), (self.config.kv_heads, self.context, self.config.head_size))
        with self.builder.scope(name):
            cache = self.builder.state(name, zeros, in_place=True)
            self.builder.update(cache, filled := ops.scatter(cache, x.swapaxes(0, 1), self.positions, axis=1))
            return filled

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
