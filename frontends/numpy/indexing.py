"""Indexing by NumPy's rules, to read and to write, and the functions that amount to it."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from graphkiln.frontends import ops
from graphkiln.frontends.numpy.creation import count_to
from graphkiln.frontends.numpy.lengths import Length, dim_of, length
from graphkiln.frontends.numpy.memory import Memory, Strides, View
from graphkiln.frontends.numpy.recorder import MismatchError, UnknownValueError, recorder
from graphkiln.frontends.numpy.rules import (
    array,
    is_weak,
    new,
    promoted,
    require_equal,
    rule,
    rules,
    tensor,
    writable,
    write_out,
)
from graphkiln.frontends.numpy.traced import traced_in
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.numpy.views import along, transpose
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.slicing import from_end
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, INT64, kind
from graphkiln.ir.ops import Op

_ALL = slice(None)


def _items(key: Any) -> list[Any]:
    """Each is None, `...`, a slice, an int or a length, or a tracer of integers or bools."""

    def item(value: Any) -> Any:
        if value is None or value is ... or type(value) is slice or isinstance(value, Length):
            return value
        if not isinstance(value, Tracer | np.ndarray | np.bool | bool) and hasattr(value, "__index__"):
            return operator.index(value)
        found = array(value)
        if isinstance(value, list | tuple) and 0 in map(dim_of, found.shape):  # NumPy takes `[]` for integers.
            return found.astype(INT64)
        if found.dtype.kind not in "biu":
            raise MismatchError("only integers, slices, None, ... and arrays of integers or bools can index")
        return found

    return [item(value) for value in (key if isinstance(key, tuple) else [key])]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tracer) and item.dtype == BOOL


def _spelled_out(a: Tracer, items: list[Any]) -> list[Any]:
    """With a slice for each axis that is left out. `...` stays, and stands for none."""
    spare = a.ndim - sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    gaps = [place for place, item in enumerate(items) if item is ...]
    if spare < 0 or len(gaps) > 1:
        raise MismatchError(f"too many indices for an array of rank {a.ndim}")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[_ALL] * spare, *items[gap:]]


# Integers, slices and None


def _basic(a: Tracer, items: Sequence[Any]) -> Tracer:
    """Takes an item for each axis, and Nones."""
    lengths = iter(map(dim_of, a.shape))
    key = tuple(None if item is None else _over_dims(item, next(lengths)) for item in items)
    parts = [item for item in key if item is not None]
    spans = [part for part in parts if isinstance(part, slice)]
    # It stays contiguous if only the first of its axes is cut, and none after that is dropped.
    dense = not spans or (spans[0].step == 1 and all(part == _WHOLE for part in parts[parts.index(spans[0]) + 1 :]))
    fixed = not traced_in(items)
    return a.viewed(
        View(lambda x: x[key], lambda whole, part: _put(whole, parts, part)),
        a.layout if dense else min(a.layout, Strides.ORDERED),
        (lambda real: real[(*key, ...)]) if fixed else None,
    )


_WHOLE = slice(None, None, 1)


def _over_dims(item: Any, size: Dim) -> Any:
    if type(item) is slice:
        step = 1 if item.step is None else operator.index(item.step)
        return slice(_bound(item.start, size, step), _bound(item.stop, size, step), step)
    complaint = f"index {dim_of(item)} is out of bounds for an axis of length {size}"
    recorder().require(-size, "<=", dim_of(item), complaint)
    recorder().require(dim_of(item) + 1, "<=", size, complaint)
    return from_end(dim_of(item), size)


def _bound(value: Any, size: Dim, step: int) -> Dim | None:
    """One that is data becomes a length that the run measures."""
    try:
        return None if value is None else dim_of(value)
    except UnknownValueError:
        if step < 0 or value.ndim or value.dtype.kind not in "iu":
            raise
    bound = tensor(value, INT64)
    return recorder().measure(ops.maximum(ops.where(bound < 0, bound + size, bound), 0))


def _put(whole: Tensor, parts: Sequence[Any], value: Tensor, axis: int = 0) -> Tensor:
    """Cuts out one axis after another, and joins the pieces up again around the value."""
    if axis == len(parts):
        return value.reshape(whole.shape)
    if (part := parts[axis]) == _WHOLE:
        return _put(whole, parts, value, axis + 1)
    if isinstance(part, slice):
        return arrays.put_slice(whole, axis, part, _put(arrays.along(whole, axis, part), parts, value, axis + 1))
    row = _put(arrays.narrow(whole, axis, part, 1), parts, value, axis + 1)
    after = whole.shape[axis] - part - 1
    pieces = arrays.narrow(whole, axis, 0, part), row, arrays.narrow(whole, axis, part + 1, after)
    return ops.concat([piece for piece in pieces if piece.shape[axis] != 0], axis)


# Arrays


def _advanced(a: Tracer, items: list[Any]) -> tuple[Tracer, int, list[Tensor]]:
    """A view in which the axes that arrays index are together, the first of those axes, and an index for each."""
    places = [place for place, item in enumerate(items) if isinstance(item, Tracer | int)]
    basic: list[Any] = []
    picks: dict[int, Tensor] = {}
    for item in items:
        if _is_mask(item):
            first = sum(each is not None for each in basic)
            _check_mask(item, a.shape[first:])
            for index in np.nonzero(np.atleast_1d(item)):
                picks[len(basic)] = tensor(index)
                basic.append(_ALL if item.ndim else None)
        elif isinstance(item, Tracer | int):
            picks[len(basic)] = tensor(item)
            basic.append(_ALL)
        elif item is not ...:
            basic.append(item)
    view = _basic(a, basic)
    if places[-1] - places[0] < len(places):
        return view, min(picks), list(picks.values())
    return transpose(view, [*picks, *(axis for axis in range(view.ndim) if axis not in picks)]), 0, list(picks.values())


def _check_mask(mask: Tracer, shape: Sequence[Any]) -> None:
    for pair in zip(mask.shape, shape, strict=False):
        require_equal(*pair, "a mask must have the shape of the axes that it indexes")


def _picked(base: Tracer, axis: int, indices: list[Tensor]) -> Tracer:
    def write(whole: Tensor, part: Tensor) -> Tensor:
        return ops.scatter(whole, _last_wins(whole, part, axis, indices), *indices, axis=axis)

    return base.viewed(View(lambda x: ops.take(x, *indices, axis=axis), write), Strides.ANY)


def _last_wins(whole: Tensor, part: Tensor, axis: int, indices: list[Tensor]) -> Tensor:
    """A scatter's order is not defined, so all the updates to one element take the value of the last."""
    end = axis + part.ndim - whole.ndim + len(indices)
    picked, source = part.shape[axis:end], part.node.args[0] if part.node.op is Op.BROADCAST else part.node
    if dims.product(picked) == 1 or source.size == 1:
        return part
    count = dims.product(picked)
    turns = recorder().arange(count).reshape(picked)
    last = ops.scatter(
        arrays.full_like(turns, 0, whole.shape[axis : axis + len(indices)]), turns, *indices, combine="max"
    )
    return ops.take(part.reshape(*part.shape[:axis], count, *part.shape[end:]), ops.take(last, *indices), axis=axis)


def _select(a: Tracer, items: list[Any]) -> Tracer:
    """A view, even where NumPy would copy."""
    items = _spelled_out(a, items)
    if any(isinstance(item, Tracer) for item in items):
        return _picked(*_advanced(a, items))
    return _basic(a, [item for item in items if item is not ...])


@rule(operator.getitem, view=True)
def _getitem(a: Tracer, key: Any) -> Any:
    if a.real_array is not None and all(value.recorder is None for value in traced_in(key)):
        found = a.real_array[_real_key(key)]
        if not isinstance(found, np.ndarray):
            return found
        if not np.may_share_memory(found, a.real_array):
            return Tracer.of(found)
        key = _real_key(key)
    items = _items(key)
    part = _select(a, items)
    if not part.ndim and not any(item is ... for item in items):
        return Tracer(Memory(part.tensor), scalar=True)
    if all(item.scalar and not _is_mask(item) for item in items if isinstance(item, Tracer)):
        return part
    leading = (
        isinstance(items[0], Tracer) and a.layout and all(item.layout for item in items if isinstance(item, Tracer))
    )
    return new(part.tensor, Strides.CONTIGUOUS if leading or part.ndim == 1 else Strides.ANY)


def _real_key(key: Any) -> Any:
    if type(key) is slice:
        return slice(*(x if x is None else operator.index(x) for x in (key.start, key.stop, key.step)))
    if isinstance(key, tuple):
        return tuple(map(_real_key, key))
    return key.value() if isinstance(key, Tracer | Length) else key


@rule(operator.setitem)
def _setitem(a: Tracer, key: Any, value: Any) -> None:
    items, update = _items(key), tensor(value, a.dtype)
    if a.scalar:
        raise TypeError("a NumPy scalar does not support item assignment")
    picks = [place for place, item in enumerate(items) if isinstance(item, Tracer | int)]
    if len(picks) == 1 and _is_mask(mask := items[picks[0]]) and not update.shape:
        # One value through one mask is a `where`, which fuses and measures no length.
        items = _spelled_out(a, items)
        (place,) = (place for place, item in enumerate(items) if item is mask)
        axis = sum(item is not ... for item in items[:place])
        part = _select(a, [*items[:place], *[_ALL] * mask.ndim, *items[place + 1 :]])
        _check_mask(mask, part.shape[axis:])
        spread = tensor(mask)[(..., *[None] * (part.ndim - axis - mask.ndim))]
        return part.write(ops.where(spread, update, part.tensor))
    part = _select(a, items)
    while update.ndim > part.ndim:
        require_equal(length(update.shape[0]), 1, f"cannot broadcast a value of rank {update.ndim} to rank {part.ndim}")
        update = update[0]
    return part.write(update)


def combine_at(a: Any, key: Any, value: Tensor, combine: str) -> None:
    """`ufunc.at`: every update counts, also those to one element."""
    items = _spelled_out(writable(a), _items(key))
    if not any(isinstance(item, Tracer) for item in items):  # No element repeats, so any index of one will do.
        a, items = _select(a, items)[None], [array(0)]
    base, axis, indices = _advanced(a, items)
    base.write(ops.scatter(base.tensor.astype(value.dtype), value, *indices, axis=axis, combine=combine))


# Functions


def _in_mode(indices: Any, size: Any, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise MismatchError(f"the mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    indices = array(indices)
    if kind(indices.dtype) in "fs" and 0 not in map(dim_of, indices.shape):
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    indices = indices.astype(INT64)
    return indices if mode == "raise" else indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


@rule(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    a, axis = (np.ravel(array(a)), 0) if axis is None else (array(a), axis)
    return ops.take(tensor(a), tensor(_in_mode(indices, a.shape[axis], mode)), axis=axis)


def _along_axis(arr: Any, indices: Any, axis: int | None) -> tuple[Any, tuple[Any, ...]]:
    arr, axis = (np.reshape(array(arr), -1), 0) if axis is None else (array(arr), axis)
    if array(indices).ndim != arr.ndim:
        raise MismatchError("the indices must have the rank of the array")
    axis = normalize_axis_index(axis, arr.ndim)
    return arr, tuple(
        indices if each == axis else new(ops.basic.positions(arr.tensor, each)) for each in range(arr.ndim)
    )


@rule(np.put)
def _put_flat(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    indices, values = np.ravel(_in_mode(ind, writable(a).size, mode)), np.ravel(array(v))
    flat = new(a.tensor.reshape(-1))
    flat[indices] = values[count_to(indices.size) % values.size]
    a.write(flat.tensor.reshape(a.tensor.shape))


@rule(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    cycled = _take(values, count_to(writable(a).size), mode="wrap") if array(values).ndim else tensor(values, a.dtype)
    shape = a.tensor.shape
    write_out(a, cycled.reshape(shape) if cycled.ndim else cycled, "unsafe", tensor(mask, BOOL).reshape(shape))


@rule(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    write_out(dst, promoted(src, writable(dst))[0] if is_weak(src) else tensor(src), casting, where)


@rule(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if writable(a).ndim != 2:
        raise TypeError("it takes only matrices")
    values = tensor(val, a.dtype)
    rows, columns = (ops.basic.positions(a.tensor, axis) for axis in (0, 1))
    cycled = _take(array(values), array(rows), mode="wrap") if values.ndim else values
    a.write(ops.where(rows == columns, cycled, a.tensor))


@rule(np.nonzero)
def _nonzero(a: Any) -> tuple[Tensor, ...]:
    if not array(a).ndim:
        raise MismatchError("np.nonzero needs an array with an axis")
    return tuple(arrays.nonzero(tensor(a)))


@rule(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return _nonzero(condition)
    x, y = promoted(*choices)
    chosen = ops.where(tensor(condition, BOOL), x, y)
    return chosen if chosen.ndim else new(chosen)


@rule(np.select)
def _select_first(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = ops.where(tensor(condition), choice, result)
    return result


@rule(np.choose)
def _choose(a: Any, choices: Any, *, mode: str = "raise") -> Tensor:
    index, *options = np.broadcast_arrays(array(a), *map(array, promoted(*choices)))
    index = _in_mode(index, len(options), mode)
    index = np.where(index < 0, len(options), index)  # Here a negative one is out of range.
    return arrays.take_along(tensor(options), tensor(index)[None], 0)[0]


@rule(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Tensor:
    return _take(a, np.nonzero(array(condition))[0], axis)


@rule(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    arr, axis = (np.ravel(array(arr)), 0) if axis is None else (array(arr), axis)
    if is_weak(obj):
        at = length(_over_dims(obj, dim_of(arr.shape[axis])))
        return np.concatenate([along(arr, axis, slice(at)), along(arr, axis, slice(at + 1, None))], axis)
    size = arr.shape[axis]
    kept = Tracer.of(np.ones(size, BOOL)) if type(size) is int else new(tensor(True).broadcast_to([dim_of(size)]))
    kept[obj if type(obj) is slice else array(obj)] = False
    return _compress(kept, arr, axis)


@rule(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    rest, found = array(indices).astype(INT64), []
    for size in shape[:0:-1]:
        rest, index = divmod(rest, size)
        found.append(index)
    return (count_to(shape[0])[np.where(rest < 0, shape[0], rest)], *found[::-1])  # Indexing checks the range.


@rule(np.ix_)
def _open_mesh(*args: Any) -> tuple[Any, ...]:
    vectors = _items(args)
    if any(array(vector).ndim != 1 for vector in vectors):
        raise MismatchError("np.ix_ needs vectors")
    indices = (np.flatnonzero(vector) if _is_mask(vector) else vector for vector in vectors)
    return tuple(index[(None,) * n + (_ALL,) + (None,) * (len(args) - 1 - n)] for n, index in enumerate(indices))


@rule(np.diag_indices_from)
def _diag_indices_from(arr: Any) -> tuple[Any, ...]:
    require_equal(min(arr.ndim, 2), 2, "np.diag_indices_from needs two axes or more")
    for size in arr.shape[1:]:
        require_equal(arr.shape[0], size, "np.diag_indices_from needs axes of one length")
    return (count_to(arr.shape[0]),) * int(arr.ndim)


rules(
    {
        np.triu_indices_from: lambda arr, k=0: np.triu_indices(int(arr.shape[0]), k, *map(int, arr.shape[1:])),
        np.tril_indices_from: lambda arr, k=0: np.tril_indices(int(arr.shape[0]), k, *map(int, arr.shape[1:])),
        np.take_along_axis: lambda arr, indices, axis=-1: _getitem(*_along_axis(arr, indices, axis)),
        np.put_along_axis: lambda arr, indices, values, axis: _setitem(*_along_axis(arr, indices, axis), values),
        np.flatnonzero: lambda a: _nonzero(np.ravel(a))[0],
        np.argwhere: lambda a: ops.concat([index[:, None] for index in _nonzero(a)], 1),
        np.extract: lambda condition, arr: _compress(np.ravel(array(condition)), arr),
    }
)
