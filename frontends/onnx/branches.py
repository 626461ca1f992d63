"""Joins the values of two branches. Those that differ in rank stay apart, and their readers run on either side."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.known_values import is_small
from graphkiln.frontends.onnx.call import Forked, Value
from graphkiln.frontends.onnx.lists import AnySequence, Ragged, Rows, TensorList, item_type
from graphkiln.frontends.ops.arrays import full_like
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import kind
from graphkiln.ir.ops import Op
from graphkiln.ir.undecided import UndecidedError

_MAX_BRANCHES = 6  # Around a node that is forked once more. Each doubles its copies.
_ONE_RANK = "to give one rank to an output or a carried value, but this run's data gives it another"


def parts_of(value: Value) -> list[Tensor]:
    """The tensors that a value is made of."""
    match value:
        case Tensor():
            return [value]
        case TensorList(tensors):
            return list(tensors)
        case Rows(stacked):
            return [stacked]
        case Ragged(flat, lengths):
            return [flat, lengths]
    return []


def with_parts(like: Value, parts: Sequence[Tensor]) -> Value:
    match like:
        case Tensor():
            return parts[0]
        case TensorList():
            return TensorList(tuple(parts))
        case Rows():
            return Rows(parts[0])
        case Ragged():
            return replace(like, flat=parts[0], lengths=parts[1])
    return None


def alike(a: Value, b: Value) -> bool:
    """Whether two values are made of tensors that differ at most in their lengths."""
    if (
        type(a) is not type(b)
        or isinstance(a, Forked)
        or (isinstance(a, Ragged) and isinstance(b, Ragged) and a.shape != b.shape)
    ):
        return False
    return [(x.dtype, x.ndim) for x in parts_of(a)] == [(x.dtype, x.ndim) for x in parts_of(b)]


def either(builder: Builder, condition: Dim, a: Value, b: Value) -> Value:
    """`a` if the condition is 1, or else `b`."""
    if not alike(a, b) and isinstance(a, AnySequence) and isinstance(b, AnySequence) and (item := item_type(a, b)):
        a, b = Ragged.of(builder, a, item), Ragged.of(builder, b, item)
    if not alike(a, b):
        return Forked(condition, a, b, builder.origin)
    pairs = zip(parts_of(a), parts_of(b), strict=True)
    return with_parts(a, [builder.make_as_is(Op.EITHER, *pair, condition=condition) for pair in pairs])


def each_side(builder: Builder, condition: Dim, side: Callable[[int], Sequence[Value]]) -> dict[int, Sequence[Value]]:
    """The results, by the condition's value. A side that cannot be built is an error only for a run that takes it."""
    sides, faults = {}, {}
    for taken, holds in ((1, condition), (0, 1 - condition)):
        try:
            with builder.attempt(), builder.within((*builder.branch, holds)):
                sides[taken] = side(taken)
        except UndecidedError:
            raise
        except GraphkilnError as error:
            faults[taken] = error
    for taken, fault in faults.items():
        if not sides:
            raise fault
        builder.assume(condition, "!=", taken, f"to stay out of a branch that cannot run ({fault})")
    return sides


def on_both_sides(
    builder: Builder, inputs: Sequence[Value], convert: Callable[[list[Value]], Sequence[Value]]
) -> Sequence[Value]:
    """Converts a node for each side of the first of its inputs that is forked."""
    if len(builder.branch) > _MAX_BRANCHES:
        return convert([settled(builder, value) for value in inputs])
    fork = next(value for value in inputs if isinstance(value, Forked))

    def chosen(value: Value, taken: int) -> Value:
        if isinstance(value, Forked) and value.condition == fork.condition:
            return value.first if taken else value.second
        return value

    sides = each_side(builder, fork.condition, lambda taken: convert([chosen(value, taken) for value in inputs]))
    if len(sides) == 1:
        ((taken, results),) = sides.items()
        return [_released(builder, value, fork.condition if taken else 1 - fork.condition) for value in results]
    with builder.scope(fork.origin):
        return [
            replace(fork, first=a, second=b) if _are_shapes(a, b) else either(builder, fork.condition, a, b)
            for a, b in zip(sides[1], sides[0], strict=True)
        ]


def _are_shapes(a: Value, b: Value) -> bool:
    """Short lists of integers whose lengths differ. Joined, they could no longer give a rank."""
    lists = [x for x in (a, b) if isinstance(x, Tensor) and is_small(x.node) and kind(x.dtype) == "i"]
    return len(lists) == 2 and lists[0].shape != lists[1].shape


def settled(builder: Builder, value: Value, like: Value = None) -> Value:
    """For where a value needs one rank: that of `like`, or else the usual one. A run that gives another fails."""
    while isinstance(value, Forked):
        if alike(value.first, value.second):  # Two shapes, which were kept apart in case they should give a rank.
            return either(builder, value.condition, value.first, value.second)
        if alike(value.first, like):
            value = Forked(1 - value.condition, value.second, value.first, value.origin)
        with builder.scope(value.origin):
            builder.assume(value.condition, "==", 0, _ONE_RANK)
        value = _released(builder, value.second, 1 - value.condition)
    return value


def _released(builder: Builder, value: Value, holds: Dim) -> Value:
    """A value of a branch that is sure to be taken, for use outside it."""
    if isinstance(value, Forked):
        first, second = (_released(builder, side, holds) for side in (value.first, value.second))
        return replace(value, first=first, second=second)
    parts = [builder.make_as_is(Op.EITHER, x, full_like(x, 0), condition=holds) for x in parts_of(value)]
    return with_parts(value, parts)
