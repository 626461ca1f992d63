"""Makes a function over `Vec`s callable from Numba's IR.

A primitive is written once. Numba learns its result type by running it on a scratch LLVM function, and lowers it by
running it again. Nothing is compiled on the side, which keeps a kernel's compile time low.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.datamodel import default_manager, models, register_default
from numba.core.typing.templates import signature

from graphkiln.backends.cpu.tile.vec import I64, Pointer, Vec, element_type, memory_type
from graphkiln.ir.dtypes import DType, as_dtype

_SCALARS = {getattr(types, name): as_dtype(name) for name in ("bool", "int64", "uint64", "float64")}


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"tile({element}, {lanes})")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


class _DataModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: TileType | PointerType) -> None:
        if isinstance(numba_type, TileType):
            super().__init__(manager, numba_type, ir.VectorType(element_type(numba_type.element), numba_type.lanes))
        else:
            super().__init__(manager, numba_type, memory_type(numba_type.element).as_pointer())


register_default(TileType)(_DataModel)
register_default(PointerType)(_DataModel)


class Primitive:
    """Parameters annotated `int` must be literals. Others arrive as a Vec, a Pointer, or a tuple of those.

    If all are plain integers or bools, `on_scalars` takes the builder and their LLVM values in place of `function`.
    Two calls of a `pure` one on the same values are computed once.
    """

    def __init__(
        self, function: Callable[..., Any], on_scalars: Callable[..., Any] | None = None, pure: bool = False
    ) -> None:
        self.function, self.on_scalars, self.pure = function, on_scalars, pure
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self._literals = {number for number, parameter in enumerate(parameters) if parameter.annotation is int}
        self.numba_type = PrimitiveType(self)

    def __call__(self, *args: Any) -> Any:
        raise TypeError("a primitive can only be called from a kernel")

    def __repr__(self) -> str:
        return f"{getattr(self.function, '__name__', 'primitive')} at {id(self):x}"

    def arrange(self, args: Sequence[Any], keywords: Mapping[str, Any], constant: Callable[[Any], Any]) -> list[Any]:
        """All by position. `constant` makes an argument of a default."""
        parameters = list(self.signature.parameters.values())[len(args) :] if keywords else []
        return [*args, *(keywords.get(each.name) or constant(each.default) for each in parameters)]

    def typed(self, args: Sequence[Any]) -> Any:
        return _typed_call(self, tuple(x if n in self._literals else types.unliteral(x) for n, x in enumerate(args)))

    def emit(self, b: Any, args: Sequence[Any], values: Sequence[Any]) -> tuple[Any, Any]:
        """The result's Numba type, and its LLVM value."""
        if self.on_scalars and all(arg in (types.int64, types.boolean) for arg in args):
            value = self.on_scalars(b, *values)
            return types.int64 if value.type == I64 else types.boolean, value
        pairs = enumerate(zip(args, values, strict=True))
        result = self.function(*(x.literal_value if n in self._literals else _wrap(b, x, v) for n, (x, v) in pairs))
        if result is None:
            return types.none, None
        if isinstance(result, Pointer):
            return PointerType(result.dtype), result.value
        if result.weak:
            return next(plain for plain, dtype in _SCALARS.items() if dtype == result.dtype), result.scalar
        return TileType(result.dtype, result.lanes), result.value


class PrimitiveType(types.Dummy):  # type: ignore[misc]
    def __init__(self, primitive: Primitive) -> None:
        self.primitive = primitive
        super().__init__(repr(primitive))


register_default(PrimitiveType)(models.OpaqueModel)


@lru_cache(maxsize=4096)
def _typed_call(primitive: Primitive, args: tuple[Any, ...]) -> Any:
    if primitive.signature.return_annotation is None:
        return signature(types.none, *args)
    parameters = [default_manager[arg].get_value_type() for arg in args]
    module = ir.Module()
    module.register_of_bytes, module.has_zmm = 0, False  # No result's type depends on the target.
    scratch = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), "scratch")
    return signature(primitive.emit(ir.IRBuilder(scratch.append_basic_block()), args, scratch.args)[0], *args)


def _wrap(b: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, TileType):
        return Vec(b, value, numba_type.element)
    if isinstance(numba_type, PointerType):
        return Pointer(b, value, numba_type.element)
    if isinstance(numba_type, types.BaseTuple):
        return tuple(_wrap(b, part, b.extract_value(value, number)) for number, part in enumerate(numba_type))
    if numba_type == types.none:
        return None
    return Vec.of(b, value, _SCALARS[types.unliteral(numba_type)], weak=True)
