"""A close bound on the product of queries and keys, which shows that a mask of only -10,000 hides a key.

A norm's result lies in a ball, and a linear layer maps that to an ellipsoid. A product is at most that of two radii.
"""

import math
from typing import NamedTuple

import numpy as np

from graphkiln.compiler.demand.layouts import Factor, operand_layouts
from graphkiln.compiler.demand.picking import DEEPEST
from graphkiln.compiler.passes.magnitudes import magnitude, normalised_count
from graphkiln.ir.dtypes import FLOAT32, Array
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import VIEWS, Op

_MOVES = VIEWS | {Op.GATHER}
_ROUNDING = 1.01


class _Ellipsoid(NamedTuple):
    """It holds every row of a value: `centre + z @ axes`, for all `z` of at most unit length."""

    axes: Array
    centre: Array


def score_bound(x: Node) -> float:
    if x.op is not Op.MATMUL or x.dtype != FLOAT32 or not isinstance(depth := x.args[0].shape[-1], int):
        return magnitude(x)
    queries, keys = x.args
    radii = _radius(queries, len(queries.shape) - 1, depth), _radius(keys, len(keys.shape) - 2, depth)
    return _ROUNDING * math.prod(radii)


def _radius(x: Node, axis: int, depth: int) -> float:
    """The greatest length of a vector along an axis. That is a head's part of a row, behind the views."""
    base, factor = x, Factor(axis, depth)
    while base.op in _MOVES and (layouts := operand_layouts(base, (factor,))) and layouts[0][0]:
        base, factor = base.args[0], layouts[0][0]
    rows = _ellipsoid(base, DEEPEST) if factor == Factor(len(base.shape) - 1, depth) else None
    if rows is None:
        return math.sqrt(depth) * magnitude(x)
    heads = rows.axes.reshape(len(rows.axes), -1, depth).swapaxes(0, 1)
    longest = np.sqrt(np.linalg.eigvalsh(heads.mT @ heads)[:, -1].clip(0))
    return float(np.max(longest + np.linalg.norm(rows.centre.reshape(-1, depth), axis=1)))


def _ellipsoid(x: Node, depth: int) -> _Ellipsoid | None:
    width = x.shape[-1] if x.shape else None
    if not isinstance(width, int) or depth == 0 or not x.args:
        return None
    if count := normalised_count(x):
        is_of_rows = any(node.attrs.get("axes") == (len(x.shape) - 1,) for node in _norm_sums(x))
        return _Ellipsoid(np.eye(width) * math.sqrt(count), np.zeros(width)) if is_of_rows else None
    varying, *others = x.args[::-1] if x.op in (Op.ADD, Op.MUL) and x.args[0].op is Op.CONSTANT else x.args
    rows = _ellipsoid(varying, depth - 1) if x.op in _MOVES or x.op in (Op.ADD, Op.MUL, Op.DIV, Op.MATMUL) else None
    if rows is None:
        return None
    if x.op is Op.SLICE and isinstance(start := x.attrs["starts"][-1], int) and x.attrs["steps"][-1] == 1:
        return _Ellipsoid(*(part[..., start : start + width] for part in rows))
    if x.op in _MOVES:
        layouts = operand_layouts(x, (Factor(len(x.shape) - 1, width),))
        keeps_rows = layouts and layouts[0] == (Factor(len(varying.shape) - 1, varying.shape[-1]),)
        return rows if keeps_rows else None
    return _mapped(x, rows, _fixed(others[0]))


def _norm_sums(norm: Node) -> list[Node]:
    behind = post_order(norm.args[1:], lambda node: () if node.op is Op.REDUCE else node.args)
    return [node for node in behind if node.op is Op.REDUCE]


def _mapped(x: Node, rows: _Ellipsoid, weights: Array | None) -> _Ellipsoid | None:
    if weights is None or not np.isfinite(weights).all():
        return None
    if x.op is Op.MATMUL:
        return _Ellipsoid(rows.axes @ weights, rows.centre @ weights) if weights.ndim == 2 else None
    if weights.size not in (1, *weights.shape[-1:]) or len(rows.centre) != x.shape[-1]:
        return None
    row = weights.reshape(-1)
    if x.op is Op.ADD:
        return rows._replace(centre=rows.centre + row)
    if x.op is Op.DIV and not row.all():
        return None
    return _Ellipsoid(*(part * row if x.op is Op.MUL else part / row for part in rows))


def _fixed(x: Node) -> Array | None:
    """The value of weights, which may be quantized."""
    behind = post_order([x], lambda node: node.args)
    if any(node.op in (Op.INPUT, Op.STATE) or node.symbolic for node in behind):
        return None
    return interpret(Graph("weights", (), {"value": x}), {})["value"].astype(np.float64)
