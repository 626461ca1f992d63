"""Reads a `.kiln` file. docs/deploy.md describes it.

The graph, the options and the tuning are for every release to read. The program is only for the code that wrote it.
"""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.base.reading import reading
from graphkiln.base.release import VERSION
from graphkiln.engine import tuning_file
from graphkiln.engine.host import cpu_identity
from graphkiln.engine.sources import Imported, Language, ModelSource, Outputs, Saved, select
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.storage.archive import Archive, damaged, well_formed
from graphkiln.runtime.storage.fingerprint import own_fingerprint
from graphkiln.runtime.storage.programs import read_program

if TYPE_CHECKING:
    pass


class _Kiln:
    """An open `.kiln`. `name` is what errors call it."""

    def __init__(self, archive: Archive, name: str) -> None:
        self._archive, self._name, manifest = archive, name, archive.manifest
        with self._reading("manifest"):
            self._release, self._graph, self._source_ops = (
                _typed(manifest[key], str) for key in ("release", "graph", "source_ops")
            )
            # Not a digest that the file merely claims: it is the key of whatever is compiled from the graph.
            self._digest = graph_digest(self._graph)
            self._program = manifest["program"] if manifest["program"]["code"] == own_fingerprint() else None

    def source(self) -> ModelSource:
        """It refers to this object, which must not refer back: a closed model's file would stay mapped."""
        manifest = self._archive.manifest
        with self._reading("manifest"):
            options = Options(**{f.name: _typed(manifest["options"].get(f.name), f.type) for f in fields(Options)})
            if complaint := tuning_file.complaint_about(machines := manifest["tuning"]):
                raise damaged(complaint)
            tunings = {  # A file has one model, so how its writer made the digest of that does not matter.
                key: Tuning(section.get("kernels", {}), bool(section.get("plain_attention")))
                for key, section in machines.items()
            }
            if (language := manifest.get("language")) is not None:
                tokenizer = partial(self._tokenizer, _typed(language["tokenizer"], str))
                language = Language(_typed(language["context"], int), tokenizer)
            cpu = None
            if self._program and self._program["machine"] and self._program["machine"] == machine():
                cpu = Target(**{f.name: _typed(self._program["cpu"][f.name], f.type) for f in fields(Target)})
        saved = Saved(self._name, options, tunings, cpu, self._program_with)
        return ModelSource(self._digest, self._load, language=language, saved=saved)

    def _program_with(self, identity: str) -> Program | None:
        """Over weights that stay in the file."""
        with self._reading("program"):
            if self._program and self._program["for"] == identity:
                return read_program(self._archive, self._program["part"], self._archive.view)
        why = "another CPU, device or set of options" if self._program else "another release"
        log.info("%s was saved for %s, so its graph is compiled", self._name, why)
        return None

    def _load(self, outputs: Outputs) -> Imported:
        from graphkiln.ir.text.parser import from_text

        with self._reading("graph"):
            view = cache(self._archive.view)
            try:
                graph = from_text(self._archive.read(self._graph).decode(), lambda part: view(part).data)
            except GraphkilnError as error:
                writer = f" (graphkiln {self._release:.20} saved it, and this is {VERSION})"
                raise GraphkilnError(f"its graph: {error}{writer * (self._release != VERSION)}") from None
            source_ops = json.loads(self._archive.read(self._source_ops))
            graph = replace(graph, source_ops={origin: _typed(op, str) for origin, op in source_ops.items()})
            return Imported(select(graph, outputs), self._digest)

    def _tokenizer(self, part: str) -> bytes:
        with self._reading("tokenizer"):
            _typed(json.loads(data := self._archive.read(part)), dict)
            return data

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        with reading(self._name), well_formed(what):
            yield


def open_kiln(path: Path, name: object) -> ModelSource:
    with reading(name):
        archive = Archive.open(path)
    return _Kiln(archive, str(name)).source()


def kiln_in_memory(data: Array, name: str) -> ModelSource:
    with reading(name):
        archive = Archive.in_memory(data)
    return _Kiln(archive, name).source()


def graph_digest(graph_part: str) -> str:
    return digest("kiln", graph_part)


def machine() -> str | None:
    """Machines with one identity have one Target. It is None where only LLVM can tell."""
    return digest(platform.machine(), *identity) if (identity := cpu_identity()) else None


def _typed(value: Any, expected: Any) -> Any:
    if not isinstance(value, expected):
        raise TypeError
    return value
