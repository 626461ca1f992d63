"""Links object code into this process."""

from collections.abc import Callable, Iterable, Sequence

from graphkiln.runtime.cpu import elf
from graphkiln.runtime.memory import require_executable_memory


class Library:
    """Linked object code. It is freed with this object, so whoever holds an address must hold the library too."""

    def __init__(self, binaries: Iterable[bytes]) -> None:
        objects = list(binaries)
        self._find: Callable[[str], int | None]
        try:
            self._memory, addresses = elf.link(objects)
            self._find = addresses.get
        except elf.NotSimpleError:
            self._find = _link_with_llvm(objects)

    def address(self, function: str) -> int:
        found = self._find(function)
        assert found, f"{function} is not in the library"
        return found


def _link_with_llvm(binaries: Sequence[bytes]) -> Callable[[str], int]:
    import llvmlite.binding as llvm

    require_executable_memory()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for binary in binaries:
        engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    find: Callable[[str], int] = engine.get_function_address
    return find
