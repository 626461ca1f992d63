"""Each op's slice rule: which positions of its operands a window of it reads, and how to compute just that window."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.stateful.nodes import length_value, narrowed, with_length
from graphkiln.compiler.stateful.positions import Positions, ReceptiveField
from graphkiln.compiler.stateful.timeline import ENDLESS, CannotStreamError, Ready
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import POINTWISE, Op

MERGED = "it works along an axis in which time is merged with another"


class Window(NamedTuple):
    start: Dim
    size: Dim


class SliceRule(NamedTuple):
    fields: Sequence[ReceptiveField]
    # It takes the operands, sliced as the fields say; where each of those slices starts; and the window that is wanted.
    build: Callable[[list[Node], list[Dim], Window], Node]
    limits: Sequence[Ready] = ()  # What else the node has to wait for.


class Merge(NamedTuple):
    """An axis into which a reshape has merged time with others, such as a batch, has this many around and within it."""

    outer: Dim = 1
    inner: Dim = 1


class SliceRules:
    """`total` is the signal's length as a run sees it. Without `ends_unseen`, that is right from the start."""

    def __init__(self, positions: Positions, total: Dim, ends_unseen: bool) -> None:
        self.time, self.positions, self.total, self.ends_unseen = positions.time, positions, total, ends_unseen
        self.merges: dict[Node, Merge] = {}
        self._found: dict[tuple[Node, int], SliceRule] = {}
        self._rules: dict[Op, Callable[[Node, int], SliceRule]] = {
            **dict.fromkeys((*POINTWISE, Op.BROADCAST), self._pointwise),
            **dict.fromkeys((Op.SCAN, Op.ARGSORT, Op.SORT, Op.DEQUANTIZE), self._along_another_axis),
            Op.REDUCE: self._reduce,
            Op.IOTA: self._iota,
            Op.PERMUTE: lambda node, axis: _aligned_rule(node, axis, {0: node.attrs["axes"][axis]}),
            Op.RESHAPE: self._reshape,
            Op.SLICE: self._slice,
            Op.WINDOWS: self._windows,
            Op.CONCAT: self._concat,
            Op.GATHER: self._gather,
            Op.MATMUL: self._matmul,
            Op.CONV: self._conv,
            Op.ATTENTION: self._attention,
        }

    def of(self, node: Node, axis: int) -> SliceRule:
        if (node, axis) not in self._found:
            if node.op not in self._rules:
                what = "a branch" if node.op in (Op.WHEN, Op.EITHER) else f"a {node.op.value}"
                raise CannotStreamError(node, f"{what} needs the whole signal")
            rule = self._rules[node.op](node, axis)
            if node.op is not Op.RESHAPE:
                self._inherit_merge(node, rule)
            self._found[node, axis] = rule
        return self._found[node, axis]

    def length(self, node: Node, axis: int) -> Dim:
        """The number of positions, without the axes that are merged with them."""
        return node.shape[axis] // dims.product(self.merges.get(node, ()))

    def _inherit_merge(self, node: Node, rule: SliceRule) -> None:
        merges = {self.merges.get(node.args[field.operand]) for field in rule.fields}
        if not any(merges):
            return
        aligned = all(field == ReceptiveField(field.operand, field.axis) for field in rule.fields)
        if len(merges) > 1 or not aligned or "shape" in node.attrs or len(self.time.axes(node)) > 1:
            raise CannotStreamError(node, MERGED)
        self.merges[node] = merges.pop() or Merge()

    def _settling(self, node: Node, dim: Dim, what: str) -> Dim:
        """An attribute may depend on the length only while the signal is short. This is its value in a run."""
        if self.time.limit(dim) is None:
            raise CannotStreamError(node, f"{what} depends on the length of the whole signal")
        return self.time.at(dim, self.total)

    def _timed(self, node: Node, operands: Sequence[int], from_end: int) -> dict[int, int]:
        """The operands that have time that many axes from their end, and that axis."""
        axes = {number: len(node.args[number].shape) - from_end for number in operands}
        return {number: axis for number, axis in axes.items() if axis in self.time.axes(node.args[number])}

    # The rules

    def _pointwise(self, node: Node, axis: int) -> SliceRule:
        """An operand of one position is repeated. One may be that always, or only in a short signal."""
        operands = self._timed(node, range(len(node.args)), len(node.shape) - axis)
        length, fields, limits = node.shape[axis], [], []
        for number, own in operands.items():
            size = node.args[number].shape[own]
            until = 0 if size == length else self.time.until(lambda a, b: (a == 0) & (b > 0), size - 1, length - 1)
            if until >= ENDLESS and self.time.greatest(size) == 1:
                fields.append(ReceptiveField(number, own, step=0, clipped=True))
            else:
                fields.append(ReceptiveField(number, own, clipped=until > 0))
                limits += [Ready(length, until)] if until else []

        def build(args: list[Node], _: list[Dim], window: Window) -> Node:
            for field in (field for field in fields if field.clipped):
                x = args[field.operand]
                args[field.operand] = Maker(node)(Op.BROADCAST, x, shape=with_length(x.shape, field.axis, window.size))
            return _rebuilt(node, args, axis, window)

        return SliceRule(fields, build, limits)

    def _along_another_axis(self, node: Node, axis: int) -> SliceRule:
        if node.attrs.get("axis") == axis:
            raise CannotStreamError(
                node, "it sorts along time" if node.op in (Op.ARGSORT, Op.SORT) else "it sums over time"
            )
        return _aligned_rule(node, axis, {0: axis})

    def _reduce(self, node: Node, axis: int) -> SliceRule:
        """It may fold an axis that is shorter only in a short signal, as the taps of a wide pool are."""
        rule = _aligned_rule(node, axis, {0: axis})
        lengths = {each: node.args[0].shape[each] for each in node.attrs["axes"]}
        short = {each: n for each, n in lengths.items() if self.time.varies(n) and self.time.limit(n) is not None}
        whole = (ReceptiveField(0, each, step=0, high=n - 1, clipped=True) for each, n in short.items())
        return rule._replace(fields=[*rule.fields, *whole])

    def _iota(self, node: Node, axis: int) -> SliceRule:
        new = Maker(node)
        return SliceRule((), lambda _, __, own: new(Op.ADD, new(Op.IOTA, size=own.size), length_value(own.start)))

    def _reshape(self, node: Node, axis: int) -> SliceRule:
        (x,), axes, new = node.args, self.time.axes(node), Maker(node)
        refusal = CannotStreamError(node, "it moves positions into another axis")
        if len(self.time.axes(x)) != len(axes):
            raise refusal
        source, (outer, inner) = self.time.axes(x)[axes.index(axis)], self.merges.get(x, Merge())
        before, after = dims.product(x.shape[:source]) * outer, dims.product(x.shape[source + 1 :]) * inner
        head, tail = dims.product(node.shape[:axis]), dims.product(node.shape[axis + 1 :])
        if before == head and (ratio := _ratio(tail, after)):
            step, per = ratio.as_integer_ratio()

            def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
                length = window.size if per == 1 else args[0].shape[source] // (outer * inner) * per // step
                whole = new.reshape(args[0], *with_length(node.shape, axis, length))
                return whole if per == 1 else narrowed(whole, axis, window.start - starts[0] * per, window.size)

            if 1 in (step, per):
                return SliceRule([ReceptiveField(0, source, step, per, high=step - 1)], build)
        merge = Merge(before // head, after // tail)
        fits = (merge.outer * head, merge.inner * tail) == (before, after)
        if not fits or len(axes) > 1 or node not in self.positions.data:
            raise refusal
        self.merges[node] = merge

        def merged(args: list[Node], _: list[Dim], window: Window) -> Node:
            return new.reshape(args[0], *with_length(node.shape, axis, window.size * dims.product(merge)))

        return SliceRule([ReceptiveField(0, source)], merged)

    def _slice(self, node: Node, axis: int) -> SliceRule:
        (x,), starts, step = node.args, node.attrs["starts"], node.attrs["steps"][axis]
        if step < 0:
            raise CannotStreamError(node, "it reverses time")
        start = self._settling(node, starts[axis], "where it starts")

        def build(args: list[Node], sliced_at: list[Dim], window: Window) -> Node:
            first = window.start * step + start - sum(sliced_at)
            return _rebuilt(node, args, axis, window, starts=with_length(starts, axis, first))

        if not self.time.varies(x.shape[axis]):
            return SliceRule([], build, [Ready(node.shape[axis], self.time.settles(starts[axis]))])
        return SliceRule([ReceptiveField(0, axis, step, low=starts[axis], high=starts[axis], clipped=step > 1)], build)

    def _windows(self, node: Node, axis: int) -> SliceRule:
        own, stride, dilation = (node.attrs[name] for name in ("axis", "stride", "dilation"))
        if axis not in (own, own + 1):
            return _aligned_rule(node, axis, {0: axis - 1 if axis > own else axis})
        taps = node.shape[own + 1]
        in_a_run = Window(0, self._settling(node, taps, "the size of its windows"))
        if axis == own + 1:
            return SliceRule([], lambda args, _, window: narrowed(_rebuilt(node, args, axis, in_a_run), axis, *window))
        field = ReceptiveField(0, own, stride, high=(taps - 1) * dilation, clipped=True)
        return SliceRule([field], lambda args, _, window: _rebuilt(node, args, axis, window))

    def _concat(self, node: Node, axis: int) -> SliceRule:
        if node.attrs["axis"] != axis:
            return _aligned_rule(node, axis, self._timed(node, range(len(node.args)), len(node.shape) - axis))
        fields, after_signal = [], False
        offset: Dim = 0
        for number, part in enumerate(node.args):
            length = part.shape[axis]
            endless = self.time.greatest(length) is None
            if after_signal and (endless or (part in self.positions.data and self.time.varies(length))):
                raise CannotStreamError(node, "it puts one signal after another")
            if not after_signal:
                self._settling(node, offset, "the padding at its start")
            fields.append(ReceptiveField(number, axis, low=-offset, high=-offset, clipped=True, waits=not after_signal))
            offset, after_signal = offset + length, after_signal or endless

        def build(args: list[Node], _: list[Dim], window: Window) -> Node:
            new = Maker(node)
            joined = new(Op.CONCAT, *args, axis=axis)
            return new.reshape(joined, *with_length(joined.shape, axis, window.size))

        return SliceRule(fields, build)

    def _gather(self, node: Node, axis: int) -> SliceRule:
        data, first, count = node.args[0], node.attrs["axis"], len(node.args) - 1
        end = first + len(node.shape) - len(data.shape) + count  # Of the axes that the indices give.
        if not first <= axis < end:
            return _aligned_rule(node, axis, {0: axis if axis < first else axis - end + first + count})
        indices = self._timed(node, range(1, 1 + count), end - axis)
        into_time = [number for number in indices if self.time.varies(data.shape[first + number - 1])]
        if not into_time:
            return _aligned_rule(node, axis, indices)
        number, picked = into_time[0], first + into_time[0] - 1
        field = self.positions.gathered(node, node.args[number], picked)
        limits = []
        if self.ends_unseen:
            inside = field.covered(data.shape[picked], field.high)
            if not (settled := self.positions.settled(node.args[number], indices[number], inside)):
                raise CannotStreamError(node, "which positions it reads depends on the length of the whole signal")
            limits.append(settled)

        def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
            args[number] = Maker(node)(Op.SUB, args[number], length_value(starts[0]))
            return _rebuilt(node, args, axis, window)

        others = (ReceptiveField(each, own, waits=each != number) for each, own in indices.items())
        return SliceRule([field, *others], build, limits)

    def _matmul(self, node: Node, axis: int) -> SliceRule:
        from_end = len(node.shape) - axis
        return _aligned_rule(node, axis, self._timed(node, {1: [1], 2: [0]}.get(from_end, [0, 1]), from_end))

    def _conv(self, node: Node, axis: int) -> SliceRule:
        if axis == 0:
            return _aligned_rule(node, axis, {0: 0})
        stride, dilation, pad = (node.attrs[name][axis - 1] for name in ("strides", "dilations", "pads"))
        pad_in_a_run, taps = self._settling(node, pad, "the padding at its start"), node.args[1].shape[axis - 1]

        def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
            pads = with_length(node.attrs["pads"], axis - 1, starts[0] + pad_in_a_run - window.start * stride)
            return _rebuilt(node, args, axis, window, pads=pads)

        inside = (taps, stride, pad) == (1, 1, 0) and node.shape[axis] == node.args[0].shape[axis]
        field = ReceptiveField(0, axis, stride, low=-pad, high=(taps - 1) * dilation - pad, clipped=not inside)
        return SliceRule([field], build)

    def _attention(self, node: Node, axis: int) -> SliceRule:
        (scores, values, *limits), from_end = node.args, len(node.shape) - axis
        aligned = self._timed(node, {1: [1], 2: [0]}.get(from_end, [0, 1]), from_end)
        if limits and from_end > 1:
            aligned |= self._timed(node, [*range(2, len(node.args))], from_end - 1)
        if from_end != 2 or not self.time.varies(scores.shape[-1]):
            return _aligned_rule(node, axis, aligned)
        keys, values_axis = self.positions.attended(node), len(values.shape) - 2

        def build(args: list[Node], starts: list[Dim], window: Window) -> Node:
            seen = narrowed(args[1], values_axis, 0, args[0].shape[-1])
            shifted = (Maker(node)(Op.SUB, limit, length_value(starts[0])) for limit in args[2:3])
            return _rebuilt(node, [args[0], seen, *shifted, *args[3:]], axis, window)

        queries = (ReceptiveField(operand, own) for operand, own in aligned.items())
        return SliceRule([keys, replace(keys, operand=1, axis=values_axis), *queries], build)


def _aligned_rule(node: Node, axis: int, operands: dict[int, int]) -> SliceRule:
    """Each position reads its own, on an axis of each of some operands."""
    fields = [ReceptiveField(operand, own) for operand, own in operands.items()]
    return SliceRule(fields, lambda args, _, window: _rebuilt(node, args, axis, window))


def _rebuilt(node: Node, args: Sequence[Node], axis: int, window: Window, **changes: Any) -> Node:
    shape = {"shape": with_length(node.shape, axis, window.size)} if "shape" in node.attrs else {}
    return Maker(node)(node.op, *args, **{**node.attrs, **shape, **changes})


def _ratio(a: Dim, b: Dim) -> Fraction | None:
    """The quotient of two formulas, if it is a number."""
    top, bottom = dims.content(a), dims.content(b)
    return Fraction(top, bottom) if top and bottom and a * bottom == b * top else None
