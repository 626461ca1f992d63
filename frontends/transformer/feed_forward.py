"""The gated feed-forward network."""

from collections.abc import Callable
from typing import NamedTuple

from graphkiln.frontends import ops
from graphkiln.frontends.ops.basic import silu
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.weights import Weights, width_of


class Activation(NamedTuple):
    name: str
    function: Callable[[Tensor, Tensor], Tensor]  # Of the gate, and of what that gates.

    def __call__(self, layer: Layer, gate: Tensor, up: Tensor, suffix: str = "") -> Tensor:
        with gate.builder.scope(f"{layer}.ffn_{self.name}{suffix}") as name:
            return gate.builder.name(name, self.function(gate, up))


SWIGLU = Activation("swiglu", lambda gate, up: silu(gate) * up)
GEGLU = Activation("geglu", lambda gate, up: ops.gelu(gate, approximate=True) * up)


def dense(
    weights: Weights, layer: Layer, x: Tensor, hidden: int, activation: Activation = SWIGLU, suffix: str = ""
) -> Tensor:
    gate, up = (weights.linear(f"{layer}.ffn_{part}{suffix}", x, hidden) for part in ("gate", "up"))
    return weights.linear(f"{layer}.ffn_down{suffix}", activation(layer, gate, up, suffix), width_of(x))


def dense_joined(weights: Weights, layer: Layer, x: Tensor, hidden: int) -> Tensor:
    """`ffn_up` has the gate's rows before its own."""
    both = weights.read(f"{layer}.ffn_up", 2 * hidden, width_of(x))
    gate = weights.apply(f"{layer}.ffn_gate", x, both.rows(slice(hidden)))
    up = weights.apply(f"{layer}.ffn_up", x, both.rows(slice(hidden, None)))
    return weights.linear(f"{layer}.ffn_down", SWIGLU(layer, gate, up), width_of(x))
