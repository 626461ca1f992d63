"""Rewrites a graph into the form that streams best."""

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from graphkiln.compiler.passes.attention import find_attention
from graphkiln.compiler.passes.convs import fold_explicit_padding
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import Rules, rewrite, rewrite_knowing, scalar, stretched
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.stateful.positions import Positions
from graphkiln.compiler.stateful.streamer import with_dims
from graphkiln.compiler.stateful.timeline import ENDLESS, IrregularLengthError, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dtypes import INT64, kind
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op

_SIMPLE = 64  # The greatest denominator of a fraction that a float is taken to mean.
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

    def rule(node: Node, original: Node) -> Node | None:
        if original in positions.data or not any(map(time.axes, original.args)):
            return None
        return _in_integers(node) if node.op is Op.CAST else _as_constant(original, positions)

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


def _in_integers(cast: Node) -> Node | None:
    """An index that is computed in floats, as PyTorch exports a resize, drifts without bound once they round."""
    (x,) = cast.args
    if cast.dtype != INT64 or kind(x.dtype) != "f":
        return None
    fraction = _as_fraction(x)
    if fraction is None:
        return None
    new, (numerator, denominator) = Maker(cast), fraction
    return new(Op.TRUNC_DIV, numerator, new.constant(denominator, INT64))


def _as_fraction(node: Node) -> tuple[Node, int] | None:
    """Integers and their denominator, for a float that is computed from integers and simple fractions."""
    new, number = Maker(node), scalar(node)

    def times(x: Node, factor: int) -> Node:
        return new(Op.MUL, x, new.constant(factor, INT64))

    if node.op is Op.CAST and node.args[0].dtype == INT64:
        return node.args[0], 1
    if number is not None and abs(number) < 2**24:
        meant = Fraction(number).limit_denominator(_SIMPLE)
        # A product with it must not round to just below a whole number.
        is_close = abs(meant) * (1 - Fraction(1, 2**25)) <= abs(number) <= abs(meant) * (1 + Fraction(1, 2**24))
        return (
            (new.constant(np.full(node.attrs["value"].shape, meant.numerator), INT64), meant.denominator)
            if is_close
            else None
        )
    if node.op not in (Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.FLOOR):
        return None
    match node.op, [_as_fraction(arg) for arg in node.args]:
        case Op.FLOOR, [(a, m)]:
            return new(Op.FLOOR_DIV, a, new.constant(m, INT64)), 1
        case Op.MUL, [(a, m), (b, n)]:
            return (new(Op.MUL, a, b), m * n) if scalar(a) is not None or scalar(b) is not None else None
        case op, [(a, m), (b, n)]:
            common = math.lcm(m, n)
            return new(op, times(a, common // m), times(b, common // n)), common
    return None
