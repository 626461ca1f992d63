"""What a compile process does: kernel source to LLVM IR, and that to object code for a Target."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types

from graphkiln.backends.cpu.native import dispatcher
from graphkiln.backends.cpu.native.checking import agrees_with_twin
from graphkiln.backends.cpu.native.lowering import lower
from graphkiln.backends.cpu.native.primitives import PointerType
from graphkiln.backends.cpu.native.translation import syntax_tree
from graphkiln.backends.cpu.native.vocabulary import OPERATORS, micro_kernel, vocabulary
from graphkiln.backends.cpu.tile.vec import I64
from graphkiln.ir.dtypes import INT64, UINT8, as_dtype
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import Target

_WORDS = PointerType(INT64)
_SHUFFLES = {"avx512bw": 64, "avx2": 32, "ssse3": 16, "neon": 16}


def object_code(source: Source, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(_optimised(source, target)))


def assembly(source: Source, target: Target) -> bytes:
    return str(_machine(target).emit_assembly(_optimised(source, target))).encode()


def verdict(source: Source, target: Target) -> bytes:
    """On the row of the table that the source is named for. A process cannot judge another family's instructions."""
    foreign = target.triple != llvm.get_process_triple()
    return b"passed" if foreign or agrees_with_twin(source.name, target, object_code) else b"failed"


def _optimised(source: Source, target: Target) -> Any:
    module = ir.Module(source.name)
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    # For the micro-kernels.
    module.native_half, module.has_zmm = target.native_half, "+avx512f" in target.features.split(",")
    module.register_of_bytes = _register_of_bytes(target)
    module.has_avx2 = "+avx2" in target.features.split(",")
    if source.name == abi.DISPATCHER:
        names: dict[Any, Any] = OPERATORS | vars(dispatcher)
        _export(module, syntax_tree(dispatcher.walk), names, [_WORDS], _in_registers)
        _export(module, syntax_tree(dispatcher.serve), names, [_WORDS, types.int64], _in_registers)
    else:
        names = vocabulary(target.native_half) | {called.name: micro_kernel(called.name) for called in source.calls}
        params = [types.int64 if param == "length" else PointerType(as_dtype(param)) for param in source.params]
        if source.name.startswith(abi.MICRO_KERNEL):
            _export(module, syntax_tree(source.text), names, params, _in_registers)
        else:
            params += [types.int64, PointerType(UINT8), _WORDS]
            _export(module, syntax_tree(source.text), names, params, _through_frame)
    module = llvm.parse_assembly(str(module))
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(_machine(target), options)
    passes.getModulePassManager().run(module, passes)
    return module


def _register_of_bytes(target: Target) -> int:
    """The width of the widest register whose bytes one instruction can shuffle, or 0."""
    features = target.features.split(",")
    return max((width for name, width in _SHUFFLES.items() if f"+{name}" in features), default=0)


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    reloc, features = "default", target.features
    if target.triple.startswith("x86_64"):
        # Otherwise LLVM splits vpdpwssd in two for the sake of its latency, which a tile's many sums already hide.
        reloc, features = "static", f"{features},+fast-dpwssd".lstrip(",")
    # The JIT's code model, since the loader may put code and its constants any distance apart.
    return family.create_target_machine(target.cpu, features, 2, reloc, codemodel="jitdefault", jit=True)


Entry = Callable[[Any, str, int], tuple[Any, list[Any]]]


def _in_registers(module: Any, name: str, count: int) -> tuple[Any, list[Any]]:
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    return ir.IRBuilder(entry.append_basic_block()), list(entry.args)


def _through_frame(module: Any, name: str, count: int) -> tuple[Any, list[Any]]:
    b, (frame, slots, task, scratch) = _in_registers(module, name, 4)

    def word(address: Any, at: Any) -> Any:
        return b.load(b.gep(b.inttoptr(address, I64.as_pointer()), [at]))

    return b, [*(word(frame, word(slots, I64(number))) for number in range(count - 3)), task, scratch, frame]


def _export(
    module: Any, tree: ast.FunctionDef, names: Mapping[object, Any], params: Sequence[Any], entry: Entry
) -> None:
    """Adds a C function with the tree's name. `entry` makes it, and finds the arguments."""
    body = lower(tree, names, params, module)
    body.linkage = "internal"
    body.attributes.add("alwaysinline")
    b, words = entry(module, tree.name, len(params))
    b.function.attributes.add("nounwind")
    expected = (arg.type for arg in body.args[1:])
    args = [word if want == I64 else b.inttoptr(word, want) for word, want in zip(words, expected, strict=True)]
    result = b.alloca(I64)
    b.call(body, [result, *args])
    b.ret(b.load(result))
