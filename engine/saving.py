"""Writes a `.kiln` file."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from graphkiln.base.digest import as_bytes
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.release import VERSION
from graphkiln.engine import tuning_file
from graphkiln.engine.host import host
from graphkiln.engine.kiln import graph_digest, machine
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.session import Session, Sessions
from graphkiln.engine.sources import SUFFIX
from graphkiln.engine.specialising import Fork, Specialiser
from graphkiln.ir.graph import Graph
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from graphkiln.ir.undecided import OfInput
from graphkiln.runtime.storage.archive import Packer, is_archive
from graphkiln.runtime.storage.atomic import replacing
from graphkiln.runtime.storage.fingerprint import own_fingerprint
from graphkiln.runtime.storage.programs import add_program


def save(sessions: Sessions, name: str) -> None:
    if "\0" in name or name.endswith(os.sep):  # pathlib would drop the slash, and write a file with a folder's name.
        raise GraphkilnError(f"cannot write {name!r:.200}, which is not the name of a file")
    path = Path(name)
    try:
        if path.exists() and not (path.is_file() and _replaceable(path)):
            raise GraphkilnError(f"{path} exists, and is not a .kiln file; choose another name")
        with replacing(path) as file:
            file.writelines(pack(sessions))
    except OSError as error:
        raise GraphkilnError(f"cannot write {path}: {error.strerror}") from None


def pack(sessions: Sessions) -> Iterator[bytes | memoryview]:
    """The bytes of a `.kiln`."""
    packer = Packer()
    if not isinstance(sessions, Specialiser):
        recipe, plan = sessions.sole().recipe, sessions.sole().executable.plan
        newer = recipe.options.state or recipe.options.stream or recipe.tuning.arithmetic or plan.defaults
        return packer.chunks(_manifest(recipe, packer), version=2 if newer else 1)
    if not sessions.root.sessions():
        raise GraphkilnError(f"{sessions.root.undecided}; run it on each case that you want saved, and then save it")
    return packer.chunks(_cases(sessions.root, packer), version=2)


def _cases(fork: Fork | Session, packer: Packer) -> dict[str, Any]:
    if isinstance(fork, Session):
        return _manifest(fork.recipe, packer)
    question, served = fork.undecided.question, fork.branches.copy().items()
    return {
        "question": asdict(question) if isinstance(question, OfInput) else {"wanted": "length", "name": str(question)},
        "inputs": [
            {"name": x.name, "dtype": x.dtype.name, "shape": list(map(str, x.shape))} for x in fork.undecided.inputs
        ],
        "outputs": list(fork.undecided.outputs),
        "cases": [
            {"answer": a, "then": _cases(then, packer)}
            for a, then in served
            if isinstance(then, Session) or then.sessions()
        ],
    }


def _manifest(recipe: Recipe, packer: Packer) -> dict[str, Any]:
    device = recipe.device
    try:
        graph, program = recipe.source_graph(), recipe.program()
    except GraphkilnError as error:
        raise GraphkilnError(
            f"saving or pickling a model needs the source that it was compiled from: {error}"
        ) from None
    keys = {step.about.key for on_gpu in (False, True) for step in program.plan.launches(on_gpu).values()}
    tuning = replace(recipe.tuning, kernels={k: choices for k, choices in recipe.tuning.kernels.items() if k in keys})
    manifest: dict[str, Any] = {
        "release": VERSION,
        "program": {
            "part": add_program(packer, program),  # First, so that what a load reads is all in one piece.
            "code": own_fingerprint(),
            "for": replace(recipe, tuning=tuning).identity,
            "cpu": asdict(device.cpu),
            "machine": machine() if device.cpu == host() else None,
        },
        "graph": (text := _add_graph(packer, graph)),
        "source_ops": packer.add_json(dict(graph.source_ops)),
        "options": asdict(replace(recipe.options, device=device.kind)),
        "tuning": {tuning_file.hardware_of(device): tuning_file.section_with({}, graph_digest(text), tuning)},
    }
    if (language := recipe.source.language) and recipe.outputs is None:
        manifest["language"] = language.cache | {"tokenizer": packer.add(language.tokenizer())}
    return manifest


def _add_graph(packer: Packer, graph: Graph) -> str:
    text = to_text(graph, lambda array: repr(packer.add(array)))
    try:  # Better now than on the one machine that needs it.
        from_text(text, lambda part: as_bytes(packer.parts[part]))
    except GraphkilnError as error:
        raise GraphkilnError(f"the model cannot be saved, since its graph would not read back: {error}") from None
    return packer.add(text.encode())


def _replaceable(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX or not path.stat().st_size or is_archive(path)
