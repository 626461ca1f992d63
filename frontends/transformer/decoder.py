"""The graph of a language model: from new tokens and their positions to the logits that follow them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.ops import rotary
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.frontends.transformer.feed_forward import dense
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.rope import Rope
from graphkiln.frontends.transformer.rope_keys import read_rope
from graphkiln.frontends.transformer.weights import Affine, Weights
from graphkiln.ir.graph import Graph

_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int


class Decoder:
    """A plain transformer with its norms before each block. A family overrides the steps in which it differs.

    Values are named after the roles of the tensors, such as `blk.3.attn_norm`.
    """

    # What transformers calls the tensor that has each role.
    tensors: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        "output": "lm_head",
        "blk.{}.attn_norm": "layers.{}.input_layernorm",
        "blk.{}.attn_q": "layers.{}.self_attn.q_proj",
        "blk.{}.attn_k": "layers.{}.self_attn.k_proj",
        "blk.{}.attn_v": "layers.{}.self_attn.v_proj",
        "blk.{}.attn_q_norm": "layers.{}.self_attn.q_norm",
        "blk.{}.attn_k_norm": "layers.{}.self_attn.k_norm",
        "blk.{}.attn_output": "layers.{}.self_attn.o_proj",
        "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
        "blk.{}.ffn_norm": "layers.{}.post_attention_layernorm",
        "blk.{}.ffn_gate": "layers.{}.mlp.gate_proj",
        "blk.{}.ffn_up": "layers.{}.mlp.up_proj",
        "blk.{}.ffn_down": "layers.{}.mlp.down_proj",
        "blk.{}.ffn_gate_inp": ("layers.{}.mlp.gate", "layers.{}.block_sparse_moe.gate"),
        "blk.{}.ffn_gate_up_exps": (
            "layers.{}.mlp.experts.gate_up_proj",
            "layers.{}.block_sparse_moe.experts.gate_up_proj",
        ),
        "blk.{}.ffn_gate_exps": ("layers.{}.mlp.experts.{}.gate_proj", "layers.{}.block_sparse_moe.experts.{}.w1"),
        "blk.{}.ffn_up_exps": ("layers.{}.mlp.experts.{}.up_proj", "layers.{}.block_sparse_moe.experts.{}.w3"),
        "blk.{}.ffn_down_exps": (
            "layers.{}.mlp.experts.down_proj",
            "layers.{}.mlp.experts.{}.down_proj",
            "layers.{}.block_sparse_moe.experts.down_proj",
            "layers.{}.block_sparse_moe.experts.{}.w2",
        ),
    }
    # Keys that would make it another model than the class builds: what each asks for, and the values that do not.
    fixed_keys: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {
        "is_causal": ("attention to later tokens", (True,)),
        "hidden_act": ("this activation", ("silu", "swish")),
        "per_layer_config": ("a config for each layer", ({},)),
        "attn_logit_softcapping": ("a cap on attention's scores in this architecture", (0,)),
    }
    ffn_norm = "ffn_norm"  # The role of the norm before the feed-forward network,
    output_norm = "output_norm"  # and of the last.
    partial_rope = False  # Whether transformers lets RoPE turn only a part of each head.

    def __init__(self, checkpoint: Checkpoint, batch: Batch) -> None:
        self.checkpoint, self.config, self.batch, self.builder = checkpoint, checkpoint.config, batch, batch.builder
        self.width = self.config.size("hidden_size")
        blocks, spare = self.config.size("num_hidden_layers"), self.config.count("nextn_predict_layers")
        if blocks <= spare:
            raise GraphkilnError(
                f"of its {blocks} layers, {spare} only predict further tokens, which leaves none to run"
            )
        self.depth = blocks - spare
        self._rope_tables: dict[Rope, tuple[Tensor, Tensor]] = {}

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuses a config of another model than the class builds, before any weights are downloaded for it."""
        for key, (feature, accepted) in cls.fixed_keys.items():
            config.require(key, feature, *accepted)

    @classmethod
    def context_length(cls, config: Config) -> int:
        return config.size("max_position_embeddings", 2048)

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.checkpoint, self.builder, self.config.real("rms_norm_eps"))

    def build(self) -> Graph:
        tied, stored = self.config.flag("tie_word_embeddings", True), "token_embd.weight"
        if tied and not self.checkpoint.is_gguf and not self.weights.has(stored) and self.weights.has("output.weight"):
            stored = "output.weight"  # Of two names for one tensor, safetensors keeps either.
        vocabulary = self.checkpoint.rows(stored)
        with self.builder.scope("token_embd") as name:
            table = self.weights.dequantize(name, self.checkpoint.matrix(stored, vocabulary, self.width))
            x = self.builder.name(name, self.embed(ops.take(table, self.batch.tokens)))
        for number in range(self.depth):
            x = self.layer(Layer(number), x)
        with self.builder.scope("output"):
            last = self.weights.norm(self.output_norm, ops.take(x, self.batch.wanted))
            if self.weights.has("output.weight") or not tied:
                logits = self.weights.linear("output", last, vocabulary)
            else:
                logits = last @ table.transpose()
            graph = self.builder.build({"logits": self.finish(logits).reshape(last.shape[0] * vocabulary)})
        self._skip_spare_layers()
        self.checkpoint.refuse_unread()
        return graph

    def embed(self, rows: Tensor) -> Tensor:
        """From the tokens' rows of the table to the first layer's input."""
        return rows

    def finish(self, logits: Tensor) -> Tensor:
        cap = self.config.amount("final_logit_softcapping")
        return ops.tanh(logits / cap) * cap if cap else logits

    def layer(self, layer: Layer, x: Tensor) -> Tensor:
        x = self.residual(f"{layer}.ffn_in", x, self.mix(layer, self.weights.norm(f"{layer}.attn_norm", x)))
        change = self.feed_forward(layer, self.weights.norm(f"{layer}.{self.ffn_norm}", x))
        return self.residual(f"{layer}.out", x, change)

    def residual(self, name: str, x: Tensor, change: Tensor) -> Tensor:
        with self.builder.scope(name):
            return self.builder.name(name, x + change)

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return dense(self.weights, layer, x, self.config.size("intermediate_size"))

    def mix(self, layer: Layer, x: Tensor) -> Tensor:
        """The block in which a token sees those before it."""
        heads = self.heads(layer)
        if heads.count % heads.kv_count or not heads.size:
            raise GraphkilnError(
                f"cannot attend with {heads.count} heads of size {heads.size} over {heads.kv_count} heads of keys"
            )
        with self.builder.scope(f"{layer}.attn") as name:
            y = self.attention(layer, x, heads)
            y = self.builder.name(name, y.reshape(self.batch.rows, heads.count * heads.size))
        return self.weights.linear(f"{name}_output", y, self.width)

    def heads(self, layer: Layer) -> Heads:
        count = self.config.size("num_attention_heads")
        size = self.config.size("head_dim", self.width // count or None)
        self.config.require("attention.value_length", "a head of values unlike that of keys", size)
        return Heads(count, self.config.size_in_layer("num_key_value_heads", layer.number, count), size)

    def attention(self, layer: Layer, x: Tensor, heads: Heads) -> Tensor:
        """Its result is [rows, heads, size]."""
        q, k, v = self.project(layer, x, heads)
        return self.attend(layer, self.rotate(layer, "q", q), self.rotate(layer, "k", k), v)

    def project(self, layer: Layer, x: Tensor, heads: Heads) -> list[Tensor]:
        keys = heads.kv_count, heads.size
        return self.project_heads(layer, x, {"q": (heads.count, heads.size), "k": keys, "v": keys})

    def project_heads(self, layer: Layer, x: Tensor, shapes: Mapping[str, tuple[int, int]]) -> list[Tensor]:
        """Those of q, k and v that `shapes` lists, each as [rows, heads, size]."""
        results = self.weights.project(f"{layer}.attn", x, self.projections(layer, shapes))
        return [y.reshape(self.batch.rows, *shape) for y, shape in zip(results, shapes.values(), strict=True)]

    def projections(self, layer: Layer, shapes: Mapping[str, tuple[int, int]]) -> dict[str, Affine]:
        return self.weights.read_parts(f"{layer}.attn", self.width, {part: a * b for part, (a, b) in shapes.items()})

    def norm_heads(self, layer: Layer, q: Tensor, k: Tensor) -> list[Tensor]:
        return [self.weights.norm(f"{layer}.attn_q_norm", q), self.weights.norm(f"{layer}.attn_k_norm", k)]

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.batch.attend(str(layer), q, k, v, self.scale(layer), self.window(layer))

    def scale(self, layer: Layer) -> float:
        """Of attention's scores."""
        return float(self.heads(layer).size ** -0.5)

    def window(self, layer: Layer) -> int | None:
        return None

    def rope(self, layer: Layer) -> Rope | None:
        return self.main_rope

    @cached_property
    def main_rope(self) -> Rope:
        """That of the layers with full attention."""
        size = self.config.size("head_dim", self.width // self.config.size("num_attention_heads"))
        return read_rope(self.checkpoint, size)

    def rotate(self, layer: Layer, part: str, x: Tensor) -> Tensor:
        if not (rope := self.rope(layer)):
            return x
        if rope.size != x.shape[-1] and not (self.partial_rope or self.checkpoint.is_gguf):
            raise GraphkilnError(f"partial_rotary_factor is not supported in {self.checkpoint.architecture}")
        if rope not in self._rope_tables:
            with self.builder.scope("rope" if rope == self.main_rope else "rope_swa") as name:
                cos, sin = rope.tables(self.batch)
                self._rope_tables[rope] = self.builder.name(f"{name}.cos", cos), self.builder.name(f"{name}.sin", sin)
        cos, sin = self._rope_tables[rope]
        with self.builder.scope(f"{layer}.attn_{part}_rope") as name:
            return self.builder.name(name, rotary.rope(x, cos[:, None], sin[:, None]))

    def _skip_spare_layers(self) -> None:
        """They predict further tokens, and the next one does not depend on them."""
        for name in self.checkpoint.unread():
            if (layer := _LAYER.match(name)) and self.depth <= int(layer[1]) < self.config.size("num_hidden_layers"):
                self.checkpoint.skip(name)
