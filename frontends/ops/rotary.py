"""Rotary position embedding (RoPE), which turns pairs of values in each head by an angle for each position.

A pair is two neighbours if the head is `interleaved`. Otherwise it is the values at one place in each half.
"""

from graphkiln.frontends.ops.arrays import along, flip, narrow, repeat
from graphkiln.frontends.ops.basic import concat, like, positions, rounds_once, where
from graphkiln.frontends.tensor import Tensor


@rounds_once
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns as much of the last axis as the tables span.

    They have an entry for each value. The angle is negated for the first of a pair, which gives its sine the sign.
    """
    width = cos.shape[-1]
    rotated = narrow(x, -1, 0, width)
    pairs = rotated.reshape(*x.shape[:-1], *((width // 2, 2) if interleaved else (2, width // 2)))
    partners = flip(pairs, _pair_axis(interleaved)).reshape(rotated.shape)
    y = (rotated * like(x, cos) + partners * like(x, sin)).reshape(rotated.shape)  # The tables may not stretch `x`.
    return y if width == x.shape[-1] else concat([y, x[..., width:]], -1)


def rope_tables(cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """What `rope` takes, from tables with an entry for each pair."""
    axis, shape = _pair_axis(interleaved), (*cos.shape[:-1], 2 * cos.shape[-1])
    cos, sin = (repeat(along(table, axis, None), 2, axis) for table in (cos, sin))
    return cos.reshape(shape), where(positions(sin, axis) == 0, -sin, sin).reshape(shape)


def _pair_axis(interleaved: bool) -> int:
    """Along which the two values of a pair lie, once the last axis is split."""
    return -1 if interleaved else -2
