"""The things that can be compiled. Each has a digest that is cheap to take, and a graph that is made only on a miss."""

import codecs
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.fingerprint import fingerprint
from graphkiln.hub import SCHEME, HubFile
from graphkiln.ir.digest import digest, digest_array, digest_bytes, digest_file
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.target import Target
from graphkiln.runtime.cache import Cache

if TYPE_CHECKING:
    from graphkiln.ir.graph import Graph

Outputs = Sequence[str] | None
CONTEXT = 2048  # The positions in a language model's KV cache, by default.


@dataclass(frozen=True)
class Imported:
    graph: "Graph"
    digest: str  # Of what was really read: a file may have changed since it was first hashed.
    dependencies: dict[str, str] = field(default_factory=dict)  # The digests of external data files.


@dataclass(frozen=True)
class ModelSource:
    digest: str
    load: Callable[[Outputs], Imported]
    folder: Path | None = None

    def digest_of(self, dependency: str) -> str | None:
        try:
            return _digest_path(self.folder / dependency) if self.folder else None
        except OSError:
            return None


@dataclass(frozen=True)
class ModelFile:
    """A file on this machine, hashed once."""

    given: Path
    cwd: Path
    remote: HubFile | None
    digest: str
    is_gguf: bool

    @property
    def path(self) -> Path:
        """An instrument may ask after a change of directory."""
        return self.given if Path.cwd() == self.cwd else self.cwd / self.given

    def source(self, context: int = CONTEXT) -> ModelSource:
        if not self.is_gguf:
            return ModelSource(
                self.digest, lambda outputs: _load_file(self.path, outputs, self.remote), self.given.parent
            )

        def load(outputs: Outputs) -> Imported:
            from graphkiln.frontends.gguf.decoder import import_gguf

            with _reading(self.remote or self.path):
                graph = _select(import_gguf(self.path, context), outputs)
                return Imported(graph, digest(_digest_path(self.path), str(context)))

        return ModelSource(digest(self.digest, str(context)), load)

    def tokenizer_json(self, target: Target) -> bytes:
        """A GGUF file's `tokenizer.*` keys. Parsing the file takes seconds and much memory, so they are cached."""
        cache, key = Cache(), digest("tokenizer", fingerprint(target), self.digest)
        if (entry := cache.get("models", key)) is None:
            from graphkiln.frontends.gguf.file import GgufFile

            with _reading(self.remote or self.path):
                entry = json.dumps(GgufFile(self.path).section("tokenizer.")).encode()
                if _digest_path(self.path) != self.digest:
                    raise GraphkilnError("the file changed while it was being read")
            cache.put("models", key, entry)
        return entry


def open_file(source: str | os.PathLike[str]) -> ModelFile:
    remote = HubFile.parse(os.fspath(source)) if os.fspath(source).startswith(SCHEME) else None
    path = remote.download() if remote else Path(source)
    with _reading(path), path.open("rb", buffering=0) as file:
        is_gguf = file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
        file.seek(0)
        return ModelFile(path, Path.cwd(), remote, digest_file(file), is_gguf)


def open_source(source: object) -> ModelSource:
    if isinstance(source, ModelSource):
        return source
    if isinstance(source, str | os.PathLike):
        return open_file(source).source()

    from graphkiln.ir.graph import Graph

    if isinstance(source, Graph):
        return _of_graph(source)
    if type(source).__name__ == "ModelProto":
        return _of_proto(source)
    if type(source).__name__ == "ExportedProgram":
        from graphkiln.frontends.torch.exported import import_program

        return _of_graph(import_program(source))
    raise GraphkilnError(
        f"cannot compile a {type(source).__name__}; pass an .onnx, .gguf or .gkir path, an hf:// address,"
        " an onnx.ModelProto, a program from torch.export or a gk.Graph"
    )


def _of_graph(graph: "Graph") -> ModelSource:
    from graphkiln.ir.printer import to_text

    key = digest(to_text(graph, digest_array))
    return ModelSource(key, lambda outputs: Imported(_select(graph, outputs), key))


def _of_proto(model: Any) -> ModelSource:
    from graphkiln.frontends.onnx.files import digest_model
    from graphkiln.frontends.onnx.importer import import_model

    def load(outputs: Outputs) -> Imported:  # The caller may have changed the proto since.
        return Imported(import_model(model, None, outputs), digest_model(model))

    return ModelSource(digest_model(model), load)


def _select(graph: "Graph", outputs: Outputs) -> "Graph":
    return graph if outputs is None else graph.with_outputs(outputs)


def _digest_path(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return digest_file(file)


@contextmanager
def _reading(path: Path | HubFile) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except OSError as error:
        raise GraphkilnError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except GraphkilnError as error:
        error.args = (f"{path}: {error}",)
        raise


def _load_file(path: Path, outputs: Outputs, remote: HubFile | None) -> Imported:
    with _reading(remote or path):
        data = path.read_bytes()
        key = digest_bytes(data)
        if path.suffix.lower() == ".gkir" or data.startswith(b"gkir("):
            from graphkiln.ir.parser import from_text

            return Imported(_select(from_text(decode_text(data)), outputs), key)

        from graphkiln.frontends.onnx.files import external_files, external_locations, parse_model
        from graphkiln.frontends.onnx.importer import import_model

        model = parse_model(data)
        del data
        if remote:
            for name in external_locations(model):
                remote.sibling(name, path).download()
        dependencies = {name: _digest_path(path.parent / name) for name in external_files(model, path.parent)}
        return Imported(import_model(model, path.parent, outputs), key, dependencies)


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 as Windows shells write it."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise GraphkilnError(f"byte {error.start} is not UTF-8 text") from None
