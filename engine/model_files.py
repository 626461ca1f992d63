"""An ONNX, GGUF or .gkir file as a source."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from graphkiln.base.digest import digest, digest_bytes, digest_file
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder, decode_text, reading
from graphkiln.engine.locations import Location
from graphkiln.engine.metadata import read_metadata
from graphkiln.engine.sources import SUFFIX, Imported, Language, ModelSource, Outputs, select
from graphkiln.engine.variants import Answers, fed_names, with_variants
from graphkiln.ir.undecided import NoDefaultError
from graphkiln.runtime.storage.archive import MAGIC
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import code_fingerprint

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

    def source(self, **cache: Any) -> ModelSource:
        """`cache` has the fields of a `Language` that are not to be the default."""
        folder = Folder(self.path, self.digest)
        if not self.is_gguf:
            return replace(
                with_variants(self.digest, partial(_load_file, self, folder), folder), metadata=self.metadata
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
                self.location.fetch(part)
                parts[part] = folder.digest_of(part)
                return folder.path / part

            with reading(self.location.given):
                graph = select(build_decoder(open_gguf(self.path, locate), **language.cache), outputs)
                for part in (self.path.name, *parts):
                    folder.digest_of(part)
                return Imported(graph, key, parts)

        return ModelSource(key, load, folder, language)

    def tokenizer_json(self) -> bytes:
        """Parsing a GGUF file takes seconds and much memory, so this is cached."""
        cache, key = Cache(), digest("tokenizer", code_fingerprint(), self.digest)
        if (entry := cache.get("models", key)) is None:
            from graphkiln.frontends.gguf.file import GgufFile

            with reading(self.location.given):
                file = GgufFile(self.path)
                keys = file.section("tokenizer.") | {"sampling": file.section("general.sampling.")}
                keys["model_name"] = file.get("general.name")
                entry = json.dumps(keys).encode()
                Folder(self.path, self.digest).digest_of(self.path.name)  # It raises if the file has changed.
            cache.put("models", key, entry)
        return entry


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
