"""What the profiler says about a step."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from graphkiln.compiler.fusion.lower import KernelCall
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Variable
from graphkiln.ir.dtypes import BOOL, kind
from graphkiln.ir.expr import Apply, Load, Reduce, walk
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import BAND, Attention, Chain, Conv, Kernel, Matmul, key
from graphkiln.ir.ops import ANCHORS, POINTWISE, SORTS, VIEWS, Op
from graphkiln.ir.plan import Description
from graphkiln.ir.plan.backend import Emitted

_OVERHEAD = Op.WHERE, Op.CAST


def describe(call: KernelCall, emitted: Emitted, lengths: Mapping[Variable, Dim]) -> Description:
    group, root, kernel = call.group, call.group.root, call.kernel
    origins = tuple(dict.fromkeys(node.origin for node in group.nodes if node.origin))
    tables = {expr.param for expr in walk(kernel.value) if isinstance(expr, Load) and expr.indirect}
    written = root.args[1].size if root.op is Op.SCATTER else root.size
    nbytes, open_ended = written * root.dtype.itemsize, isinstance(kernel, Attention) and kernel.limit
    for number, arg in enumerate(call.args):  # Of a table, only the rows that are looked up are read.
        read = dims.minimum(arg.size, root.size) if number in tables or open_ended else arg.size
        if isinstance(kernel, Matmul) and kernel.b.indirect and number == kernel.b.param:
            each = dims.product(arg.shape[1:]) if kernel.format else kernel.k.extent * kernel.n.extent
            read = dims.minimum(read, dims.substitute(dims.product(a.extent for a in kernel.axes) * each, lengths))
        nbytes += read * (2 if kernel.params[number].narrow else arg.dtype.itemsize)
    flops = 0 if open_ended else dims.substitute(_flops(kernel), lengths)  # The data decides, unseen by the plan.
    main = group.attention or group.conv or group.matmul or max(reversed(group.nodes), key=_weight)
    gathers = not tables and bool(re.search(r"\b(gather|load_strided)\(", emitted.source.text))
    repeated = group.size > len(group.members) and any(node.op in POINTWISE for node in group.members)
    origin = main.origin or next(iter(origins), "")
    return Description(key(kernel), main.op.value, origins, root.shape, flops, nbytes, origin, gathers, repeated)


def in_source_terms(about: Description, source_ops: Mapping[str, str]) -> Description:
    """A pool is no "div" to whoever wrote it."""
    is_anchor = any(about.op == op.value for op in ANCHORS)
    return about if is_anchor else replace(about, op=source_ops.get(about.origin, about.op))


def _weight(node: Node) -> int:
    """A step is named after its node of the greatest weight."""
    if node.op in (Op.REDUCE, Op.SCAN, *SORTS, Op.SCATTER):
        return 4
    if node.op in POINTWISE and kind(node.dtype) == "f":
        return 3 if POINTWISE[node.op].costly else 2
    return 0 if node.op in VIEWS else 1


def _flops(kernel: Kernel) -> Dim:
    """For an anchor, those of its products, done the plain way. Elsewhere, one for each op on data."""
    points = dims.product(axis.extent for axis in kernel.axes)
    match kernel:
        case Matmul():
            return 2 * points * kernel.m.extent * kernel.n.extent * kernel.k.extent
        case Conv():
            depth = math.prod(kernel.taps) * (1 if kernel.depthwise else kernel.k.extent)
            return 2 * points * dims.product(axis.extent for axis in kernel.positions) * kernel.n.extent * depth
        case Chain():
            return points * sum(
                dims.substitute(_flops(each.kernel), {BAND.rows: each.height}) for each in kernel.stages
            )
        case Attention():
            return 2 * points * kernel.query.extent * kernel.key.extent * (kernel.depth.extent + kernel.channel.extent)
    ops = [
        expr.body if isinstance(expr, Reduce) else expr
        for expr in walk(kernel.value)
        if isinstance(expr, Reduce) or (isinstance(expr, Apply) and expr.op not in _OVERHEAD and expr.dtype != BOOL)
    ]
    along_row = sum(not expr.axes.isdisjoint(kernel.row) for expr in ops)
    return points * (along_row * dims.product(axis.extent for axis in kernel.row) + len(ops) - along_row)
