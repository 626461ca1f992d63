"""Rewrites a graph into the form that streams best."""

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from graphkiln.compiler.passes.attention import find_attention
from graphkiln.compiler.passes.convs import fold_explicit_padding
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import Rules, rewrite, rewrite_knowing, scalar, stretched
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.stateful.nodes import with_dims
from graphkiln.compiler.stateful.positions import Positions
from graphkiln.compiler.stateful.timeline import ENDLESS, IrregularLengthError, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT64
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import VIEWS, Op

_SIMPLE = 64  # The greatest denominator of a fraction that a float is taken to mean.
# With larger constants, float32 would round while a signal is still short. An index into it is no larger than it is.
_LARGEST_FACTOR, _LARGEST_CONSTANT = 64, 1 << 16
# Whether a guard holds, from its left side less its right, and its left side less 1.
_HOLDS = {
    "==": lambda gap, _: gap == 0,
    "!=": lambda gap, _: gap != 0,
    "<=": lambda gap, _: gap <= 0,
    "->": lambda gap, excess: (gap == 0) | (excess == 0),
}

_rules = Rules()
_rules.on(Op.CONV)(fold_explicit_padding)
_SHORT_ENOUGH = "a stream of at most {1} positions, not {0}"


def prepared(graph: Graph, time: Timeline) -> tuple[Graph, list[Guard]]:
    """The graph in the form that streams best, and the guard on the signal's length, if it has a greatest."""
    stops = {}
    for guard in graph.guards:
        gap = guard.left - guard.right
        if time.varies(gap):
            with suppress(IrregularLengthError):
                stops[time.until(_HOLDS[guard.relation], gap, guard.left - 1)] = guard.origin
    stop, longest = min(stops, default=ENDLESS), []
    if 0 < stop < ENDLESS:
        graph, longest = (
            _without_idle_clamps(graph, time, stop),
            [Guard(time.length, "<=", stop - 1, stops[stop], _SHORT_ENOUGH)],
        )
    positions = Positions(graph, time)
    gathers = (node for node in graph.nodes if node.op is Op.GATHER and time.axes(node.args[0]))
    indices = set(post_order([index for node in gathers for index in node.args[1:]], lambda node: node.args))

    def rule(node: Node, original: Node) -> Node | None:
        if original in positions.data or not any(map(time.axes, original.args)):
            return None
        if node.op is Op.CAST:
            return _in_integers(node, _LARGEST_CONSTANT if original in indices else _LARGEST_FACTOR)
        return _as_constant(original, positions)

    graph = rewrite_knowing(graph, rule)
    return rewrite(find_attention(merge_duplicates(simplify(graph))), _rules), longest


def _without_idle_clamps(graph: Graph, time: Timeline, stop: int) -> Graph:
    """In a model that runs only on lengths below `stop`, a table's slice of `min(t, rows)` is as long as the signal."""

    def plain(dim: Dim) -> Dim:
        return dims.map_atoms(dim, plain_atom) if time.varies(dim) else dim

    def plain_atom(atom: dims.Atom) -> Dim:
        if not isinstance(atom, Call):
            return dims.of(atom)
        args = list(map(plain, atom.args))
        with suppress(IrregularLengthError):
            for arg in args:
                if time.agree(arg, dims.of(atom), stop):
                    return arg
        return dims.FUNCTIONS[atom.function](*args)

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        is_kept = node.op is Op.INPUT or not (node.args or node.symbolic)
        new[node] = (
            node
            if is_kept
            else make(node.op, *map(new.__getitem__, node.args), origin=node.origin, **with_dims(node, plain))
        )
    parts = {part: getattr(graph, part) for part in ("outputs", "updates", "names", "lengths")}
    changed = {part: {key: new[x] for key, x in nodes.items() if x in new} for part, nodes in parts.items()}
    return replace(graph, assumed=graph.guards, **changed)  # type: ignore[arg-type]


def _as_constant(node: Node, positions: Positions) -> Node | None:
    """A pick or a running sum of positions may be one number, however long the signal.

    transformers, for one, looks for where its positions start again, to mask sequences that are packed together.
    """
    if node.op is Op.SCAN:
        value = 0 if positions.constant(node.args[0]) == 0 else None
    else:
        value = positions.constant(node) if node.op is Op.SLICE and node.size == 1 else None
    return None if value is None else stretched(Maker(node).constant(value, node.dtype), node)


def _in_integers(cast: Node, largest_factor: int) -> Node | None:
    """An index that is computed in floats, as PyTorch exports a resize, drifts without bound once they round."""
    (x,) = cast.args
    ratio = _as_ratio(x, largest_factor) if cast.dtype == INT64 else None
    if ratio is None:
        return None
    new = Maker(cast)
    return new(Op.TRUNC_DIV, ratio.numerator, new.constant(ratio.denominator, INT64))


class _Ratio(NamedTuple):
    """What a float means. Its whole part is the same, until there are too many positions for float32."""

    numerator: Node
    denominator: int
    number: Fraction | None = None  # If it is a constant.
    signed: bool = False  # Whether it may be negative.
    rounded: bool = False  # The float may then be a little too high, but is never just below a whole number.


def _as_ratio(node: Node, largest_factor: int) -> _Ratio | None:
    """Only one fraction may be inexact, and only as a factor. The errors of two could add up to a lower whole part."""
    new = Maker(node)

    def times(x: Node, factor: int) -> Node:
        return new(Op.MUL, x, new.constant(factor, INT64))

    if node.dtype not in (FLOAT32, FLOAT64):
        return None
    if node.op is Op.CAST and node.args[0].dtype == INT64:
        return _Ratio(node.args[0], 1, signed=not _is_count(node.args[0]))
    if (number := scalar(node)) is not None:
        return _of_constant(node, number)
    if node.op is Op.DIV and all(map(scalar, node.args)):
        return _of_constant(node, np.divide(*(arg.attrs["value"] for arg in node.args)).item())
    if node.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.FLOOR):
        return None
    ratios = list(filter(None, (_as_ratio(arg, largest_factor) for arg in node.args)))
    if len(ratios) < len(node.args):
        return None
    if node.op is Op.FLOOR:
        (a,) = ratios
        return _Ratio(new(Op.FLOOR_DIV, a.numerator, new.constant(a.denominator, INT64)), 1, signed=a.signed)

    a, b = ratios
    rounded, signed = a.rounded or b.rounded, a.signed or b.signed
    if node.op is Op.DIV:  # A quotient that is whole is exact.
        if rounded or b.number is None or b.number * largest_factor < 1:
            return None
        is_inexact = b.number.numerator.bit_count() > 1
        return _Ratio(times(a.numerator, b.denominator), a.denominator * b.number.numerator, None, signed, is_inexact)
    if node.op is Op.MUL:
        x, factor = (b, a) if b.number is None else (a, b)
        if factor.number is None or abs(factor.number) > largest_factor or x.rounded or (rounded and signed):
            return None
        return _Ratio(new(Op.MUL, a.numerator, b.numerator), a.denominator * b.denominator, None, signed, rounded)
    is_inexact_term = any(each.rounded and each.number is not None for each in ratios)
    if is_inexact_term or (b.rounded and (a.rounded or node.op is Op.SUB)):
        return None
    common = math.lcm(a.denominator, b.denominator)
    numerator = new(node.op, times(a.numerator, common // a.denominator), times(b.numerator, common // b.denominator))
    signed = {Op.SUB: True, Op.MAX: a.signed and b.signed}.get(node.op, signed)
    return _Ratio(numerator, common, None, signed, rounded)


def _of_constant(node: Node, number: float) -> _Ratio | None:
    """A product with it must not round to just below a whole number."""
    if not abs(number) <= _LARGEST_CONSTANT:
        return None
    meant, epsilon = Fraction(number).limit_denominator(_SIMPLE), Fraction(float(np.finfo(node.dtype).eps))
    if not abs(meant) * (1 - epsilon / 4) <= abs(number) <= abs(meant) * (1 + epsilon / 2):
        return None
    numerator = Maker(node).constant(np.full([1] * len(node.shape), meant.numerator), INT64)
    return _Ratio(numerator, meant.denominator, meant, meant < 0, meant != number)


def _is_count(node: Node) -> bool:
    """Whether it plainly holds no negative integer."""
    if node.op in VIEWS or node.op in (Op.ADD, Op.MUL):
        return all(map(_is_count, node.args))
    return node.op is Op.IOTA or (node.op is Op.CONSTANT and bool((node.attrs["value"] >= 0).all()))
