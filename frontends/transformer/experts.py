"""A mixture of experts: each token goes through the few feed-forward networks that a router chooses for it."""

from dataclasses import dataclass

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Matrix
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.ops.arrays import take_along
from graphkiln.frontends.ops.experts import route
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.feed_forward import SWIGLU, Activation
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.weights import Weights, width_of
from graphkiln.ir.quantized import GGUF_FORMATS


@dataclass(frozen=True)
class Experts:
    count: int
    used: int  # By each token.
    hidden: int
    activation: Activation = SWIGLU
    normalised: bool = True  # The shares of the chosen experts add up to 1, and not those of all.
    interleaved: bool = False  # In `ffn_gate_up_exps`, the rows of the two take turns.


def count_experts(config: Config) -> int:
    return config.count("num_local_experts") or config.count("num_experts")


def read_experts(config: Config, hidden: int, used_key: str = "num_experts_per_tok") -> Experts:
    config.require("expert_gating_func", "a router without a softmax", 1)
    config.require("expert_weights_norm", "a router whose weights do not add up to 1", True)
    config.require("expert_weights_scale", "a router whose weights do not add up to 1", 1, 0)
    config.require("expert_group_count", "a router that chooses groups of experts", 1, 0)
    count, used = count_experts(config), config.size(used_key)
    if used > count:
        raise GraphkilnError(f"cannot choose {used} of {count} experts")
    return Experts(count, used, hidden)


def mix_experts(weights: Weights, layer: Layer, x: Tensor, experts: Experts, routed: Tensor | None = None) -> Tensor:
    """The router looks at `x`, unless it has an input of its own."""
    builder, checkpoint, hidden = weights.builder, weights.checkpoint, experts.hidden
    scores = weights.linear(f"{layer}.ffn_gate_inp", x if routed is None else routed, experts.count)
    with builder.scope(f"{layer}.ffn_experts") as name:
        chosen, tiles = route(scores, experts.used)
        builder.name(name, chosen)
        inputs = ops.take(x, tiles.tokens)
    joined = weights.has(f"{layer}.ffn_gate_up_exps.weight")
    transposed = joined and _are_transposed(checkpoint, layer, experts, width_of(x))

    def product(part: str, x: Tensor, rows: int) -> Tensor:
        with builder.scope(f"{layer}.ffn_{part}_exps") as name:
            if transposed:
                stack = _transpose(checkpoint.matrix(f"{name}.weight", experts.count, width_of(x), rows))
            else:
                stack = checkpoint.matrix(f"{name}.weight", experts.count, rows, width_of(x))
            order = np.r_[0:rows:2, 1:rows:2] if experts.interleaved and part == "gate_up" else slice(None)
            matrices = weights.dequantize(name, Matrix(stack.blocks[:, order], stack.format))
            y = x @ ops.take(matrices, tiles.experts).swapaxes(-1, -2)
            if weights.has(f"{name}.bias"):
                biases = checkpoint.values(f"{name}.bias", experts.count, rows)[:, order]
                y = y + ops.take(weights.constant(f"{name}.bias", biases), tiles.experts)[:, None]
            return builder.name(name, y)

    if joined:
        both = product("gate_up", inputs, 2 * hidden)
        gate, up = both[..., :hidden], both[..., hidden:]
    else:
        gate, up = (product(part, inputs, hidden) for part in ("gate", "up"))
    outputs = product("down", experts.activation(layer, gate, up, "_exps"), width_of(x))
    with builder.scope(f"{layer}.ffn_mixed") as name:
        if experts.normalised:
            shares = ops.softmax(take_along(scores, chosen, -1))
        else:
            shares = take_along(ops.softmax(scores), chosen, -1)
        if weights.has(scales := f"{layer}.ffn_down_exps.scale"):
            shares = shares * ops.take(weights.values(scales, experts.count), chosen)
        return builder.name(name, tiles.mixed(outputs, shares))


def _are_transposed(checkpoint: Checkpoint, layer: Layer, experts: Experts, width: int) -> bool:
    """Some folders have an expert's inputs as rows. Either stack may be square, but never both."""
    shapes = [checkpoint.shape(f"{layer}.ffn_{part}_exps.weight")[1:] for part in ("gate_up", "down")]
    return not checkpoint.is_gguf and shapes == [(width, 2 * experts.hidden), (experts.hidden, width)]


def _transpose(stack: Matrix) -> Matrix:
    """Of plain floats."""
    values = stack.blocks.view(f"u{GGUF_FORMATS[stack.format].nbytes}")
    return Matrix(np.ascontiguousarray(values.swapaxes(1, 2)).view(np.uint8), stack.format)
