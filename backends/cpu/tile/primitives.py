"""Makes a function over `Vec`s callable from Numba source.

A primitive is written once. Numba learns its result type by running it on a scratch LLVM function, and lowers it by
running it again. Nothing is compiled on the side, which keeps a kernel's compile time low.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.datamodel import default_manager, models, register_default
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global, signature

from graphkiln.backends.cpu.tile.vec import Pointer, Vec, element_type, memory_type
from graphkiln.ir.dtypes import DType, as_dtype


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"tile({element}, {lanes})")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: TileType | PointerType) -> None:
        if isinstance(numba_type, TileType):
            super().__init__(manager, numba_type, ir.VectorType(element_type(numba_type.element), numba_type.lanes))
        else:
            super().__init__(manager, numba_type, memory_type(numba_type.element).as_pointer())


register_default(TileType)(_Model)
register_default(PointerType)(_Model)


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Parameters annotated `int` must be literals. Others arrive as a Vec, a Pointer, or a tuple of those."""

    def handle(*_args: Any, **_kwargs: Any) -> Any:
        raise TypeError("a primitive can only be called from a kernel")

    handle.__name__ = handle.__qualname__ = function.__name__
    infer_global(handle, types.Function(_template(handle, function, lambda _: True)))
    lower_builtin(handle, types.VarArg(types.Any))(_lowering(function))
    return handle


def overload_operator(operator: Any, function: Callable[..., Any], arity: int) -> None:
    """Gives an operator a meaning wherever an operand is a tile or a pointer."""
    ours = (TileType, PointerType)
    infer_global(operator)(_template(operator, function, lambda args: any(isinstance(arg, ours) for arg in args)))
    patterns = [(mine, *[types.Any] * (arity - 1)) for mine in ours] + [(types.Number, TileType)] * (arity == 2)
    for pattern in patterns:
        lower_builtin(operator, *pattern)(_lowering(function))


@cache
def _literal_positions(function: Callable[..., Any]) -> frozenset[int]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(number for number, parameter in enumerate(parameters) if parameter.annotation is int)


def _template(operator: Any, function: Callable[..., Any], applies: Callable[[Any], bool]) -> type:
    def generic(_self: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not applies(args):
            return None
        if keywords:
            bound = inspect.signature(function).bind(*args, **keywords)
            bound.apply_defaults()
            args = tuple(types.none if arg is None else arg for arg in bound.args)
        literals = _literal_positions(function)
        if not all(isinstance(args[number], types.IntegerLiteral) for number in literals):
            return None
        args = tuple(arg if number in literals else types.unliteral(arg) for number, arg in enumerate(args))
        found = signature(_result_type(function, args), *args)
        return found.replace(pysig=inspect.signature(function)) if keywords else found

    return type("Template", (AbstractTemplate,), {"key": operator, "generic": generic, "prefer_literal": True})


@cache
def _result_type(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if inspect.signature(function).return_annotation is None:
        return types.none
    parameters = [default_manager[arg].get_value_type() for arg in args]
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "scratch")
    result = _emit(function, ir.IRBuilder(scratch.append_basic_block()), args, scratch.args)
    if isinstance(result, Pointer):
        return PointerType(result.dtype)
    return getattr(types, result.dtype.name) if result.weak else TileType(result.dtype, result.lanes)


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, b: Any, found: Any, values: Any) -> Any:
        result = _emit(function, b, found.args, values)
        if result is None:
            return context.get_dummy_value()
        return result.scalar if isinstance(result, Vec) and result.weak else result.value

    return lower


def _emit(function: Callable[..., Any], b: Any, args: Any, values: Any) -> Any:
    literals = _literal_positions(function)
    pairs = enumerate(zip(args, values, strict=True))
    return function(*(arg.literal_value if n in literals else _wrap(b, arg, value) for n, (arg, value) in pairs))


def _wrap(b: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, TileType):
        return Vec(b, value, numba_type.element)
    if isinstance(numba_type, PointerType):
        return Pointer(b, value, numba_type.element)
    if isinstance(numba_type, types.BaseTuple):
        return tuple(_wrap(b, part, b.extract_value(value, number)) for number, part in enumerate(numba_type))
    if numba_type == types.none:
        return None
    return Vec.of(b, value, as_dtype(types.unliteral(numba_type).name), weak=True)
