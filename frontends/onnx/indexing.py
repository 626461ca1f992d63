"""Converters for the ONNX ops that choose elements by their position or their rank in order."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import choice, dtype_attr, of_rank
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.arrays import from_start
from graphkiln.frontends.ops.basic import positions
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import INT64


def _trilu(call: OnnxNode) -> Tensor:
    diagonal = 0 if call.optional(1) is None else call[1].reshape(())
    return arrays.triangle(call[0], diagonal, upper=bool(call.attr("upper", 1)))


def _eye_like(call: OnnxNode) -> Tensor:
    x, diagonal = of_rank(call, 0, 2), int(call.attr("k", 0))
    return (positions(x, 1) - positions(x, 0) == diagonal).astype(dtype_attr(call, "dtype", x.dtype))


def _one_hot(call: OnnxNode) -> Tensor:
    axis, depth = resolve_axis(call.attr("axis", -1), call[0].ndim + 1), call[1].astype(INT64).reshape(())
    index, count, values = arrays.along(call[0].astype(INT64), axis, None), call.known.length(depth), call[2].reshape(2)
    index = index if call.opset < 11 else ops.where(index < 0, index + count, index)
    classes = call.builder.arange(count).reshape(count, *[1] * (index.ndim - axis - 1))
    return ops.where(index == classes, values[1], values[0])


def _top_k(call: OnnxNode) -> tuple[Tensor, Tensor]:
    (k,) = [call.attr("k")] if call.opset < 10 else call.dims(1)
    return arrays.top_k(call[0], k, call.attr("axis", -1), bool(call.attr("largest", 1)))


def _reverse_sequence(call: OnnxNode) -> Tensor:
    x, axes = call[0], (call.attr("time_axis", 0), call.attr("batch_axis", 1))
    if sorted(axes) != [0, 1]:
        raise GraphkilnError(f"time_axis and batch_axis must be 0 and 1 in some order, not {axes}")
    x = x.swapaxes(0, axes[0])
    time, batch = (call.builder.arange(length) for length in x.shape[:2])
    ends = ops.take(call.builder.arange(x.shape[0] + 1), from_start(call[1].reshape(x.shape[1])))  # Checks their range.
    return ops.take(x, ops.where(time[:, None] < ends, ends - 1 - time[:, None], time[:, None]), batch).swapaxes(
        0, axes[0]
    )


def _tensor_scatter(call: OnnxNode) -> Tensor:
    cache, update = call[0], of_rank(call, 1, call[0].ndim)
    if (axis := resolve_axis(call.attr("axis", -2), cache.ndim)) == 0:
        raise GraphkilnError("axis 0 is the batch, and cannot be the sequence")
    call.builder.assume(
        update.shape[axis], "<=", cache.shape[axis], "a cache that holds its {0} new positions, not {1}"
    )
    *leading, at = (call.builder.arange(update.shape[a])[(..., *[None] * (axis - a))] for a in range(axis + 1))
    at = at if call.optional(2) is None else at + call[2].reshape(leading[0].shape)
    circular = choice(call, "mode", ("linear", "circular"), "linear") == "circular"
    return ops.scatter(cache, update, *leading, at % cache.shape[axis] if circular else from_start(at))


CONVERTERS: dict[str, Converter] = {
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Scatter": lambda call: arrays.put_along(call[0], call[1], call[2], call.attr("axis", 0)),
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
    "Trilu": _trilu,
}
