"""Whole programs in the cache. A warm start reads one entry, and maps the large weights that it names."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from graphkiln.ir.digest import as_bytes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Program
from graphkiln.ir.serialize import plan_from_json, to_json
from graphkiln.runtime.cache import Cache

_MAX_INLINE = 1 << 16  # Bytes. A smaller weight is not worth a file and a mapping.


def share_weights(cache: Cache, program: Program) -> tuple[Program, dict[int, str]]:
    """The program over the cache's copy of its large weights, and their keys. No array still views a model's file."""
    stored = {number: cache.put_weight(array) for number, array in program.data.items() if array.nbytes > _MAX_INLINE}
    data = {number: array for number, (_, array) in stored.items() if array is not None}
    data |= {
        number: np.require(array, requirements="O") for number, array in program.data.items() if number not in data
    }
    return replace(program, data=data), {number: key for number, (key, _) in stored.items()}


def save_program(cache: Cache, key: str, program: Program, dependencies: Mapping[str, str]) -> Program:
    """Returns the program over the cache's copy of its weights. `dependencies` has the digests of further files."""
    blob = bytearray()

    def inline(data: bytes | memoryview) -> list[int]:
        blob.extend(data)
        return [len(blob) - len(data), len(blob)]

    program, keys = share_weights(cache, program)
    places = {number: keys.get(number) or inline(as_bytes(array)) for number, array in program.data.items()}
    binaries = {name: inline(binary) for name, binary in program.binaries.items()}
    header = {"plan": to_json(program.plan), "data": places, "binaries": binaries, "dependencies": dependencies}
    cache.put("models", key, json.dumps(header).encode() + b"\n" + blob)
    return program


def load_program(
    cache: Cache, key: str, digest_of: Callable[[str], str | None]
) -> tuple[Program, dict[str, str]] | None:
    """The program and its dependencies. `digest_of` gives the present digest of a dependency."""
    if (entry := cache.get("models", key)) is None:
        return None
    text, _, blob = entry.partition(b"\n")
    header = json.loads(text)
    if any(digest_of(name) != expected for name, expected in header["dependencies"].items()):
        return None
    data: dict[int, Array] = {}
    for number, place in header["data"].items():
        array = cache.get_weight(place) if isinstance(place, str) else np.frombuffer(blob[slice(*place)], np.uint8)
        if array is None:
            return None
        data[int(number)] = array
    binaries = {name: blob[start:end] for name, (start, end) in header["binaries"].items()}
    return Program(plan_from_json(header["plan"]), data, binaries), header["dependencies"]
