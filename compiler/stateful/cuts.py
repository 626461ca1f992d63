"""For each op: which positions of its operands a run of its own positions reads, and how to compute just that run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.stateful.nodes import length_value, narrowed, with_length
from graphkiln.compiler.stateful.probes import Band, Probes
from graphkiln.compiler.stateful.timeline import ENDLESS, CannotStreamError, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import POINTWISE, Op


@dataclass(frozen=True)
class Reach:
    """Position `j` reads an operand's axis from `(j * step + low) // per` to `(j * step + high) // per`."""

    operand: int
    axis: int
    step: int = 1
    per: int = 1
    low: Dim = 0
    high: Dim = 0
    first: int = -1  # The first positions may read as far as this.
    clipped: bool = False  # That may lie outside the operand.
    waits: bool = True  # For the operand to be ready. If not, the other reaches see to that.

    @staticmethod
    def of(operand: int, axis: int, band: Band) -> "Reach":
        low = -(ENDLESS << 16) if band.low is None else band.low
        return Reach(operand, axis, band.step, band.per, low, band.high, band.first, clipped=True)


class Window(NamedTuple):
    start: Dim
    size: Dim


class Cut(NamedTuple):
    reaches: Sequence[Reach]
    # It takes the operands, cut as the reaches say; where each of those cuts starts; and the window that is wanted.
    build: Callable[[list[Node], list[Dim], Window], Node]


class Fold(NamedTuple):
    """An axis into which a reshape has merged time with others, such as a batch, has this many around and within it."""

    outer: Dim = 1
    inner: Dim = 1


class Cuts:
    def __init__(self, time: Timeline, probes: Probes) -> None:
        self.time, self.probes = time, probes
        self.folds: dict[Node, Fold] = {}
        self._found: dict[tuple[Node, int], Cut] = {}
        self._rules: dict[Op, Callable[[Node, int], Cut]] = {
            **dict.fromkeys((*POINTWISE, Op.BROADCAST), self._pointwise),
            **dict.fromkeys((Op.REDUCE, Op.SCAN, Op.ARGSORT, Op.DEQUANTIZE), self._along_another_axis),
            Op.IOTA: self._iota,
            Op.PERMUTE: lambda node, axis: _same(node, axis, {0: node.attrs["axes"][axis]}),
            Op.RESHAPE: self._reshape,
            Op.SLICE: self._slice,
            Op.WINDOWS: self._windows,
            Op.CONCAT: self._concat,
            Op.GATHER: self._gather,
            Op.MATMUL: self._matmul,
            Op.CONV: self._conv,
            Op.ATTENTION: self._attention,
        }

    def of(self, node: Node, axis: int) -> Cut:
        if (node, axis) not in self._found:
            if node.op not in self._rules:
                what = "a branch" if node.op in (Op.WHEN, Op.EITHER) else f"a {node.op.value}"
                raise CannotStreamError(node, f"{what} needs the whole signal")
            self._found[node, axis] = cut = self._rules[node.op](node, axis)
            if node.op is not Op.RESHAPE:
                self._inherit_fold(node, cut)
        return self._found[node, axis]

    def length(self, node: Node, axis: int) -> Dim:
        """In positions."""
        return node.shape[axis] // dims.product(self.folds.get(node, ()))

    def _inherit_fold(self, node: Node, cut: Cut) -> None:
        folds = {self.folds.get(node.args[reach.operand], Fold()) for reach in cut.reaches} - {Fold()}
        mixed = any(node.args[reach.operand] not in self.folds for reach in cut.reaches) or len(folds) > 1
        if folds and (mixed or "shape" in node.attrs or any(r != Reach(r.operand, r.axis) for r in cut.reaches)):
            raise CannotStreamError(node, "it works along an axis in which time is merged with another")
        self.folds |= dict.fromkeys([node] * bool(folds), next(iter(folds), Fold()))

    def _settled(self, node: Node, dim: Dim, what: str) -> int:
        if (value := self.time.limit(dim)) is None:
            raise CannotStreamError(node, f"{what} depends on the length of the whole signal")
        return value

    def _aligned(self, node: Node, operands: Sequence[int], from_end: int) -> dict[int, int]:
        """The operands that have time that many axes from their end, and that axis."""
        shapes = ((number, node.args[number].shape) for number in operands)
        return {
            n: len(shape) - from_end
            for n, shape in shapes
            if len(shape) >= from_end and self.time.varies(shape[-from_end])
        }

    # One for each op.

    def _pointwise(self, node: Node, axis: int) -> Cut:
        """An operand of one position, such as the signal's first, is repeated."""
        operands = self._aligned(node, range(len(node.args)), len(node.shape) - axis)
        single = {n for n, own in operands.items() if self.time.limit(node.args[n].shape[own]) == 1}
        if not single or not self.time.rate(node.shape[axis]):
            return _same(node, axis, operands)

        def build(args: list[Node], _: list[Dim], window: Window) -> Node:
            for n in single:
                args[n] = Maker(node)(Op.BROADCAST, args[n], shape=with_length(args[n].shape, operands[n], window.size))
            return _again(node, args, axis, window)

        return Cut([Reach(n, own, int(n not in single), clipped=n in single) for n, own in operands.items()], build)

    def _along_another_axis(self, node: Node, axis: int) -> Cut:
        if node.attrs.get("axis") == axis:
            raise CannotStreamError(node, "it sorts along time")
        return _same(node, axis, {0: axis})

    def _iota(self, node: Node, axis: int) -> Cut:
        new = Maker(node)
        return Cut((), lambda _, __, own: new(Op.ADD, new(Op.IOTA, size=own.size), length_value(own.start)))

    def _reshape(self, node: Node, axis: int) -> Cut:
        (x,), axes, new = node.args, self.time.axes(node), Maker(node)
        refusal = CannotStreamError(node, "it moves positions into another axis")
        if len(own := self.time.axes(x)) != len(axes):
            raise refusal
        source, (outer, inner) = own[axes.index(axis)], self.folds.get(x, Fold())
        before, after = dims.product(x.shape[:source]) * outer, dims.product(x.shape[source + 1 :]) * inner
        head, tail = dims.product(node.shape[:axis]), dims.product(node.shape[axis + 1 :])
        if before == head and (ratio := _ratio(tail, after)):
            step, per = ratio.as_integer_ratio()

            def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
                length = window.size if per == 1 else args[0].shape[source] // (outer * inner) * per // step
                whole = new.reshape(args[0], *with_length(node.shape, axis, length))
                return whole if per == 1 else narrowed(whole, axis, window.start - starts[0] * per, window.size)

            if 1 in (step, per):
                return Cut([Reach(0, source, step, per, high=step - 1)], build)
        fold = Fold(before // head, after // tail)
        if (fold.outer * head, fold.inner * tail) != (before, after) or len(axes) > 1:
            raise refusal
        self.folds[node], count = fold, dims.product(fold)
        return Cut(
            [Reach(0, source)], lambda args, _, w: new.reshape(args[0], *with_length(node.shape, axis, w.size * count))
        )

    def _slice(self, node: Node, axis: int) -> Cut:
        (x,), starts, step = node.args, node.attrs["starts"], node.attrs["steps"][axis]
        if step < 0:
            raise CannotStreamError(node, "it reverses time")
        start = self._settled(node, starts[axis], "where it starts")

        def build(args: list[Node], cut_at: list[Dim], window: Window) -> Node:
            first = window.start * step + start - sum(cut_at)
            return _again(node, args, axis, window, starts=with_length(starts, axis, first))

        reach = Reach(0, axis, step, low=start, high=start, clipped=step > 1)
        return Cut([reach] if self.time.varies(x.shape[axis]) else [], build)

    def _windows(self, node: Node, axis: int) -> Cut:
        own, stride, dilation = (node.attrs[name] for name in ("axis", "stride", "dilation"))
        if axis not in (own, own + 1):
            return _same(node, axis, {0: axis - (axis > own)})
        taps = self._settled(node, node.shape[own + 1], "the size of its windows")
        reach = Reach(0, own, stride, high=(taps - 1) * dilation, clipped=True)
        return Cut([reach], lambda args, _, window: _again(node, args, axis, window))

    def _concat(self, node: Node, axis: int) -> Cut:
        if node.attrs["axis"] != axis:
            return _same(node, axis, self._aligned(node, range(len(node.args)), len(node.shape) - axis))
        reaches, ended = [], False
        offsets = accumulate((part.shape[axis] for part in node.args), initial=0)
        for number, (part, offset) in enumerate(zip(node.args, offsets, strict=False)):
            endless = self.time.rate(part.shape[axis]) > 0
            if ended and (endless or (self.probes.is_data(part) and self.time.varies(part.shape[axis]))):
                raise CannotStreamError(node, "it puts one signal after another")
            if not ended:
                self._settled(node, offset, "the padding at its start")
            reaches.append(Reach(number, axis, low=-offset, high=-offset, clipped=True, waits=not ended))
            ended |= endless

        def build(args: list[Node], _: list[Dim], window: Window) -> Node:
            return Maker(node).reshape(
                Maker(node)(Op.CONCAT, *args, axis=axis), *with_length(node.shape, axis, window.size)
            )

        return Cut(reaches, build)

    def _gather(self, node: Node, axis: int) -> Cut:
        data, first, count = node.args[0], node.attrs["axis"], len(node.args) - 1
        end = first + len(node.shape) - len(data.shape) + count  # Of the axes that the indices give.
        if not first <= axis < end:
            return _same(node, axis, {0: axis if axis < first else axis - end + first + count})
        indices = self._aligned(node, range(1, 1 + count), end - axis)
        timed = [number for number in indices if self.time.varies(data.shape[first + number - 1])]
        if not timed:
            return _same(node, axis, indices)
        number, picked = timed[0], first + timed[0] - 1
        band = self.probes.gathered(node, node.args[number], data.shape[picked])

        def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
            new = Maker(node)
            place = new(Op.SUB, args[number], length_value(starts[0]))
            too_early = new(Op.LT, place, new.constant(0, INT64))  # It must fail the run, not count from the end.
            args[number] = new(Op.WHERE, too_early, new.constant(ENDLESS, INT64), place)
            return _again(node, args, axis, window)

        return Cut([Reach.of(0, picked, band), *(Reach(n, a, waits=n != number) for n, a in indices.items())], build)

    def _matmul(self, node: Node, axis: int) -> Cut:
        from_end = len(node.shape) - axis
        return _same(node, axis, self._aligned(node, {1: [1], 2: [0]}.get(from_end, [0, 1]), from_end))

    def _conv(self, node: Node, axis: int) -> Cut:
        if axis == 0:
            return _same(node, axis, {0: 0})
        stride, dilation, pad = (node.attrs[name][axis - 1] for name in ("strides", "dilations", "pads"))
        pad, taps = self._settled(node, pad, "the padding at its start"), node.args[1].shape[axis - 1]

        def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
            pads = with_length(node.attrs["pads"], axis - 1, starts[0] + pad - window.start * stride)
            return _again(node, args, axis, window, pads=pads)

        inside = (taps, stride, pad) == (1, 1, 0) and node.shape[axis] == node.args[0].shape[axis]
        return Cut([Reach(0, axis, stride, low=-pad, high=(taps - 1) * dilation - pad, clipped=not inside)], build)

    def _attention(self, node: Node, axis: int) -> Cut:
        (scores, values, *limits), from_end = node.args, len(node.shape) - axis
        same = self._aligned(node, [0, 1] if from_end > 2 else [from_end == 1], from_end)
        same |= self._aligned(node, [2] * len(limits) * (from_end > 1), from_end - 1)
        if from_end != 2 or not self.time.varies(scores.shape[-1]):
            return _same(node, axis, same)
        band = self.probes.attended(node)

        def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
            new = Maker(node)
            args[1] = narrowed(args[1], len(values.shape) - 2, 0, args[0].shape[-1])
            return _again(node, [*args[:2], *(new(Op.SUB, x, length_value(starts[0])) for x in args[2:])], axis, window)

        keys = Reach.of(0, len(scores.shape) - 1, band), Reach.of(1, len(values.shape) - 2, band)
        return Cut([*keys, *(Reach(operand, own) for operand, own in same.items())], build)


def _same(node: Node, axis: int, operands: dict[int, int]) -> Cut:
    """Each position reads its own, on an axis of each of some operands."""
    reaches = [Reach(int(operand), own) for operand, own in operands.items()]
    return Cut(reaches, lambda args, _, window: _again(node, args, axis, window))


def _again(node: Node, args: Sequence[Node], axis: int, window: Window, **changes: Any) -> Node:
    shape = {"shape": with_length(node.shape, axis, window.size)} if "shape" in node.attrs else {}
    return Maker(node)(node.op, *args, **{**node.attrs, **shape, **changes})


def _ratio(a: Dim, b: Dim) -> Fraction | None:
    """If it is a number."""
    top, bottom = dims.content(a), dims.content(b)
    return Fraction(top, bottom) if top and bottom and a * bottom == b * top else None
