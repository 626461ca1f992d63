"""Scalar expressions: what a kernel computes for one element. Interned, so a shared subexpression is one object."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import BOOL, INT64, Array, DType, Scalar, compute_type
from graphkiln.ir.graph import post_order
from graphkiln.ir.interned import Interned
from graphkiln.ir.ops import POINTWISE, Op


@dataclass(frozen=True, eq=False)
class Expr(Interned):
    dtype: DType

    @cached_property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(part for part in self._parts() if isinstance(part, Expr))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes along which the value varies."""
        own = (v for part in self._parts() if isinstance(part, dims.Poly) for v in part.variables)
        return frozenset(v for v in own if isinstance(v, Axis)).union(*(operand.axes for operand in self.operands))

    def _parts(self) -> Iterable[object]:
        return (part for value in self.__reduce__()[1] for part in (value if isinstance(value, tuple) else (value,)))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    bits: bytes  # Not the number itself: 0.0 equals -0.0, and NaN equals nothing.

    @property
    def value(self) -> Scalar:
        value: Scalar = np.frombuffer(self.bits, self.dtype).astype(compute_type(self.dtype)).item()
        return value


def const(value: Scalar | Array, dtype: DType) -> Const:
    return Const(dtype, np.asarray(value, dtype).tobytes())


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """A position or a length, as an int64 value."""

    dim: Dim


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """The element at `offset + indirect` of a parameter. Where `mask` is false, nothing is read and the value is 0."""

    param: int
    offset: Dim
    indirect: Expr | None
    mask: Expr | None


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A pointwise op."""

    op: Op
    args: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reinterpreted(Expr):
    """The number that has the bits of another of its width."""

    bits: Expr


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """An index from data, with negative ones counted from the end.

    One that is out of range gives -1, and fails the run with the number `check` unless `mask` is false.
    """

    index: Expr
    length: Dim
    check: int
    mask: Expr | None


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`body`, folded over the kernel's row."""

    combine: Op
    body: Expr
    row: tuple[Axis, ...]

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes.difference(self.row)


@dataclass(frozen=True, eq=False)
class Product(Expr):
    """The element of an anchor's matrix product at these axes."""

    at: tuple[Axis, ...]

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(self.at)


def walk(*roots: Expr, into: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Each distinct subexpression, after its operands. Only those that `into` accepts are opened."""
    return post_order(roots, lambda expr: expr.operands if into(expr) else ())


def is_costly(expr: Expr) -> bool:
    return isinstance(expr, Apply) and POINTWISE[expr.op].costly


def not_negative(dim: Dim) -> Expr:
    """A *bounds test*: the form in which pads and concats say where a part is."""
    return Apply(BOOL, Op.LE, (const(0, INT64), Index(INT64, dim)))


def tested(expr: Expr) -> Dim | None:
    """The formula of a bounds test."""
    match expr:
        case Apply(op=Op.LE, args=(Const(value=0), Index(dim=dim))):
            return dim
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    is_and = isinstance(condition, Apply) and condition.op is Op.AND and condition.dtype == BOOL
    return [part for operand in condition.operands for part in conjuncts(operand)] if is_and else [condition]


def bounds_tests(condition: Expr) -> list[Expr]:
    """The parts of a condition, if it consists of bounds tests alone."""
    parts = conjuncts(condition)
    return parts if all(tested(part) is not None for part in parts) else []
