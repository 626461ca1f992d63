"""A program as parts of an archive. A `.kiln` has them all; the cache keeps each large weight in a file of its own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from graphkiln.base.mapping import check_files
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.serialize import plan_from_json, to_json
from graphkiln.runtime.storage.archive import Archive, Packer, parse_json
from graphkiln.runtime.storage.cache import Cache

_MAX_INLINE = 1 << 16  # Bytes. A smaller weight is not worth a file and a mapping.


def add_program(packer: Packer, program: Program, elsewhere: Mapping[int, str] = {}) -> str:
    """Returns the part that lists the others. `elsewhere` has the digests of weights that are to be left out."""
    content = {
        "plan": to_json(program.plan),
        "binaries": {name: packer.add(binary) for name, binary in sorted(program.binaries.items())},
        "data": {number: elsewhere.get(number) or packer.add(array) for number, array in program.data.items()},
    }
    return packer.add_json(content)


def read_program(archive: Archive, part: str, weight: Callable[[str], Array]) -> Program:
    """`weight` finds the bytes that have a digest."""
    content = parse_json(archive.read(part), {"plan": dict, "binaries": dict, "data": dict}, "program")
    weight = cache(weight)
    data = {int(number): weight(name) for number, name in content["data"].items()}
    binaries = {kernel: archive.read(name) for kernel, name in content["binaries"].items()}
    return Program(plan_from_json(content["plan"]), data, binaries)


class SharedWeights:
    """Trades large weights for the cache's mapped copies, which take no memory until a run reads them."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._stored: dict[int, tuple[Array, str]] = {}  # What `keep` has returned, by id, and its key in the cache.

    def keep(self, array: Array) -> Array:
        """The same values, in memory that does not view a model's file."""
        if id(array) in self._stored:
            return array
        if array.nbytes <= _MAX_INLINE:
            return np.require(array, requirements=["C", "O"])
        array = np.ascontiguousarray(array)
        key, mapped = self.cache.put_weight(array)
        kept = np.require(array, requirements="O") if mapped is None else mapped.view(array.dtype).reshape(array.shape)
        self._stored[id(kept)] = kept, key
        return kept

    def share(self, program: Program) -> Program:
        data = {number: self.keep(array) for number, array in program.data.items()}
        check_files(program.data.values())
        return replace(program, data=data)

    def save(self, key: str, program: Program, dependencies: Mapping[str, str]) -> Program:
        """Stores a program, and returns it shared. `dependencies` has the digests of further files."""
        program, packer = self.share(program), Packer()
        keys = {n: self._stored[id(array)][1] for n, array in program.data.items() if id(array) in self._stored}
        manifest = {"program": add_program(packer, program, keys), "dependencies": dependencies}
        if program.snapshot is not None:
            snapshot = self.keep(program.snapshot)
            program = replace(program, snapshot=snapshot)
            stored = self._stored.get(id(snapshot))
            manifest["snapshot"] = stored[1] if stored else packer.add(snapshot)
        self.cache.put("models", key, b"".join(packer.chunks(manifest)))
        return program


class _EvictedError(Exception):
    """A weight is no longer in the cache."""


def load_program(
    cache: Cache, key: str, digest_of: Callable[[str], str | None]
) -> tuple[Program, dict[str, str]] | None:
    """The program and its dependencies. `digest_of` gives the present digest of a dependency."""
    if (entry := cache.get("models", key)) is None:
        return None
    archive = Archive.in_memory(np.frombuffer(entry, np.uint8))
    dependencies = archive.manifest["dependencies"]
    if any(digest_of(name) != expected for name, expected in dependencies.items()):
        return None

    def weight(name: str) -> Array:
        if (found := archive.view(name) if name in archive else cache.get_weight(name)) is None:
            raise _EvictedError
        return found

    try:
        program = read_program(archive, archive.manifest["program"], weight)
        if "snapshot" in archive.manifest:
            program = replace(program, snapshot=weight(archive.manifest["snapshot"]))
        return program, dependencies
    except _EvictedError:
        return None
