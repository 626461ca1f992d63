"""Has Numba infer the types of a function, and lower it to LLVM IR.

Its contexts here know only the primitives, so none of Numba's own overloads is ever imported or searched.
"""

import ast
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

from numba.core import base, callconv, cgutils, compiler, funcdesc, ir, lowering, targetconfig, typeinfer, types, typing

from graphkiln.backends.cpu.native.primitives import Primitive
from graphkiln.backends.cpu.native.translation import translate
from graphkiln.backends.cpu.tile.vec import I64


def lower(tree: ast.FunctionDef, names: Mapping[object, Any], params: Sequence[Any], module: Any) -> Any:
    """Adds the function to `module`, and returns it. Its first argument is where it stores its int64 result."""
    (function, temporaries), context = translate(tree, names), _context()
    inferer = typeinfer.TypeInferer(context.typing_context, function, _NO_WARNINGS)
    for number, (name, param) in enumerate(zip(function.arg_names, params, strict=True)):
        inferer.seed_argument(name, number, param)
    inferer.seed_return(types.int64)
    inferer.build_constraint()
    inferer.propagate()
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        function, *inferer.unify(), mangler=context.mangler, inline=False, noalias=False, abi_tags=()
    )
    with targetconfig.ConfigStack().enter(compiler.Flags()):
        lowerer = _Lowerer(
            context, SimpleNamespace(create_ir_module=lambda _: module), description, function, temporaries
        )
        lowerer.lower_normal_function(description)
    return lowerer.function


_NO_WARNINGS = SimpleNamespace(catch_warnings=lambda **_: nullcontext())


class _TypingContext(typing.BaseContext):  # type: ignore[misc]
    def resolve_value_type(self, value: Any) -> Any:
        return value.numba_type if isinstance(value, Primitive) else super().resolve_value_type(value)

    def resolve_function_type(self, callee: Any, args: Sequence[Any], keywords: object) -> Any:
        return callee.primitive.typed(args)


class _TargetContext(base.BaseContext):  # type: ignore[misc]
    @cached_property
    def call_conv(self) -> Any:
        return callconv.MinimalCallConv(self)

    def codegen(self) -> None:
        """Numba's own would optimise a function for the host alone, and never free it."""

    def get_constant_generic(self, b: Any, numba_type: Any, value: Any) -> Any:
        return self.get_value_type(numba_type)(None if isinstance(value, Primitive) else value)

    def cast(self, b: Any, value: Any, source: Any, target: Any) -> Any:
        """A literal has the bits of its plain type. Only a bool and an integer ever differ."""
        if target == types.boolean and value.type == I64:
            return b.icmp_signed("!=", value, I64(0))
        return b.zext(value, I64) if target == types.int64 and value.type != I64 else value

    def make_tuple(self, b: Any, numba_type: Any, values: Sequence[Any]) -> Any:
        return cgutils.make_anonymous_struct(b, values, self.get_value_type(numba_type))


@cache
def _context() -> Any:
    return _TargetContext(_TypingContext(), "cpu")


class _Lowerer(lowering.Lower):  # type: ignore[misc]
    """A variable that is assigned once is its LLVM value, and needs no stack slot."""

    def __init__(self, context: Any, library: Any, description: Any, function: Any, temporaries: set[str]) -> None:
        self._singly_assigned_vars, self._blk_local_varmap = temporaries, dict[str, Any]()
        super().__init__(context, library, description, function)

    def init(self) -> None:
        """It would search for such variables."""

    def lower_block(self, block: Any) -> None:
        for statement in block.body:
            if isinstance(statement, ir.Assign):
                name, self.loc = statement.target.name, statement.loc
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            else:
                self.lower_inst(statement)

    def alloca(self, name: str, numba_type: Any) -> Any:
        return cgutils.alloca_once(self.builder, self.context.get_value_type(numba_type))

    def lower_call(self, result_type: Any, call: Any) -> Any:
        params, values = self.fndesc.calltypes[call].args, [self.loadvar(arg.name) for arg in call.args]
        return self.typeof(call.func.name).primitive.emit(self.builder, params, values)[1]
