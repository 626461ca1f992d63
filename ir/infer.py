"""The type rule of every op: its result's dtype and shape, and the guards under which they hold.

The guards are what makes kernels memory-safe: once they pass, every index that a view computes is in range.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dims.guards import NOT_NEGATIVE, Guard
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8, Array, DType, as_dtype, kind
from graphkiln.ir.ops import COMBINERS, POINTWISE, ROUNDINGS, ZERO_ROWS, Op
from graphkiln.ir.quantized import block_format

MAX_RANK = 64  # NumPy's.
MAX_SORTED = 2**31 - 1  # A sort keeps each position in 32 bits.


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True)
class Inferred:
    dtype: DType
    shape: Shape
    guards: Sequence[Guard] = ()


def infer(op: Op, args: Sequence[Typed], attrs: Mapping[str, Any]) -> Inferred:
    result = _RULES[op](*args, **attrs) if op in _RULES else _pointwise(op, args, **attrs)
    _expect(len(result.shape) <= MAX_RANK, f"would have more than {MAX_RANK} axes")
    guards = [guard for guard in result.guards if not guard.proved]
    for guard in guards:
        _expect(not guard.refuted, f"needs {guard}")
    return Inferred(result.dtype, result.shape, guards)


def _expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise GraphkilnError(complaint)


def _common_dtype(args: Sequence[Typed], kinds: str) -> DType:
    dtype = args[0].dtype
    _expect(all(arg.dtype == dtype for arg in args), "needs operands of one dtype; cast one of them")
    _expect(kind(dtype) in kinds, f"is not defined for {dtype}")
    return dtype


def _expect_axes(axes: Sequence[int], x: Typed) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < len(x.shape) for axis in axes)
    _expect(valid, f"needs distinct, ascending axes below {len(x.shape)}, not {list(axes)}")


def _valid(shape: Shape) -> list[Guard]:
    return [Guard(0, "<=", dim, need=NOT_NEGATIVE) for dim in shape]


def _stretches(shape: Shape, to: Shape) -> list[Guard]:
    _expect(len(shape) <= len(to), f"cannot broadcast rank {len(shape)} to rank {len(to)}")
    return [Guard(a, "->", b) for a, b in zip(reversed(shape), reversed(to), strict=False) if a != b and a != 1]


def broadcast_shapes(shapes: Iterable[Shape]) -> tuple[Shape, list[Guard]]:
    distinct = list(dict.fromkeys(shape for shape in shapes if shape))
    if len(distinct) <= 1:
        return (distinct[0] if distinct else ()), []
    rank = max(map(len, distinct))
    joint = tuple(dims.broadcast(*(s[axis] for s in distinct if len(s) >= -axis)) for axis in range(-rank, 0))
    return joint, [guard for shape in distinct for guard in _stretches(shape, joint)]


def _pointwise(op: Op, args: Sequence[Typed], dtype: DType | None = None) -> Inferred:
    facts = POINTWISE[op]
    _expect(len(args) == facts.arity, f"takes {facts.arity} operands")
    _expect((dtype is not None) == (op in (Op.CAST, Op.BITCAST)), "takes a dtype only if it is a cast")
    if op is Op.BITCAST and dtype is not None:
        _expect(dtype.itemsize == args[0].dtype.itemsize and dtype != BOOL, f"cannot keep its bits as {dtype}")
    _expect(op is not Op.WHERE or args[0].dtype == BOOL, "needs a bool condition")
    operands = _common_dtype(args[1:] if op is Op.WHERE else args, facts.kinds)
    result = dtype if dtype is not None else BOOL if facts.compares else operands
    return Inferred(result, *broadcast_shapes(arg.shape for arg in args))


def _quantize(x: Typed, scale: Typed, zero: Typed) -> Inferred:
    _expect(x.dtype == scale.dtype == FLOAT32, "needs values and a scale of float32")
    _expect(kind(zero.dtype) in "iu" and zero.dtype.itemsize <= 2, "needs a zero point of 8 or 16 bits")
    return Inferred(zero.dtype, *broadcast_shapes((x.shape, scale.shape, zero.shape)))


def _dequantize_linear(codes: Typed, scale: Typed, zero: Typed) -> Inferred:
    _common_dtype([codes, zero], "iu")
    _expect(scale.dtype == FLOAT32, "needs a scale of float32")
    return Inferred(FLOAT32, *broadcast_shapes((codes.shape, scale.shape, zero.shape)))


def _input(*, name: str, dtype: DType, shape: Shape, default: tuple[int, ...] | None = None) -> Inferred:
    _expect(default is None or (dtype, len(shape)) == (INT64, 1), "can have a default only if it is a list of int64")
    return Inferred(dtype, shape, _valid(shape))


def _constant(*, value: Array) -> Inferred:
    return Inferred(as_dtype(value.dtype), value.shape)


def _state(
    *,
    name: str,
    dtype: DType,
    shape: Shape,
    value: Array | None = None,
    initial: Shape | None = None,
    keep: int = -1,
    in_place: bool = False,
    table: str = "",
    placed_by: tuple[str, ...] = (),
    size: Dim = 0,
) -> Inferred:
    """It starts as a `value`, or as zeros of an `initial` shape. A run reads only its `keep` last positions.

    `ir/spans.py` describes pools and their tables, which have the last three attributes.
    """
    _expect((value is None) != (initial is None), "needs either a value or an initial shape")
    _expect(initial is None or len(initial) == len(shape), "needs an initial length for each axis")
    return Inferred(dtype, shape)


def _iota(*, size: Dim) -> Inferred:
    return Inferred(INT64, (size,), _valid((size,)))


def _dim(*, size: Dim) -> Inferred:
    return Inferred(INT64, ())


def _reshape(x: Typed, *, shape: Shape) -> Inferred:
    need = "a new shape that holds its {0} elements, not {1}"
    return Inferred(
        x.dtype, shape, [*_valid(shape), Guard(dims.product(x.shape), "==", dims.product(shape), need=need)]
    )


def _permute(x: Typed, *, axes: tuple[int, ...]) -> Inferred:
    _expect(sorted(axes) == list(range(len(x.shape))), f"needs each axis once, not {list(axes)}")
    return Inferred(x.dtype, tuple(x.shape[axis] for axis in axes))


def _broadcast(x: Typed, *, shape: Shape) -> Inferred:
    return Inferred(x.dtype, shape, _valid(shape) + _stretches(x.shape, shape))


def _slice(x: Typed, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Inferred:
    _expect(len(starts) == len(steps) == len(shape) == len(x.shape), "needs a start, a step and a size for each axis")
    _expect(0 not in steps, "cannot step by 0")
    guards = _valid(shape)
    for length, start, step, size in zip(x.shape, starts, steps, shape, strict=True):
        last = start + step * (size - 1)
        low, high = (start, last) if step > 0 else (last, start)
        taken = dims.minimum(size, 1)  # An empty slice may start anywhere.
        inside = (
            Guard(0, "<=", low, need="to read inside its input, not from position {1}"),
            Guard(high + 1, "<=", length, need="an axis of at least {0} elements to read from, not of {1}"),
        )
        guards += [g.under([taken]) for g in inside if not g.proved]
    return Inferred(x.dtype, shape, guards)


def _windows(x: Typed, *, axis: int, stride: int, dilation: int, shape: Shape) -> Inferred:
    _expect_axes([axis], x)
    others = len(shape) == len(x.shape) + 1 and shape[:axis] + shape[axis + 2 :] == x.shape[:axis] + x.shape[axis + 1 :]
    _expect(others, f"must turn axis {axis} into two, and keep the others")
    _expect(min(stride, dilation) > 0, "needs a positive stride and dilation")
    count, taps = shape[axis : axis + 2]
    span = (count - 1) * stride + (taps - 1) * dilation + 1
    inside = Guard(span, "<=", x.shape[axis], need="an axis of at least {0} elements for its windows, not of {1}")
    taken = 1 if inside.proved else dims.minimum(count, taps, 1)
    return Inferred(x.dtype, shape, [*_valid(shape), inside.under([taken])])


def _concat(first: Typed, *rest: Typed, axis: int) -> Inferred:
    parts = (first, *rest)
    _expect_axes([axis], first)
    _expect(all(len(part.shape) == len(first.shape) for part in rest), "needs operands of one rank")
    shape = (*first.shape[:axis], sum((part.shape[axis] for part in parts), 0), *first.shape[axis + 1 :])
    need = "parts that differ only along the axis that joins them, but another axis has the lengths {1} and {0}"
    guards = [Guard(dim, "==", shape[i], need=need) for part in rest for i, dim in enumerate(part.shape) if i != axis]
    return Inferred(_common_dtype(parts, "biufs"), shape, guards)


def _gather(data: Typed, first: Typed, *rest: Typed, axis: int) -> Inferred:
    indices = (first, *rest)
    _expect_axes(range(axis, axis + len(indices)), data)
    _expect(all(index.dtype == INT64 for index in indices), "needs int64 indices")
    picked, guards = broadcast_shapes(index.shape for index in indices)
    return Inferred(data.dtype, (*data.shape[:axis], *picked, *data.shape[axis + len(indices) :]), guards)


def _scatter(data: Typed, updates: Typed, *indices: Typed, axis: int, combine: Op | None = None) -> Inferred:
    _expect(combine is None or combine in COMBINERS, "can only add, mul, min or max")
    picked = _gather(data, *indices, axis=axis)
    _expect(len(updates.shape) == len(picked.shape), f"needs updates of rank {len(picked.shape)}")
    need = "an update for each place that it writes, but along one axis it has {0} updates for {1} places"
    guards = [*picked.guards, *(Guard(a, "==", b, need=need) for a, b in zip(updates.shape, picked.shape, strict=True))]
    return Inferred(
        _common_dtype([data, updates], POINTWISE[combine].kinds if combine else "biufs"), data.shape, guards
    )


def _dequantize(blocks: Typed, *, format: str) -> Inferred:
    form = block_format(format)
    _expect(blocks.dtype == UINT8 and bool(blocks.shape), "needs rows of uint8")
    _expect(blocks.shape[-1] % form.nbytes == 0, f"needs rows of whole {format} blocks, of {form.nbytes} bytes each")
    return Inferred(FLOAT32, (*blocks.shape[:-1], blocks.shape[-1] // form.nbytes * form.values))


def _reduce(x: Typed, *, combine: Op, axes: tuple[int, ...]) -> Inferred:
    _expect(combine in COMBINERS, f"cannot fold with {combine.value}")
    _expect_axes(axes, x)
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    return Inferred(_common_dtype([x], POINTWISE[combine].kinds), shape)


def _scan(x: Typed, *, combine: Op, axis: int) -> Inferred:
    return Inferred(_reduce(x, combine=combine, axes=(axis,)).dtype, x.shape)


def _argsort(x: Typed, *, axis: int, descending: bool = False, start: Dim = 0, size: Dim | None = None) -> Inferred:
    _expect_axes([axis], x)
    _common_dtype([x], "biuf")
    length = x.shape[axis]
    size = length - start if size is None else size
    guards = [
        *_valid((start, size)),
        Guard(start + size, "<=", length, need="at least {0} values to choose from, not {1}"),
    ]
    if not (x.dtype == BOOL and descending and start == 0 and len(x.shape) == 1):  # To find flags takes no sort.
        guards.append(Guard(length, "<=", MAX_SORTED, need="at most {1} values to sort, not {0}"))
    return Inferred(INT64, (*x.shape[:axis], size, *x.shape[axis + 1 :]), guards)


def _sort(x: Typed, *, axis: int, start: Dim = 0, size: Dim | None = None) -> Inferred:
    order = _argsort(x, axis=axis, start=start, size=size)
    return Inferred(_common_dtype([x], "iuf"), order.shape, order.guards)


def _sum_type(a: Typed, b: Typed, sums: str | None, rounding: str | None) -> DType:
    _expect(rounding is None or (rounding in ROUNDINGS and a.dtype == FLOAT32), f"may round float32 to {ROUNDINGS}")
    if sums is None:
        return _common_dtype([a, b], "iuf")
    _expect((a.dtype, b.dtype, sums) == (UINT8, INT8, "int32"), "has wider sums only as uint8 by int8 in int32")
    return INT32


def _matmul(a: Typed, b: Typed, *, sums: str | None = None, rounding: str | None = None) -> Inferred:
    _expect(len(a.shape) >= 2 and len(b.shape) >= 2, "needs operands of rank 2 or more")
    batch, guards = broadcast_shapes((a.shape[:-2], b.shape[:-2]))
    shape = (*batch, a.shape[-2], b.shape[-1])
    need = "as many columns on the left of its product as rows on the right, not {0} and {1}"
    return Inferred(_sum_type(a, b, sums, rounding), shape, [*guards, Guard(a.shape[-1], "==", b.shape[-2], need=need)])


def _conv(
    x: Typed,
    w: Typed,
    fill: Typed | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: Shape,
    groups: int,
    shape: Shape,
    sums: str | None = None,
    rounding: str | None = None,
) -> Inferred:
    fits = fill is None or (sums is not None and (fill.dtype, fill.shape) == (x.dtype, ()))
    _expect(fits, "takes a scalar of its input's type to pad with, and only if it has wider sums")
    rank = len(x.shape) - 2
    _expect(rank > 0 and len(w.shape) == len(shape) == rank + 2, "needs operands and a result of one rank, 3 or more")
    _expect(len(strides) == len(dilations) == len(pads) == rank, f"needs {rank} strides, dilations and pads")
    _expect(min(*strides, *dilations, groups) > 0, "needs positive strides, dilations and groups")
    _expect(
        all(isinstance(n, int) for n in w.shape) and 0 not in w.shape[:-2], "needs weights of a fixed shape, with taps"
    )
    _expect(w.shape[-1] % groups == 0, f"cannot split {w.shape[-1]} filters in {groups} groups")
    _expect(
        (shape[0], shape[-1]) == (x.shape[0], w.shape[-1]), "must keep the batch, and give a channel for each filter"
    )
    channels = Guard(x.shape[-1], "==", w.shape[-2] * groups, need="the {1} channels that its weights take, not {0}")
    return Inferred(_sum_type(x, w, sums, rounding), shape, [*_valid(shape), channels])


def _attention(
    scores: Typed,
    values: Typed,
    lengths: Typed | None = None,
    sinks: Typed | None = None,
    *,
    zero_rows: str,
    window: int | None = None,
    rounding: str | None = None,
) -> Inferred:
    _expect(
        window is None or (lengths is not None and window > 0), "takes a window of at least 1, and only with lengths"
    )
    fits = lengths is None or (lengths.dtype, lengths.shape) == (INT64, scores.shape[:-1])
    _expect(fits, "takes an int64 length for each row of scores")
    if sinks is not None:
        fits = (sinks.dtype, sinks.shape, zero_rows) == (scores.dtype, scores.shape[:-1], "masked")
        _expect(fits, "takes a sink for each row of scores, of their type, and only if zero_rows is 'masked'")
    _expect(zero_rows in ZERO_ROWS, f"takes one of {ZERO_ROWS} as zero_rows")
    result = _matmul(scores, values, rounding=rounding)
    _expect(result.shape[:-1] == scores.shape[:-1], "cannot broadcast the scores")
    return Inferred(_common_dtype([scores], "f"), result.shape, result.guards)


def _carried(initial: Typed, *, loop: int, slot: int, lengths: Shape | None = None) -> Inferred:
    _expect(lengths is None or len(lengths) == len(initial.shape), "needs a length for each axis")
    return Inferred(initial.dtype, initial.shape if lengths is None else lengths)


def _loop(*pairs: Typed, size: Dim, flag: int | None = None, lengths: Shape = (), finals: Shape = ()) -> Inferred:
    _expect(bool(pairs) and len(pairs) % 2 == 0, "needs pairs of a carried value and its successor")
    symbols = all(isinstance(dims.as_atom(length), dims.Symbol) for length in (*lengths, *finals))
    _expect(symbols and len(lengths) == len(finals), "needs two symbols for each length that it carries")
    for now, then in zip(pairs[::2], pairs[1::2], strict=True):
        kept = all(a == b or a in lengths for a, b in zip(now.shape, then.shape, strict=False))
        alike = (now.dtype, len(now.shape)) == (then.dtype, len(then.shape))
        _expect(kept and alike, "must keep the type of each carried value")
    flags = [place for place, now in enumerate(pairs[::2]) if (now.dtype, now.shape) == (INT64, ())]
    _expect(flag is None or flag in flags, "needs its flag to be a carried int64 scalar")
    return Inferred(INT64, (), _valid((size,)))


def _final(loop: Typed, carried: Typed, *, lengths: Shape | None = None) -> Inferred:
    return Inferred(carried.dtype, carried.shape if lengths is None else lengths)


def _when(x: Typed, *, condition: Dim) -> Inferred:
    _expect(dims.at_most(0, condition) and dims.at_most(condition, 1), "needs a condition that is 0 or 1")
    return Inferred(x.dtype, x.shape)


def _either(a: Typed, b: Typed, *, condition: Dim) -> Inferred:
    _expect(len(_when(a, condition=condition).shape) == len(b.shape), "needs operands of one rank")
    shape = tuple(n + (m - n) * condition for m, n in zip(a.shape, b.shape, strict=True))
    return Inferred(_common_dtype([a, b], "biufs"), shape)


_RULES: dict[Op, Callable[..., Inferred]] = {
    Op.INPUT: _input,
    Op.CONSTANT: _constant,
    Op.STATE: _state,
    Op.QUANTIZE: _quantize,
    Op.DEQUANTIZE_LINEAR: _dequantize_linear,
    Op.IOTA: _iota,
    Op.DIM: _dim,
    Op.RESHAPE: _reshape,
    Op.PERMUTE: _permute,
    Op.BROADCAST: _broadcast,
    Op.SLICE: _slice,
    Op.WINDOWS: _windows,
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.DEQUANTIZE: _dequantize,
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.ARGSORT: _argsort,
    Op.SORT: _sort,
    Op.MATMUL: _matmul,
    Op.CONV: _conv,
    Op.ATTENTION: _attention,
    Op.CARRIED: _carried,
    Op.LOOP: _loop,
    Op.FINAL: _final,
    Op.WHEN: _when,
    Op.EITHER: _either,
}
