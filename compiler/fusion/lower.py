"""Turns a group of nodes into a Kernel."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from graphkiln.compiler.fusion.axes import normalise
from graphkiln.compiler.fusion.groups import Fused, Group, Operand, Views
from graphkiln.compiler.fusion.indexing import Index as Position
from graphkiln.compiler.fusion.indexing import Site, flatten, index_of, new_axes, picks, reads, unbroadcast
from graphkiln.compiler.fusion.views import address
from graphkiln.compiler.passes.convs import is_depthwise
from graphkiln.compiler.passes.halves import attention_half, common_half
from graphkiln.compiler.passes.quantized import block_weights
from graphkiln.ir import dims
from graphkiln.ir.decoding import decoded
from graphkiln.ir.dims import Axis, Dim, Shape
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT8, INT64, UINT8
from graphkiln.ir.expr import (
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Product,
    Reduce,
    Reinterpreted,
    bounds_tests,
    const,
    not_negative,
    walk,
)
from graphkiln.ir.graph import Node, make
from graphkiln.ir.kernel import Attention, Conv, Kernel, Loops, MapReduce, Matmul, Param, Scan, Scatter, Sort
from graphkiln.ir.ops import POINTWISE, Op
from graphkiln.ir.plan import Check
from graphkiln.ir.quantized import FORMATS, grid_ranks, has_small_sums, short_sums


@dataclass(frozen=True)
class KernelCall:
    """A kernel, and what one group passes to it."""

    group: Group
    kernel: Kernel
    args: tuple[Node, ...]  # One for each of the kernel's params.
    lengths: Shape  # One for each of the kernel's symbols.
    checks: tuple[Check, ...]
    views: Views  # Of those arguments, or the result, that lie in a concat's buffer.


def lower(fused: Fused, dense: frozenset[Node], narrow: Mapping[Node, str]) -> list[KernelCall]:
    """`dense` and `narrow` have the weights whose params are marked so."""
    return [_Lowering(fused, group, dense, narrow).call() for group in fused.groups]


class _Lowering:
    def __init__(self, fused: Fused, group: Group, dense: frozenset[Node], narrow: Mapping[Node, str]) -> None:
        self.fused, self.operands, self.group = fused, fused.operands, group
        self.dense, self.narrow = dense, narrow
        self.params: dict[tuple[Node, bool], int] = {}
        self.checks: dict[Check, int] = {}
        self.values: dict[tuple[Node, Site], Expr] = {}

    def call(self) -> KernelCall:
        kernel, lengths = normalise(self._kernel())
        args, all_views = tuple(node for node, _ in self.params), self.fused.views
        views = {node: all_views[node] for node in (*args, self.group.root) if node in all_views}
        return KernelCall(self.group, kernel, args, lengths, tuple(self.checks), views)

    # Kernels

    def _kernel(self) -> Kernel:
        if self.group.attention:
            return self._attention()
        return self._matmul() if self.group.matmul else self._conv() if self.group.conv else self._loops()

    def _common(self, axes: tuple[Axis, ...], value: Expr) -> tuple[tuple[Param, ...], tuple[Axis, ...], Dim, Expr]:
        return self._params(), axes, address(self.fused.views, self.group.root, self.group.site.index), value

    def _params(self) -> tuple[Param, ...]:
        return tuple(self._packable(node) if packable else Param(node.dtype) for node, packable in self.params)

    def _packable(self, node: Node) -> Param:
        if node.dtype != INT8:
            return Param(node.dtype, True, dense=node in self.dense, narrow=self.narrow.get(node, ""))
        weights = node.attrs["value"]
        return Param(INT8, True, short_sums(weights), small_sums=bool(self.group.conv) and has_small_sums(weights))

    def _loops(self) -> Loops:
        group, root = self.group, self.group.root
        if group.parts:
            return self._bundle()
        if root.op is Op.SCATTER:
            return self._scatter(root)
        if root.op in (Op.SCAN, Op.ARGSORT, Op.SORT):
            along, term = group.axes[root.attrs["axis"]], self.value(root.args[0], group.site)
            axes = tuple(axis for axis in group.axes if axis is not along)
            if root.op is Op.SCAN:
                return Scan(*self._common(axes, term), along, root.attrs["combine"])
            ranks = root.attrs.get("start", 0), root.shape[root.attrs["axis"]], root.attrs.get("descending", False)
            value = term if root.op is Op.SORT else Index(INT64, dims.of(along))
            return Sort(*self._common(axes, value), along, term, *ranks)
        value = self.value(root, group.site)
        row = group.row if any(isinstance(expr, Reduce) for expr in walk(value)) else ()
        return MapReduce(*self._common(tuple(axis for axis in group.axes if axis not in row), value), row)

    def _bundle(self) -> MapReduce:
        group, parts = self.group, self.group.parts
        value, *also = (self.value(part, group.part_site(part)) for part in parts)
        starts = accumulate((part.size for part in parts[:-1]), initial=0)
        within = (flatten(group.part_site(part).index, part.shape) for part in parts)
        offset, *also_at = (start + at for start, at in zip(starts, within, strict=True))
        axes = tuple(axis for axis in group.axes if axis not in group.row)
        return MapReduce(self._params(), axes, offset, value, group.row, tuple(also), tuple(also_at))

    def _scatter(self, node: Node) -> Scatter:
        site, whole = self.group.site, new_axes("o", node.shape)
        value, *indices = (self.value(*operand) for operand in reads(node, site))
        data = Operand(node, whole, flatten(index_of(whole), node.shape))
        offset, indirect, mask = self._pick(node, data, site, indices)
        row = self.group.axes[picks(node)[2]]
        axes = tuple(axis for axis in self.group.axes if axis not in row)
        return Scatter(self._params(), axes, offset, value, row, indirect, mask, node.attrs.get("combine"))

    def _matmul(self) -> Matmul:
        (*batch, m, n), node, form = self.group.axes, self.group.matmul, ""
        assert node
        prologue = None
        if rows := block_weights(node):
            (blocks,), form, k = rows.args, rows.attrs["format"], Axis("k", rows.shape[-1])
            index = self.group.placed[node][:-2]
            a, matrix = self._operand(node, 0, index, (m, k)), None
            if blocks.op is Op.GATHER:
                matrix = self._picked(blocks, unbroadcast(index, node.shape[:-2], blocks.shape[:-2]))
                blocks = blocks.args[0]
            b = Load(blocks.dtype, self._param(blocks, packable=True), dims.of(n) * blocks.shape[-1], matrix, None)
        elif self.group.sources:
            k = Axis("k", node.args[1].shape[0])
            prologue = self.value(node.args[0], Site(index_of((m, k))))
            a = max((x for x in walk(prologue) if isinstance(x, Load)), key=lambda load: len(load.axes))
            b = self._operand(node, 1, (), (k, n), packable=True)
        else:
            k, a, b = self._factors(m, n, may_pack=True)
        common = self._common(tuple(batch), self.value(self.group.root, self.group.site))
        return Matmul(*common, m, n, k, a, b, form, self._rounding(node), prologue)

    def _conv(self) -> Conv:
        group, node = self.group, self.group.conv
        assert node
        (*positions, groups, n), (*inputs, _, k), (x, weights, *padding) = group.axes, group.sources, node.args
        operands = self.value(x, group.source_site), self._param(weights, packable=weights.op is Op.CONSTANT)
        taps, attrs = (1, *map(dims.fixed, weights.shape[:-2])), node.attrs
        windows = taps, (1, *attrs["strides"]), (1, *attrs["dilations"]), (0, *attrs["pads"])
        fill = self.value(padding[0], Site(())) if padding else None
        common = self._common((groups,), self.value(group.root, group.site))
        loops = tuple(positions), n, tuple(inputs), k
        return Conv(*common, *loops, *operands, *windows, fill, is_depthwise(node), self._rounding(node))

    def _attention(self) -> Attention:
        node, key = self.group.attention, self.group.key
        assert node and key
        *batch, query, channel = self.group.axes
        index = self.group.placed[node]
        depth, q, k = self._factors(query, key, may_pack=False) if self.group.matmul else (Axis("k", 0), None, None)
        v = self._operand(node, 1, index[:-2], (key, channel))
        score = self.value(node.args[0], Site((*index[:-1], *index_of([key]))))
        limit = self.value(node.args[2], Site(index[:-1])) if node.args[2:] else None
        sink = self.value(node.args[3], Site(index[:-1])) if node.args[3:] else None
        window = node.attrs.get("window", 0)
        if limit and window:
            recent = Apply(BOOL, Op.LE, (limit, Index(INT64, dims.of(key) + window)))
            score = Apply(score.dtype, Op.WHERE, (recent, score, const(-math.inf, score.dtype)))
        common = self._common(tuple(batch), self.value(self.group.root, self.group.site))
        loops, zero_rows = (query, key, depth, channel), node.attrs["zero_rows"]
        return Attention(*common, *loops, q, k, v, score, zero_rows, limit, self._rounding(node), window, sink)

    def _rounding(self, anchor: Node) -> str:
        """Rounding the operands to the type that they came from loses nothing, so that goes before any other."""
        half, scores = None, self.group.matmul
        if self.fused.capabilities.multiplies_halves and anchor.op is Op.ATTENTION:
            half = attention_half(self.fused.graph, anchor, (*(scores.args if scores else ()), anchor.args[1]))
        elif self.fused.capabilities.multiplies_halves and not (anchor.op is Op.CONV and is_depthwise(anchor)):
            half = common_half(anchor.args)
        return str(anchor.attrs.get("rounding", "")) if half is None else half.name

    def _factors(self, m: Axis, n: Axis, may_pack: bool) -> tuple[Axis, Load, Load]:
        node = self.group.matmul
        assert node
        batch, weight = self.group.placed[node][:-2], node.args[1]
        k = Axis("k", weight.shape[-2] if "sums" in node.attrs else node.args[0].shape[-1])  # Bytes need it fixed.
        packable = may_pack and weight.op is Op.CONSTANT and len(weight.shape) == 2
        return k, self._operand(node, 0, batch, (m, k)), self._operand(node, 1, batch, (k, n), packable)

    def _operand(
        self, anchor: Node, position: int, batch: Position, matrix: tuple[Axis, Axis], packable: bool = False
    ) -> Load:
        operand = self.operands[anchor, position]
        index = (*unbroadcast(batch, anchor.shape[:-2], anchor.args[position].shape[:-2]), *index_of(matrix))
        param, moved = self._param(operand.base, packable), None
        if pick := operand.pick:
            number = self._picked(pick.gather, tuple(operand.at(index, each) for each in pick.index))
            moved = Apply(INT64, Op.MUL, (number, Index(INT64, pick.stride)))
        return Load(operand.base.dtype, param, operand.at(index), moved, None)

    def _picked(self, gather: Node, index: Position) -> Expr:
        """Which matrix a gather takes. A bad index fails the run, and meanwhile the first is read."""
        data, indices = gather.args
        position = self._checked(gather, self._fetch(indices, Site(index)), data.shape[gather.attrs["axis"]], None)
        return Apply(INT64, Op.MAX, (position, const(0, INT64)))

    def _checked(self, node: Node, index: Expr, length: Dim, mask: Expr | None) -> Expr:
        return Checked(INT64, index, length, self.checks.setdefault(Check(node.label, length), len(self.checks)), mask)

    def _param(self, node: Node, packable: bool = False) -> int:
        return self.params.setdefault((node, packable), len(self.params))

    # Expressions. The recursion is no deeper than a group is large.

    def value(self, node: Node, site: Site) -> Expr:
        if node in self.group.placed:
            site = Site(self.group.placed[node])
        if (node, site) not in self.values:
            find = self._compute if node in self.group.members else self._fetch
            self.values[node, site] = find(node, site)
        return self.values[node, site]

    def _fetch(self, node: Node, site: Site) -> Expr:
        if node.size == 0:
            return const(0, node.dtype)
        if node.op is Op.CONSTANT and node.size == 1:
            return const(node.attrs["value"], node.dtype)
        offset = address(self.fused.views, node, site.index)
        return Load(node.dtype, self._param(node), offset, None, _holds(site.conditions))

    def _compute(self, node: Node, site: Site) -> Expr:
        group = self.group
        if node in (group.attention, group.matmul, group.conv):
            last = group.key if node is group.matmul and group.key else group.axes[-1]
            return Product(node.dtype, (*group.axes[:-1], last))
        if node.op in (Op.CARRIED, Op.FINAL) and "lengths" in node.attrs:  # Its cell's node has the initial shape.
            offset = flatten(site.index, node.shape)
            return Load(node.dtype, self._param(node.args[-1]), offset, None, _holds(site.conditions))
        operands = reads(node, site, group.row)
        args = [self.value(*operand) for operand in operands]
        if node.op in (Op.QUANTIZE, Op.DEQUANTIZE_LINEAR):
            return _affine(node, *args)
        if node.op is Op.BITCAST:
            return Reinterpreted(node.dtype, *args)
        if node.op in POINTWISE:
            return Apply(node.dtype, node.op, tuple(args))
        match node.op:
            case Op.IOTA:
                return Index(INT64, site.index[0])
            case Op.DIM:
                return Index(INT64, node.attrs["size"])
            case Op.REDUCE:
                return Reduce(node.dtype, node.attrs["combine"], args[0], group.row) if group.row else args[0]
            case Op.GATHER:
                operand = self.operands[node, 0]
                return Load(node.dtype, self._param(operand.base), *self._pick(node, operand, site, args))
            case Op.DEQUANTIZE:
                return self._dequantize(node, site)
            case Op.CONCAT | Op.EITHER:
                tests = [_holds(part.conditions[len(site.conditions) :]) for _, part in operands]
                return _one_of(list(zip(tests, args, strict=True))) if args else const(0, node.dtype)
        return args[0]

    def _dequantize(self, node: Node, site: Site) -> Expr:
        form, blocks, mask = FORMATS[node.attrs["format"]], self.operands[node, 0], _holds(site.conditions)

        def byte(position: Dim) -> Expr:
            offset = blocks.at((*site.index[:-1], position))
            return Load(blocks.base.dtype, self._param(blocks.base), offset, None, mask)

        def rank(place: Expr) -> Expr:
            return Load(UINT8, self._param(_grid(form.grid)), 0, place, mask)

        return decoded(form, site.index[-1], byte, rank)

    def _pick(self, node: Node, operand: Operand, site: Site, indices: list[Expr]) -> tuple[Dim, Expr, Expr]:
        """Where a gather or a scatter is in its data: a plain offset, one from the indices, and their validity."""
        picked, mask = picks(node)[2], _holds(site.conditions)
        axes = operand.axes[picked.start : picked.start + len(indices)]
        before, after = site.index[: picked.start], site.index[picked.stop :]
        offset = operand.at((*before, *index_of(axes), *after))
        steps: list[Expr] = []
        valid: list[Expr] = []
        for axis, index in zip(axes, indices, strict=True):
            position = self._checked(node, index, axis.extent, mask)
            stride, offset = dims.linear(offset, axis) or (0, offset)
            steps.append(position if stride == 1 else Apply(INT64, Op.MUL, (position, Index(INT64, stride))))
            valid.append(Apply(BOOL, Op.LE, (const(0, INT64), position)))
        return offset, _fold(Op.ADD, steps), _fold(Op.AND, [*valid, mask] if mask else valid)


def _one_of(parts: list[tuple[Expr | None, Expr]]) -> Expr:
    """The value whose condition holds. Padding needs no test of its own, and that of several axes is one choice."""
    result = default = next((value for _, value in parts if isinstance(value, Const)), parts[-1][1])
    for inside, value in reversed(parts):
        if inside is None:
            return value
        match value:
            case Apply(op=Op.WHERE, args=(within, signal, padding)) if padding is result and bounds_tests(within):
                inside, value = _fold(Op.AND, [inside, within]), signal
        if value is not default:
            result = Apply(value.dtype, Op.WHERE, (inside, value, result))
    return result


@cache
def _grid(name: str) -> Node:
    return make(Op.CONSTANT, value=grid_ranks(name), origin=f"{name} grid")


def _affine(node: Node, x: Expr, scale: Expr, zero: Expr) -> Expr:
    """Quantizing or dequantizing, in plain ops."""

    def apply(op: Op, *args: Expr) -> Expr:
        return Apply(FLOAT32, op, args)

    def shifted(op: Op, value: Expr) -> Expr:
        """Even a constant zero point stays a code that is cast, so that a back end knows its range."""
        return value if zero is const(0, zero.dtype) else apply(op, value, apply(Op.CAST, zero))

    if node.op is Op.DEQUANTIZE_LINEAR:
        return apply(Op.MUL, shifted(Op.SUB, apply(Op.CAST, x)), scale)
    steps = apply(Op.ROUND, x if scale is const(1, FLOAT32) else apply(Op.DIV, x, scale))
    return Apply(node.dtype, Op.CAST, (shifted(Op.ADD, steps),))


def _fold(op: Op, terms: list[Expr]) -> Expr:
    return functools.reduce(lambda a, b: Apply(a.dtype, op, (a, b)), terms)


def _holds(conditions: tuple[Dim, ...]) -> Expr | None:
    return _fold(Op.AND, list(map(not_negative, conditions))) if conditions else None
