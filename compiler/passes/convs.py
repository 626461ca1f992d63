"""Gives a conv network's work the kernels that do it best. The dense convs that remain have constant weights."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import Rules, behind, known, rewrite_knowing, scalar, zero
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes, typical
from graphkiln.ir.dtypes import FLOAT32, Scalar
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import POINTWISE, Op
from graphkiln.ir.plan.backend import PLAIN, Capabilities

_NARROW = 3  # Filters.
_LIGHT_TAPS = 9
_PLANAR_CHANNELS, _PLANAR_TERMS = 8, 100  # The most in each sum of a conv that stays channels-first,
_PLANAR_STRIDE, _PLANAR_DILATION = 8, 32  # and the longest of its steps.
_SHORT_LINE = 6  # Such a line would leave most lanes idle.
_REORDER_COST = 4  # To put an element of the patches in the weights' order takes as long as to move this many weights.
_MAX_DEPTHWISE_STRIDE = 512  # Its kernel stages the input of several outputs at once.
_MAX_DEPTHWISE_TAPS = 512  # A sum of this many products of bytes is exact in float32.

rules = Rules()


def rewrite_convs(graph: Graph, capabilities: Capabilities = PLAIN) -> Graph:
    convs = [node for node in graph.nodes if node.op is Op.CONV]
    followed = set(post_order((conv.args[0] for conv in convs), lambda node: node.args))
    if not convs:
        return graph

    def rule(node: Node, old: Node) -> Node:
        if old in followed or node.op is not Op.CONV:
            return rules(node)
        if capabilities.convolves_planes and suits_planes(node) and _ends_channels_first(graph, old):
            return node
        return rules(_as_stencil(node))

    return rewrite_knowing(graph, rule)


def suits_planes(conv: Node) -> bool:
    """Whether it sums so few channels, of a channels-first input, that two transpositions would take as long."""
    (x, w, *fill), groups = conv.args, conv.attrs["groups"]
    *taps, depth, filters = w.shape
    if conv.dtype != FLOAT32 or fill or len(taps) > 2 or not _has_few_taps(conv) or w.size == 0:
        return False
    if filters == 1 or not (w.op is Op.CONSTANT or is_depthwise(conv)):
        return False
    terms = dims.product(taps) * depth
    shallow = depth == 1 or (dims.at_most(depth, _PLANAR_CHANNELS) and dims.at_most(terms, _PLANAR_TERMS))
    near = max(conv.attrs["strides"]) <= _PLANAR_STRIDE and max(conv.attrs["dilations"]) <= _PLANAR_DILATION
    source = behind(x, lambda each: each.op in POINTWISE and each.args[0].shape == each.shape)
    channels_first = (source.op is Op.PERMUTE and source.attrs["axes"][-1] == 1) or depth * groups == 1
    return shallow and near and channels_first and not dims.at_most(conv.shape[-2], _SHORT_LINE)


def _ends_channels_first(graph: Graph, conv: Node) -> bool:
    """Whether one transposition is the only way out of the pointwise ops that follow it."""
    reached = post_order([conv], lambda node: graph.users[node] if node is conv or node.op in POINTWISE else ())
    exits = [node for node in reached if node is not conv and node.op not in POINTWISE]
    return len(exits) == 1 and to_channels_first(exits[0])


def to_channels_first(node: Node) -> bool:
    last = len(node.shape) - 1
    return node.op is Op.PERMUTE and node.attrs["axes"] == (0, last, *range(1, last))


def _as_stencil(node: Node) -> Node:
    """A light depthwise conv that would be transposed there and back, such as an image filter, goes along its lines."""
    if not is_depthwise(node) or node.dtype != FLOAT32:
        return node
    x, (*taps, _, channels) = node.args[0], node.args[1].shape
    channels_first = x.op is Op.PERMUTE and x.attrs["axes"][-1] == 1
    light = dims.at_most(dims.product(taps), _LIGHT_TAPS) or dims.at_most(channels, _NARROW)
    return _as_reduction(node) if channels_first and light else node


def is_depthwise(conv: Node) -> bool:
    """Whether it has the kernel in which each filter reads a channel of its own."""
    groups = conv.attrs["groups"]
    return conv.args[1].shape[-2:] == (1, groups) and groups > 1 and _has_few_taps(conv)


def _has_few_taps(conv: Node) -> bool:
    """And weights of a kind that the depthwise kernel takes."""
    w, supported = conv.args[1], conv.dtype == FLOAT32 or "sums" in conv.attrs
    supported &= max(conv.attrs["strides"]) <= _MAX_DEPTHWISE_STRIDE
    fixed = w.op is Op.CONSTANT or (w.dtype == FLOAT32 and all(isinstance(length, int) for length in w.shape))
    return fixed and supported and dims.at_most(dims.product(w.shape[:-1]), _MAX_DEPTHWISE_TAPS)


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
def fold_explicit_padding(node: Node) -> Node | None:
    """Models from TensorFlow pad unevenly, and so with an op of their own."""
    (x, *rest), new = node.args, Maker(node)
    (joined,), order = (x.args, x.attrs["axes"]) if x.op is Op.PERMUTE else ((x,), tuple(range(len(x.shape))))
    if joined.op is not Op.CONCAT or not 0 < (axis := order.index(joined.attrs["axis"])) < len(order) - 1:
        return None
    fill = scalar(rest[1]) if rest[1:] else 0
    signals = [place for place, part in enumerate(joined.args) if fill is None or _uniform(part) != fill]
    if len(signals) != 1:
        return None
    pads = list(node.attrs["pads"])
    pads[axis - 1] += sum(part.shape[joined.attrs["axis"]] for part in joined.args[: signals[0]])
    return new(Op.CONV, new.permute(joined.args[signals[0]], *order), *rest, **{**node.attrs, "pads": tuple(pads)})


def _uniform(node: Node) -> Scalar | None:
    """The value of a scalar that is only stretched."""
    return scalar(behind(node, lambda x: x.op in (Op.BROADCAST, Op.RESHAPE, Op.PERMUTE)))


@rules.on(Op.CONV)
def several_filters_on_a_channel_are_depthwise(node: Node) -> Node | None:
    """On as many copies of the input, side by side. A depthwise transposed conv has one for each phase."""
    (x, w, *fill), groups, new = node.args, node.attrs["groups"], Maker(node)
    *taps, depth, filters = w.shape
    each, outer, rank = filters // groups, x.shape[:-1], len(taps)
    if depth != 1 or not (dims.at_most(2, each) and dims.at_most(each, groups) and _has_few_taps(node)):
        return None
    copies = new(Op.BROADCAST, new.reshape(x, *outer, 1, groups), shape=(*outer, each, groups))
    weights = new.reshape(new.permute(new.reshape(w, *taps, groups, each), *range(rank), rank + 1, rank), *w.shape)
    y = new(Op.CONV, new.reshape(copies, *outer, filters), weights, *fill, **{**node.attrs, "groups": filters})
    y = new.permute(new.reshape(y, *node.shape[:-1], each, groups), *range(rank + 1), rank + 2, rank + 1)
    return new.reshape(y, *node.shape)


@rules.on(Op.CONV)
def small_groups_are_depthwise(node: Node) -> Node | None:
    """A few filters would leave most lanes idle. So each gets its group's channels along a new axis, as more taps."""
    (x, w, *fill), groups, new = node.args, node.attrs["groups"], Maker(node)
    *taps, depth, filters = w.shape
    each, (batch, *lengths, _), rank = filters // groups, x.shape, len(taps)
    if groups == 1 or depth not in (2, 3, 4) or each not in (1, 2, 4) or not _has_few_taps(node):
        return None
    split = new.permute(new.reshape(x, batch, *lengths, groups, depth, 1), 0, rank + 2, *range(1, rank + 2), rank + 3)
    copies = new.reshape(new(Op.BROADCAST, split, shape=(*split.shape[:-1], each)), batch, depth, *lengths, filters)
    weights = new.reshape(new.permute(w, rank, *range(rank), rank + 1), depth, *taps, 1, filters)
    attrs = {name: (first, *node.attrs[name]) for name, first in (("strides", 1), ("dilations", 1), ("pads", 0))}
    wider = {**node.attrs, **attrs, "groups": filters, "shape": (batch, 1, *node.shape[1:])}
    return new.reshape(new(Op.CONV, copies, weights, *fill, **wider), *node.shape)


@rules.on(Op.CONV)
def single_channel_groups_are_a_reduction(node: Node) -> Node | None:
    """With one channel in a group there is no product to tile. The lanes go across the groups instead."""
    groups, (depth, filters) = node.attrs["groups"], node.args[1].shape[-2:]
    return None if depth != 1 or groups <= max(filters // groups, 1) or is_depthwise(node) else _as_reduction(node)


def _as_reduction(node: Node) -> Node:
    w, groups = node.args[1], node.attrs["groups"]
    *taps, _, filters = w.shape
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
    if is_depthwise(node) or (w.op is Op.CONSTANT and depth and (dims.product(taps) != 1 or groups > 1)):
        return None
    new, points, count = Maker(node), dims.product(node.shape[:-1]), dims.product(taps)
    sums = {key: node.attrs[key] for key in node.attrs.keys() & {"sums"}}
    if groups == 1:
        patches, rank = _patches(node), len(taps)
        filters_first = w.op is Op.PERMUTE and w.attrs["axes"] == (*range(2, rank + 2), 1, 0)
        if filters_first and _REORDER_COST * typical(points) < typical(filters):  # The weights are then read in place.
            patches = new.permute(new.reshape(patches, points, count, depth), 0, 2, 1)
            w = new.permute(new.reshape(w.args[0], filters, depth * count), 1, 0)
        rows, columns = new.reshape(patches, points, count * depth), new.reshape(w, count * depth, filters)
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
    span = (conv.shape[a + 1] - 1) * stride + (conv.args[1].shape[a] - 1) * dilation + 1
    amounts = dims.maximum(pad, 0), dims.maximum(span - pad - x.shape[axis], 0)
    before, after = ([new(Op.BROADCAST, fill, shape=(*head, n, *tail))] if n != 0 else [] for n in amounts)
    x = new(Op.CONCAT, *before, x, *after, axis=axis)
    if (skipped := dims.maximum(-pad, 0)) == 0:
        return x
    starts = (*[0] * axis, skipped, *[0] * len(tail))
    return new(Op.SLICE, x, starts=starts, steps=(1,) * len(starts), shape=(*head, dims.maximum(span, 0), *tail))


def _windows(conv: Node, x: Node, a: int, axis: int, stride: Dim, dilation: Dim) -> Node:
    shape = (*x.shape[:axis], conv.shape[a + 1], conv.args[1].shape[a], *x.shape[axis + 1 :])
    return Maker(conv)(Op.WINDOWS, x, axis=axis, stride=stride, dilation=dilation, shape=shape)


def _taps_after_positions(conv: Node, x: Node) -> Node:
    last = len(x.shape) - 1
    return Maker(conv).permute(x, 0, *range(1, last, 2), *range(2, last, 2), last)
