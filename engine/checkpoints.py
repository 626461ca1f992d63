"""A checkpoint of transformers as a source: a folder, or a repository on the hub."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.base.digest import digest, digest_bytes, digest_file
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import decode_text, reading, stamp_of
from graphkiln.engine.locations import Location
from graphkiln.engine.sources import Imported, Language, ModelSource, Outputs, Wishes, select
from graphkiln.engine.variants import Answers, fed_names, with_variants
from graphkiln.frontends.checkpoints.names import CONFIG, INDEX, TEXT_FILES, WEIGHTS
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import code_fingerprint

if TYPE_CHECKING:
    from graphkiln.frontends.checkpoints.folder import FolderCheckpoint

_FILLS = {"attention_mask": 1, "token_type_ids": 0}  # As transformers takes an encoder's inputs that are left out.


class _Files:
    """Those of a checkpoint that have been asked for. Each is hashed once, and must then stay as it is."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.digests: dict[str, str] = {}
        self._paths: dict[str, Path | None] = {}
        self._stamps: dict[str, tuple[int, ...]] = {}

    def find(self, name: str) -> Path | None:
        if name not in self._paths:
            path = self._paths[name] = self.location.find(name)
            if path:
                self._stamps[name], self.digests[name] = stamp_of(path), _digest(path)
        return self._paths[name]

    def locate(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(name)
        return path

    def check(self, names: list[str]) -> None:
        for name in names:
            path = self.locate(name)
            if stamp_of(path) != self._stamps[name] and _digest(path) != self.digests[name]:
                raise GraphkilnError(f"{name} has changed since the model was opened; compile it again")

    def checkpoint(self) -> "FolderCheckpoint":
        from graphkiln.frontends.checkpoints.folder import open_folder

        return open_folder(self.locate)


def open_checkpoint(location: Location, wishes: Wishes) -> ModelSource:
    """The weights come last: they are not downloaded for a model that is refused, and with them all else is there."""
    files = _Files(location)
    if not files.find(CONFIG):
        raise location.no_checkpoint()
    with reading(location.given):
        decoder = _decoder_facts(files)
        texts = [name for name in TEXT_FILES if files.find(name)] if decoder else []
        has_weights = files.find(WEIGHTS) or files.find(INDEX)
    if not has_weights:
        raise location.no_checkpoint()
    with reading(location.given):
        of_graph = [CONFIG, *_weight_files(files)]
    key = digest("checkpoint", *(files.digests[name] for name in of_graph))
    if decoder:
        return _language_model(files, of_graph, key, wishes.language(lambda: _text_files(files, texts), **decoder))
    return _encoder(files, of_graph, key)


def _language_model(files: _Files, of_graph: list[str], of_files: str, language: Language) -> ModelSource:
    key = digest(of_files, str(language.cache))

    def load(outputs: Outputs) -> Imported:
        from graphkiln.frontends.families.decoders import build_decoder

        with reading(files.location.given):
            files.check(of_graph)
            graph = select(build_decoder(files.checkpoint(), **language.cache), outputs)
            files.check(of_graph)
        return Imported(graph, key)

    return ModelSource(key, load, language=language)


def _encoder(files: _Files, of_graph: list[str], key: str) -> ModelSource:
    def load(outputs: Outputs, answers: Answers) -> Imported:
        from graphkiln.frontends.families.encoders import build_encoder

        with reading(files.location.given):
            files.check(of_graph)
            graph = select(build_encoder(files.checkpoint(), fed_names(answers)), outputs)
            files.check(of_graph)
        return Imported(graph, key)

    return replace(with_variants(key, load), with_unshared=None, fills=_FILLS)


def _decoder_facts(files: _Files) -> dict[str, Any]:
    """An encoder has none. They are cached, since a warm start has no time to import the families."""
    cache, key = Cache(), digest("checkpoint's kind", code_fingerprint(), files.digests[CONFIG])
    if (entry := cache.get("models", key)) is None:
        from graphkiln.frontends.families.decoders import MODEL_TYPES, facts_of, is_decoder
        from graphkiln.frontends.families.encoders import FAMILIES

        checkpoint = files.checkpoint()
        if not is_decoder(checkpoint) and checkpoint.architecture not in FAMILIES:
            decoders = ", ".join(name.removesuffix("_text") for name in MODEL_TYPES)
            raise GraphkilnError(
                f"checkpoints of the type {checkpoint.architecture!r:.60} are not supported; export the model to ONNX."
                f" graphkiln reads the encoders {', '.join(FAMILIES)}, and the language models {decoders}"
            )
        entry = json.dumps(facts_of(checkpoint) if is_decoder(checkpoint) else {}).encode()
        files.check([CONFIG])
        cache.put("models", key, entry)
    return dict(json.loads(entry))


def _weight_files(files: _Files) -> list[str]:
    if files.find(WEIGHTS):
        return [WEIGHTS]
    from graphkiln.frontends.checkpoints.folder import weight_files

    shards = weight_files(files.locate)
    for name in shards:
        if not files.find(name):
            files.location.fetch(name)  # Of a repository, this says why.
            raise GraphkilnError(f"{name} is missing, though {INDEX} lists it")
    return [INDEX, *shards]


def _text_files(files: _Files, names: list[str]) -> bytes:
    """They are parsed when the first text comes, so a caller with token ids never waits for that."""
    texts = {}
    for name in names:
        with reading(files.location.given / name):
            data = files.locate(name).read_bytes()
            if digest_bytes(data) != files.digests[name]:
                raise GraphkilnError("the file has changed since the model was opened; compile it again")
            texts[name] = decode_text(data)
    return json.dumps({"files": texts}).encode()


def _digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return digest_file(file)
