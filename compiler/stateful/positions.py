"""Proves which positions a mask or an index lets a node read, and when a value stops depending on the length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.compiler.passes.magnitudes import magnitude
from graphkiln.compiler.stateful.elements import Case, Elements, Range, ends
from graphkiln.compiler.stateful.timeline import ENDLESS, CannotStreamError, Ready, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import kind
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op

_LARGEST_SCORE = 1e30  # The one thing that is assumed of data: attention's products stay this far from overflow.
_ROUNDING = 1.5  # Room for the error of a product, even in 8 bits.
_NO_WEIGHT = 750  # A score this far below another has a weight of exactly 0, even in float64.
_NOT_CAUSAL = (
    "a query may attend to any later position; it takes a causal mask. One that fills with -inf always serves, but a"
    " finite fill leaves later keys some weight if the scores can be as large, or if an input can mask a whole row"
)


@dataclass(frozen=True)
class ReceptiveField:
    """Position `j` reads an operand's axis from `(j * step + low) // per` to `(j * step + high) // per`."""

    operand: int
    axis: int
    step: int = 1
    per: int = 1
    low: Dim | None = 0  # With None, every position may read from the start.
    high: Dim = 0
    first: int = -1  # The first positions may also read as far as this.
    clipped: bool = False  # The field may reach outside the operand.
    waits: bool = True  # Without this, the rule's other fields and limits ensure that the operand is ready.

    def covered(self, count: Dim, high: Dim) -> Dim:
        """How many positions read only the operand's first `count`."""
        return (count * self.per - 1 - high) // self.step + 1


class Positions:
    def __init__(self, graph: Graph, time: Timeline) -> None:
        self.time = time
        self.data: set[Node] = set()  # The values that depend on more than positions and constants.
        for node in graph.nodes:
            if node.op in (Op.INPUT, Op.STATE, Op.CARRIED, Op.WHEN) or not self.data.isdisjoint(node.args):
                self.data.add(node)
        self._analyses: dict[Shape, tuple[Elements, Shape]] = {}

    def _elements(self, shape: Shape) -> tuple[Elements, Shape]:
        """An analysis, and an index that stands for every element of a shape."""
        if shape not in self._analyses:
            index = tuple(0 if length == 1 else dims.symbol(f"?axis{axis}") for axis, length in enumerate(shape))
            domain = tuple(length - 1 - at for at, length in zip(index, shape, strict=True) if length != 1)
            self._analyses[shape] = Elements(domain, self._range_of_data), index
        return self._analyses[shape]

    def _range_of_data(self, node: Node) -> Range | None:
        if node in self.data and node.op is Op.MATMUL and kind(node.dtype) == "f":
            bound = min(magnitude(node) * _ROUNDING, _LARGEST_SCORE)
            return Range(-bound, bound)
        return None

    def constant(self, node: Node) -> int | None:
        """The one integer that all elements of a value are, however long the signal."""
        elements, index = self._elements(node.shape)
        found = set()
        for conditions, value in elements.cases(node, index):
            if isinstance(value, Range):
                return None
            found |= {elements.greatest(value, conditions), -elements.greatest(-value, conditions)}
        return int(found.pop()) if len(found) == 1 else None

    def settled(self, node: Node, axis: int, count: Dim) -> Ready | None:
        """How many of a value's first `count` positions are as they will be for every longer signal."""
        elements, index = self._elements(node.shape)
        length, behind = self.time.length, count - index[axis]
        warm, lag, lasting = 0, 0.0, []
        for conditions, value in elements.cases(node, index):
            longest = elements.greatest(length, (*conditions, behind - 1))
            if longest >= ENDLESS:
                lasting.append(Case(conditions, value))
            elif longest >= 0:
                warm = max(warm, int(longest) + 1)

        # In a signal that is long enough, any one position is far from the end. Each case is compared with those.
        changing = dims.variables(sum(elements.unknowns, length))
        longer = {variable: dims.symbol(f"{variable}?") for variable in changing}
        far = [case for case in lasting if elements.greatest(behind, case.conditions) >= ENDLESS]
        for far_conditions, far_value in far or lasting:
            later = [dims.substitute(c, longer) for c in (*far_conditions, *elements.domain)]
            for conditions, value in lasting:
                both = (*conditions, *later, dims.substitute(length, longer) - length)
                if isinstance(value, Range) or isinstance(far_value, Range):
                    differences: list[Dim] = [] if len({*ends(value), *ends(far_value)}) == 1 else [1]
                else:
                    change = value - dims.substitute(far_value, longer)
                    differences = [change, -change] if change != 0 else []
                lag = max([lag, *(elements.greatest(behind, (*both, each - 1)) for each in differences)])
        return Ready(count - int(lag), warm) if lag < ENDLESS else None

    def gathered(self, gather: Node, index: Node, axis: int) -> ReceptiveField:
        """Which positions of an axis of the gather's data an index picks."""
        if index in self.data or len(self.time.axes(index)) != 1:
            raise CannotStreamError(gather, "which positions it reads depends on data")
        (own,), length = self.time.axes(index), gather.args[0].shape[axis]
        elements, place = self._elements(index.shape)
        picks = [
            Case((*conditions, length - 1, length - 1 - at), at) for conditions, at in elements.cases(index, place)
        ]
        field = _field(elements, axis, place[own], picks, *self._pace(length, index.shape[own]))
        if field is None or any(elements.greatest(-at, conditions) > 0 for conditions, at in picks):
            raise CannotStreamError(gather, "one of its early positions may read the end of the signal")
        return field

    def attended(self, attention: Node) -> ReceptiveField:
        """Which keys a query may give any weight."""
        scores, _, *limits = attention.args
        elements, index = self._elements(scores.shape)
        (query, key), (queries, keys) = index[-2:], scores.shape[-2:]
        step, per = self._pace(keys, queries)
        width = attention.attrs.get("window", ENDLESS << 4)
        stops = elements.cases(limits[0], index[:-1]) if limits else []
        allowed = [(*conditions, stop - 1 - key, key - stop + width) for conditions, stop in stops] or [()]

        # A finite score has no weight only beside one that is far higher. The query's own key is that witness.
        own = query * step // per
        witnesses = [Case((keys - 1 - own,), own), Case((own - keys,), keys - 1)]
        lowest = math.inf
        for conditions, witness in witnesses:
            for further, score in elements.under(conditions, elements.cases(scores, (*index[:-1], witness))):
                outside = ((*c, beyond) for c, stop in stops for beyond in (witness - stop, stop - width - 1 - witness))
                is_cut_off = any(elements.possible((*further, *each)) for each in outside)
                lowest = min(lowest, -math.inf if is_cut_off else ends(score).low)

        floor = lowest - _NO_WEIGHT - abs(lowest) / 1024
        weighted = (conditions for conditions, score in elements.cases(scores, index) if ends(score).high > floor)
        reads = [Case((*conditions, *limit), key) for conditions in weighted for limit in allowed]
        if field := _field(elements, len(index) - 1, query, [*reads, *witnesses], step, per):
            return field
        raise CannotStreamError(attention, _NOT_CAUSAL)

    def _pace(self, read: Dim, own: Dim) -> tuple[int, int]:
        """How many positions of one length come with how many of another."""
        rates = self.time.rate(read), self.time.rate(own)
        return (rates[0] / rates[1]).as_integer_ratio() if min(rates) > 0 else (1, 1)


def _field(
    elements: Elements, axis: int, position: Dim, reads: Sequence[Case], step: int, per: int
) -> ReceptiveField | None:
    """The narrowest field that holds all that a position reads, unless that may lie any distance ahead."""
    reads = [case for case in reads if elements.possible(case.conditions)]
    leads = [(conditions, at, at * per - position * step) for conditions, at in reads]
    moving = [(c, at, lead) for c, at, lead in leads if elements.greatest(at, c) >= ENDLESS]
    high = max((elements.greatest(lead, c) for c, _, lead in moving or leads), default=0)
    if high >= ENDLESS:
        return None
    first = max([-1, *(elements.greatest(at, (*c, lead - int(high) - 1)) for c, at, lead in leads)])
    back = max((elements.greatest(-lead, c) for c, _, lead in leads), default=0)
    if first >= ENDLESS:
        return None
    return ReceptiveField(0, axis, step, per, -int(back) if back < ENDLESS else None, int(high), int(first), True)
