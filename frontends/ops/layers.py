"""The activations and norms of convolutional models, with channels first."""

from __future__ import annotations

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.basic import exp, like, maximum, rounds_once, sin, sqrt
from graphkiln.frontends.ops.elementary import log1p
from graphkiln.frontends.ops.norms import layer_norm
from graphkiln.frontends.tensor import Operand, Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim


@rounds_once
def softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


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
