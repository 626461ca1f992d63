"""Gives a conv network's work the kernels that do it best. The convs that remain have constant weights, to pack."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import Rules, known, reshaped, rewrite, zero
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import Op

_NARROW = 3  # Filters.
_MAX_DEPTHWISE_TAPS = 512  # A sum of this many products of bytes is exact in float32.
_LONG_COLUMN, _BANDS = 2048, 32

rules = Rules()


def rewrite_convs(graph: Graph) -> Graph:
    return rewrite(graph, rules) if any(node.op is Op.CONV for node in graph.nodes) else graph


def is_depthwise(conv: Node) -> bool:
    """Whether it has the kernel in which each filter reads a channel of its own."""
    w, groups = conv.args[1], conv.attrs["groups"]
    short = dims.at_most(dims.product(w.shape[:-2]), _MAX_DEPTHWISE_TAPS)
    supported = conv.dtype == FLOAT32 or "sums" in conv.attrs
    return w.op is Op.CONSTANT and w.shape[-2:] == (1, groups) and groups > 1 and short and supported


@rules.on(Op.CONV)
def decode_weights_ahead(node: Node) -> Node | None:
    """A conv of floats packs its weights. Left as codes, they would need the patches written out, which are larger."""
    x, w = node.args[:2]
    arrays = [value for arg in w.args if (value := known(arg)) is not None] if w.op is Op.DEQUANTIZE_LINEAR else ()
    if not arrays or len(arrays) < len(w.args) or (dims.product(w.shape[:-2]) == 1 and node.attrs["groups"] == 1):
        return None
    new = Maker(node)
    return new(Op.CONV, x, new.constant(evaluate(w, arrays, Sizes({}))), **node.attrs)


@rules.on(Op.CONV)
def single_channel_groups_are_a_reduction(node: Node) -> Node | None:
    """With one channel in a group there is no product to tile. The lanes go across the groups instead."""
    w, groups = node.args[1], node.attrs["groups"]
    *taps, depth, filters = w.shape
    if depth != 1 or groups <= max(filters // groups, 1) or is_depthwise(node):
        return None
    new, rank, each = Maker(node), len(taps), filters // groups
    weights = new.permute(
        new.reshape(new(Op.CAST, w, dtype=node.dtype), *taps, groups, each), *range(rank), rank + 1, rank
    )
    patches = new(Op.CAST, _patches(node), dtype=node.dtype)
    terms = new(Op.MUL, new.reshape(patches, *patches.shape[:-1], 1, groups), weights)
    total = new(Op.REDUCE, terms, combine=Op.ADD, axes=tuple(range(rank + 1, 2 * rank + 1)))
    total = new.permute(new.reshape(total, *node.shape[:-1], each, groups), *range(rank + 1), rank + 2, rank + 1)
    return new.reshape(total, *node.shape)


@rules.on(Op.CONV)
def conv_is_a_matmul(node: Node) -> Node | None:
    """With one tap, it is one already. With weights that cannot be packed ahead, the patches are written out."""
    w, groups = node.args[1], node.attrs["groups"]
    *taps, depth, filters = w.shape
    if w.op is Op.CONSTANT and depth and (dims.product(taps) != 1 or groups > 1):
        return None
    new, points, count = Maker(node), dims.product(node.shape[:-1]), dims.product(taps)
    sums = {key: node.attrs[key] for key in node.attrs.keys() & {"sums"}}
    if groups == 1:
        rows, columns = new.reshape(_patches(node), points, count * depth), new.reshape(w, count * depth, filters)
        return new.reshape(new(Op.MATMUL, rows, columns, **sums), *node.shape)
    rows = new.permute(new.reshape(_patches(node), points, count, groups, depth), 2, 0, 1, 3)
    columns = new.permute(new.reshape(w, count * depth, groups, filters // groups), 1, 0, 2)
    product = new(Op.MATMUL, new.reshape(rows, groups, points, count * depth), columns, **sums)
    return new.reshape(new.permute(product, 1, 0, 2), *node.shape)


@rules.on(Op.CONV)
def narrow_conv_multiplies_first(node: Node) -> Node | None:
    """A few filters would leave most lanes idle. So the taps fill them, and the products are then summed diagonally."""
    (x, w, *_), new, rank = node.args, Maker(node), len(node.shape) - 2
    *taps, depth, filters = w.shape
    strides, dilations = node.attrs["strides"], node.attrs["dilations"]
    if node.attrs["groups"] > 1 or max(strides) > 1 or not dims.at_most(filters, dims.minimum(_NARROW, depth // 16)):
        return None
    if "sums" in node.attrs:
        return None
    columns = new.reshape(new.permute(w, rank, *range(rank), rank + 1), depth, dims.product(taps) * filters)
    products = new.reshape(new(Op.MATMUL, x, columns), *x.shape[:-1], *taps, filters)
    y = new.permute(products, 0, *(axis for a in range(rank) for axis in (1 + a, 1 + rank + a)), 2 * rank + 1)
    for a in range(rank):  # The axis and its taps become one, in which a step of 1 more also moves on a tap.
        y = _padded(node, y, a, axis=2 * a + 1)
        y = new.reshape(y, *y.shape[: 2 * a + 1], y.shape[2 * a + 1] * taps[a], *y.shape[2 * a + 3 :])
        y = _windows(node, y, a, 2 * a + 1, taps[a], dilations[a] * taps[a] + 1)
    total = new(Op.REDUCE, _taps_after_positions(node, y), combine=Op.ADD, axes=tuple(range(rank + 1, 2 * rank + 1)))
    return new.reshape(total, *node.shape)


@rules.on(Op.REDUCE)
def sum_columns_in_bands(node: Node) -> Node | None:
    """A norm over the positions of a channels-last tensor has few results. Bands of rows make more tasks."""
    (x,), axes, origin = node.args, node.attrs["axes"], node.origin
    first = next((axis for axis in axes if x.shape[axis] != 1), 0)
    end = next((axis for axis in range(first, len(x.shape)) if axis not in axes and x.shape[axis] != 1), first)
    outer, rows, columns = x.shape[:first], dims.product(x.shape[first:end]), dims.product(x.shape[end:])
    few = isinstance(columns, int) and 16 <= columns <= _LONG_COLUMN
    if node.attrs["combine"] is not Op.ADD or not few or dims.at_most(rows, _LONG_COLUMN):
        return None
    height = dims.ceil_div(rows, _BANDS)
    filler = make(Op.BROADCAST, zero(x.dtype), shape=(*outer, height * _BANDS - rows, columns), origin=origin)
    whole = make(Op.CONCAT, reshaped(x, (*outer, rows, columns), origin), filler, axis=first, origin=origin)
    bands = reshaped(whole, (*outer, _BANDS, height, columns), origin)
    sums = make(Op.REDUCE, bands, combine=Op.ADD, axes=(first + 1,), origin=origin)
    sums = reshaped(sums, (*outer, _BANDS, *[1] * (end - first - 1), *x.shape[end:]), origin)
    return make(Op.REDUCE, sums, combine=Op.ADD, axes=axes, origin=origin)


def window_sums(conv: Node) -> Node:
    """The sum of each channel over each window, as [batch, *positions, channels]. The weights only give the taps."""
    new, rank, patches = Maker(conv), len(conv.shape) - 2, _patches(conv)
    total = new(Op.REDUCE, patches, combine=Op.ADD, axes=tuple(range(rank + 1, 2 * rank + 1)))
    return new.reshape(total, *conv.shape[:-1], patches.shape[-1])


def _patches(conv: Node) -> Node:
    """What a conv reads, as [batch, *positions, *taps, channels]."""
    (x, w, *_), new, rank = conv.args, Maker(conv), len(conv.shape) - 2
    for a in reversed(range(rank)):
        x = _windows(conv, _padded(conv, x, a, a + 1), a, a + 1, conv.attrs["strides"][a], conv.attrs["dilations"][a])
    patches = _taps_after_positions(conv, x)
    return new.reshape(patches, *patches.shape[:-1], w.shape[-2] * conv.attrs["groups"])


def _padded(conv: Node, x: Node, a: int, axis: int) -> Node:
    """Pads `axis`, the conv's spatial axis `a`, so that the first tap reads its start and none is outside."""
    new, fill = Maker(conv), conv.args[2] if conv.args[2:] else zero(x.dtype)
    stride, dilation, pad = (conv.attrs[name][a] for name in ("strides", "dilations", "pads"))
    head, tail = x.shape[:axis], x.shape[axis + 1 :]
    reach = (conv.shape[a + 1] - 1) * stride + (conv.args[1].shape[a] - 1) * dilation + 1
    amounts = dims.maximum(pad, 0), dims.maximum(reach - pad - x.shape[axis], 0)
    before, after = ([new(Op.BROADCAST, fill, shape=(*head, n, *tail))] * (n != 0) for n in amounts)
    x = new(Op.CONCAT, *before, x, *after, axis=axis)
    if (skipped := dims.maximum(-pad, 0)) == 0:
        return x
    starts = (*[0] * axis, skipped, *[0] * len(tail))
    return new(Op.SLICE, x, starts=starts, steps=(1,) * len(starts), shape=(*head, dims.maximum(reach, 0), *tail))


def _windows(conv: Node, x: Node, a: int, axis: int, stride: Dim, dilation: Dim) -> Node:
    shape = (*x.shape[:axis], conv.shape[a + 1], conv.args[1].shape[a], *x.shape[axis + 1 :])
    return Maker(conv)(Op.WINDOWS, x, axis=axis, stride=stride, dilation=dilation, shape=shape)


def _taps_after_positions(conv: Node, x: Node) -> Node:
    last = len(x.shape) - 1
    return Maker(conv).permute(x, 0, *range(1, last, 2), *range(2, last, 2), last)
