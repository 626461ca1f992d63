"""Chains: a depthwise conv and the products on either side of it become one kernel, which goes by bands of rows.

A chain has no loops of its own. Each stage is the kernel that it would be anyway, with the band as run-time lengths.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from graphkiln.compiler.fusion.groups import Fused
from graphkiln.compiler.fusion.indexing import flatten, index_of
from graphkiln.compiler.fusion.lower import KernelCall
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Shape, Variable
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Load, Product, walk
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import BAND, Chain, Conv, K, Matmul, Param, Stage, anchor_operands, substitute, symbols

# Of one image's value between two stages. A smaller one gains little, and has too few rows to share among many threads.
_LEAST_BYTES = 384 << 10
_LONGEST_ROW = 128 << 10  # Bytes. A few rows have to stay in the second-level cache,
_MOST_WEIGHTS = 128 << 10  # and so have a stage's weights.
_STEM_CHANNELS = 4


def form_chains(fused: Fused, calls: list[KernelCall], stored: Mapping[str, bool]) -> tuple[Fused, list[KernelCall]]:
    """`stored` keeps values in memory, by their origins."""
    readers = Counter(arg for call in calls for arg in call.args)
    private = {node for node, count in readers.items() if count == 1} - {*fused.results, *fused.views}
    links = {at: pair for at, pair in enumerate(pairwise(calls)) if _may_link(fused, private, *pair)}
    weighed = {writer.group.root: stored.get(writer.group.root.origin, False) for writer, _ in links.values()}
    linked: set[int] = set()
    for at in sorted(links, key=lambda at: -_image_bytes(*links[at])):
        # A product between two depthwise convs goes with one of them, so that a chain has one halo.
        other = at - 1 if _is_pivot(calls[at + 1]) else at + 1
        if other not in linked and not weighed[calls[at].group.root]:
            linked.add(at)
    runs: list[list[KernelCall]] = []
    for at, call in enumerate(calls):
        if at - 1 in linked:
            runs[-1].append(call)
        else:
            runs.append([call])
    chained = [_chain(run) if len(run) > 1 else run[0] for run in runs]
    weighed = {node: is_stored for node, is_stored in weighed.items() if node.origin}
    return replace(fused, groups=[call.group for call in chained], weighed=fused.weighed | weighed), chained


# What may be linked


def _is_pivot(call: KernelCall) -> bool:
    return isinstance(call.kernel, Conv) and call.kernel.depthwise


def _may_link(fused: Fused, private: set[Node], writer: KernelCall, reader: KernelCall) -> bool:
    graph, middle, root = fused.graph, writer.group.root, reader.group.root
    if _is_pivot(writer) == _is_pivot(reader) or middle not in private or middle not in reader.args:
        return False
    if middle.dtype != FLOAT32 or not graph.run_together(middle, root):  # Convs of bytes are not bound by memory.
        return False
    shape = _shape_between(writer, reader)
    if len(shape) < 4 or not all(isinstance(length, int) and length for length in shape[1:]):
        return False
    image = _image_bytes(writer, reader)
    if image < _LEAST_BYTES or image // dims.fixed(shape[1]) > _LONGEST_ROW:
        return False
    if isinstance(reader.kernel, Conv) and not _is_pivot(reader):
        return False
    return all(_goes_by_bands(call, shape) for call in (writer, reader)) and _meet_in_order(writer, reader, shape)


def _shape_between(writer: KernelCall, reader: KernelCall) -> Shape:
    """As the depthwise conv sees it."""
    pivot = writer.group.conv if _is_pivot(writer) else reader.group.conv
    assert pivot
    return pivot.shape if _is_pivot(writer) else pivot.args[0].shape


def _image_bytes(writer: KernelCall, reader: KernelCall) -> int:
    return dims.fixed(dims.product(_shape_between(writer, reader)[1:])) * writer.group.root.dtype.itemsize


def _goes_by_bands(call: KernelCall, shape: Shape) -> bool:
    kernel = call.kernel
    if not isinstance(kernel, Matmul | Conv) or kernel.axes or call.checks:
        return False
    weights = kernel.b.param if isinstance(kernel, Matmul) else kernel.weights
    nbytes = call.args[weights].size * call.args[weights].dtype.itemsize
    if not kernel.params[weights].packable or not dims.at_most(nbytes, _MOST_WEIGHTS):
        return False
    if isinstance(kernel, Matmul):
        if kernel.format or kernel.a.indirect or _in_model(call, kernel.m.extent) != dims.product(shape[:-1]):
            return False
    elif not _has_plain_rows(kernel, len(shape)):
        return False
    return set(symbols(_banded(kernel, shape, is_first=True))) <= set(BAND)


def _has_plain_rows(conv: Conv, rank: int) -> bool:
    """Whether it is depthwise or a stem, and each row of its result reads some of the input."""
    if len(conv.positions) != rank - 1 or not (conv.depthwise or dims.at_most(conv.k.extent, _STEM_CHANNELS)):
        return False
    pad, last = conv.pads[1], (conv.positions[1].extent - 1) * conv.strides[1]
    return isinstance(pad, int) and 0 <= pad < _span(conv) and dims.at_most(last - pad + 1, conv.inputs[1].extent)


def _meet_in_order(writer: KernelCall, reader: KernelCall, shape: Shape) -> bool:
    """Whether both see the value between them as that shape in C order, and the reader only as its operand."""
    before, after, middle = writer.kernel, reader.kernel, reader.args.index(writer.group.root)
    assert isinstance(before, Matmul | Conv) and isinstance(after, Matmul | Conv)
    written = (before.m, before.n) if isinstance(before, Matmul) else (*before.positions, before.n)
    read = (after.m, after.k) if isinstance(after, Matmul) else (*after.inputs, after.k)
    operand, *others = anchor_operands(after)
    for call, axes in (writer, written), (reader, read):
        lengths = tuple(_in_model(call, axis.extent) for axis in axes)
        if lengths not in (shape, (dims.product(shape[:-1]), shape[-1])):
            return False
    if any(isinstance(expr, Load) and expr.param == middle for expr in walk(after.value, *others)):
        return False
    loads = [expr for expr in walk(operand) if isinstance(expr, Load) and expr.param == middle]
    return before.offset == _dense(written) and all(x.offset == _dense(read) and not x.indirect for x in loads)


def _dense(axes: Sequence[Axis]) -> Dim:
    return flatten(index_of(axes), tuple(axis.extent for axis in axes))


def _in_model(call: KernelCall, dim: Dim) -> Dim:
    return dims.substitute(dim, dict(zip(symbols(call.kernel), call.lengths, strict=True)))


def _span(conv: Conv) -> int:
    return (conv.taps[1] - 1) * conv.dilations[1] + 1


# The chain's kernel


def _chain(calls: Sequence[KernelCall]) -> KernelCall:
    between = [_shape_between(*pair) for pair in pairwise(calls)]
    params: dict[tuple[Node, Param, int], int] = {}
    stages, previous = [], None
    for number, (call, shape) in enumerate(zip(calls, [*between, between[-1]], strict=True)):
        kernel, root = call.kernel, call.group.root
        assert isinstance(kernel, Matmul | Conv)
        args = tuple(
            None if arg is previous else params.setdefault((arg, param, number if param.packable else 0), len(params))
            for arg, param in zip(call.args, kernel.params, strict=True)
        )
        banded, previous = _banded(kernel, shape, is_first=number == 0), root
        if isinstance(kernel, Matmul):
            stages.append(
                Stage(banded, args, dims.fixed(shape[1]), dims.fixed(dims.product(shape[2:-1]) * kernel.n.extent))
            )
        else:
            _, height, *rest = (axis.extent for axis in (*kernel.positions, kernel.n))
            window = kernel.strides[1], dims.fixed(kernel.pads[1]), _span(kernel)
            stages.append(Stage(banded, args, dims.fixed(height), dims.fixed(dims.product(rest)), *window))
    batch, last = between[0][0], calls[-1].group
    images, lengths = (
        (Axis("image", batch), ()) if isinstance(batch, int) else (Axis("image", dims.symbol("n0")), (batch,))
    )
    chain = Chain(tuple(param for _, param, _ in params), (images,), 0, Product(last.root.dtype, ()), tuple(stages))
    members = set().union(*(call.group.members for call in calls))
    pivot = next(call.group.conv for call in calls if _is_pivot(call))
    group = replace(last, matmul=None, conv=pivot, members=members, size=sum(call.group.size for call in calls))
    views = {node: view for call in calls for node, view in call.views.items()}
    return KernelCall(group, chain, tuple(node for node, _, _ in params), lengths, (), views)


def _banded(kernel: Matmul | Conv, shape: Shape, is_first: bool) -> Matmul | Conv:
    """The kernel on one band of one image, at the addresses that it has in the whole. `shape` has a product's rows."""
    image, top, rows, first, held = map(dims.of, BAND)
    if isinstance(kernel, Matmul):
        width = dims.product(shape[2:-1])
        return _moved(kernel, {kernel.m: ((image * shape[1] + top) * width, rows * width)})
    moves: dict[Axis, tuple[Dim, Dim]] = dict.fromkeys((kernel.positions[0], kernel.inputs[0]), (image, 1))
    moves[kernel.positions[1]] = top, rows
    pad = kernel.pads[1] - top * kernel.strides[1]
    if not is_first:  # Only some rows of its input exist.
        moves[kernel.inputs[1]], pad = (first, held), pad + first
    return replace(_moved(kernel, moves), pads=(0, pad, *kernel.pads[2:]))


def _moved(kernel: K, moves: Mapping[Axis, tuple[Dim, Dim]]) -> K:
    """Gives each of some axes a start and an extent."""
    loops = {axis: (Axis(axis.name, extent),) for axis, (_, extent) in moves.items()}
    values: dict[Variable, Dim] = {axis: start + index_of(loops[axis])[0] for axis, (start, _) in moves.items()}
    return substitute(kernel, values, loops)
