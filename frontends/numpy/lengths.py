"""The Python numbers that may differ from call to call: `x.shape[0]`, a float argument, and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from graphkiln.frontends.numpy.recorder import Recorder, recorder
from graphkiln.frontends.numpy.traced import Traced, on_value
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT64, INT64

_Binary = Callable[[Any, Any], Any]


def length(dim: Dim, owner: Recorder | None = None) -> Any:
    """A plain int if it can be."""
    if isinstance(dim, int):
        return dim
    owner = owner or recorder()
    dim = owner.resolve(dim)
    return dim if isinstance(dim, int) else Length(owner, dim)


def dim_of(value: Any) -> Dim:
    return value.dim if isinstance(value, Length) else operator.index(value)


def _operators(function: _Binary) -> tuple[_Binary, _Binary]:
    """A binary operator and its reflection."""

    def apply(owner: Recorder, a: Any, b: Any) -> Any:
        types = {type(a), type(b)}
        if types <= {Length, int, bool} and function in _INTEGER_RULES:
            return _INTEGER_RULES[function](owner, dim_of(a), dim_of(b))
        if Float in types and types <= {Float, int, bool, float}:
            return _on_tape(owner, function, a, b)
        if types <= {Length, Real, Float, int, bool, float} and function in _REAL_OPERATORS:
            return _real_result(owner, function, a, b)
        if any(hasattr(x, "dtype") for x in (a, b)):
            return NotImplemented
        return function(_plain(a), _plain(b))

    return (lambda x, other: apply(x.owner, x, other)), (lambda x, other: apply(x.owner, other, x))


def _on_tape(owner: Recorder, function: Callable[..., Any], *operands: Any) -> Any:
    """Python computes it again in each call. A result that is no float, such as a comparison's, is pinned."""
    if owner.finished:
        return function(*(x.value() if isinstance(x, Float) and x.owner is owner else x for x in operands))
    tape = owner.tape
    slots = [x.slot if isinstance(x, Float) and x.owner is owner else tape.fixed(_plain(x)) for x in operands]
    slot = tape.computed(function, *slots)
    return Float(owner, slot) if type(tape.values[slot]) is float else tape.pin(slot)


def _plain(number: Any) -> Any:
    return number.value() if isinstance(number, Number) else number


def _real_result(owner: Recorder, function: _Binary, a: Any, b: Any) -> Real:
    if function is operator.truediv and not isinstance(b, Real):
        _check_divisor(owner, b.dim if isinstance(b, Length) else int(b != 0))
    return Real(owner, function(*(x.tensor.astype(FLOAT64) if isinstance(x, Number) else float(x) for x in (a, b))))


def _check_divisor(owner: Recorder, divisor: Dim) -> Dim:
    if owner.is_known(divisor) and owner.holds(divisor, "==", 0):
        raise ZeroDivisionError("division by zero")
    owner.require(divisor, "!=", 0, "division by zero")
    return divisor


def _power(owner: Recorder, base: Dim, exponent: Dim) -> Any:
    if not 0 <= (count := owner.pin(exponent)) <= 2:  # A higher power might not fit 64 bits.
        return owner.pin(base) ** count
    return length(dims.product([base] * count), owner)


def _sum_or_product(function: _Binary) -> Callable[[Recorder, Dim, Dim], Any]:
    def rule(owner: Recorder, a: Dim, b: Dim) -> Any:
        if any(isinstance(x, int) and abs(x) >> 32 for x in (a, b)):  # Python's integers do not wrap, as kernels' do.
            return function(owner.pin(a), owner.pin(b))
        return length(function(a, b), owner)

    return rule


_INTEGER_RULES: dict[_Binary, Callable[[Recorder, Dim, Dim], Any]] = {
    **{function: _sum_or_product(function) for function in (operator.add, operator.sub, operator.mul)},
    operator.floordiv: lambda owner, a, b: length(a // _check_divisor(owner, b), owner),
    operator.mod: lambda owner, a, b: length(a % _check_divisor(owner, b), owner),
    operator.pow: _power,
    operator.eq: lambda owner, a, b: owner.holds(a, "==", b),
    operator.ne: lambda owner, a, b: not owner.holds(a, "==", b),
    operator.le: lambda owner, a, b: owner.holds(a, "<=", b),
    operator.lt: lambda owner, a, b: owner.holds(a + 1, "<=", b),
}
_REAL_OPERATORS = {operator.add, operator.sub, operator.mul, operator.truediv, operator.pow}


class Number(Traced):
    """Like Python's own numbers, it takes the dtype of an array beside it. What has no formula pins its lengths."""

    def __init__(self, owner: Recorder) -> None:
        self.owner = owner

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__: Any = _operators(operator.eq)[0]
    __ne__: Any = _operators(operator.ne)[0]
    __hash__, __repr__, __format__, __invert__ = map(on_value, (hash, repr, format, operator.invert))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return self.__class__, (self.value(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.value(), name)


class Length(Number):
    """An int. A comparison holds later calls to its outcome only."""

    __class__: Any = int

    def __init__(self, owner: Recorder, dim: Dim) -> None:
        super().__init__(owner)
        self._dim = dim

    @property
    def dim(self) -> Dim:
        return self.owner.resolve(self._dim)

    @property
    def tensor(self) -> Tensor:
        return self.owner.literal(self.dim, INT64)

    @property
    def recorder(self) -> Recorder | None:
        return None if isinstance(self.dim, int) else self.owner

    def value(self) -> int:
        return self.owner.pin(self._dim)

    def __bool__(self) -> bool:
        return not self.owner.holds(self._dim, "==", 0)


class Real(Number):
    """A float that follows from a length, such as `1 / x.shape[0]`."""

    __class__: Any = float

    def __init__(self, owner: Recorder, tensor: Tensor) -> None:
        super().__init__(owner)
        self._tensor = tensor

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    @property
    def recorder(self) -> Recorder:
        return self.owner

    def value(self) -> float:
        return float(self.owner.evaluate(self._tensor))


class Float(Number):
    """A float argument, or what Python computes from such. A comparison holds later calls to its outcome only."""

    __class__: Any = float

    def __init__(self, owner: Recorder, slot: int) -> None:
        super().__init__(owner)
        self.slot = slot

    @property
    def tensor(self) -> Tensor:
        return self.owner.float_input(self.slot, FLOAT64)

    @property
    def recorder(self) -> Recorder | None:
        return None if self.owner.finished else self.owner

    def value(self) -> Any:
        return self.owner.tape.values[self.slot] if self.owner.finished else self.owner.tape.pin(self.slot)

    def __abs__(self) -> Any:
        return _on_tape(self.owner, abs, self)

    def __bool__(self) -> bool:
        return bool(self != 0)
