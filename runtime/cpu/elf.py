"""Links our own x86-64 ELF objects, which need very little. Loading LLVM for that would take 50 MB."""

import ctypes
import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphkiln.runtime.memory import make_executable

_X86_64_OBJECT = b"\x7fELF\x02\x01", b"\x01\x00\x3e\x00"
_PROGRAM_BITS, _SYMBOLS, _RELOCATIONS = 1, 2, 4
_WRITABLE, _LOADED = 1, 2
_ABSOLUTE_64, _GLOBAL = 1, 1
_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))

_process = ctypes.CDLL(None)


class NotSimpleError(Exception):
    """The objects need a real linker."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    def __init__(self, data: bytes) -> None:
        if (data[:6], data[16:20]) != _X86_64_OBJECT:
            raise NotSimpleError
        (table,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
        self.data = data
        self.sections = [_Section(*row) for row in _SECTION.iter_unpack(data[table : table + count * _SECTION.size])]
        self.places: dict[int, int] = {}  # Of its loaded sections, in the image.
        (symbols,) = (section for section in self.sections if section.kind == _SYMBOLS)
        names = self.read(self.sections[symbols.link])
        self.symbols = [
            (names[name : names.index(0, name)].decode(), info >> 4 == _GLOBAL, section, value)
            for name, info, _, section, value, _ in _SYMBOL.iter_unpack(self.read(symbols))
        ]

    def read(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def append_to(self, image: bytearray) -> None:
        for number, section in enumerate(self.sections):
            if section.kind == _PROGRAM_BITS and section.flags & (_LOADED | _WRITABLE) == _LOADED:
                image += bytes(-len(image) % max(section.alignment, 1))
                self.places[number] = len(image)
                image += self.read(section)

    def relocations(self, base: int, functions: Mapping[str, int]) -> Iterator[tuple[int, int]]:
        """Each place in the image that takes an address, and the address."""
        for table in (s for s in self.sections if s.kind == _RELOCATIONS and s.info in self.places):
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self.read(table)):
                name, _, section, value = self.symbols[symbol]
                found = base + self.places[section] + value if section in self.places else functions.get(name)
                if kind != _ABSOLUTE_64 or not (found := found or (not section and _in_process(name))):
                    raise NotSimpleError
                yield self.places[table.info] + offset, found + addend


def _in_process(name: str) -> int:
    return ctypes.cast(getattr(_process, name, ctypes.c_void_p()), ctypes.c_void_p).value or 0


def link(binaries: Sequence[bytes]) -> tuple[mmap.mmap, dict[str, int]]:
    """Executable memory, and the addresses of the functions in it."""
    objects, image = list(map(_Object, binaries)), bytearray(1)
    for each in objects:
        each.append_to(image)
    memory = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE)
    memory.write(image)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    functions = {
        name: base + each.places[section] + value
        for each in objects
        for name, exported, section, value in each.symbols
        if exported and section in each.places
    }
    for each in objects:
        for place, address in each.relocations(base, functions):
            struct.pack_into("<Q", memory, place, address)
    make_executable(memory)
    return memory, functions
