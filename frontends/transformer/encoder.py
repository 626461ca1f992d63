"""The blocks of BERT and its kin, which read whole texts, as a batch with padding."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Naming
from graphkiln.frontends.ops.basic import silu
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims

_TANH_GELU = partial(ops.gelu, approximate=True)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu", "gelu_python"), ops.gelu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _TANH_GELU),
    **dict.fromkeys(("silu", "swish"), silu),
    "relu": ops.relu,
}
_KEYS = {key: key for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")}


class Encoder:
    """Values are named after the roles of their tensors, such as `blk.3.attn_q`."""

    def __init__(self, checkpoint: Checkpoint, fed: Collection[str], keys: Mapping[str, str]) -> None:
        """`fed` has the rare inputs that the graph is to take. `keys` has the config's own names for BERT's keys."""
        self.checkpoint, self.config, self.fed = checkpoint, checkpoint.config, fed
        self.builder = Builder(checkpoint.architecture)
        config, keys = self.config, {**_KEYS, **keys}
        self.width, self.layers, self.heads, self._inner = (config.size(keys[key]) for key in _KEYS)
        if self.width % self.heads:
            raise config.invalid(keys["num_attention_heads"], f"divide the width, {self.width}")
        config.require("is_decoder", "an encoder that is used as a decoder", False)
        config.require("position_embedding_type", "this kind of positions", "absolute")
        config.require(activation := keys.get("hidden_act", "hidden_act"), "this activation", *_ACTIVATIONS)
        self.activation = _ACTIVATIONS[config.get(activation, "gelu")]
        self._eps = config.real("layer_norm_eps", 1e-12)
        self.ids, self._mask = self.input("input_ids"), self.input("attention_mask")

    def input(self, name: str) -> Tensor:
        return self.builder.input(name, "int64", ["batch_size", "sequence_length"])

    def embed(self, first_position: int = 0, counted: Tensor | None = None) -> Tensor:
        """The tokens with their positions. Those count up from the first, unless the family has `counted` them."""
        length, rows = self.ids.shape[1], self.config.size("max_position_embeddings")
        with self.builder.scope("position_embd"):
            if "position_ids" in self.fed:
                positions = self.builder.input("position_ids", "int64", ["position_rows", length])
            else:
                self.builder.assume(length, "<=", rows - first_position, "a text of at most {1} tokens, not {0}")
                positions = self.builder.arange(length) if counted is None else counted
        tokens = self.look_up("token_embd", self.ids, self.config.size("vocab_size"))
        return tokens + self.look_up("position_embd", positions, rows)

    def token_types(self, are_usual: bool) -> Tensor:
        """Without an input for them, all tokens have the first type."""
        takes_them = are_usual or "token_type_ids" in self.fed
        types = self.input("token_type_ids") if takes_them else self.builder.constant(0)
        return self.look_up("token_types", types, self.config.size("type_vocab_size", 2))

    def encode(self, embeddings: Tensor, bias: Tensor | None = None) -> Tensor:
        """All the layers. `bias` is added to the scores of each."""
        with self.builder.scope("attention_mask"):
            hidden = ops.where(self._mask[:, None, None, :] == 0, np.finfo(np.float32).min, np.float32(0))
        x = self.norm("token_embd_norm", embeddings)
        for layer in (f"blk.{number}" for number in range(self.layers)):
            x = self.norm(f"{layer}.attn_output_norm", x + self._attention(layer, x, hidden, bias))
            with self.builder.scope(f"{layer}.ffn_up"):
                inner = self.activation(self.linear(f"{layer}.ffn_up", x, self._inner))
            x = self.norm(f"{layer}.layer_output_norm", x + self.linear(f"{layer}.ffn_down", inner, self.width))
        return self.builder.name("last_hidden_state", x)

    def look_up(self, role: str, ids: Tensor, rows: int, width: int | None = None) -> Tensor:
        with self.builder.scope(role):
            return self.builder.name(role, ops.take(self._weights(f"{role}.weight", rows, width or self.width), ids))

    def linear(self, role: str, x: Tensor, outputs: int | None = None) -> Tensor:
        """A head has as many outputs as its tensor has rows."""
        outputs = outputs or math.prod(self.checkpoint.shape(f"{role}.weight")[:1])
        with self.builder.scope(role):
            weight = self._weights(f"{role}.weight", outputs, dims.fixed(x.shape[-1]))
            return self.builder.name(role, x @ weight.transpose() + self._weights(f"{role}.bias", outputs))

    def norm(self, role: str, x: Tensor) -> Tensor:
        """The oldest checkpoints have TensorFlow's names."""
        parts = ("gamma", "beta") if self.checkpoint.has(f"{role}.gamma") else ("weight", "bias")
        with self.builder.scope(role):
            scale, bias = (self._weights(f"{role}.{part}", self.width) for part in parts)
            return self.builder.name(role, ops.layer_norm(x, scale, bias, eps=self._eps))

    def _attention(self, layer: str, x: Tensor, hidden: Tensor, bias: Tensor | None) -> Tensor:
        batch, length, depth = *x.shape[:2], self.width // self.heads
        projected = [self.linear(f"{layer}.attn_{part}", x, self.width) for part in "qkv"]
        with self.builder.scope(f"{layer}.attn"):
            q, k, v = (each.reshape(batch, length, self.heads, depth).swapaxes(1, 2) for each in projected)
            scores = q @ k.swapaxes(2, 3) * depth**-0.5
            weights = ops.softmax((scores if bias is None else scores + bias) + hidden)
            joined = (weights @ v).swapaxes(1, 2).reshape(batch, length, self.width)
        return self.linear(f"{layer}.attn_output", joined, self.width)

    def _weights(self, role: str, *shape: int) -> Tensor:
        return self.builder.name(role, self.builder.adopt(self.checkpoint.values(role, *shape)))


@dataclass(frozen=True)
class EncoderFamily:
    naming: Naming
    body: Callable[[Encoder], Tensor]  # It gives the last hidden state.
    pooled: Callable[[Encoder, Tensor], Tensor]  # From the first token's state to what a text's classifier reads.
    keys: Mapping[str, str] = field(default_factory=dict)  # Where the config has other names than BERT's.


def naming(prefix: str, tensors: Mapping[str, str | tuple[str, ...]], **defaults: object) -> Naming:
    """A model with a head has its body under `prefix`. Heads for pretraining are left out, as `AutoModel` does."""
    old_norms = {
        f"{role}.{part}": f"{name}.{part}"
        for role, name in tensors.items()
        if role.endswith("_norm")
        for part in ("gamma", "beta")
    }
    heads = {"classifier": "classifier", "qa_outputs": "qa_outputs"}
    ignored = r"^(cls|lm_head|vocab_\w+)\.|pooler\.|embeddings\.(position|token_type)_ids$"
    return Naming({**heads, **tensors, **old_norms}, ("", f"{prefix}."), ignored, defaults)
