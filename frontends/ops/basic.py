"""Pointwise functions, indexing, and the composites of transformers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

from numpy.typing import DTypeLike

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Axes, Operand, Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import INT64, as_dtype, compute_type, kind
from graphkiln.ir.ops import COMBINERS, Op, identity

_LONG_VECTOR, _LEAST_BLOCK, _MOST_BLOCKS = 1 << 16, 4096, 256

_P = ParamSpec("_P")
_MAX_CONCAT = 8  # A kernel tests each part of a concat in turn, so a longer one becomes a tree.


def builder_of(operands: Sequence[Operand]) -> Builder:
    for operand in operands:
        if isinstance(operand, Tensor):
            return operand.builder
    raise GraphkilnError("at least one operand must be a tensor; make one with Builder.input or Builder.constant")


def _unary(op: Op) -> Callable[[Tensor], Tensor]:
    return lambda x: builder_of([x]).compute(op, x)


def _binary(op: Op) -> Callable[[Operand, Operand], Tensor]:
    return lambda a, b: builder_of([a, b]).compute(op, a, b)


def rounds_once(function: Callable[Concatenate[Tensor, _P], Tensor]) -> Callable[Concatenate[Tensor, _P], Tensor]:
    """Makes a composite on a storage type work in float32 throughout."""

    @functools.wraps(function)
    def wrapper(x: Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        builder_of([x])  # Refuses an array.
        return function(x.astype(compute_type(x.dtype)), *args, **kwargs).astype(x.dtype)

    return wrapper


floor, ceil, rint, sqrt = map(_unary, (Op.FLOOR, Op.CEIL, Op.ROUND, Op.SQRT))
exp, log, tanh, erf, sin, cos = map(_unary, (Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS))
minimum, maximum = map(_binary, (Op.MIN, Op.MAX))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    builder = builder_of([condition, a, b])
    return builder.make(Op.WHERE, *builder.lift([condition]), *builder.lift([a, b]))


def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The numbers of another type of the same width that have the same bits."""
    return x.builder.make(Op.BITCAST, x, dtype=as_dtype(dtype))


def isnan(x: Tensor) -> Tensor:
    return x != x


def isinf(x: Tensor) -> Tensor:
    return abs(x) == math.inf if kind(x.dtype) in "fs" else isnan(x)


def trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x))


def sign(x: Tensor) -> Tensor:
    return where(isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def concat(parts: Sequence[Operand], axis: int = 0) -> Tensor:
    builder = builder_of(parts)
    tensors = builder.lift(parts)
    axis = resolve_axis(axis, tensors[0].ndim)
    while len(tensors) > 1:
        groups = (tensors[start : start + _MAX_CONCAT] for start in range(0, len(tensors), _MAX_CONCAT))
        tensors = [builder.make(Op.CONCAT, *group, axis=axis) for group in groups]
    return tensors[0]


def take(x: Operand, *indices: Operand, axis: int = 0) -> Tensor:
    """`x[:, ..., i, j]` for integer arrays at `axis` and after. An index that is out of range fails the run."""
    builder = builder_of([x, *indices])
    (data,) = builder.lift([x])
    return builder.make(Op.GATHER, data, *_indices(builder, indices), axis=resolve_axis(axis, data.ndim))


def scatter(x: Operand, updates: Operand, *indices: Operand, axis: int = 0, combine: str | None = None) -> Tensor:
    """`x`, with the elements that `take` would read replaced by `updates`, or combined with them.

    `combine` is "add", "mul", "min" or "max". Without it, which of several updates to one element wins is unspecified.
    """
    builder = builder_of([x, updates, *indices])
    data, values = builder.lift([x, updates])
    if combine not in (None, *(op.value for op in COMBINERS)):
        raise GraphkilnError(f"scatter cannot combine with {combine!r}; use one of {COMBINERS}")
    args = data, values.broadcast_to(take(data, *indices, axis=axis).shape), *_indices(builder, indices)
    if combine is None:
        return builder.make(Op.SCATTER, *args, axis=resolve_axis(axis, data.ndim))
    wide = (arg.astype(compute_type(arg.dtype)) for arg in args)
    return builder.make(Op.SCATTER, *wide, axis=resolve_axis(axis, data.ndim), combine=Op(combine)).astype(data.dtype)


def _indices(builder: Builder, indices: Sequence[Operand]) -> list[Tensor]:
    picks = builder.lift(indices)
    if not picks or any(kind(pick.dtype) not in "iu" for pick in picks):
        raise GraphkilnError(f"expected integer indices, not {picks}")
    # A huge unsigned index must stay out of range, not turn negative.
    return [(minimum(pick, 2**63 - 1) if pick.dtype == "uint64" else pick).astype(INT64) for pick in picks]


def argmax(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    """The first position of the greatest value, or of a NaN."""
    return _position_of(Tensor.max, x, axis, keepdims)


def argmin(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return _position_of(Tensor.min, x, axis, keepdims)


def _position_of(extreme: Callable[..., Tensor], x: Tensor, axis: int, keepdims: bool) -> Tensor:
    """A long vector is read once: for the extreme of each block, and then only the first block that has the best."""
    length = x.shape[resolve_axis(axis, x.ndim)]
    if dims.product(x.shape) != length or dims.at_most(length, _LONG_VECTOR):
        return _first_position(extreme, x, axis, keepdims)
    blocks, flat = dims.minimum(length // _LEAST_BLOCK + 1, _MOST_BLOCKS), x.reshape(length)
    each = dims.ceil_div(length, blocks)
    nothing = like(x, identity(Op.MAX if extreme is Tensor.max else Op.MIN, compute_type(x.dtype)))
    padded = concat([flat, nothing.broadcast_to([blocks * each - length])], 0)
    block = _first_position(extreme, extreme(padded.reshape(blocks, each), 1), 0, False)
    start = block * x.builder.literal(each, INT64)
    best = take(flat, minimum(start + x.builder.arange(each), length - 1))
    return (start + _first_position(extreme, best, 0, False)).reshape([1] * (x.ndim if keepdims else x.ndim - 1))


def _first_position(extreme: Callable[..., Tensor], x: Tensor, axis: int, keepdims: bool) -> Tensor:
    matches = (x == extreme(x, axis, keepdims=True)) | isnan(x)
    first = where(matches, positions(x, axis), identity(Op.MIN, INT64)).min(axis, keepdims)
    return first if dims.at_most(1, x.shape[axis]) else minimum(first, x.shape[axis])  # An empty axis gives 0.


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's own position along `axis`, in a shape that broadcasts to `x`'s."""
    axis = resolve_axis(axis, x.ndim)
    return x.builder.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@rounds_once
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


@rounds_once
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


@rounds_once
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """With `approximate`, the tanh form."""
    bend = tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) if approximate else erf(x * math.sqrt(0.5))
    return x * 0.5 * (bend + 1)


@rounds_once
def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    weights = exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@rounds_once
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


@rounds_once
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Operand | None = None,
    scale: float | None = None,
    *,
    lengths: Operand | None = None,
    window: int | None = None,
    cap: float | None = None,
    sinks: Operand | None = None,
) -> Tensor:
    """`softmax(q @ k.T * scale + mask) @ v` over the last two axes. A bool mask keeps the keys where it is true.

    `lengths` is how many of the leading keys each query sees, and with a `window` it sees only that many of the last of
    those. Keys past all lengths are never read. A query that sees no key gives zeros.

    With a `cap`, a score becomes `tanh(score / cap) * cap` before the mask. `sinks` has, for each query, the score of
    one more key whose value is zero.
    """
    builder, factor = q.builder, 1 / sqrt(like(q, q.shape[-1])) if scale is None else scale
    scores = q @ like(q, k).swapaxes(-1, -2) * factor
    if cap:
        scores = tanh(scores * (1 / cap)) * cap
    if mask is None and lengths is None and window is None and sinks is None:
        return softmax(scores) @ like(q, v)
    if mask is not None:
        scores = with_mask(scores, *builder.lift([mask]))
    return attend(scores, like(q, v), lengths, window, sinks)


def with_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """A bool mask keeps scores, and any other is added to them. Its -inf hides even a score that is NaN."""
    if kind(mask.dtype) == "b":
        return where(mask, scores, -math.inf)
    bias = like(scores, mask)
    return where(bias == -math.inf, -math.inf, scores + bias)


def attend(
    scores: Tensor, v: Tensor, lengths: Operand | None = None, window: int | None = None, sinks: Operand | None = None
) -> Tensor:
    """What `attention` does with its masked scores."""
    builder, scores = v.builder, scores.broadcast_to([*(scores @ v).shape[:-1], scores.shape[-1]])
    if lengths is None and window is None and sinks is not None:
        lengths = scores.shape[-1]
    of_rows = [] if lengths is None else [_indices(builder, [lengths])[0].broadcast_to(scores.shape[:-1])]
    if of_rows and sinks is not None:
        of_rows.append(like(scores, sinks).broadcast_to(scores.shape[:-1]))
    attrs = {} if window is None else {"window": window}
    return builder.make(Op.ATTENTION, scores, v, *of_rows, zero_rows="masked", **attrs)


def dequantize(blocks: Tensor, format: str) -> Tensor:
    """Rows of bytes in one of GGUF's block formats, as float32. A product with their transpose keeps them packed."""
    return builder_of([blocks]).make(Op.DEQUANTIZE, blocks, format=format)


def like(x: Tensor, operand: Operand) -> Tensor:
    return x.builder.lift([x, operand])[1].astype(x.dtype)
