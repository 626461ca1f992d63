"""The NumPy interpreter: what each op means. It is the oracle for tests and folds constants; models never run on it."""

import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from graphkiln.ir.dims import Sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, Array, DType, extremes, kind
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.guards import check_guards
from graphkiln.ir.ops import Op, identity
from graphkiln.ir.signature import check_feeds, index_error


def interpret(
    graph: Graph, feeds: Mapping[str, object], state: MutableMapping[str, Array] | None = None
) -> dict[str, Array]:
    """Runs a graph once. `state` is read, where it has an entry, and then updated."""
    state = {} if state is None else state
    arrays, sizes = check_feeds(graph.input_specs, feeds)
    check_guards(graph.guards, sizes)
    values = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        if node.op is Op.STATE:
            values[node] = state.get(node.attrs["name"], node.attrs["value"])
        elif node.op is not Op.INPUT:
            values[node] = evaluate(node, [values[arg] for arg in node.args], sizes)
    state.update({node.attrs["name"]: values[update].copy() for node, update in graph.updates.items()})
    return {name: values[node].copy() for name, node in graph.outputs.items()}


def evaluate(node: Node, args: Sequence[Array], sizes: Sizes) -> Array:
    """One node's value. It may be a view of an operand."""
    with np.errstate(all="ignore"):
        if node.op in _POINTWISE:
            return np.asarray(_POINTWISE[node.op](*args, **node.attrs), node.dtype)
        return np.asarray(
            rearrange(node, args, sizes) if node.op in MOVEMENT else _compute(node, args, sizes), node.dtype
        )


def _cast(x: Array, dtype: DType) -> Array:
    if "s" in (kind(x.dtype), kind(dtype)):
        x = x.astype(FLOAT32)
    if kind(x.dtype) == "f" and kind(dtype) in "iu":  # Saturates, and NaN becomes 0.
        low, high = extremes(dtype)
        inside = np.where((x > low) & (x < high + 1), x, 0).astype(dtype)
        return np.where(x <= low, dtype.type(low), np.where(x >= high + 1, dtype.type(high), inside))
    return x.astype(dtype)


_POINTWISE: dict[Op, Callable[..., Any]] = {
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.NOT: np.invert,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.TANH: np.tanh,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOOR_DIV: np.floor_divide,
    Op.TRUNC_DIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Op.REM: np.fmod,
    Op.POW: np.float_power,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.WHERE: np.where,
    Op.CAST: _cast,
}

MOVEMENT = frozenset({Op.RESHAPE, Op.PERMUTE, Op.BROADCAST, Op.SLICE, Op.CONCAT, Op.GATHER})


def rearrange(node: Node, args: Sequence[Array], sizes: Sizes) -> Any:
    """The ops of `MOVEMENT`. They never look at an element, so they also work on arrays of objects."""
    x: Any = args[0]
    attrs, shape = node.attrs, sizes.shape(node.shape)
    match node.op:
        case Op.RESHAPE:
            return x.reshape(shape)
        case Op.PERMUTE:
            return x.transpose(attrs["axes"])
        case Op.BROADCAST:
            return np.broadcast_to(x, shape)
        case Op.SLICE:
            ranges = zip(sizes.shape(attrs["starts"]), attrs["steps"], shape, strict=True)
            tail = x[(*(slice(start, None, step) for start, step, _ in ranges), ...)]
            return tail[(*map(slice, shape), ...)]
        case Op.CONCAT:
            return np.concatenate(args, attrs["axis"])
    return x[_picks(node, x, args[1:])]


def _picks(node: Node, data: Array, indices: Sequence[Array]) -> Any:
    """The NumPy index of a gather or a scatter."""
    indices = np.broadcast_arrays(*indices)
    for index, length in zip(indices, data.shape[node.attrs["axis"] :], strict=False):
        if (outside := index[(index < -length) | (index >= length)]).size:
            raise index_error(node.label, int(outside[0]), length)
    return (*[slice(None)] * node.attrs["axis"], *indices, ...)


def _compute(node: Node, args: Sequence[Array], sizes: Sizes) -> Any:
    attrs = node.attrs
    wide = FLOAT64 if kind(node.dtype) == "f" else node.dtype  # An oracle's sums should be better than a kernel's.
    match node.op:
        case Op.CONSTANT:
            return attrs["value"]
        case Op.IOTA:
            return np.arange(sizes(attrs["size"]))
        case Op.DIM:
            return sizes(attrs["size"])
        case Op.REDUCE:
            fold: Any = _POINTWISE[attrs["combine"]]
            initial = identity(attrs["combine"], node.dtype)
            return fold.reduce(args[0], attrs["axes"], wide, keepdims=True, initial=initial)
        case Op.SCAN:
            fold = _POINTWISE[attrs["combine"]]
            return fold.accumulate(args[0], attrs["axis"], node.dtype)
        case Op.SCATTER:
            result, picks = args[0].copy(), _picks(node, args[0], args[2:])
            if "combine" in attrs:
                fold = _POINTWISE[attrs["combine"]]
                fold.at(result, picks, args[1])
            else:
                result[picks] = args[1]
            return result
        case Op.MATMUL:
            return np.matmul(args[0], args[1], dtype=wide)
        case Op.ATTENTION:
            peak = args[0].max(-1, keepdims=True, initial=-np.inf)
            weights = np.exp(args[0] - peak, dtype=wide)
            weights /= weights.sum(-1, keepdims=True)
            zeroed = {"none": False, "masked": peak == -np.inf, "all": ~np.isfinite(peak)}[attrs["zero_rows"]]
            return np.where(zeroed, 0, weights @ args[1])
    raise AssertionError(f"{node.op} has no value of its own")
