"""Converters for ATen's views, copies, and ops that join or pad. PyTorch has already worked out their shapes."""

import operator
from collections.abc import Sequence

import torch

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.basic import bitcast
from graphkiln.frontends.ops.windows import unfold
from graphkiln.frontends.slicing import from_end, resolve_axis, resolve_slice, with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter, Number, table, with_an_axis
from graphkiln.frontends.torch.tensors import inverse, is_dense, memory_order
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, INT64, as_dtype
from graphkiln.ir.ops import Op


def viewed(node: torch.fx.Node) -> torch.fx.Node | None:
    """The node whose memory this one shares, if it is a view."""
    maker = node.args[0] if node.target is operator.getitem else node
    return node.args[0] if getattr(maker.target, "is_view", False) else None


def _slice(call: AtenNode, x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim) -> Tensor:
    """The length is PyTorch's, which has no clamp that its guards rule out."""
    axis, step = resolve_axis(axis, x.ndim), fixed("the step", step)
    starts = with_axis((0,) * x.ndim, axis, resolve_slice(x.shape[axis], start, None, step)[0])
    steps = with_axis((1,) * x.ndim, axis, min(step, 1 << 40))
    return call.builder.make(Op.SLICE, x, starts=starts, steps=steps, shape=call.shape)


def fixed(name: str, value: Dim) -> int:
    if not isinstance(value, int):
        raise GraphkilnError(f"{name} must be fixed, not {value}")
    return value


def _concat(call: AtenNode, parts: Sequence[Tensor], axis: int) -> Tensor:
    filled = [call.cast(part) for part in parts if 0 not in part.shape]  # An empty vector joins any rank.
    return ops.concat(filled, axis) if filled else call.full(0)


def _unfold(call: AtenNode, x: Tensor, axis: int, size: Dim, step: Dim) -> Tensor:
    if not x.ndim:
        return x.broadcast_to(call.shape)
    axis = resolve_axis(axis, x.ndim)
    return unfold(x, axis, call.shape[axis], size, fixed("the step", step))


def _pad(mode: str) -> Converter:
    def convert(call: AtenNode, x: Tensor, amounts: Sequence[Dim], value: Number = 0) -> Tensor:
        """PyTorch lists the last axis first. Unlike `ops.pad`, it reflects before it crops."""
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
        if mode != "constant" and any(dims.at_most(amount, -1) for amount in amounts):
            x = ops.pad(x, [(dims.maximum(a, 0), dims.maximum(b, 0)) for a, b in pairs], mode=mode)
            return ops.pad(x, [(dims.minimum(a, 0), dims.minimum(b, 0)) for a, b in pairs])
        return ops.pad(x, pairs, mode=mode, value=call.cast(value))

    return convert


def _select_scatter(call: AtenNode, x: Tensor, source: Tensor, axis: int, index: Dim) -> Tensor:
    start = from_end(index, x.shape[axis])
    return arrays.put_slice(x, axis, slice(start, start + 1), arrays.along(call.cast(source), axis, None))


def _slice_scatter(
    call: AtenNode, x: Tensor, source: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim
) -> Tensor:
    return arrays.put_slice(x, axis, slice(start, stop, fixed("the step", step)), call.cast(source))


def _diagonal_scatter(call: AtenNode, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    size = dims.product(x.shape)
    places = call.builder.arange(size).reshape(x.shape)
    return ops.scatter(x.reshape(size), call.cast(source), arrays.diagonal(places, first, second, offset))


def _strided_places(
    call: AtenNode, base: torch.fx.Node, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> tuple[Tensor, Tensor]:
    """`base` as it lies in PyTorch's memory, and where in that each element of the view is."""
    example, x = base.meta["val"], call.values[base]
    if not is_dense(example):
        raise GraphkilnError("its operand has gaps or repeats in memory; call contiguous() on it first")
    start = call.scalars.dim(call.node.args[0].meta["val"].storage_offset()) if offset is None else offset
    start -= call.scalars.dim(example.storage_offset())
    call.builder.assume(0, "<=", start, "a view that starts inside its operand")
    places = call.builder.literal(start, INT64)
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + call.builder.arange(size) * stride
    return x.transpose(memory_order(example)).reshape(dims.product(x.shape)), places


def _as_strided(call: AtenNode, x: Tensor, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Tensor:
    base = call.node.args[0]
    while (source := viewed(base)) is not None:
        base = source
    return ops.take(*_strided_places(call, base, sizes, strides, offset))


def _as_strided_scatter(
    call: AtenNode, x: Tensor, source: Tensor, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> Tensor:
    memory, places = _strided_places(call, call.node.args[0], sizes, strides, offset)
    order = memory_order(call.node.args[0].meta["val"])
    changed = ops.scatter(memory, call.cast(source), places).reshape([x.shape[axis] for axis in order])
    return changed.transpose(inverse(order))


def _resize(call: AtenNode, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    size = dims.product(x.shape)
    flat = x.transpose(memory_order(call.node.args[0].meta["val"])).reshape(size)
    return ops.pad(flat, [(0, dims.product(sizes) - size)])


def _as_other_type(call: AtenNode, x: Tensor, *_: object) -> Tensor:
    """Where the widths differ, the last axis changes, and the low bits come first."""
    source, target = (as_dtype(f"uint{8 * dtype.itemsize}") for dtype in (x.dtype, call.dtype))
    bits = x.astype(source) if x.dtype == BOOL else bitcast(x, source)
    if source != target:
        narrow, wide = sorted((source, target), key=lambda dtype: dtype.itemsize)
        shifts = call.builder.constant(range(0, 8 * wide.itemsize, 8 * narrow.itemsize), wide)
        if source == wide:
            bits = (bits[..., None] >> shifts).astype(target)
        else:
            bits = (bits.reshape(*call.shape, *shifts.shape).astype(target) << shifts).sum(-1).astype(target)
    return bits.astype(BOOL) if call.dtype == BOOL else bitcast(bits, call.dtype)


# These do the same to each element, wherever it is, so they serve complex tensors one part at a time.
CONVERTERS = table(
    {
        "alias detach clone lift_fresh lift_fresh_copy _to_copy": lambda call, x: x,
        "view _unsafe_view _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims": lambda call, x, *_: x,
        "view.dtype": _as_other_type,
        "expand": lambda call, x, *_: x.broadcast_to(call.shape),
        "copy": lambda call, x, source: call.full(source),
        "permute": lambda call, x, axes: x.transpose(axes),
        "transpose.int": lambda call, x, first, second: with_an_axis(x).swapaxes(first, second),
        "t": lambda call, x: x.transpose(),
        "flip": lambda call, x, axes: arrays.flip(with_an_axis(x), axes),
        "slice.Tensor": _slice,
        "select.int": lambda call, x, axis, index: arrays.along(x, axis, index),
        "split_with_sizes": lambda call, x, sizes, axis: arrays.split(x, axis, sizes),
        "diagonal": lambda call, x, offset, first, second: arrays.diagonal(x, first, second, offset),
        "unfold": _unfold,
        "cat": _concat,
        "repeat": lambda call, x, counts: arrays.tile(x, counts),
        "triu": lambda call, x, diagonal: arrays.triangle(x, diagonal, upper=True),
        "tril": lambda call, x, diagonal: arrays.triangle(x, diagonal, upper=False),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _pad("reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": _pad("edge"),
        "select_scatter": _select_scatter,
        "slice_scatter": _slice_scatter,
        "diagonal_scatter": _diagonal_scatter,
    }
)
BY_PARTS = frozenset(CONVERTERS)
CONVERTERS |= table(
    {
        "constant_pad_nd": _pad("constant"),
        "as_strided": _as_strided,
        "as_strided_scatter": _as_strided_scatter,
        "resize": _resize,
    }
)
