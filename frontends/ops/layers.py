"""The activations and norms of convolutional models, with channels first."""

from __future__ import annotations

import functools
import math

from graphkiln.frontends.ops.basic import exp, layer_norm, like, log, maximum, rounds_once, sin, sqrt, where
from graphkiln.frontends.tensor import Operand, Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.errors import GraphkilnError

# (atan(t) - t) / t³ as a polynomial in t², highest power first, interpolated at Chebyshev's nodes for t < tan(π/8).
_ATAN = {
    FLOAT32: (-0.06451928, 0.10743731, -0.14263956, 0.1999954, -0.3333333),
    FLOAT64: (
        -0.019176887119062257, 0.03923165829558719, -0.0508544973794026, 0.0585814891280221, -0.06664511447381948,
        0.07692183190826087, -0.09090904578123903, 0.11111111015256361, -0.14285714284666542, 0.1999999999999552,
        -0.3333333333333333,
    ),
}  # fmt: skip


@rounds_once
def atan(x: Tensor) -> Tensor:
    """Turns the angle back by 0, π/4 or π/2, whichever leaves the least."""
    if x.dtype not in _ATAN:
        raise GraphkilnError(f"atan is not defined for {x.dtype}")
    a = abs(x)
    near, far = a < math.tan(math.pi / 8), a > math.tan(3 * math.pi / 8)
    t = where(near, a, where(far, -1, a - 1) / where(far, a, a + 1))
    square, (first, *rest) = t * t, _ATAN[x.dtype]
    tail = functools.reduce(lambda total, term: total * square + term, rest, like(x, first))
    angle = where(near, 0, where(far, math.pi / 2, like(x, math.pi / 4))) + (t + t * square * tail)
    return where(x > 0, angle, where(x < 0, -angle, x))


@rounds_once
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`. The ratio undoes the rounding of that sum."""
    small = exp(-abs(x))
    rounded = small + 1
    return maximum(x, 0) + where(rounded == 1, small, log(rounded) * (small / (rounded - 1)))


@rounds_once
def snake(x: Tensor, alpha: Operand, beta: Operand | None = None) -> Tensor:
    """`x + sin(alpha * x) ** 2 / (beta + 1e-9)`, with parameters for each channel. By default `beta` is `alpha`."""
    wave = sin(x * _per_channel(x, alpha))
    return x + wave * wave * (1 / (_per_channel(x, alpha if beta is None else beta) + 1e-9))


@rounds_once
def batch_norm(
    x: Tensor,
    mean: Operand,
    variance: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """With given statistics. It is one product and one sum, whose other operands fold if the parameters are fixed."""
    factor = _per_channel(x, 1 if scale is None else scale) / sqrt(_per_channel(x, variance) + eps)
    return x * factor + (_per_channel(x, 0 if bias is None else bias) - _per_channel(x, mean) * factor)


@rounds_once
def group_norm(
    x: Tensor, groups: Dim, scale: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """`scale` and `bias` are for each channel. With as many groups as channels, it is instance norm."""
    channels, groups = _channels(x), as_dim(groups)
    if groups != channels and (not isinstance(groups, int) or groups < 1 or dims.at_most(1, channels % groups)):
        raise GraphkilnError(f"cannot split {channels} channels in {groups} groups")
    split = x if groups == channels else x.reshape(x.shape[0], groups, channels // groups, *x.shape[2:])
    y = layer_norm(split, axis=range(2, split.ndim), eps=eps).reshape(x.shape)
    y = y if scale is None else y * _per_channel(x, scale)
    return y if bias is None else y + _per_channel(x, bias)


def _channels(x: Tensor) -> Dim:
    if x.ndim < 2:
        raise GraphkilnError(f"expected [batch, channels, ...], not {x}")
    return x.shape[1]


def _per_channel(x: Tensor, operand: Operand) -> Tensor:
    values = like(x, operand)
    return values.reshape(_channels(x), *[1] * (x.ndim - 2)) if values.ndim else values
