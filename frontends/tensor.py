"""Tensors: the handles to a graph's values while it is being built."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.slicing import from_end, resolve_axis, resolve_shape, resolve_slice
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly, Shape
from graphkiln.ir.dims.wording import brief, brief_type
from graphkiln.ir.dtypes import BOOL, Array, DType, Scalar, as_dtype, compute_type, kind
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import Op

if TYPE_CHECKING:
    from graphkiln.frontends.builder import Builder

Operand: TypeAlias = "Tensor | Array | np.generic | Scalar | Poly"
Axes: TypeAlias = int | Sequence[int] | None
_Binary: TypeAlias = Callable[["Tensor", "Tensor"], "Tensor"]
_Method: TypeAlias = Callable[["Tensor", Operand], "Tensor"]
_MAX_STEP = 1 << 40  # Longer than any axis, and short enough for offsets not to overflow.


def as_dim(value: Any) -> Dim:
    try:
        return value if isinstance(value, Poly) else operator.index(value)
    except TypeError:
        raise GraphkilnError(f"{value!r:.60} is not an integer or a length") from None


def _operators(rule: Op | _Binary) -> tuple[_Method, _Method]:
    """A binary operator and its reflection."""

    def apply(builder: Builder, left: Operand, right: Operand) -> Tensor:
        return builder.compute(rule, left, right) if isinstance(rule, Op) else rule(*builder.lift((left, right)))

    return (lambda x, other: apply(x.builder, x, other)), (lambda x, other: apply(x.builder, other, x))


def _remainder(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The remainder of truncating division, and where its quotient is above that of floor division."""
    rest = a.builder.compute(Op.REM, a, b)
    return rest, (rest != 0) & ((rest < 0) ^ (b < 0))


def _mod(a: Tensor, b: Tensor) -> Tensor:
    if kind(a.dtype) in "iu":
        return (a - a // b * b) * (b != 0).astype(a.dtype)
    rest, overshot = _remainder(a, b)
    return a.builder.make(Op.WHERE, overshot, rest + b, rest)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    builder = a.builder
    if kind(a.dtype) in "iu":
        return builder.compute(Op.FLOOR_DIV, a, b)
    # floor(a / b) can be 1 too high, as 1 // 0.1 shows. Taking the exact remainder off first avoids that.
    rest, overshot = _remainder(a, b)
    whole = builder.compute(Op.ROUND, (a - rest) / b) - overshot.astype(a.dtype)
    return builder.make(Op.WHERE, b == 0, a / b, whole)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if kind(base.dtype) in "fs":
        return base.builder.compute(Op.POW, base, exponent)
    value = exponent.node.attrs["value"] if exponent.node.op is Op.CONSTANT else None
    if value is None or value.ndim or value < 0:
        raise GraphkilnError("an integer power needs an exponent that is one constant, and not negative")
    result = base.builder.constant(1, base.dtype).broadcast_to(base.shape)
    for bit in bin(int(value))[2:]:
        result = result * result * base if bit == "1" else result * result
    return result


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    product = a.builder.compute(Op.MATMUL, a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    *batch, rows, columns = product.shape
    kept = (length for length, x in ((rows, a), (columns, b)) if x.ndim > 1)
    return product.reshape(*batch, *kept)


class Tensor:
    """A value in a graph under construction. It follows NumPy, except that dtypes never change without `astype`."""

    __array_ufunc__ = None  # So that `array + tensor` comes here.

    def __init__(self, builder: Builder, node: Node) -> None:
        self.builder, self.node = builder, node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor({brief_type(self.dtype, self.shape)})"

    def __bool__(self) -> NoReturn:
        raise GraphkilnError("a tensor has no value while its graph is being built; use `where` instead of `if`")

    __iter__ = None  # Python would otherwise index from 0 until an error, which a symbolic length never gives.

    __add__, __radd__ = _operators(Op.ADD)
    __sub__, __rsub__ = _operators(Op.SUB)
    __mul__, __rmul__ = _operators(Op.MUL)
    __truediv__, __rtruediv__ = _operators(Op.DIV)
    __floordiv__, __rfloordiv__ = _operators(_floor_divide)
    __mod__, __rmod__ = _operators(_mod)
    __pow__, __rpow__ = _operators(_power)
    __matmul__, __rmatmul__ = _operators(_matmul)
    __and__, __rand__ = _operators(Op.AND)
    __or__, __ror__ = _operators(Op.OR)
    __xor__, __rxor__ = _operators(Op.XOR)
    __lshift__, __rlshift__ = _operators(Op.SHL)
    __rshift__, __rrshift__ = _operators(Op.SHR)
    __lt__, __gt__ = _operators(Op.LT)
    __le__, __ge__ = _operators(Op.LE)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return self.builder.compute(Op.EQ, self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return self.builder.compute(Op.NE, self, other)

    def __neg__(self) -> Tensor:
        return self.builder.compute(Op.NEG, self)

    def __abs__(self) -> Tensor:
        return self.builder.compute(Op.ABS, self)

    def __invert__(self) -> Tensor:
        return self.builder.compute(Op.NOT, self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else self.builder.make(Op.CAST, self, dtype=dtype)

    # Movement

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Tensor:
        resolved = resolve_shape(self.node.size, _spread(shape))
        return self if resolved == self.shape else self.builder.make(Op.RESHAPE, self, shape=resolved)

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        order = tuple(resolve_axis(axis, self.ndim) for axis in _spread(axes) or reversed(range(self.ndim)))
        return self.builder.make(Op.PERMUTE, self, axes=order)

    def swapaxes(self, first: int, second: int) -> Tensor:
        first, second = resolve_axis(first, self.ndim), resolve_axis(second, self.ndim)
        return self.transpose([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        lengths = tuple(map(as_dim, shape))
        return self if lengths == self.shape else self.builder.make(Op.BROADCAST, self, shape=lengths)

    def __getitem__(self, key: Any) -> Tensor:
        """Integers, slices, `None` and `...`. For indices that are data, see `ops.take`."""
        items = list(key) if isinstance(key, tuple) else [key]
        if any(isinstance(item, bool | list) or np.ndim(item) or isinstance(item, Tensor) for item in items):
            raise GraphkilnError("only integers, slices, None and ... can index a tensor; use `take` for arrays")
        gaps = [position for position, item in enumerate(items) if item is ...]
        skipped = self.ndim - sum(item is not None and item is not ... for item in items)
        if len(gaps) > 1 or skipped < 0:
            raise GraphkilnError(f"too many indices for {self!r}")
        gap = gaps[0] if gaps else len(items)
        items[gap : gap + 1] = [slice(None)] * skipped

        starts, steps, sizes, shape = [], [], [], []
        lengths = iter(self.shape)
        for item in items:
            if isinstance(item, slice):
                start, stop, step = (None if x is None else as_dim(x) for x in (item.start, item.stop, item.step))
                if isinstance(step, Poly):
                    raise GraphkilnError(f"a slice's step must be fixed, not {brief(step)}")
                steps.append(1 if step is None else max(-_MAX_STEP, min(step, _MAX_STEP)))
                first, size = resolve_slice(next(lengths), start, stop, steps[-1])
                starts.append(first)
                sizes.append(size)
                shape.append(size)
            elif item is None:
                shape.append(1)
            else:
                starts.append(from_end(as_dim(item), next(lengths)))
                steps.append(1)
                sizes.append(1)
        sliced = self.builder.make(Op.SLICE, self, starts=tuple(starts), steps=tuple(steps), shape=tuple(sizes))
        whole = sliced.shape == self.shape and not any(starts) and all(step == 1 for step in steps)
        return (self if whole else sliced).reshape(shape)

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.reduce(Op.ADD, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.reduce(Op.MUL, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.reduce(Op.MIN, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.reduce(Op.MAX, axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.astype(BOOL).max(axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.astype(BOOL).min(axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        count = dims.product(self.shape[a] for a in self.axes(axis))
        return (self.astype(compute_type(self.dtype)).sum(axis, keepdims) / count).astype(self.dtype)

    def cumsum(self, axis: int) -> Tensor:
        return self.builder.compute(Op.SCAN, self, combine=Op.ADD, axis=resolve_axis(axis, self.ndim))

    def axes(self, axis: Axes) -> tuple[int, ...]:
        given = range(self.ndim) if axis is None else _spread([axis])
        return tuple(sorted(resolve_axis(a, self.ndim) for a in given))

    def reduce(self, combine: Op, axis: Axes, keepdims: bool) -> Tensor:
        axes = self.axes(axis)
        result = self.builder.compute(Op.REDUCE, self, combine=combine, axes=axes)
        return result if keepdims else result.reshape([d for a, d in enumerate(self.shape) if a not in axes])


def _spread(args: Sequence[Any]) -> tuple[Any, ...]:
    """Takes both `f(2, 3)` and `f((2, 3))`."""
    is_nested = len(args) == 1 and (isinstance(args[0], Sequence) or np.ndim(args[0]))
    return tuple(map(as_dim, args[0] if is_nested else args))
