"""The NumPy interpreter: what each op means. It is the oracle for tests and folds constants; models never run on it."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from graphkiln.ir.dims import variables
from graphkiln.ir.dims.carried import first_values, next_values
from graphkiln.ir.dims.guards import Guard, check_guards, check_length
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, Array, DType, extremes, kind
from graphkiln.ir.graph import Graph, Node, carried_lengths, loop_number
from graphkiln.ir.ops import CONTROL, LEAVES, VIEWS, Op, identity
from graphkiln.ir.quantized import FORMATS, dequantize
from graphkiln.ir.signature import bind_symbols, check_feeds, default_feeds, index_error


def interpret(
    graph: Graph, feeds: Mapping[str, object], state: MutableMapping[str, Array] | None = None
) -> dict[str, Array]:
    """Runs a graph once. `state` is read, where it has an entry, and then updated."""
    state = {} if state is None else state
    leaves, sizes = leaves_of(graph, feeds, state)
    results = set(graph.results)
    values = {node: value for node, value in each_value(graph, leaves, sizes) if node in results}
    state.update({node.attrs["name"]: values[update].copy() for node, update in graph.updates.items()})
    return {name: values[node].copy() for name, node in graph.outputs.items()}


def leaves_of(graph: Graph, feeds: Mapping[str, object], state: Mapping[str, Array]) -> tuple[dict[Node, Array], Sizes]:
    """The values of the inputs and the states, and the lengths that they give the symbols."""
    arrays, sizes = check_feeds(graph.input_specs, {**default_feeds(graph.defaults), **feeds})
    leaves = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.states:
        value = state.get(node.attrs["name"], node.attrs.get("value"))
        leaves[node] = np.zeros(sizes.shape(node.attrs["initial"]), node.dtype) if value is None else value
    return leaves, bind_symbols([node.spec for node in leaves], [array.shape for array in leaves.values()])


def each_value(graph: Graph, leaves: Mapping[Node, Array], sizes: Sizes) -> Iterator[tuple[Node, Array]]:
    """Each node's value as it is computed, in a loop once for each iteration."""
    nodes, values = graph.nodes, dict[Node, Array]()
    ends = {loop_number(node): place for place, node in enumerate(nodes) if node.op is Op.LOOP}
    last_read = {arg: place for place, node in enumerate(nodes) for arg in node.args}
    unchecked: list[Guard] = list(graph.guards)

    def bind(symbols: Mapping[str, int]) -> None:
        """Checks the guards that these symbols complete."""
        nonlocal sizes, unchecked
        sizes = Sizes({**sizes.symbols, **symbols})
        known = {g for g in unchecked if all(v.name in sizes.symbols for d in (g.left, g.right) for v in variables(d))}
        check_guards((guard for guard in unchecked if guard in known), sizes)
        unchecked = [guard for guard in unchecked if guard not in known]

    def repeat(loop: Node, first: int, end: int, count: int) -> Iterator[tuple[Node, Array]]:
        nonlocal sizes, unchecked
        carried, following, lengths = loop.args[::2], loop.args[1::2], carried_lengths(loop)
        outside, present = (sizes, unchecked), first_values(lengths, sizes)
        for _ in range(count):
            if lengths:
                bind({length.symbol: value for length, value in zip(lengths, present, strict=True)})
            yield from run(first, end, outermost=False)
            values.update(zip(carried, [values[each] for each in following], strict=True))
            present = next_values(lengths, sizes)
            sizes, unchecked = outside
            if "flag" in loop.attrs and not values[carried[loop.attrs["flag"]]]:
                break
        if lengths:
            bind({length.final: value for length, value in zip(lengths, present, strict=True)})

    def run(start: int, stop: int, outermost: bool) -> Iterator[tuple[Node, Array]]:
        own = -1 if outermost else loop_number(nodes[stop])
        place = start
        while place < stop:
            first, node = place, nodes[place]
            if node.op is Op.CARRIED and loop_number(node) != own:
                place = ends[loop_number(node)]
                node = nodes[place]
            taken = all(map(sizes, graph.conditions.get(node, ())))
            if node.op is Op.LOOP:
                values.update({each: values[each.args[0]] for each in node.args[::2] if taken})
                values[node] = np.array(sizes(node.attrs["size"]) if taken else 0)
                yield from repeat(node, first, place, int(values[node]))
            if taken:
                if node.op in LEAVES:
                    values[node] = leaves[node] if node in leaves else node.attrs["value"]
                elif node.op is Op.FINAL:
                    values[node] = values[node.args[1]]
                elif node.op not in CONTROL:
                    values[node] = evaluate(node, [values[arg] for arg in operands_read(node, sizes)], sizes)
                yield node, values[node]
                for name in (name for name, source in graph.lengths.items() if source is node):
                    bind({name: check_length(node.label, int(values[node]))})
                for arg in node.args if outermost else ():
                    if last_read[arg] == place:
                        values.pop(arg, None)
            place += 1

    bind({})
    return run(0, len(nodes), outermost=True)


def operands_read(node: Node, sizes: Sizes) -> Sequence[Node]:
    """All, but for the branch that is not taken."""
    return [node.args[1 - sizes(node.attrs["condition"])]] if node.op is Op.EITHER else node.args


def evaluate(node: Node, args: Sequence[Array], sizes: Sizes) -> Array:
    """One node's value, from those of `operands_read`. It may be a view of one."""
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
    Op.BITCAST: lambda x, dtype: x.view(dtype),
    Op.QUANTIZE: lambda x, scale, zero: _cast(np.asarray(np.rint(x / scale) + zero.astype(FLOAT32)), zero.dtype),
    Op.DEQUANTIZE_LINEAR: lambda codes, scale, zero: (codes.astype(FLOAT32) - zero.astype(FLOAT32)) * scale,
}

MOVEMENT = VIEWS | {Op.CONCAT, Op.GATHER}


def rearrange(node: Node, args: Sequence[Array], sizes: Sizes) -> Any:
    """The ops of `MOVEMENT`. They never look at an element, so they also work on arrays of objects."""
    x: Any = args[0]
    attrs, shape = node.attrs, sizes.shape(node.shape)
    match node.op:
        case Op.RESHAPE | Op.WHEN:
            return x.reshape(shape)
        case Op.PERMUTE:
            return x.transpose(attrs["axes"])
        case Op.BROADCAST:
            return np.broadcast_to(x, shape)
        case Op.SLICE:
            ranges = zip(sizes.shape(attrs["starts"]), attrs["steps"], shape, strict=True)
            tail = x[(*(slice(start, None, step) for start, step, _ in ranges), ...)]
            return tail[(*map(slice, shape), ...)]
        case Op.WINDOWS:
            starts, taps = np.ogrid[: shape[attrs["axis"]], : shape[attrs["axis"] + 1]]
            return x[(*[slice(None)] * attrs["axis"], starts * attrs["stride"] + taps * attrs["dilation"], ...)]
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
        case Op.EITHER:
            return args[0]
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
        case Op.ARGSORT | Op.SORT:
            order, axis = _argsort(args[0], attrs["axis"], attrs.get("descending", False)), attrs["axis"]
            order = order.take(sizes(attrs.get("start", 0)) + np.arange(sizes(node.shape[axis])), axis)
            return order if node.op is Op.ARGSORT else np.take_along_axis(args[0], order, axis)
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
        case Op.CONV:
            return _convolve(node, args[0].astype(wide), args[1].astype(wide), sizes, *args[2:])
        case Op.ATTENTION:
            return _attend(attrs["zero_rows"], attrs.get("window"), *args)
        case Op.DEQUANTIZE:
            return dequantize(args[0], FORMATS[attrs["format"]])
    raise AssertionError(f"{node.op} has no value of its own")


def _argsort(x: Array, axis: int, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def _attend(
    zero_rows: str,
    window: int | None,
    scores: Array,
    values: Array,
    lengths: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    if lengths is not None:
        seen: Any = np.arange(scores.shape[-1]) < lengths[..., None]
        if window:
            seen &= np.arange(scores.shape[-1]) >= lengths[..., None] - window
        scores = np.where(seen, scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak, dtype=FLOAT64)
    sunk = 0 if sinks is None else np.exp(sinks[..., None] - peak, dtype=FLOAT64)
    weights /= weights.sum(-1, keepdims=True) + sunk
    zeroed = {"none": False, "masked": peak == -np.inf, "all": ~np.isfinite(peak)}[zero_rows]
    if lengths is not None:
        zeroed = zeroed | (lengths[..., None] <= 0)
    sums = weights @ np.where(np.isfinite(values), values, 0)
    if not np.isfinite(values).all():  # Those reach only the queries that see them. A NaN is an infinity of each sign.
        for infinity, found in (np.inf, ~(values < np.inf)), (-np.inf, ~(values > -np.inf)):
            sums += np.where((scores != -np.inf) @ found, infinity, 0)
    return np.where(zeroed, 0, sums)


def _convolve(node: Node, x: Array, w: Array, sizes: Sizes, fill: Array | int = 0) -> Array:
    attrs, (batch, *lengths, filters) = node.attrs, sizes.shape(node.shape)
    groups, points, depth = attrs["groups"], batch * math.prod(lengths), w.shape[-2]
    # Every position outside reads the one that is added.
    padded = np.pad(x, [(0, 0), *[(0, 1)] * len(lengths), (0, 0)], constant_values=fill)
    total = np.zeros((groups, points, filters // groups), x.dtype)
    for tap in np.ndindex(w.shape[:-2]):
        read = padded
        for axis, length in enumerate(lengths):
            at = np.arange(length) * attrs["strides"][axis] + tap[axis] * attrs["dilations"][axis]
            at -= sizes(attrs["pads"][axis])
            read = read.take(np.where((at >= 0) & (at < x.shape[axis + 1]), at, -1), axis + 1)
        total += read.reshape(points, groups, depth).swapaxes(0, 1) @ np.stack(np.split(w[tap], groups, -1))
    return total.swapaxes(0, 1).reshape(batch, *lengths, filters)
