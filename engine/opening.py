"""Makes a source of whatever a user passes: a path, an address, or a model in memory."""

import os
from collections.abc import Callable
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.base.digest import digest, digest_array, digest_bytes
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder, reading
from graphkiln.engine.checkpoints import open_checkpoint
from graphkiln.engine.locations import locate, suffix_of
from graphkiln.engine.metadata import read_metadata
from graphkiln.engine.model_files import import_onnx, is_gkir, open_file
from graphkiln.engine.sources import SUFFIX, Imported, ModelSource, Outputs, Wishes, select
from graphkiln.engine.variants import Answers, with_variants
from graphkiln.runtime.storage.archive import MAGIC

if TYPE_CHECKING:
    from graphkiln.ir.graph import Graph

_NO_WISHES = Wishes()
_CACHE_WORDS = {"context": "a context of", "sequences": "a number of sequences of", "kv": "a KV cache of"}


def open_saved(source: str | os.PathLike[str], wishes: Wishes = _NO_WISHES) -> ModelSource:
    """A `.kiln`, whatever its name."""
    from graphkiln.engine.kiln import open_kiln

    location = locate(source)
    opened, given = open_kiln(location.short_path, location.given), location.given
    for name, saved in opened.language.cache.items() if opened.language else ():
        if (asked := getattr(wishes, name) or saved) != saved:
            raise GraphkilnError(
                f"{given} was saved with {_CACHE_WORDS[name]} {saved}, not {asked}; compile its source for another"
            )
    return opened


def is_saved(source: object) -> bool:
    if isinstance(source, ModelSource):
        return source.saved is not None
    return isinstance(source, str | os.PathLike) and suffix_of(source) == SUFFIX


def open_source(source: object, wishes: Wishes = _NO_WISHES) -> ModelSource:
    """`wishes` are for a language model."""
    if isinstance(source, ModelSource):
        return source
    if isinstance(source, str | os.PathLike):
        if is_saved(source):
            return open_saved(source, wishes)
        location = locate(source)
        return open_checkpoint(location, wishes) if location.is_folder else open_file(location).source(wishes)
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
        f"cannot compile a {type(source).__name__}; pass an .onnx, .gguf, .gkir or .kiln path, a checkpoint's folder,"
        " an hf:// address, an ONNX file's bytes, an onnx.ModelProto, a program from torch.export or a gk.Graph"
    )


def _of_graph(graph: "Graph") -> ModelSource:
    from graphkiln.ir.text.printer import to_text

    def key() -> str:  # A constant may view a mapped file, and that may have changed since.
        return digest(to_text(graph, digest_array))

    return ModelSource(key(), lambda outputs: Imported(select(graph, outputs), key()))


def _of_proto(model: Any) -> ModelSource:
    from graphkiln.frontends.onnx.files import digest_model
    from graphkiln.frontends.onnx.importer import import_model

    def load(outputs: Outputs, answers: Answers) -> Imported:  # The caller may have changed the proto since.
        return Imported(import_model(model, None, outputs, answers), digest_model(model))

    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return replace(with_variants(digest_model(model), load), metadata=metadata)


def _of_bytes(data: bytes) -> ModelSource:
    if data.startswith((MAGIC, b"GGUF")) or is_gkir(data):
        raise GraphkilnError("only an ONNX model can be passed as bytes; pass this file's path")
    with reading("the model's bytes"):
        return replace(onnx_source(digest_bytes(data), lambda: data), metadata=read_metadata(BytesIO(data)))


def onnx_source(key: str, read: Callable[[], bytes], path: Path | None = None) -> ModelSource:
    """Of the bytes that `read` gives, whose digest is `key`. Any external data lies beside `path`."""
    folder = Folder(path, key) if path else None

    def load(outputs: Outputs, answers: Answers) -> Imported:
        from graphkiln.frontends.onnx.files import parse_model

        return import_onnx(parse_model(read()), key, folder, outputs, answers)

    return with_variants(key, load, folder)
