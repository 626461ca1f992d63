"""Numba source to object code.

Numba types and lowers a function, and stops there. Its own optimiser and JIT would compile the function a second time,
for the host only, and never free it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from graphkiln.backends.cpu import walker
from graphkiln.backends.cpu.tile.primitives import PointerType
from graphkiln.backends.cpu.tile.vec import I64
from graphkiln.backends.cpu.tile.vocabulary import vocabulary
from graphkiln.ir.dtypes import INT64, as_dtype
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import Target

_WORDS = PointerType(INT64)
cpu_target.target_context.refresh()  # Now, while the parent is still busy, rather than in the first compile.


def object_code(source: Source, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(_optimised(source, target)))


def assembly(source: Source, target: Target) -> bytes:
    return str(_machine(target).emit_assembly(_optimised(source, target))).encode()


def _optimised(source: Source, target: Target) -> Any:
    if source.name == abi.WALKER:
        module = _lower(walker.walk, [_WORDS], types.int64, target, _in_registers)
        module.link_in(_lower(walker.serve, [_WORDS, types.int64], types.int64, target, _in_registers))
    else:
        scope = {**vocabulary(target.native_half), "__name__": "kernel"}
        exec(compile(source.text, source.name, "exec"), scope)
        params = [types.int64 if param == "length" else PointerType(as_dtype(param)) for param in source.params]
        params += [types.int64, PointerType(as_dtype("uint8")), _WORDS]
        module = _lower(scope[source.name], params, types.none, target, _through_frame)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(_machine(target), options)
    passes.getModulePassManager().run(module, passes)
    return module


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    # The JIT's code model, since the loader may put code and its constants any distance apart.
    reloc = "static" if target.triple.startswith("x86_64") else "default"
    return family.create_target_machine(target.cpu, target.features, 2, reloc, codemodel="jitdefault", jit=True)


class _Collector(JITCodeLibrary):  # type: ignore[misc]
    """Keeps the module that Numba emits, instead of compiling it."""

    def __init__(self, target: Target) -> None:
        super().__init__(cpu_target.target_context.codegen(), "kernel")
        self.target = target
        self.module: Any = None

    def create_ir_module(self, name: str) -> Any:
        module = ir.Module(name)
        module.triple, module.data_layout = self.target.triple, str(_machine(self.target).target_data)
        module.native_half = self.target.native_half  # For the micro-kernels.
        return module

    def add_ir_module(self, module: Any) -> None:
        self.module = module


Entry = Callable[[Any, str, int], tuple[Any, list[Any]]]


def _in_registers(module: Any, name: str, count: int) -> tuple[Any, list[Any]]:
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    return ir.IRBuilder(entry.append_basic_block()), list(entry.args)


def _through_frame(module: Any, name: str, count: int) -> tuple[Any, list[Any]]:
    b, (frame, slots, task, scratch) = _in_registers(module, name, 4)

    def word(address: Any, at: Any) -> Any:
        return b.load(b.gep(b.inttoptr(address, I64.as_pointer()), [at]))

    return b, [*(word(frame, word(slots, I64(number))) for number in range(count - 3)), task, scratch, frame]


def _lower(function: Any, params: Sequence[Any], result: Any, target: Target, entry: Entry) -> Any:
    """A module that exports one C function, under `function`'s name. `entry` makes it, and finds the arguments."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model = False, "numpy"
    library = _Collector(target)
    contexts = cpu_target.typing_context, cpu_target.target_context
    lowered = compiler.compile_extra(*contexts, function, tuple(params), result, flags, {}, library=library)

    module = library.module
    body = module.globals[lowered.fndesc.mangled_name]
    body.attributes.add("alwaysinline")
    for value in module.global_values:
        if value is body or isinstance(value, ir.GlobalVariable):
            value.linkage = "internal" if value is body or value.initializer is not None else value.linkage
    b, words = entry(module, function.__name__, len(params))
    b.function.attributes.add("nounwind")
    returned, raised, *expected = (arg.type for arg in body.args)
    args = [word if want == I64 else b.inttoptr(word, want) for word, want in zip(words, expected, strict=True)]
    slot = b.alloca(returned.pointee)
    b.call(body, [slot, b.alloca(raised.pointee), *args])
    b.ret(b.load(slot) if result == types.int64 else I64(0))
    return llvm.parse_assembly(str(module))
