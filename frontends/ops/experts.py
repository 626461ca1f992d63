"""Routing for a mixture of experts: each token goes through the few networks that have the best scores for it.

The pairs of a token and an expert are dealt into tiles, each of one expert, and a product reads only its tiles'
experts. How many tiles there are, and how tall, depends only on the number of tokens. Choosing and dealing are done by
counting, which fuses with its neighbours as a sort would not.
"""

import math
from typing import NamedTuple

from graphkiln.frontends.ops.arrays import full_like, narrow, take_along
from graphkiln.frontends.ops.basic import isnan, minimum, positions, scatter, take, where
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim

_TALLEST_TILE = 16
_TILES_AN_EXPERT = 4  # At least, on average, once tiles have several rows. So padding adds a quarter at most.


class Tiles(NamedTuple):
    experts: Tensor  # [tiles]
    tokens: Tensor  # [tiles, height]. A row that only pads has the first token.
    places: Tensor  # [tokens, experts used]: the row of each pair, with the tiles end to end.

    def mixed(self, outputs: Tensor, shares: Tensor) -> Tensor:
        """From [tiles, height, width] to [tokens, width]. `shares` has the shape of `places`."""
        results = take(outputs.reshape(dims.product(self.tokens.shape), outputs.shape[-1]), self.places)
        return (results * shares[..., None]).sum(1)


def route(scores: Tensor, used: int, *, tall: bool = False, last_wins: bool = False) -> tuple[Tensor, Tiles]:
    """The experts that each token uses, best first, and their tiles. `scores` is [tokens, experts].

    `tall` tiles hold an expert's average number of tokens. They suit a product that costs much for each tile. Of
    equal scores the first is better, unless the `last_wins`.
    """
    ranks, (tokens, experts) = _ranks(scores, last_wins), scores.shape
    wanted = scores.builder.arange(used).astype("int32")[:, None]
    chosen = where(ranks[:, None] == wanted, positions(ranks, -1), 0).max(-1)
    if tall:
        height = dims.maximum(tokens * used // experts, 1)
    else:
        height = dims.minimum(dims.maximum(tokens * used // (_TILES_AN_EXPERT * experts), 1), _TALLEST_TILE)
    return chosen, _deal(ranks < used, chosen, height)


def _ranks(scores: Tensor, last_wins: bool) -> Tensor:
    """How many experts come before each. No two have one rank, even if their scores are equal or NaN."""
    scores = where(isnan(scores), math.inf, scores)
    own, other = scores[:, :, None], scores[:, None, :]
    own_place, other_place = positions(own, -2).astype("int32"), positions(other, -1).astype("int32")
    wins_tie = other_place > own_place if last_wins else other_place < own_place
    return ((other > own) | ((other == own) & wins_tie)).astype("int32").sum(-1)


def _deal(uses: Tensor, chosen: Tensor, height: Dim) -> Tiles:
    """`uses` is [tokens, experts], and true at the experts that `chosen` lists."""
    builder, (tokens, experts), pairs = uses.builder, uses.shape, dims.product(chosen.shape)
    count = dims.minimum(pairs, (pairs + experts * (height - 1)) // height)

    def by_expert() -> Tiles:
        """A counting sort."""
        so_far = uses.astype("int64").cumsum(0)
        needed = (so_far[-1] + (height - 1)) // height
        ends = needed.cumsum(0)
        places = take_along((ends - needed) * height + so_far - 1, chosen, -1)
        rows = scatter(full_like(chosen, 0, [count * height]), positions(chosen, 0), places)
        # The spare tiles go to the last expert that is used, so that they read no other.
        numbers = minimum(builder.arange(count), ends[-1] - 1)
        return Tiles((ends <= numbers[:, None]).astype("int64").sum(-1), rows.reshape(count, height), places)

    def as_chosen() -> Tiles:
        """One token has a tile for each of its experts, and nothing to sort."""
        places = positions(chosen, 1).broadcast_to(chosen.shape)
        return Tiles(narrow(chosen.reshape(pairs), 0, 0, count), full_like(chosen, 0, [count, height]), places)

    return Tiles(*builder.either(dims.minimum(dims.maximum(tokens - 1, 0), 1), by_expert, as_chosen))
