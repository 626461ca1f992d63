"""The graph of a language model: from new tokens and their positions to the logits that follow them."""

import re
from functools import cached_property
from pathlib import Path

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.gguf.config import read_config
from graphkiln.frontends.gguf.experts import mix_experts
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.frontends.gguf.linear_attention import linear_attention
from graphkiln.frontends.gguf.parts import Locate, open_whole
from graphkiln.frontends.gguf.rope import Rope
from graphkiln.frontends.gguf.weights import Weights
from graphkiln.frontends.ops import rotary
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph

_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def import_gguf(
    path: Path, context: int, sequences: int = 1, kv: str = "float32", locate: Locate | None = None
) -> Graph:
    """The KV cache holds `context` positions for each of `sequences`, in the type `kv`.

    By default, the later parts of a split model are beside the first.
    """
    return decode(open_whole(path, locate or path.with_name), context, sequences, kv)


def decode(file: GgufFile, context: int, sequences: int, kv: str) -> Graph:
    decoder = _Decoder(file, context, sequences, kv)
    graph = decoder.build()
    for name in file.unread:
        if not (layer := _LAYER.match(name)) or int(layer[1]) not in decoder.config.spare_layers:
            raise GraphkilnError(f"tensor {name!r} has no place in the {graph.name} architecture")
    return graph


class _Decoder:
    """Values are named after the file's tensors, such as `blk.3.attn_norm`."""

    def __init__(self, file: GgufFile, context: int, sequences: int, kv: str) -> None:
        self.file, self.config = file, read_config(file, context)
        self.architecture, self.builder = self.config.architecture, Builder(self.config.name)
        self.weights = Weights(file, self.config, self.builder)
        self.batch = Batch(self.builder, context, sequences, kv)
        self.rope_tables: dict[Rope, tuple[Tensor, Tensor]] = {}

    def build(self) -> Graph:
        builder, weights, width = self.builder, self.weights, self.config.width
        vocabulary = self.file.rows("token_embd.weight")
        with builder.scope("token_embd"):
            table = weights.matrix("token_embd", vocabulary, width)
            x = ops.take(table, self.batch.tokens)
            x = builder.name("token_embd", x * width**0.5 if self.architecture.scaled_embedding else x)
        for number in range(self.config.layers):
            x = self.layer(number, x)
        with builder.scope("output"):
            last = weights.norm("output_norm", ops.take(x, self.batch.wanted))
            tied = not weights.has("output.weight")
            logits = last @ table.transpose() if tied else weights.linear("output", last, vocabulary)
            if cap := self.config.logit_cap:
                logits = ops.tanh(logits / cap) * cap
            return builder.build({"logits": logits.reshape(last.shape[0] * vocabulary)})

    def layer(self, number: int, x: Tensor) -> Tensor:
        config, layer = self.config, f"blk.{number}"
        normed = self.weights.norm(f"{layer}.attn_norm", x)
        if config.recurrence and config.recurrence.layers(number):
            change = linear_attention(self.weights, self.batch, layer, normed, config.recurrence)
        elif config.window and config.window.layers(number):
            change = self.attention(layer, normed, config.window.rope, config.window.size)
        else:
            change = self.attention(layer, normed, config.rope)
        x = self.residual(f"{layer}.ffn_in", x, change, f"{layer}.post_attention_norm")
        change = self.feed_forward(layer, self.weights.norm(f"{layer}.{self.architecture.ffn_norm}", x))
        return self.residual(f"{layer}.out", x, change, f"{layer}.post_ffw_norm")

    def residual(self, name: str, x: Tensor, change: Tensor, post_norm: str) -> Tensor:
        if self.architecture.post_norms:
            change = self.weights.norm(post_norm, change)
        with self.builder.scope(name):
            return self.builder.name(name, x + change)

    def attention(self, layer: str, x: Tensor, rope: Rope, window: int | None = None) -> Tensor:
        config, weights, name = self.config, self.weights, f"{layer}.attn"
        with self.builder.scope(name):
            q, k, v = self.heads(name, x, rope)
            q, gate = q[..., : config.head_size], q[..., config.head_size :]
            if self.architecture.head_norms:
                q, k = weights.norm(f"{name}_q_norm", q), weights.norm(f"{name}_k_norm", k)
            q, k = self.rotate(f"{name}_q_rope", q, rope), self.rotate(f"{name}_k_rope", k, rope)
            y = self.batch.attend(layer, q, k, v, config.scale, window)
            y = y * ops.sigmoid(gate) if self.architecture.gated_heads else y
            y = self.builder.name(name, y.reshape(self.batch.rows, config.heads * config.head_size))
        return weights.linear(f"{name}_output", y, config.width)

    def heads(self, name: str, x: Tensor, rope: Rope) -> list[Tensor]:
        """q, k and v, as [rows, heads, size]. Pairs that the file interleaves for RoPE come in halves."""
        config, size = self.config, self.config.head_size
        keys = config.kv_heads, size
        shapes = {"q": (config.heads, 2 * size if self.architecture.gated_heads else size), "k": keys, "v": keys}
        parts = self.weights.read_parts(name, config.width, **{part: a * b for part, (a, b) in shapes.items()})
        if self.architecture.interleaved:
            parts |= {part: parts[part].rows(rope.in_halves(*shapes[part])) for part in "qk"}
        results = zip(self.weights.project(name, x, parts), shapes.values(), strict=True)
        return [y.reshape(self.batch.rows, *shape) for y, shape in results]

    def rotate(self, name: str, x: Tensor, rope: Rope) -> Tensor:
        if rope not in self.rope_tables:
            with self.builder.scope("rope" if rope == self.config.rope else "rope_swa") as own:
                cos, sin = rope.tables(self.batch.positions, self.rope_divisors)
                self.rope_tables[rope] = self.builder.name(f"{own}.cos", cos), self.builder.name(f"{own}.sin", sin)
        cos, sin = self.rope_tables[rope]
        with self.builder.scope(name):
            return self.builder.name(name, rotary.rope(x, cos[:, None], sin[:, None]))

    @cached_property
    def rope_divisors(self) -> Array | float:
        """Llama 3 slows each pair by a factor of its own."""
        name = "rope_freqs.weight"
        return self.file.values(name, self.config.rope.size // 2) if self.weights.has(name) else 1

    def feed_forward(self, layer: str, x: Tensor) -> Tensor:
        if not self.config.experts:
            return self.dense(layer, x)
        mixed = mix_experts(self.weights, layer, x, self.config.experts)
        if not self.architecture.shared_expert:
            return mixed
        with self.builder.scope(f"{layer}.ffn_gate_inp_shexp") as name:
            score = (x * self.weights.values(f"{name}.weight", self.config.width)).sum(-1, keepdims=True)
            return mixed + self.dense(layer, x, "_shexp") * ops.sigmoid(self.builder.name(name, score))

    def dense(self, layer: str, x: Tensor, suffix: str = "") -> Tensor:
        weights = self.weights
        gate, up = (weights.linear(f"{layer}.ffn_{part}{suffix}", x, self.config.hidden) for part in ("gate", "up"))
        return weights.linear(f"{layer}.ffn_down{suffix}", weights.activate(layer, gate, up, suffix), self.config.width)
