"""An ONNX, GGUF or .gkir file as a source."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.base.digest import digest, digest_bytes, digest_file
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder, decode_text, reading
from graphkiln.engine.locations import Location
from graphkiln.engine.metadata import read_metadata
from graphkiln.engine.sources import SUFFIX, Imported, ModelSource, Outputs, Wishes, select
from graphkiln.engine.variants import Answers, fed_names, with_variants
from graphkiln.ir.undecided import NoDefaultError
from graphkiln.runtime.storage.archive import MAGIC
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import code_fingerprint

if TYPE_CHECKING:
    from graphkiln.frontends.gguf.checkpoint import GgufCheckpoint
    from graphkiln.frontends.gguf.file import GgufFile

_FIRST_PART = "-00001-of-"


@dataclass(frozen=True)
class ModelFile:
    """A file on this machine, hashed once."""

    location: Location
    digest: str
    is_gguf: bool
    metadata: Mapping[str, str]

    @property
    def path(self) -> Path:
        return self.location.path

    def source(self, wishes: Wishes) -> ModelSource:
        folder = Folder(self.path, self.digest)
        if not self.is_gguf:
            return replace(
                with_variants(self.digest, partial(_load_file, self, folder), folder), metadata=self.metadata
            )

        # Two split models may have equal first parts. Then only their names tell which later parts are whose.
        of_file = digest(self.digest, *[self.path.name] if _FIRST_PART in self.path.name else [])
        facts = json.loads(self._header(folder, of_file, "facts"))
        language = wishes.language(partial(self._header, folder, of_file, "tokenizer"), **facts)
        key = digest(of_file, str(language.cache))

        def load(outputs: Outputs) -> Imported:
            from graphkiln.frontends.families.decoders import build_decoder

            parts: dict[str, str] = {}
            with reading(self.location.given):
                graph = select(build_decoder(self._checkpoint(folder, parts), **language.cache), outputs)
                for part in (self.path.name, *parts):
                    folder.digest_of(part)
                return Imported(graph, key, parts)

        return ModelSource(key, load, folder, language)

    def _checkpoint(self, folder: Folder, parts: dict[str, str]) -> "GgufCheckpoint":
        """It adds the digests of a split model's later parts to `parts`."""
        from graphkiln.frontends.gguf.checkpoint import open_gguf

        def locate(part: str) -> Path:
            self.location.fetch(part)
            parts[part] = folder.digest_of(part)
            return folder.path / part

        return open_gguf(self.path, locate)

    def _header(self, folder: Folder, of_file: str, wanted: str) -> bytes:
        """The "facts" or the "tokenizer", as JSON. Parsing takes seconds and much memory, so it caches both at once."""
        cache = Cache()
        keys = {name: digest(name, code_fingerprint(), of_file) for name in ("facts", "tokenizer")}
        if (entry := cache.get("models", keys[wanted])) is not None:
            return entry

        from graphkiln.frontends.families.decoders import facts_of

        with reading(self.location.given):
            checkpoint = self._checkpoint(folder, {})
            found: dict[str, object] = {"facts": facts_of(checkpoint)}
            try:
                found["tokenizer"] = _tokenizer_keys(checkpoint.file)
            except GraphkilnError:
                if wanted == "tokenizer":  # The graph needs none.
                    raise
            folder.digest_of(self.path.name)  # It raises if the file has changed.
        entries = {name: json.dumps(value).encode() for name, value in found.items()}
        for name, entry in entries.items():
            cache.put("models", keys[name], entry)
        return entries[wanted]


def _tokenizer_keys(file: "GgufFile") -> dict[str, Any]:
    others = {"sampling": file.section("general.sampling."), "model_name": file.get("general.name")}
    return file.section("tokenizer.") | others


def open_file(location: Location) -> ModelFile:
    path, given = location.short_path, location.given
    with reading(given), path.open("rb", buffering=0) as file:
        if (start := file.read(len(MAGIC))) == MAGIC:
            raise GraphkilnError(
                f"this is a .kiln file, which holds native code; if you trust it, end its name in {SUFFIX}"
            )
        is_gguf = start.startswith(b"GGUF") or path.suffix.lower() == ".gguf"
        is_onnx = not is_gguf and not is_gkir(start, path)
        metadata = read_metadata(file) if is_onnx else {}
        file.seek(0)
        return ModelFile(location, digest_file(file), is_gguf, metadata)


def _load_file(file: ModelFile, folder: Folder, outputs: Outputs, answers: Answers) -> Imported:
    with reading(file.location.given):
        data = file.path.read_bytes()
        if digest_bytes(data) != file.digest:
            raise GraphkilnError("the file has changed since the model was opened; compile it again")
        if is_gkir(data, file.path):
            from graphkiln.ir.text.parser import from_text

            if fed := fed_names(answers):
                raise NoDefaultError(fed[0])
            if answers:
                raise GraphkilnError("in a .gkir file, axes with one name have one length")
            return Imported(select(from_text(decode_text(data)), outputs), file.digest)

        from graphkiln.frontends.onnx.files import external_locations, parse_model

        model = parse_model(data)
        del data
        for name in external_locations(model):
            file.location.fetch(name)
        return import_onnx(model, file.digest, folder, outputs, answers)


def import_onnx(model: Any, key: str, folder: Folder | None, outputs: Outputs, answers: Answers) -> Imported:
    from graphkiln.frontends.onnx.files import external_digests
    from graphkiln.frontends.onnx.importer import import_model

    dependencies = external_digests(model, folder) if folder else {}
    return Imported(import_model(model, folder, outputs, answers), key, dependencies)


def is_gkir(start: bytes, path: Path = Path()) -> bool:
    return path.suffix.lower() == ".gkir" or start.startswith(b"gkir(")
