"""Writes a `.kiln` file."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from graphkiln.base.digest import as_bytes
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.release import VERSION
from graphkiln.compiler.stateful.pairs import find_pairs
from graphkiln.engine import tuning_file
from graphkiln.engine.cases import Case, Fork
from graphkiln.engine.host import host
from graphkiln.engine.kiln import graph_digest, machine
from graphkiln.engine.programs import Compiled, Programs
from graphkiln.engine.sources import SUFFIX
from graphkiln.ir.graph import Graph
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from graphkiln.ir.undecided import OfInput
from graphkiln.runtime.storage.archive import Packer, is_archive
from graphkiln.runtime.storage.atomic import replacing
from graphkiln.runtime.storage.fingerprint import own_fingerprint
from graphkiln.runtime.storage.programs import add_program


def save(programs: Programs, name: str) -> None:
    if "\0" in name or name.endswith(os.sep):  # pathlib would drop the slash, and write a file with a folder's name.
        raise GraphkilnError(f"cannot write {name!r:.200}, which is not the name of a file")
    path = Path(name)
    try:
        if path.exists() and not (path.is_file() and _replaceable(path)):
            raise GraphkilnError(f"{path} exists, and is not a .kiln file; choose another name")
        with replacing(path) as file:
            file.writelines(pack(programs))
    except OSError as error:
        raise GraphkilnError(f"cannot write {path}: {error.strerror}") from None


def pack(programs: Programs) -> Iterator[bytes | memoryview]:
    """The bytes of a `.kiln`."""
    if not programs.has_run:
        programs.usual_case()  # That compiles it.
    recipe, writer = programs.recipe, _Writer(programs)
    manifest, root = writer.manifest(Case()), programs.entry(Case())
    if manifest is None:
        assert isinstance(root, Fork)
        raise GraphkilnError(f"{root.undecided}; run it on each case that you want saved, and then save it")
    if recipe.source.metadata:
        manifest["metadata"] = writer.packer.add_json(dict(recipe.source.metadata))
    if recipe.source.fills:
        manifest["fills"] = dict(recipe.source.fills)
    has_cases_or_defaults = isinstance(root, Fork) or root.executable.defaults
    newer = recipe.options.state or recipe.options.stream or recipe.tuning.arithmetic or has_cases_or_defaults
    has_pools = not isinstance(root, Fork) and root.executable.keeper.tables
    newest = recipe.options.skip_padding or recipe.options.precision == "bfloat16" or has_pools
    return writer.packer.chunks(manifest, version=3 if newest else 2 if newer else 1)


class _Writer:
    def __init__(self, programs: Programs) -> None:
        self.packer, self._entries = Packer(), programs.entries
        self._compiled = [entry for entry in self._entries.values() if isinstance(entry, Compiled)]
        self._kernels = [key for each in self._compiled for key in each.executable.plan.kernel_keys]

    def manifest(self, case: Case) -> dict[str, Any] | None:
        """With those of the cases that follow from it. There is none for a question that no run has answered."""
        entry = self._entries[case]
        others = [other for other in self._entries if other == other.graph != case and other.parent == case]
        cases = [other for other in others if other.answers]
        variants = [other for other in others if other.unshared and not other.answers]
        overrides = [other for other in others if not (other.unshared or other.answers)]
        fed = [{"fed": each.fed, "then": then} for each in overrides if (then := self.manifest(each))]
        listed = [{"unshared": each.unshared[-1], "then": then} for each in variants if (then := self.manifest(each))]
        extra: dict[str, Any] = {
            name: entries for name, entries in (("variants", listed), ("overrides", fed)) if entries
        }
        if isinstance(entry, Compiled):
            return self._of_graph(entry) | extra
        answered = [{"answer": each.answers[-1], "then": then} for each in cases if (then := self.manifest(each))]
        if any(each["answer"] == entry.undecided.usual for each in answered):
            extra["usual"] = entry.undecided.usual
        return _question(entry) | {"cases": answered} | extra if answered or extra else None

    def _of_graph(self, whole: Compiled) -> dict[str, Any]:
        """The parts of a stream and the plain programs come from the same graph."""
        recipe, device, packer = whole.recipe, whole.recipe.device, self.packer
        own = [each.recipe for each in self._compiled if each.case.graph == whole.case]
        try:
            graph, programs = recipe.imported().graph, [each.program() for each in own]
        except GraphkilnError as error:
            raise GraphkilnError(
                f"saving or pickling a model needs the source that it was compiled from: {error}"
            ) from None
        pairs = find_pairs(graph, recipe.options.state) if recipe.options.state else {}
        state = tuple(pairs.items()) or None
        stored = [
            replace(each, options=replace(each.options, state=state), tuning=each.tuning.only(self._kernels))
            for each in own
        ]
        # The programs come first, so that what a load reads is all in one piece.
        parts = {each.identity: add_program(packer, program) for each, program in zip(stored, programs, strict=True)}
        text, tuning = _add_graph(packer, graph), recipe.tuning.only(self._kernels)
        manifest: dict[str, Any] = {
            "release": VERSION,
            "program": {
                "parts": parts,
                "code": own_fingerprint(),
                "cpu": asdict(device.cpu),
                "machine": machine() if device.cpu == host() else None,
            },
            "graph": text,
            "source_ops": packer.add_json(dict(graph.source_ops)),
            "options": asdict(replace(recipe.options, device=device.kind, state=state)),
            "tuning": {tuning_file.hardware_of(device): tuning_file.section_with({}, graph_digest(text), tuning)},
        }
        if (language := recipe.source.language) and recipe.outputs is None:
            manifest["language"] = language.cache | {"tokenizer": packer.add(language.tokenizer())}
        return manifest


def _question(fork: Fork) -> dict[str, Any]:
    question, inputs = fork.question, fork.undecided.inputs
    return {
        "question": asdict(question) if isinstance(question, OfInput) else {"wanted": "length", "name": str(question)},
        "inputs": [{"name": x.name, "dtype": x.dtype.name, "shape": list(map(str, x.shape))} for x in inputs],
        "outputs": list(fork.undecided.outputs),
    }


def _add_graph(packer: Packer, graph: Graph) -> str:
    text = to_text(graph, lambda array: repr(packer.add(array)))
    try:  # Better now than on the one machine that needs it.
        from_text(text, lambda part: as_bytes(packer.parts[part]))
    except GraphkilnError as error:
        raise GraphkilnError(f"the model cannot be saved, since its graph would not read back: {error}") from None
    return packer.add(text.encode())


def _replaceable(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX or not path.stat().st_size or is_archive(path)
