"""Reads a `.kiln` file. docs/deploy.md describes it.

The graph, the options and the tuning are for every release to read. The program is only for the code that wrote it.
"""

import json
import platform
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.base.reading import decode_text, reading
from graphkiln.base.release import VERSION
from graphkiln.engine import tuning_file
from graphkiln.engine.host import cpu_identity
from graphkiln.engine.sources import Imported, Language, ModelSource, Outputs, Saved, select
from graphkiln.ir.dims import Poly
from graphkiln.ir.dtypes import Array, as_dtype
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.options import AUTO_OF_FORMAT_2, Options
from graphkiln.ir.plan.target import Target
from graphkiln.ir.signature import TensorSpec, Unshared
from graphkiln.ir.text.syntax import parse_dim
from graphkiln.ir.undecided import Answer, NoDefaultError, OfInput, Question, UndecidedError
from graphkiln.runtime.storage.archive import Archive, damaged, parse_json, well_formed
from graphkiln.runtime.storage.fingerprint import own_fingerprint
from graphkiln.runtime.storage.programs import read_program

_MANIFEST = {
    **dict.fromkeys(("release", "graph", "source_ops"), str),
    "options": {each.name: each.type for each in fields(Options)}
    | dict.fromkeys(("state", "stream"), str | list | None),
    "program": {"code": str},
}
_FORK = {"question": {"wanted": str, "name": str}, **dict.fromkeys(("inputs", "outputs", "cases"), list)}
_CASE = {"answer": int | list, "then": dict}
_VARIANT = {"unshared": list, "then": dict}
_OVERRIDE = {"fed": list, "then": dict}
_MAX_QUESTIONS = 200  # On the way to one case.
_LANGUAGE = {"context": int, "tokenizer": str, "sequences": int | None, "kv": str | None}
_PROGRAM = {"parts": dict, "machine": str | None, "cpu": {field.name: field.type for field in fields(Target)}}


class _Kiln:
    """An open `.kiln`. `name` is what errors call it."""

    def __init__(self, archive: Archive, manifest: Any, name: str) -> None:
        self._archive, self._manifest, self._name = archive, manifest, name
        with reading(name):
            well_formed(manifest, _MANIFEST, "manifest")
            self._release, self._graph, self._source_ops = (
                manifest["release"],
                manifest["graph"],
                manifest["source_ops"],
            )
            # Not a digest that the file merely claims: it is the key of whatever is compiled from the graph.
            self._digest = graph_digest(self._graph)
            self._program = None
            if manifest["program"]["code"] == own_fingerprint():
                self._program = well_formed(manifest["program"], _PROGRAM, "manifest")
                well_formed(self._program["parts"], dict.fromkeys(self._program["parts"], str), "manifest")

    def source(self) -> ModelSource:
        """It refers to this object, which must not refer back: a closed model's file would stay mapped."""
        manifest = self._manifest
        with reading(self._name):
            if complaint := tuning_file.complaint_about(machines := manifest.get("tuning")):
                raise damaged(complaint)
            tunings = {key: tuning_file.tuning_in(section, None) for key, section in machines.items()}
            if (language := manifest.get("language")) is not None:
                well_formed(language, _LANGUAGE, "manifest")
                own = {name: language[name] for name in ("sequences", "kv") if language.get(name)}
                language = Language(partial(self._tokenizer, language["tokenizer"]), language["context"], **own)
        cpu = None
        if self._program and (written_on := self._program.get("machine")) and written_on == machine():
            cpu = _as_dataclass(Target, self._program["cpu"])
        options = _as_dataclass(Options, manifest["options"])
        if options.state == "auto":
            options = replace(options, state=AUTO_OF_FORMAT_2)
        saved = Saved(self._name, options, tunings, cpu, self._program_with)
        return ModelSource(self._digest, self._load, language=language, saved=saved)

    def _program_with(self, identity: str) -> Program | None:
        """Over weights that stay in the file."""
        with reading(self._name):
            if self._program and identity in self._program["parts"]:
                return read_program(self._archive, self._program["parts"][identity], self._archive.view)
        why = "another CPU, device or set of options" if self._program else "another release"
        log.info("%s was saved for %s, so its graph is compiled", self._name, why)
        return None

    def _load(self, outputs: Outputs) -> Imported:
        from graphkiln.ir.text.parser import from_text

        with reading(self._name):
            view = cache(self._archive.view)
            try:
                graph = from_text(decode_text(self._archive.read(self._graph)), lambda part: view(part).data)
            except GraphkilnError as error:
                writer = f" (graphkiln {self._release:.20} saved it, and this is {VERSION})"
                raise GraphkilnError(f"its graph: {error}{writer * (self._release != VERSION)}") from None
            source_ops = parse_json(self._archive.read(self._source_ops), dict, "graph")
            well_formed(source_ops, dict.fromkeys(source_ops, str), "graph")
            return Imported(select(replace(graph, source_ops=source_ops), outputs), self._digest)

    def _tokenizer(self, part: str) -> bytes:
        with reading(self._name):
            parse_json(data := self._archive.read(part), dict, "tokenizer")
            return data


def _source(archive: Archive, manifest: Any, name: str, depth: int = 0) -> ModelSource:
    """A manifest may have another for each variant that the model had met, in which some axes are unshared, and
    for each set of defaults that a call had overridden."""
    with reading(name):
        well_formed(manifest, {"variants": list | None, "overrides": list | None}, "manifest")
        listed = [well_formed(variant, _VARIANT, "manifest") for variant in manifest.get("variants") or ()]
        fed = [well_formed(override, _OVERRIDE, "manifest") for override in manifest.get("overrides") or ()]
        if depth > _MAX_QUESTIONS:
            raise damaged("its manifest is malformed")
    variants = {json.dumps(each["unshared"]): _source(archive, each["then"], name, depth + 1) for each in listed}
    overrides = {json.dumps(each["fed"]): _source(archive, each["then"], name, depth + 1) for each in fed}

    def with_fed(names: tuple[str, ...]) -> ModelSource:
        if json.dumps(names) not in overrides:
            raise NoDefaultError(names[0], "; a saved model can override only the defaults that a run had overridden")
        return overrides[json.dumps(names)]

    def with_unshared(unshared: Unshared) -> ModelSource:
        if json.dumps(unshared) not in variants:
            raise GraphkilnError(f"{name} has no variant for that; run the model on such inputs before you save it")
        return variants[json.dumps(unshared)]

    if "cases" in manifest:
        source = _fork(archive, manifest, name, depth, [*variants.values(), *overrides.values()])
    else:
        source = _Kiln(archive, manifest, name).source()
    return replace(source, with_unshared=with_unshared, with_fed=with_fed)


def _fork(archive: Archive, manifest: Any, name: str, depth: int, variants: list[ModelSource]) -> ModelSource:
    """A model whose ranks or axes depend on its inputs has a question, and a manifest for each answer that it met."""
    with reading(name):
        listed = [well_formed(case, _CASE, "manifest") for case in well_formed(manifest, _FORK, "manifest")["cases"]]
        if not (listed or variants):
            raise damaged("its manifest is malformed")
        question, inputs = _question(**manifest["question"]), list(map(_spec, manifest["inputs"]))
    cases = {json.dumps(case["answer"]): _source(archive, case["then"], name, depth + 1) for case in listed}

    def resume(answer: Answer) -> ModelSource:
        if (key := json.dumps(answer)) not in cases:
            raise GraphkilnError(f"{name} was saved for the cases {', '.join(cases)} of {question}, and not for {key}")
        return cases[key]

    def load(outputs: Outputs) -> Imported:
        if outputs is not None:
            raise GraphkilnError(f"{name} has a graph for each of several cases, so it can only give its own outputs")
        error = UndecidedError(question, usual if type(usual := manifest.get("usual")) is int else None)
        error.inputs, error.outputs, error.resume = inputs, list(map(str, manifest["outputs"])), resume
        raise error

    sources = [*cases.values(), *variants]
    saved = replace(cast(Saved, sources[0].saved), program=lambda _: None)
    return ModelSource(digest("cases", *(source.digest for source in sources)), load, saved=saved)


def _question(wanted: str, name: str, **_: object) -> Question:
    if wanted != "length":
        return OfInput("rank" if wanted == "rank" else "values", name)
    if not isinstance(formula := parse_dim(name), Poly):
        raise damaged("its manifest is malformed")
    return formula


def _spec(entry: Any) -> TensorSpec:
    well_formed(entry, {"name": str, "dtype": str, "shape": list}, "manifest")
    return TensorSpec(entry["name"], as_dtype(entry["dtype"]), tuple(parse_dim(str(dim)) for dim in entry["shape"]))


def open_kiln(path: Path, name: object) -> ModelSource:
    with reading(name):
        archive = Archive.open(path)
    return _whole(archive, str(name))


def kiln_in_memory(data: Array, name: str) -> ModelSource:
    with reading(name):
        archive = Archive.in_memory(data)
    return _whole(archive, name)


def _whole(archive: Archive, name: str) -> ModelSource:
    source = _source(archive, archive.manifest, name)
    with reading(name):
        manifest = well_formed(archive.manifest, {"metadata": str | None, "fills": dict | None}, "manifest")
        part, fills = manifest.get("metadata"), manifest.get("fills") or {}
        metadata = parse_json(archive.read(part), dict, "metadata") if part else {}
        well_formed(metadata, dict.fromkeys(metadata, str), "metadata")
        well_formed(fills, dict.fromkeys(fills, int), "manifest")
        return replace(source, metadata=metadata, fills=fills)


def graph_digest(graph_part: str) -> str:
    return digest("kiln", graph_part)


def machine() -> str | None:
    """Machines with one identity have one Target. It is None where only LLVM can tell."""
    return digest(platform.machine(), *identity) if (identity := cpu_identity()) else None


def _as_dataclass(kind: Any, values: dict[str, Any]) -> Any:
    """A later release may have added keys."""
    return kind(**{field.name: values.get(field.name) for field in fields(kind)})
