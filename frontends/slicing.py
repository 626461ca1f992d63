"""Python's rules for slices and for -1 in a shape, over symbolic lengths."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape

_ENDLESS = 1 << 62  # No tensor is this long, so a bound past it is no bound.


def resolve_slice(length: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first position and the number of elements. An empty slice's first position may be out of range."""
    if step == 0:
        raise GraphkilnError("a slice cannot step by 0")
    if step > 0:
        first = 0 if start is None else _position(start, length, 0, None)
        end = length if stop is None else _position(stop, length, None, length)
        return first, dims.maximum(dims.ceil_div(end - first, step), 0)
    first = length - 1 if start is None else _position(start, length, None, length - 1)
    end = -1 if stop is None else _position(stop, length, -1, None)
    return first, dims.maximum(dims.ceil_div(first - end, -step), 0)


def from_end(index: Dim, length: Dim) -> Dim:
    """`index`, counted from the end if it is negative."""
    return index + length * dims.is_at_least(-1, index)


def _position(bound: Dim, length: Dim, low: Dim | None, high: Dim | None) -> Dim:
    """Clamps on one side only. On the other the slice is empty anyway, and the formulas stay short."""
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        position = length if bound > 0 else -1
    else:
        position = from_end(bound, length)
    position = position if low is None else dims.maximum(position, low)
    return position if high is None else dims.minimum(position, high)


def resolve_shape(size: Dim, shape: Shape) -> Shape:
    """Fills in the one -1 that `shape` may hold."""
    if shape.count(-1) > 1:
        raise GraphkilnError("a shape can hold only one -1")
    if -1 in shape and 0 in shape:
        raise GraphkilnError("the -1 in a shape could be any length if another is 0")
    return tuple(size // dims.product(d for d in shape if d != -1) if dim == -1 else dim for dim in shape)


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphkilnError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def with_axis(shape: Shape, axis: int, *lengths: Dim) -> Shape:
    """`shape`, with these in place of one of its lengths."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])
