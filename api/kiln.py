"""What a `.kiln` file holds. docs/deploy.md describes it.

The graph, the options and the tuning are for every release to read. The program is only for the code that wrote it.
"""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln import __version__, tuning_file
from graphkiln.archive import Archive, Packer, damaged, is_archive, replace_file, well_formed
from graphkiln.devices import Device
from graphkiln.fingerprint import own_fingerprint
from graphkiln.host import cpu_identity, host
from graphkiln.ir.digest import as_bytes, digest
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.log import log
from graphkiln.ir.plan import Program
from graphkiln.ir.serialize import plan_from_json, to_json
from graphkiln.ir.target import Target
from graphkiln.ir.tuning import Tuning
from graphkiln.options import Options
from graphkiln.sources import SUFFIX, Imported, Language, ModelSource, Outputs, reading, select

if TYPE_CHECKING:
    from graphkiln.ir.graph import Graph
    from graphkiln.recipe import Recipe


class Kiln:
    """An open `.kiln`. `name` is what errors call it."""

    def __init__(self, archive: Archive, name: str) -> None:
        self._archive, self._name, manifest = archive, name, archive.manifest
        with self._reading("manifest"):
            self._release, self._graph, self._source_ops = (
                _typed(manifest[key], str) for key in ("release", "graph", "source_ops")
            )
            # Not a digest that the file merely claims: it is the key of whatever is compiled from the graph.
            self._digest = _digest_of(self._graph)
            self._options = Options(
                **{f.name: _typed(manifest["options"].get(f.name), f.type) for f in fields(Options)}
            )
            if complaint := tuning_file.complaint_about(machines := manifest["tuning"]):
                raise damaged(complaint)
            self._tunings = {  # A file has one model, so how its writer made the digest of that does not matter.
                key: Tuning(section.get("kernels", {}), bool(section.get("plain_attention")))
                for key, section in machines.items()
            }
            self._language = None
            if (language := manifest.get("language")) is not None:
                tokenizer = partial(self._tokenizer, _typed(language["tokenizer"], str))
                self._language = Language(_typed(language["context"], int), tokenizer)
            self._program = manifest["program"] if manifest["program"]["code"] == own_fingerprint() else None

    def source(self) -> ModelSource:
        return ModelSource(self._digest, self._load, language=self._language, kiln=self)

    def open_device(self, asked: Options, arch: str | None) -> Device:
        """The saved options fill in those that were left open."""
        options, cpu = asked.over(self._options), None
        with self._reading("manifest"):
            if self._program and self._program["machine"] and self._program["machine"] == _machine():
                cpu = Target(**{f.name: _typed(self._program["cpu"][f.name], f.type) for f in fields(Target)})
        try:
            return options.open(arch, cpu)
        except GraphkilnError as error:
            if asked.device is not None:
                raise
            with reading(self._name):  # The options may be the file's, and from a later release.
                if options.cpu_fallback is False:
                    raise
                device = replace(options, device="cpu").open(arch, cpu)
            log.warning("%s is run on the CPU, not on the device that it was saved for: %s", self._name, error)
            return device

    def tuning(self, device: Device) -> Tuning | None:
        """None on other hardware."""
        return self._tunings.get(tuning_file.hardware_of(device))

    def program(self, device: Device, tuning: Tuning) -> Program | None:
        """The saved program, over weights that stay in the file, if it is the one that would be compiled."""
        with self._reading("program"):
            if not self._program or self._program["for"] != _purpose(device, tuning):
                why = "another CPU, device or set of options" if self._program else "another release"
                log.info("%s was saved for %s, so its graph is compiled", self._name, why)
                return None
            content, view = json.loads(self._archive.read(self._program["part"])), cache(self._archive.view)
            data = {int(number): view(part) for number, part in content["data"].items()}
            binaries = {name: self._archive.read(part) for name, part in content["binaries"].items()}
            return Program(plan_from_json(content["plan"]), data, binaries)

    def _load(self, outputs: Outputs) -> Imported:
        from graphkiln.ir.parser import from_text

        with self._reading("graph"):
            view = cache(self._archive.view)
            try:
                graph = from_text(self._archive.read(self._graph).decode(), lambda part: view(part).data)
            except GraphkilnError as error:
                writer = f" (graphkiln {self._release:.20} saved it, and this is {__version__})"
                raise GraphkilnError(f"its graph: {error}{writer * (self._release != __version__)}") from None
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


def open_kiln(path: Path, name: object) -> Kiln:
    with reading(name):
        archive = Archive.open(path)
    return Kiln(archive, str(name))


def save(recipe: "Recipe", name: str) -> None:
    if "\0" in name or name.endswith(os.sep):  # pathlib would drop the slash, and write a file with a folder's name.
        raise GraphkilnError(f"cannot write {name!r:.200}, which is not the name of a file")
    path = Path(name)
    try:
        if path.exists() and not (path.is_file() and _replaceable(path)):
            raise GraphkilnError(f"{path} exists, and is not a .kiln file; choose another name")
        replace_file(path, pack(recipe))
    except OSError as error:
        raise GraphkilnError(f"cannot write {path}: {error.strerror}") from None


def pack(recipe: "Recipe") -> Iterator[bytes | memoryview]:
    """The bytes of a `.kiln`."""
    packer, device = Packer(), recipe.device
    try:
        graph, program = recipe.graph(), recipe.program()
    except GraphkilnError as error:
        raise GraphkilnError(
            f"saving or pickling a model needs the source that it was compiled from: {error}"
        ) from None
    compiled = {  # First, so that what a load reads is all in one piece.
        "plan": to_json(program.plan),
        "binaries": {name: packer.add(binary) for name, binary in sorted(program.binaries.items())},
        "data": {number: packer.add(array) for number, array in program.data.items()},
    }
    keys = {step.about.key for on_gpu in (False, True) for step in program.plan.launches(on_gpu).values()}
    tuning = replace(recipe.tuning, kernels={k: choices for k, choices in recipe.tuning.kernels.items() if k in keys})
    manifest: dict[str, Any] = {
        "release": __version__,
        "program": {
            "part": packer.add_json(compiled),
            "code": own_fingerprint(),
            "for": _purpose(device, tuning),
            "cpu": asdict(device.cpu),
            "machine": _machine() if device.cpu == host() else None,
        },
        "graph": (text := _add_graph(packer, graph)),
        "source_ops": packer.add_json(dict(graph.source_ops)),
        "options": asdict(Options.of(device)),
        "tuning": {tuning_file.hardware_of(device): tuning_file.section_with({}, _digest_of(text), tuning)},
    }
    if (language := recipe.source.language) and recipe.outputs is None:
        manifest["language"] = {"context": language.context, "tokenizer": packer.add(language.tokenizer())}
    return packer.chunks(manifest)


def _add_graph(packer: Packer, graph: "Graph") -> str:
    from graphkiln.ir.parser import from_text
    from graphkiln.ir.printer import to_text

    text = to_text(graph, lambda array: repr(packer.add(array)))
    try:  # Better now than on the one machine that needs it.
        from_text(text, lambda part: as_bytes(packer.parts[part]))
    except GraphkilnError as error:
        raise GraphkilnError(f"the model cannot be saved, since its graph would not read back: {error}") from None
    return packer.add(text.encode())


def _replaceable(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX or not path.stat().st_size or is_archive(path)


def _digest_of(graph_part: str) -> str:
    return digest("kiln", graph_part)


def _purpose(device: Device, tuning: Tuning) -> str:
    """All that decides a program, besides the graph and our code. Machine code needs no library at one version."""
    choices = device.cpu, device.gpu, bool(device.gpu and device.cpu_fallback), device.winograd, device.quantize
    return digest(repr(choices), json.dumps(asdict(tuning), sort_keys=True))


def _machine() -> str | None:
    """Machines with one identity have one Target. It is None where only LLVM can tell."""
    return digest(platform.machine(), *identity) if (identity := cpu_identity()) else None


def _typed(value: Any, expected: Any) -> Any:
    if not isinstance(value, expected):
        raise TypeError
    return value
