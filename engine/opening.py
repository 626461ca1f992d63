"""Makes a source of whatever a user passes: a path, an address, or a model in memory."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.base.digest import digest, digest_array, digest_bytes, digest_file
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder, decode_text, reading
from graphkiln.engine.hub import SCHEME, HubFile
from graphkiln.engine.metadata import read_metadata
from graphkiln.engine.sources import SUFFIX, Imported, Language, ModelSource, Outputs, select
from graphkiln.ir.signature import Unshared
from graphkiln.ir.undecided import Answer, NoDefaultError, OfInput, Question
from graphkiln.runtime.storage.archive import MAGIC
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import code_fingerprint

if TYPE_CHECKING:
    from graphkiln.ir.graph import Graph

_Answers = Mapping[Question, Answer]
_FIRST_PART = "-00001-of-"
_CACHE_WORDS = {"context": "a context of", "sequences": "a number of sequences of", "kv": "a KV cache of"}


@dataclass(frozen=True)
class ModelFile:
    """A file on this machine, hashed once."""

    path: Path  # Absolute, since an instrument may ask after a change of directory.
    given: Path | HubFile  # What errors call it.
    digest: str
    is_gguf: bool
    metadata: Mapping[str, str]

    def source(self, **cache: Any) -> ModelSource:
        """`cache` has the fields of a `Language` that are not to be the default."""
        folder = Folder(self.path, self.digest)
        if not self.is_gguf:
            return replace(
                _with_variants(self.digest, partial(_load_file, self, folder), folder), metadata=self.metadata
            )

        language = Language(self.tokenizer_json, **cache)
        # Two split models may have equal first parts. Then only their names tell which later parts are whose.
        name = [self.path.name] if _FIRST_PART in self.path.name else []
        key = digest(self.digest, str(language.cache), *name)

        def load(outputs: Outputs) -> Imported:
            from graphkiln.frontends.families.decoders import build_decoder
            from graphkiln.frontends.gguf.checkpoint import open_gguf

            parts: dict[str, str] = {}

            def locate(part: str) -> Path:
                self.download_beside(part)
                parts[part] = folder.digest_of(part)
                return folder.path / part

            with reading(self.given):
                graph = select(build_decoder(open_gguf(self.path, locate), **language.cache), outputs)
                for part in (self.path.name, *parts):
                    folder.digest_of(part)
                return Imported(graph, key, parts)

        return ModelSource(key, load, folder, language)

    def download_beside(self, name: str) -> None:
        """If this file came from the hub, so does one that belongs with it."""
        if isinstance(self.given, HubFile):
            self.given.sibling(name, self.path).download()

    def tokenizer_json(self) -> bytes:
        """Parsing a GGUF file takes seconds and much memory, so this is cached."""
        cache, key = Cache(), digest("tokenizer", code_fingerprint(), self.digest)
        if (entry := cache.get("models", key)) is None:
            from graphkiln.frontends.gguf.file import GgufFile

            with reading(self.given):
                file = GgufFile(self.path)
                keys = file.section("tokenizer.") | {"sampling": file.section("general.sampling.")}
                entry = json.dumps(keys).encode()
                Folder(self.path, self.digest).digest_of(self.path.name)  # It raises if the file has changed.
            cache.put("models", key, entry)
        return entry


def _locate(source: str | os.PathLike[str]) -> tuple[Path, Path | HubFile]:
    """A path on this machine, and what was asked for: that path, or the hub's file of which it is a copy."""
    if "\0" in (text := os.fspath(source)):
        raise GraphkilnError(f"{text!r:.60} is not a path; pass a file's name, not its content")
    if text.startswith(SCHEME):
        return (remote := HubFile.parse(text)).download(), remote
    return Path(text), Path(text)


def open_file(source: str | os.PathLike[str]) -> ModelFile:
    path, given = _locate(source)
    with reading(given), path.open("rb", buffering=0) as file:
        if (start := file.read(len(MAGIC))) == MAGIC:
            raise GraphkilnError(
                f"this is a .kiln file, which holds native code; if you trust it, end its name in {SUFFIX}"
            )
        is_gguf = start.startswith(b"GGUF") or path.suffix.lower() == ".gguf"
        is_onnx = not is_gguf and not _is_gkir(start, path)
        metadata = read_metadata(file) if is_onnx else {}
        file.seek(0)
        return ModelFile(path.absolute(), given, digest_file(file), is_gguf, metadata)


def open_saved(source: str | os.PathLike[str], **cache: Any) -> ModelSource:
    """A `.kiln`, whatever its name."""
    from graphkiln.engine.kiln import open_kiln

    path, given = _locate(source)
    opened = open_kiln(path, given)
    for name, saved in opened.language.cache.items() if opened.language else ():
        if (asked := cache.get(name, saved)) != saved:
            raise GraphkilnError(
                f"{given} was saved with {_CACHE_WORDS[name]} {saved}, not {asked}; compile the .gguf file for another"
            )
    return opened


def is_saved(source: object) -> bool:
    if isinstance(source, ModelSource):
        return source.saved is not None
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == SUFFIX


def open_source(
    source: object, context: int | None = None, sequences: int | None = None, kv: str | None = None
) -> ModelSource:
    """The other arguments are for a language model; see `Language`."""
    if isinstance(source, ModelSource):
        return source
    if isinstance(source, str | os.PathLike):
        cache = {name: value for name, value in (("context", context), ("sequences", sequences), ("kv", kv)) if value}
        return open_saved(source, **cache) if is_saved(source) else open_file(source).source(**cache)
    if isinstance(source, bytes | bytearray | memoryview):
        return _of_bytes(bytes(source))

    from graphkiln.ir.graph import Graph

    if isinstance(source, Graph):
        return _of_graph(source)
    if type(source).__name__ == "ModelProto":
        return _of_proto(source)
    if type(source).__name__ == "ExportedProgram":
        from graphkiln.frontends.torch.exported import import_program

        return _of_graph(import_program(source))
    raise GraphkilnError(
        f"cannot compile a {type(source).__name__}; pass an .onnx, .gguf, .gkir or .kiln path, an hf:// address,"
        " an ONNX file's bytes, an onnx.ModelProto, a program from torch.export or a gk.Graph"
    )


def _of_graph(graph: "Graph") -> ModelSource:
    from graphkiln.ir.text.printer import to_text

    def key() -> str:  # A constant may view a mapped file, and that may have changed since.
        return digest(to_text(graph, digest_array))

    return ModelSource(key(), lambda outputs: Imported(select(graph, outputs), key()))


def _of_proto(model: Any) -> ModelSource:
    from graphkiln.frontends.onnx.files import digest_model
    from graphkiln.frontends.onnx.importer import import_model

    def load(outputs: Outputs, answers: _Answers) -> Imported:  # The caller may have changed the proto since.
        return Imported(import_model(model, None, outputs, answers), digest_model(model))

    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return replace(_with_variants(digest_model(model), load), metadata=metadata)


def _of_bytes(data: bytes) -> ModelSource:
    if data.startswith((MAGIC, b"GGUF")) or _is_gkir(data):
        raise GraphkilnError("only an ONNX model can be passed as bytes; pass this file's path")
    with reading("the model's bytes"):
        return replace(onnx_source(digest_bytes(data), lambda: data), metadata=read_metadata(BytesIO(data)))


def onnx_source(key: str, read: Callable[[], bytes], path: Path | None = None) -> ModelSource:
    """Of the bytes that `read` gives, whose digest is `key`. Any external data lies beside `path`."""
    folder = Folder(path, key) if path else None

    def load(outputs: Outputs, answers: _Answers) -> Imported:
        from graphkiln.frontends.onnx.files import parse_model

        return _import_onnx(parse_model(read()), key, folder, outputs, answers)

    return _with_variants(key, load, folder)


def _with_variants(
    key: str,
    read: Callable[[Outputs, _Answers], Imported],
    folder: Folder | None = None,
    unshared: Unshared = (),
    fed: tuple[str, ...] = (),
) -> ModelSource:
    def own(key: str) -> str:
        return digest(key, repr(unshared), *fed) if unshared or fed else key

    def load(outputs: Outputs) -> Imported:
        answers: dict[Question, Answer] = {OfInput("axes", name): numbers for name, numbers in unshared}
        imported = read(outputs, answers | {OfInput("fed", name): 1 for name in fed})
        return replace(imported, digest=own(imported.digest))

    def with_unshared(further: Unshared) -> ModelSource:
        """Axes then share a length only if they have the same number in both."""
        numbers, base = dict(unshared), 1 + max((max(each) for _, each in unshared), default=0)
        for name, added in further:
            numbers[name] = tuple(a + b * base for a, b in zip_longest(numbers.get(name, ()), added, fillvalue=0))
        return _with_variants(key, read, folder, tuple(numbers.items()), fed)

    def with_fed(names: tuple[str, ...]) -> ModelSource:
        return _with_variants(key, read, folder, unshared, names)

    return ModelSource(own(key), load, folder, with_unshared=with_unshared, with_fed=with_fed, may_change=True)


def _load_file(file: ModelFile, folder: Folder, outputs: Outputs, answers: _Answers) -> Imported:
    with reading(file.given):
        data = file.path.read_bytes()
        if digest_bytes(data) != file.digest:
            raise GraphkilnError("the file has changed since the model was opened; compile it again")
        if _is_gkir(data, file.path):
            from graphkiln.ir.text.parser import from_text

            if fed := [asked.name for asked in answers if isinstance(asked, OfInput) and asked.wanted == "fed"]:
                raise NoDefaultError(fed[0])
            if answers:
                raise GraphkilnError("in a .gkir file, axes with one name have one length")
            return Imported(select(from_text(decode_text(data)), outputs), file.digest)

        from graphkiln.frontends.onnx.files import external_locations, parse_model

        model = parse_model(data)
        del data
        for name in external_locations(model):
            file.download_beside(name)
        return _import_onnx(model, file.digest, folder, outputs, answers)


def _import_onnx(model: Any, key: str, folder: Folder | None, outputs: Outputs, answers: _Answers) -> Imported:
    from graphkiln.frontends.onnx.files import external_digests
    from graphkiln.frontends.onnx.importer import import_model

    dependencies = external_digests(model, folder) if folder else {}
    return Imported(import_model(model, folder, outputs, answers), key, dependencies)


def _is_gkir(start: bytes, path: Path = Path()) -> bool:
    return path.suffix.lower() == ".gkir" or start.startswith(b"gkir(")
