"""Works out small integer tensors at import, so that Shape, Gather and Concat chains become dims.

A known value is an ordinary array, or an array of objects that are Dims. In one that is known only in part, each
other element says where it was computed.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Poly
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import BOOL, INT32, INT64, Array, DType, kind
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.interpreter import MOVEMENT, evaluate, rearrange
from graphkiln.ir.ops import CONTROL, Op

_MAX_SIZE = 256


@dataclass(frozen=True)
class _Unknown:
    node: Node
    position: int


def _decide(relation: str, a: Dim, b: Dim) -> bool | None:
    claim = Guard(a, relation, b)
    return True if claim.proved else False if claim.refuted else None


def _trunc_div(a: Dim, b: Dim) -> Dim | None:
    if not dims.at_most(0, b):
        return None
    return dims.FUNCTIONS["//"](dims.maximum(a, 0), b) - dims.FUNCTIONS["//"](dims.maximum(-a, 0), b)


# Each gives None where the result is not a Dim, or cannot be decided.
_ON_DIMS: dict[Op, Callable[..., Any]] = {
    Op.NEG: operator.neg,
    Op.ABS: lambda a: dims.maximum(a, -a),
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOOR_DIV: dims.FUNCTIONS["//"],
    Op.TRUNC_DIV: _trunc_div,
    Op.REM: lambda a, b: None if (quotient := _trunc_div(a, b)) is None else a - quotient * b,
    Op.MIN: dims.minimum,
    Op.MAX: dims.maximum,
    Op.EQ: lambda a, b: _decide("==", a, b),
    Op.NE: lambda a, b: None if (equal := _decide("==", a, b)) is None else not equal,
    Op.LE: lambda a, b: _decide("<=", a, b),
    Op.LT: lambda a, b: _decide("<=", a + 1, b),
}


_RING: dict[Op, Callable[..., Dim]] = {
    **dict.fromkeys((Op.RESHAPE, Op.WHEN), lambda a: a),
    **{op: _ON_DIMS[op] for op in (Op.NEG, Op.ADD, Op.SUB, Op.MUL)},
}


def _differs(a: Dim, b: Dim = 0) -> Dim:
    return dims.minimum(dims.maximum(a - b, b - a, 0), 1)


# The ops that give a bool, over Dims that are 1 for true and 0 for false.
_LOGIC: dict[Op, Callable[..., Dim]] = {
    **dict.fromkeys((Op.RESHAPE, Op.WHEN, Op.REDUCE), lambda a: a),
    **dict.fromkeys((Op.CAST, Op.NE, Op.XOR), _differs),
    Op.EQ: lambda a, b: 1 - _differs(a, b),
    Op.LT: lambda a, b: dims.is_at_least(b, a + 1),
    Op.LE: lambda a, b: dims.is_at_least(b, a),
    Op.NOT: lambda a: 1 - a,
    Op.AND: dims.minimum,
    Op.OR: dims.maximum,
}


class KnownValues:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[Node, Array | None] = {}
        self._measured: dict[_Unknown, Dim] = {}
        self._tensors: dict[Hashable, Tensor] = {}

    def copy(self) -> "KnownValues":
        """For a branch: what it measures has no value outside."""
        other = KnownValues(self._builder)
        other._measured = self._measured.copy()
        return other

    def of(self, tensor: Tensor) -> Array | None:
        value = self._in_part(tensor)
        return None if value is None or _holds(value, _Unknown) else value

    def items(self, tensor: Tensor) -> list[Dim | Tensor] | None:
        """The elements of a small tensor of integers. One that depends on data is a scalar, taken at its source."""
        if (value := self._in_part(tensor.astype(INT64))) is None:
            return None
        return [self._source(item) if isinstance(item, _Unknown) else as_dim(item) for item in value.flat]

    def length(self, item: Dim | Tensor) -> Dim:
        """Measures a scalar if it must. From then on it is known, and so is all that follows from it."""
        if not isinstance(item, Tensor):
            return item
        (element,) = np.ravel(np.array(self._in_part(item), object))
        if not isinstance(element, _Unknown):
            return as_dim(element)
        self._measured[element] = self._builder.measure(self._source(element))
        self._values.clear()
        return self._measured[element]

    def fold(self, tensor: Tensor) -> Tensor:
        """The same value, cut loose from the nodes that computed it, if it is a known integer tensor."""
        value = self.of(tensor) if tensor.dtype in (INT32, INT64) and tensor.node.args else None
        return tensor if value is None else self.tensor(value, tensor.dtype)

    def tensor(self, value: Array, dtype: DType = INT64) -> Tensor:
        if not _holds(value, Poly):
            return self._builder.constant(value, dtype)
        builder = self._builder
        key = builder.simplified(tuple(value.flat)), value.shape, dtype, builder.branch
        if key not in self._tensors:  # An exported model asks for the same few shapes over and over.
            items = [builder.literal(item, dtype).reshape(1) for item in value.flat]
            self._tensors[key] = ops.concat(items).reshape(value.shape)
        return self._tensors[key]

    def truth(self, tensor: Tensor) -> Dim | None:
        """1 or 0, as a formula, for a condition that follows from lengths alone."""
        found: dict[Node, Dim | None] = {}
        for node in post_order([tensor.node], lambda n: n.args if n.size == 1 and n.op in _LOGIC else ()):
            value = self.of(Tensor(self._builder, node)) if node.size == 1 and kind(node.dtype) in "bi" else None
            if value is not None:
                found[node] = as_dim(value.item())
            elif node.size == 1 and node.op in _LOGIC and node.dtype == BOOL:
                args = [found.get(arg) for arg in node.args]
                found[node] = None if None in args else _LOGIC[node.op](*args)
        return found.get(tensor.node)

    def formula(self, scalar: Tensor) -> Dim | None:
        """The value of an integer in which all that is not known cancels out, as in `(i + 1) * n - i * n`."""
        return self._polynomial(scalar, {})

    def over_iterations(self, scalar: Tensor) -> Dim | None:
        """Like `formula`, with an axis for the counter of each loop around it. It is only for proving bounds."""
        loops = self._builder.loops
        return self._polynomial(scalar, {x.counter.node: dims.of(Axis(f"i{x.number}", x.count)) for x in loops})

    def _polynomial(self, scalar: Tensor, given: Mapping[Node, Dim]) -> Dim | None:
        found: dict[Node, Dim] = {}
        for node in post_order([scalar.node], lambda n: n.args if n.size == 1 and n.op in _RING else ()):
            if node in given:
                found[node] = given[node]
            elif node.size == 1 and (value := self.of(Tensor(self._builder, node))) is not None:
                found[node] = as_dim(value.item())
            elif node.size == 1 and node.op in _RING:
                found[node] = _RING[node.op](*(found[arg] for arg in node.args))
            else:
                found[node] = dims.symbol(f"?{len(found)}")
        result = found[scalar.node]
        return None if any(v.name.startswith("?") for v in dims.variables(result)) else result

    def _source(self, item: _Unknown) -> Tensor:
        return Tensor(self._builder, item.node).reshape(-1)[item.position].astype(INT64)

    def _in_part(self, tensor: Tensor) -> Array | None:
        for node in post_order([tensor.node], lambda n: n.args if n not in self._values and is_small(n) else ()):
            if node not in self._values:
                self._values[node] = self._evaluate(node) if is_small(node) else None
        return self._values[tensor.node]

    def _quotient(self, node: Node, depth: int = 12) -> tuple[Dim, int] | None:
        """A float that follows from lengths, as a formula over a whole number: exporters round `n / stride` up so.

        Only the steps are followed in which a float's own rounding cannot change the whole part.
        """
        if kind(node.dtype) != "f" or node.size != 1 or not depth:
            return None
        if (value := self._values.get(node)) is not None:
            number = float(value.item())
            return (int(number), 1) if number.is_integer() and abs(number) < 2**24 else None
        if node.op is Op.CAST and kind(node.args[0].dtype) == "i":
            value = self._values.get(node.args[0])
            return None if value is None or _holds(value, _Unknown) else (as_dim(value.item()), 1)
        match node.op, [self._quotient(arg, depth - 1) for arg in node.args]:
            case Op.CAST | Op.RESHAPE | Op.WHEN, [same]:
                return same
            case Op.FLOOR, [(top, bottom)]:
                return top // bottom, 1
            case Op.CEIL, [(top, bottom)]:
                return dims.ceil_div(top, bottom), 1
            case Op.ADD | Op.SUB, [(a, m), (b, n)] if 1 in (m, n):
                return _ON_DIMS[node.op](a * n, b * m), m * n
            case Op.MUL, [(a, 1), (b, 1)]:
                return a * b, 1
            case Op.DIV, [(a, 1), (int(b), 1)] if b > 0:
                return a, b
        return None

    def _evaluate(self, node: Node) -> Array | None:
        if node.op is Op.DIM:
            return np.array(node.attrs["size"], object)
        if node.op is Op.WHEN:
            return self._values[node.args[0]]
        if node.op is Op.CAST and node.dtype in (INT32, INT64) and node.size == 1:
            exact = self._quotient(node.args[0])
            whole = exact and _trunc_div(*exact)
            if isinstance(whole, Poly):
                return np.full(Sizes({}).shape(node.shape), whole, object)
        args = [value for arg in node.args if (value := self._values[arg]) is not None]
        opaque = len(args) < len(node.args) or node.op in (Op.INPUT, Op.STATE, *CONTROL) or node.symbolic
        if not opaque and all(arg.dtype != object for arg in args):
            return evaluate(node, args, Sizes({}))
        if node.dtype not in (BOOL, INT32, INT64):
            return None
        result = np.empty(Sizes({}).shape(node.shape), object)
        result[...] = None if opaque else _on_dims(node, args)
        for unknown in (_Unknown(node, position) for position, item in enumerate(result.flat) if item is None):
            result.flat[unknown.position] = self._measured.get(unknown, unknown)
        return result if _holds(result, Poly, _Unknown) else result.astype(node.dtype)


def _holds(value: Array, *classes: type) -> bool:
    return value.dtype == object and any(isinstance(item, classes) for item in value.flat)


def _elementwise(op: Op, arity: int) -> Any:
    return np.frompyfunc(lambda *xs: _ON_DIMS[op](*xs) if all(isinstance(x, Dim) for x in xs) else None, arity, 1)


def _on_dims(node: Node, args: list[Array]) -> Any:
    if node.op is Op.GATHER:
        return None if any(index.dtype == object for index in args[1:]) else rearrange(node, args, Sizes({}))
    args = [arg.astype(object) for arg in args]
    if node.op in MOVEMENT:
        return rearrange(node, args, Sizes({}))
    if node.op is Op.CAST:
        return args[0] if node.dtype in (INT32, INT64) else None
    if node.op is Op.WHERE:
        return np.frompyfunc(lambda test, a, b: None if isinstance(test, _Unknown) else a if test else b, 3, 1)(*args)
    if node.op is Op.REDUCE and args[0].size:
        fold = _elementwise(node.attrs["combine"], 2)
        return functools.reduce(lambda x, axis: fold.reduce(x, axis, keepdims=True), node.attrs["axes"], args[0])
    return _elementwise(node.op, len(args))(*args) if node.op in _ON_DIMS else None


def is_small(node: Node) -> bool:
    return all(isinstance(dim, int) for dim in node.shape) and dims.at_most(node.size, _MAX_SIZE)
