"""Converters for the ONNX ops that make, measure or rearrange tensors."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, Forked, OnnxNode, Value
from graphkiln.frontends.onnx.narrow_types import constant_of
from graphkiln.frontends.onnx.options import expect_entries
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.basic import like, positions
from graphkiln.frontends.slicing import resolve_axis, with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dtypes import FLOAT32, INT64, compute_type, kind
from graphkiln.ir.infer import broadcast_shapes

_INT32_MAX = 2**31 - 1


def _constant(call: OnnxNode) -> Tensor:
    for name, dtype in (
        ("value_float", FLOAT32),
        ("value_floats", FLOAT32),
        ("value_int", INT64),
        ("value_ints", INT64),
    ):
        if (value := call.attr(name, None)) is not None:
            return call.builder.constant(value, dtype)
    for attribute in call.proto.attribute:
        if attribute.name == "value":
            return constant_of(call.builder, attribute.t, call.folder)
    raise GraphkilnError("attribute 'value' is missing")


def _constant_of_shape(call: OnnxNode) -> Tensor:
    return call.builder.constant(call.attr("value", np.float32(0)).reshape(())).broadcast_to(call.dims(0))


def _shape(call: OnnxNode) -> Tensor:
    return call.known.tensor(np.array(call[0].shape[call.attr("start", 0) : call.attr("end", None)], object))


def _reshape(call: OnnxNode) -> Tensor:
    x, copied = call[0], () if call.attr("allowzero", 0) else call[0].shape
    shape = call.items(1)
    for axis, (item, old) in enumerate(zip(shape, copied, strict=False)):
        shape[axis] = ops.where(item == 0, old, item) if isinstance(item, Tensor) else old if item == 0 else item
    if any(isinstance(item, Tensor) for item in shape):  # Only a run can tell whether one of those is -1.
        rest = call.builder.literal(dims.product(x.shape), INT64) // -functools.reduce(operator.mul, shape)
        shape = [ops.where(item == -1, rest, item) if isinstance(item, Tensor) else item for item in shape]
    return x.reshape([call.known.length(item) for item in shape])


def _flatten(call: OnnxNode) -> Tensor:
    x, axis = call[0], call.attr("axis", 1)
    axis = axis if axis == x.ndim else resolve_axis(axis, x.ndim)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


def _squeeze(call: OnnxNode) -> Value:
    x = call[0]
    if axes := [resolve_axis(axis, x.ndim) for axis in call.ints(1, "axes", ())]:
        return x.reshape([dim for axis, dim in enumerate(x.shape) if axis not in axes])
    return _without_ones(call, x, 0)


def _without_ones(call: OnnxNode, x: Tensor, first: int) -> Value:
    """From an axis on. The model is compiled for each rank that its inputs' lengths give, and forks on any other."""
    builder = call.builder
    for axis in range(first, x.ndim):
        if Guard(length := x.shape[axis], "!=", 1).proved:
            continue
        is_one = 1 - dims.minimum(dims.maximum(length - 1, 1 - length, 0), 1)
        dropped = with_axis(x.shape, axis)
        if (decided := call.decide(is_one, usual=0)) is None:
            with builder.within((*builder.branch, is_one)):
                without = _without_ones(call, x.reshape(dropped), axis)
            with builder.within((*builder.branch, 1 - is_one)):
                kept = _without_ones(call, x, axis + 1)
            return Forked(is_one, without, kept, builder.origin)
        if decided:
            return _without_ones(call, x.reshape(dropped), axis)
        builder.assume(length, "!=", 1, f"axis {axis} not to have a length of 1, as when the model was compiled")
    return x


def _unsqueeze(call: OnnxNode) -> Tensor:
    shape, axes = list(call[0].shape), call.ints(1, "axes")
    if len(added := {resolve_axis(axis, len(shape) + len(axes)) for axis in axes}) < len(axes):
        raise GraphkilnError(f"the axes {axes} repeat")
    for axis in sorted(added):
        shape.insert(axis, 1)
    return call[0].reshape(shape)


def _expand(call: OnnxNode) -> Tensor:
    return call[0].broadcast_to(broadcast_shapes([call[0].shape, tuple(call.dims(1))])[0])


def _tile(call: OnnxNode) -> Tensor:
    repeats = call.dims(1)
    expect_entries("repeats", repeats, call[0].ndim)
    return arrays.tile(call[0], repeats)


def _bound(call: OnnxNode, bound: Dim | Tensor, length: Dim, step: int) -> Dim:
    """One from data has either sign. Counted from the end at which the slice sets out, it is a single length."""
    if not isinstance(bound, Tensor):
        return bound
    position = ops.where(bound < 0, ops.maximum(bound, -length - 1) + length, ops.minimum(bound, length))
    distance = call.known.length(ops.maximum(position if step > 0 else -position + (length - 1), 0))
    return distance if step > 0 else -1 - distance


def _slice(call: OnnxNode) -> Tensor:
    x, starts, ends = call[0], call.items(1, "starts"), call.items(2, "ends")
    axes, steps = call.ints(3, "axes", range(len(starts))), call.items(4, default=[1] * len(starts))
    key = [slice(None)] * x.ndim
    for axis, first, last, step in zip(axes, starts, ends, steps, strict=True):
        axis = resolve_axis(axis, x.ndim)
        varying = any(isinstance(bound, Tensor) and call.builder.varies(bound) for bound in (first, last))
        if varying or not isinstance(step, int):
            x = ops.take(x, _slice_positions(call, x.shape[axis], first, last, step), axis=axis)
            continue
        start, end = (_bound(call, bound, x.shape[axis], step) for bound in (first, last))
        if step < 0:  # ONNX clamps a start before the first element to it, where Python takes nothing.
            start = dims.maximum(start, -x.shape[axis])
        key[axis] = slice(start, 2**63 if end == _INT32_MAX else end, step)
    return x[tuple(key)]


def _slice_positions(call: OnnxNode, length: Dim, first: Dim | Tensor, last: Dim | Tensor, by: Dim | Tensor) -> Tensor:
    """For a step from data, or for bounds that move with a loop. The length is measured unless it is sure to stay."""
    start, end, step = call.builder.lift([call.builder.constant(0), first, last, by])[1:]
    low, high = call.known.over_iterations(start), call.known.over_iterations(end)
    if isinstance(by, int) and by > 0 and low is not None and high is not None:
        inside = dims.at_most(0, low) and dims.at_most(low, high) and dims.at_most(high, length)
        if inside and (span := call.known.formula(end - start)) is not None:
            return call.builder.arange(dims.maximum(dims.ceil_div(span, by), 0)) * by + start
    back = (step < 0).astype(INT64)
    start, end = (
        ops.minimum(ops.maximum(ops.where(bound < 0, bound + length, bound), least), -back + length)
        for bound, least in ((start, 0), (end, -back))
    )
    count = ops.where(step == 0, -1, ops.maximum(-((start - end) // step), 0))  # A step of 0 fails the run.
    return call.builder.arange(call.known.length(count)) * step + start


def _split(call: OnnxNode) -> list[Tensor]:
    x, count = call[0], len(call.proto.output)
    axis = resolve_axis(call.attr("axis", 0), x.ndim)
    part = dims.ceil_div(x.shape[axis], count)
    sizes = call.dims(1, "split", ()) or [part] * (count - 1) + [x.shape[axis] - part * (count - 1)]
    whole = x.reshape(with_axis(x.shape, axis, sum(sizes, 0)))  # Guards that the parts add up.
    return arrays.split(whole, axis, sizes)


def _nd_indices(call: OnnxNode) -> list[Tensor]:
    """Of GatherND and ScatterND, one for each leading axis."""
    if not isinstance(depth := call[1].shape[-1], int) or depth + max(call.attr("batch_dims", 0), 0) > call[0].ndim:
        raise GraphkilnError(f"the last axis of the indices must have a fixed length that suits {call[0]}, not {depth}")
    picks = [call[1][..., part] for part in range(depth)]
    return [*(positions(picks[0], axis) for axis in range(call.attr("batch_dims", 0))), *picks]


def _scatter(call: OnnxNode, put: Callable[[Tensor, Tensor, str | None], Tensor]) -> Tensor:
    """`put` takes the data, the updates, and how to combine them."""
    if (reduction := call.attr("reduction", "none")) != "mean":
        return put(call[0], call[2], None if reduction == "none" else reduction)
    floats = kind(call[0].dtype) in "fs"
    x = call[0].astype(compute_type(call[0].dtype) if floats or call[0].dtype.itemsize == 8 else INT64)
    total, count = put(x, like(x, call[2]), "add"), put(arrays.full_like(x, 1), like(x, 1), "add")
    return like(call[0], total / count if floats else total // count)


def _scatter_elements(call: OnnxNode) -> Tensor:
    return _scatter(call, lambda x, new, how: arrays.put_along(x, call[1], new, call.attr("axis", 0), how))


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: ops.concat(call.operands, call.attr("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": lambda call: ops.take(call[0], call[1], axis=call.attr("axis", 0)),
    "GatherElements": lambda call: arrays.take_along(call[0], call[1], call.attr("axis", 0)),
    "GatherND": lambda call: ops.take(call[0], *_nd_indices(call)),
    "Identity": lambda call: call.inputs[0],
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda call: _scatter(call, lambda x, new, how: ops.scatter(x, new, *_nd_indices(call), combine=how)),
    "Shape": _shape,
    "Size": lambda call: call.known.tensor(np.array(dims.product(call[0].shape), object)),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda call: call[0].transpose(call.attr("perm", ())),
    "Unsqueeze": _unsqueeze,
}
