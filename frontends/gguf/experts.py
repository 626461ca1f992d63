"""A mixture of experts: each token goes through the few feed-forward networks that a router chooses for it."""

from graphkiln.frontends import ops
from graphkiln.frontends.gguf.config import Experts
from graphkiln.frontends.gguf.weights import Weights
from graphkiln.frontends.ops.arrays import take_along
from graphkiln.frontends.ops.experts import route
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims


def mix_experts(weights: Weights, layer: str, x: Tensor, experts: Experts) -> Tensor:
    builder, width = weights.builder, weights.config.width
    scores = weights.linear(f"{layer}.ffn_gate_inp", x, experts.count)
    with builder.scope(f"{layer}.ffn_experts") as name:
        chosen, tiles = route(scores, experts.used)
        builder.name(name, chosen)
        inputs = ops.take(x, tiles.tokens)

    def product(part: str, x: Tensor, rows: int) -> Tensor:
        with builder.scope(f"{layer}.ffn_{part}_exps") as name:
            stack = weights.matrix(name, experts.count, rows, dims.fixed(x.shape[-1]))
            return builder.name(name, x @ ops.take(stack, tiles.experts).swapaxes(-1, -2))

    if weights.has(f"{layer}.ffn_gate_up_exps.weight"):
        both = product("gate_up", inputs, 2 * experts.hidden)
        gate, up = both[..., : experts.hidden], both[..., experts.hidden :]
    else:
        gate, up = (product(part, inputs, experts.hidden) for part in ("gate", "up"))
    outputs = product("down", weights.activate(layer, gate, up, "_exps"), width)
    with builder.scope(f"{layer}.ffn_mixed") as name:
        shares = ops.softmax(take_along(scores, chosen, -1))
        return builder.name(name, tiles.mixed(outputs, shares))
