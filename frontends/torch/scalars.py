"""PyTorch's symbolic numbers. Each is a SymPy formula, which becomes a Dim if it can, and else a scalar tensor."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.known_values import KnownValues
from graphkiln.frontends.tensor import Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, kind

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Formula: TypeAlias = Any  # SymPy's. It is read by the names of its classes.
_Function: TypeAlias = Callable[..., Any]


def _chain(function: _Function) -> _Function:
    return lambda *args: reduce(function, args)


def _floats(function: _Function) -> _Function:
    return lambda *args: function(*(x.astype(FLOAT64) for x in args))


def _whole(rounding: _Function) -> _Function:
    return lambda x: (rounding(x) if kind(x.dtype) == "f" else x).astype(INT64)


_ON_EITHER: dict[str, _Function] = {
    "Add": _chain(operator.add),
    "Mul": _chain(operator.mul),
    "Identity": lambda x: x,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
_ON_DIMS: dict[str, _Function] = _ON_EITHER | {
    "Max": dims.maximum,
    "Min": dims.minimum,
    "Abs": lambda x: dims.maximum(x, -x),
}
_ON_TENSORS: dict[str, _Function] = _ON_EITHER | {
    "Max": _chain(ops.maximum),
    "Min": _chain(ops.minimum),
    "Abs": abs,
    "ToFloat": _floats(lambda x: x),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _floats(operator.truediv)),
    **dict.fromkeys(("Pow", "FloatPow"), _floats(operator.pow)),
    "PowByNatural": lambda a, b: _whole(ops.rint)(_floats(operator.pow)(a, b)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _whole(ops.ceil)),
    **dict.fromkeys(("FloorToInt", "floor"), _whole(ops.floor)),
    "TruncToInt": _whole(ops.trunc),
    "RoundToInt": _whole(ops.rint),
    "TruncToFloat": _floats(ops.trunc),
    **{f"OpaqueUnaryFn_{name}": _floats(getattr(ops, name)) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": _chain(operator.and_),
    "Or": _chain(operator.or_),
    "Not": operator.invert,
}
_GUARDS: dict[str, Callable[[Dim, Dim], tuple[Dim, str, Dim]]] = {
    "Equality": lambda a, b: (a, "==", b),
    "Unequality": lambda a, b: (a, "!=", b),
    "LessThan": lambda a, b: (a, "<=", b),
    "StrictLessThan": lambda a, b: (a + 1, "<=", b),
    "GreaterThan": lambda a, b: (b, "<=", a),
    "StrictGreaterThan": lambda a, b: (b + 1, "<=", a),
}
# Python rounds a quotient of lengths through a float, as in `math.ceil(n / 4)`.
_ROUNDED: dict[str, Callable[[Dim, Dim], Dim]] = {
    "CeilToInt": dims.ceil_div,
    "FloorToInt": operator.floordiv,
    "TruncToInt": lambda a, b: dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b,
}


class Scalars:
    """A symbol is bound to a Dim if it is the length of an axis, and to a tensor if it is data."""

    def __init__(self, builder: Builder, shape_env: Any) -> None:
        self._builder, self._env, self._known = builder, shape_env, KnownValues(builder)
        self.bound: dict[Formula, Dim | Tensor] = {}

    def dim(self, number: Any) -> Dim:
        """An integer that comes from data ends a segment of the plan."""
        return self._dim(number.node.expr) if isinstance(number, torch.SymInt) else int(number)

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.dim, sizes))

    def value(self, number: Any) -> Tensor:
        return self._tensor(number.node.expr)

    def unbound(self, number: Any) -> list[Formula]:
        symbols = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else ()
        return [symbol for symbol in symbols if symbol not in self.bound]

    def bind(self, number: Any, value: Dim | Tensor) -> None:
        """Gives its value to the symbol that an input or an op brings in. A bool is `symbol == 1`."""
        if not isinstance(number, SYMBOLIC):
            return
        formula = number.node._expr  # As it was before it was equated with another.
        if isinstance(number, torch.SymBool) and len(formula.free_symbols) == 1:
            (formula,) = formula.free_symbols
        if formula.is_Symbol and formula not in self.bound:
            wide = FLOAT64 if isinstance(number, torch.SymFloat) else INT64
            self.bound[formula] = value.astype(wide) if isinstance(value, Tensor) else value

    def require(self, condition: Formula, need: str = "") -> None:
        """Refuses the runs in which it is false. `need` has the words for that, as in a guard."""
        name = type(condition).__name__
        if name in ("And", "BooleanTrue"):
            for part in condition.args:
                self.require(part, need)
        elif name in _GUARDS and all(side.is_integer for side in condition.args):
            self._builder.assume(*_GUARDS[name](*map(self._dim, condition.args)), need)
        else:
            require(self._tensor(condition))

    def _dim(self, formula: Formula) -> Dim:
        name, args = type(formula).__name__, formula.args
        if formula.is_Integer:
            return int(formula)
        if formula.is_Symbol and not isinstance(value := self._symbol(formula), Tensor):
            return value
        if name == "Pow" and args[1].is_Integer and args[1] > 0:
            return dims.product([self._dim(args[0])] * int(args[1]))
        if name in _ON_DIMS and all(arg.is_integer for arg in args):
            return _ON_DIMS[name](*map(self._dim, args))  # type: ignore[no-any-return]
        if name in _ROUNDED and (ratio := self._ratio(args[0])):
            return _ROUNDED[name](*ratio)
        value, length = self._tensor(formula), self._builder.measure
        if (known := self._known.of(value.astype(INT64))) is not None:  # It is a tensor, but follows from lengths.
            return as_dim(known.item())
        if self._env.bound_sympy(formula).lower >= 0:
            return length(value)
        return length(ops.maximum(value, 0)) - length(ops.maximum(-value, 0))

    def _ratio(self, formula: Formula) -> tuple[Dim, Dim] | None:
        """A float that is an exact fraction, such as `n / 4` or `n * 0.5`, with a positive denominator."""
        match type(formula).__name__, formula.args:
            case "IntTrueDiv", (top, bottom) if bottom.is_positive:
                return self._dim(top), self._dim(bottom)
            case "ToFloat", (whole,):
                return self._dim(whole), 1
            case "Mul", (factor, rest) if factor.is_Float and type(rest).__name__ == "ToFloat":
                up, down = float(factor).as_integer_ratio()
                return (self._dim(rest.args[0]) * up, down) if max(abs(up), down) <= 1 << 16 else None
        return None

    def _tensor(self, formula: Formula) -> Tensor:
        name, builder = type(formula).__name__, self._builder
        if formula.is_Symbol:
            value = self._symbol(formula)
            return value if isinstance(value, Tensor) else builder.literal(value, INT64)
        if name in ("BooleanTrue", "BooleanFalse"):
            return builder.constant(bool(formula))
        if formula.is_Number:
            return builder.constant(int(formula) if formula.is_Integer else float(formula))
        if name == "Piecewise":  # Its last condition is always true.
            (value, condition), *rest = formula.args
            return ops.where(*self._promoted([condition]), *self._promoted([value, formula.func(*rest)]))
        if name not in _ON_TENSORS:
            raise GraphkilnError(f"cannot compute the number {formula}: {name} is not supported")
        result: Tensor = _ON_TENSORS[name](*self._promoted(formula.args))
        return result.astype(INT64) if formula.is_integer and result.dtype == FLOAT64 else result

    def _promoted(self, formulas: Sequence[Formula]) -> list[Tensor]:
        values = list(map(self._tensor, formulas))
        return [x.astype(FLOAT64) for x in values] if any(x.dtype == FLOAT64 for x in values) else values

    def _symbol(self, symbol: Formula) -> Dim | Tensor:
        if symbol in self.bound:
            return self.bound[symbol]
        if (equal := self._env.replace(symbol)) == symbol:
            raise GraphkilnError(f"the number {symbol} is no length of an input, and no op computes it")
        return self._dim(equal) if symbol.is_integer else self._tensor(equal)


def require(condition: Tensor) -> None:
    """Fails the run unless it holds: -1 is no length."""
    condition.builder.measure(condition.astype(BOOL).astype(INT64) - 1)
