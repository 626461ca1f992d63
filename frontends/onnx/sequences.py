"""Converters for ONNX's sequences and optionals. Both are resolved at import, and never reach the graph."""

from itertools import accumulate

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Rows, TensorList, Value
from graphkiln.frontends.ops.arrays import along, narrow
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import INT64

_MAX_PARTS = 4096


def _tensors(call: OnnxNode) -> list[Tensor]:
    if isinstance(sequence := call.inputs[0], Rows):
        if (count := call.decide(sequence.stacked.shape[0])) is None or count > _MAX_PARTS:
            raise GraphkilnError(f"the sequence's length must not depend on data, nor be more than {_MAX_PARTS}")
        return [sequence.stacked[number] for number in range(count)]
    if not isinstance(sequence, TensorList):
        raise GraphkilnError(f"input {call.proto.input[0]!r} must be a sequence")
    return list(sequence.tensors)


def _position(call: OnnxNode, number: int, default: int, last: int) -> int:
    (position,), count = call.ints(number, default=[default]), len(_tensors(call))
    if not -count <= position <= last:
        raise GraphkilnError(f"position {position} is out of range for a sequence of {count} tensors")
    return position


def _insert(call: OnnxNode) -> TensorList:
    tensors = _tensors(call)
    tensors.insert(_position(call, 2, len(tensors), len(tensors)), call[1])
    return TensorList(tuple(tensors))


def _erase(call: OnnxNode) -> TensorList:
    tensors = _tensors(call)
    del tensors[_position(call, 1, -1, len(tensors) - 1)]
    return TensorList(tuple(tensors))


def _split(call: OnnxNode) -> TensorList:
    x, axis, split = call[0], call.attr("axis", 0), call.optional(1)
    length, sizes = x.shape[axis], call.dims(1, default=[1])
    if split is None or not split.ndim:
        count = call.decide(dims.ceil_div(length, sizes[0]))
        if count is None or count > _MAX_PARTS:
            raise GraphkilnError(f"the number of parts must not depend on data, nor be more than {_MAX_PARTS}")
        sizes = [*sizes * (count - 1), length - sizes[0] * (count - 1)][:count]
    call.builder.assume(sum(sizes, 0), "==", length)
    parts = (narrow(x, axis, *part) for part in zip(accumulate(sizes, initial=0), sizes, strict=False))
    return TensorList(
        tuple(parts if split is not None or call.attr("keepdims", 1) else (along(p, axis, 0) for p in parts))
    )


def _concat(call: OnnxNode) -> Tensor:
    axis, new_axis = call.attr("axis"), bool(call.attr("new_axis", 0))
    if isinstance(rows := call.inputs[0], Rows):
        return rows.joined(axis, new_axis)
    return ops.concat([along(x, axis, None) if new_axis else x for x in _tensors(call)], axis)


def _at(call: OnnxNode) -> Tensor:
    if isinstance(rows := call.inputs[0], Rows):
        return ops.take(rows.stacked, call[1].reshape(()))
    return _tensors(call)[_position(call, 1, 0, len(_tensors(call)) - 1)]


def _length(call: OnnxNode) -> Tensor:
    count = rows.stacked.shape[0] if isinstance(rows := call.inputs[0], Rows) else len(_tensors(call))
    return call.builder.literal(count, INT64)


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
