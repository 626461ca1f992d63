"""A mixture of experts: each token goes through the few feed-forward networks that a router chooses for it.

The pairs of a token and an expert are dealt into tiles, each of one expert, and a product reads only its tiles'
experts. How many tiles there are, and how tall, depends only on the number of tokens. Choosing and dealing are done by
counting, which fuses with its neighbours as a sort would not.
"""

import math
from typing import NamedTuple

from graphkiln.frontends import ops
from graphkiln.frontends.gguf.config import Experts
from graphkiln.frontends.gguf.weights import Weights
from graphkiln.frontends.ops.arrays import full_like, narrow, take_along
from graphkiln.frontends.ops.basic import positions
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims

_TALLEST_TILE = 16
_TILES_AN_EXPERT = 4  # At least, on average, once tiles have several rows. So padding adds a quarter at most.


class _Tiles(NamedTuple):
    experts: Tensor  # [tiles]
    tokens: Tensor  # [tiles, height]. A row that only pads has the first token.
    places: Tensor  # [tokens, experts used]: the row of each pair, with the tiles end to end.


def mix_experts(weights: Weights, layer: str, x: Tensor, experts: Experts) -> Tensor:
    builder, width = weights.builder, weights.config.width
    scores = weights.linear(f"{layer}.ffn_gate_inp", x, experts.count)
    with builder.scope(f"{layer}.ffn_experts") as name:
        ranks = _ranks(scores)
        wanted = builder.arange(experts.used).astype("int32")[:, None]
        chosen = builder.name(name, ops.where(ranks[:, None] == wanted, positions(ranks, -1), 0).max(-1))
        tiles = _deal(ranks < experts.used, chosen)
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
        results = ops.take(outputs.reshape(dims.product(tiles.tokens.shape), width), tiles.places)
        return builder.name(name, (results * shares[..., None]).sum(1))


def _ranks(scores: Tensor) -> Tensor:
    """How many experts come before each. No two have one rank, even if their scores are equal or NaN."""
    scores = ops.where(ops.isnan(scores), math.inf, scores)
    own, other = scores[:, :, None], scores[:, None, :]
    earlier = positions(other, -1).astype("int32") < positions(own, -2).astype("int32")
    return ((other > own) | ((other == own) & earlier)).astype("int32").sum(-1)


def _deal(uses: Tensor, chosen: Tensor) -> _Tiles:
    """`uses` is [tokens, experts], and true at the experts that `chosen` lists."""
    builder, (tokens, experts), pairs = uses.builder, uses.shape, dims.product(chosen.shape)
    height = dims.minimum(dims.maximum(pairs // (_TILES_AN_EXPERT * experts), 1), _TALLEST_TILE)
    count = dims.minimum(pairs, (pairs + experts * (height - 1)) // height)

    def by_expert() -> _Tiles:
        """A counting sort."""
        so_far = uses.astype("int64").cumsum(0)
        needed = (so_far[-1] + (height - 1)) // height
        ends = needed.cumsum(0)
        places = take_along((ends - needed) * height + so_far - 1, chosen, -1)
        rows = ops.scatter(full_like(chosen, 0, [count * height]), positions(chosen, 0), places)
        # The spare tiles go to the last expert that is used, so that they read no other.
        numbers = ops.minimum(builder.arange(count), ends[-1] - 1)
        return _Tiles((ends <= numbers[:, None]).astype("int64").sum(-1), rows.reshape(count, height), places)

    def as_chosen() -> _Tiles:
        """One token has a tile for each of its experts, and nothing to sort."""
        places = positions(chosen, 1).broadcast_to(chosen.shape)
        return _Tiles(narrow(chosen.reshape(pairs), 0, 0, count), full_like(chosen, 0, [count, height]), places)

    return _Tiles(*builder.either(dims.is_at_least(tokens, 2), by_expert, as_chosen))
