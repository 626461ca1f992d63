"""Works out small integer tensors at import, so that Shape, Gather and Concat chains become dims.

A known value is an ordinary array, or an array of objects that are Dims.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly, Sizes
from graphkiln.ir.dtypes import INT32, INT64, Array, DType
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.guards import Guard
from graphkiln.ir.interpreter import MOVEMENT, evaluate, rearrange
from graphkiln.ir.ops import CONTROL, Op

_MAX_SIZE = 256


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
    Op.WHERE: lambda condition, a, b: a if condition else b,
}


class KnownValues:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[Node, Array | None] = {}

    def of(self, tensor: Tensor) -> Array | None:
        for node in post_order([tensor._node], lambda n: n.args if n not in self._values and _is_small(n) else ()):
            if node not in self._values:
                self._values[node] = self._evaluate(node) if _is_small(node) else None
        return self._values[tensor._node]

    def fold(self, tensor: Tensor) -> Tensor:
        """The same value, cut loose from the nodes that computed it, if it is a known integer tensor."""
        value = self.of(tensor) if tensor.dtype in (INT32, INT64) and tensor._node.args else None
        return tensor if value is None else self.tensor(value, tensor.dtype)

    def tensor(self, value: Array, dtype: DType = INT64) -> Tensor:
        if not any(isinstance(item, Poly) for item in value.flat):
            return self._builder.constant(value, dtype)
        items = [self._builder._literal(item, dtype).reshape(1) for item in value.flat]
        return ops.concat(items).reshape(value.shape)

    def _evaluate(self, node: Node) -> Array | None:
        if node.op is Op.DIM:
            return np.array(node.attrs["size"], object)
        args = [value for arg in node.args if (value := self._values[arg]) is not None]
        if len(args) < len(node.args) or node.op in (Op.INPUT, Op.STATE, *CONTROL) or node.symbolic:
            return None
        if all(arg.dtype != object for arg in args):
            return evaluate(node, args, Sizes({}))
        result = np.array(_on_dims(node, args), object)
        if any(item is None for item in result.flat):
            return None
        return result if any(isinstance(item, Poly) for item in result.flat) else result.astype(node.dtype)


def _on_dims(node: Node, args: list[Array]) -> Any:
    if node.op is Op.GATHER:
        return None if any(index.dtype == object for index in args[1:]) else rearrange(node, args, Sizes({}))
    args = [arg.astype(object) for arg in args]
    if node.op in MOVEMENT:
        return rearrange(node, args, Sizes({}))
    if node.op is Op.CAST:
        return args[0] if node.dtype in (INT32, INT64) else None
    if node.op is Op.REDUCE and args[0].size:
        fold = np.frompyfunc(_ON_DIMS[node.attrs["combine"]], 2, 1)
        return functools.reduce(lambda x, axis: fold.reduce(x, axis, keepdims=True), node.attrs["axes"], args[0])
    return np.frompyfunc(_ON_DIMS[node.op], len(args), 1)(*args) if node.op in _ON_DIMS else None


def _is_small(node: Node) -> bool:
    return all(isinstance(dim, int) for dim in node.shape) and dims.at_most(node.size, _MAX_SIZE)
