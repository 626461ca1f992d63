"""Links object code into this process."""

from collections.abc import Iterable

import llvmlite.binding as llvm


class Library:
    """Linked object code. It is freed with this object, so whoever holds an address must hold the library too."""

    def __init__(self, binaries: Iterable[bytes]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for binary in binaries:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        found: int = self._engine.get_function_address(function)
        assert found, f"{function} is not in the library"
        return found
