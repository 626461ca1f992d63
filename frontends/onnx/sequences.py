"""Converters for ONNX's sequences and optionals. Both are resolved at import, and never reach the graph."""

from itertools import accumulate

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.known_values import is_small
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Value
from graphkiln.frontends.onnx.lists import (
    AnySequence,
    Ragged,
    Rows,
    TensorList,
    chained,
    item_type,
    joined,
    length_of,
)
from graphkiln.frontends.ops.arrays import along, move_axis, narrow
from graphkiln.frontends.slicing import from_end, resolve_axis, with_axis
from graphkiln.frontends.tensor import Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.ops import Op

_MAX_LISTED = 256  # A split into more parts than this gives no tensor for each.


def _sequence(call: OnnxNode) -> AnySequence:
    if not isinstance(sequence := call.inputs[0], AnySequence):
        raise GraphkilnError(f"input {call.proto.input[0]!r} must be a sequence")
    return sequence


def _position(call: OnnxNode, number: int, default: Dim, last: Dim) -> Dim:
    """Counted from the start."""
    sequence, (position,) = _sequence(call), call.items(number, default=[default])
    count = length_of(sequence)
    if not isinstance(position, int) and isinstance(sequence, TensorList) and item_type(sequence) is None:
        (position,) = call.ints(number)
    if isinstance(position, Tensor):
        position = call.known.length(ops.where(position < 0, position + count, position))
    elif isinstance(position, int) and isinstance(count, int) and not -count <= position <= dims.fixed(last):
        raise GraphkilnError(f"position {position} is out of range for a sequence of {count} tensors")
    else:
        position = from_end(position, count)
    for low, high in (0, position), (position, last):
        call.builder.assume(low, "<=", high, "a position that is in its sequence")
    return position


def _spliced(call: OnnxNode, start: Dim, stop: Dim, *added: Tensor) -> AnySequence:
    """The sequence, with these tensors in place of a range of its items."""
    sequence = _sequence(call)
    if isinstance(sequence, TensorList) and isinstance(start, int) and isinstance(stop, int):
        return TensorList((*sequence.tensors[:start], *added, *sequence.tensors[stop:]))
    whole, count = chained(call.builder, sequence), length_of(sequence)
    before = whole if start == count else whole.part(0, start)
    after = [] if stop == count else [whole.part(stop, count)]
    return chained(call.builder, before, TensorList(added), *after)


def _insert(call: OnnxNode) -> AnySequence:
    count = length_of(_sequence(call))
    position = _position(call, 2, count, count)
    return _spliced(call, position, position, call[1])


def _erase(call: OnnxNode) -> AnySequence:
    position = _position(call, 1, -1, length_of(_sequence(call)) - 1)
    return _spliced(call, position, position + 1)


def _split(call: OnnxNode) -> AnySequence:
    builder, x, split = call.builder, call[0], call.optional(1)
    axis = resolve_axis(call.attr("axis", 0), x.ndim)
    length, keeps_axis = x.shape[axis], split is not None or call.attr("keepdims", 1)
    if split is not None and split.ndim and not is_small(split.node):
        if (size := _filling(call, split)) is None:
            return Ragged.split(x, axis, split.astype(INT64))
        parts = x.reshape(with_axis(x.shape, axis, split.shape[0], size))
        return Rows(move_axis(parts, axis, 0))
    sizes = call.dims(1, default=[1])
    if split is None or not split.ndim:
        (size,), count = sizes, dims.ceil_div(length, sizes[0])
        if not isinstance(count, int) or count > _MAX_LISTED:
            if size != 1:
                return Ragged.split(x, axis, ops.minimum(length - builder.arange(count) * size, size))
            rows = move_axis(x, axis, 0)
            return Rows(along(rows, axis + 1, None) if keeps_axis else rows)
        sizes = [*sizes * (count - 1), length - size * (count - 1)][:count]
    builder.assume(sum(sizes, 0), "==", length, "parts that add up to its input's length of {1}, not to {0}")
    items = (narrow(x, axis, *part) for part in zip(accumulate(sizes, initial=0), sizes, strict=False))
    return TensorList(tuple(items if keeps_axis else (along(item, axis, 0) for item in items)))


def _filling(call: OnnxNode, x: Tensor) -> Dim | None:
    """The one integer that a tensor is filled with, if that is known."""
    node = x.node
    while node.op in (Op.BROADCAST, Op.RESHAPE, Op.WHEN):
        (node,) = node.args
    value = call.known.of(Tensor(call.builder, node)) if node.size == 1 else None
    return None if value is None else as_dim(value.item())


def _concat(call: OnnxNode) -> Tensor:
    return joined(_sequence(call), call.attr("axis"), bool(call.attr("new_axis", 0)))


def _at(call: OnnxNode) -> Tensor:
    sequence, position = _sequence(call), call[1].reshape(())
    if isinstance(sequence, Rows):
        return ops.take(sequence.stacked, position)
    if isinstance(sequence, TensorList) and (isinstance(call.items(1)[0], int) or item_type(sequence) is None):
        return sequence.tensors[dims.fixed(_position(call, 1, 0, len(sequence.tensors) - 1))]
    return chained(call.builder, sequence).item(position)


def _length(call: OnnxNode) -> Tensor:
    return call.builder.literal(length_of(_sequence(call)), INT64)


def _content(call: OnnxNode) -> Value:
    return call.inputs[0] if call.inputs else None


def _element(call: OnnxNode) -> Value:
    if _content(call) is None:
        raise GraphkilnError("the optional is empty")
    return _content(call)


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": _concat,
    "Optional": _content,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda call: call.builder.constant(_content(call) is not None),
    "SequenceAt": _at,
    "SequenceConstruct": lambda call: TensorList(tuple(call.operands)),
    "SequenceEmpty": lambda call: TensorList(()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SplitToSequence": _split,
}
