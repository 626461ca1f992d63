"""The files that come with an encoder: its tokenizer, and sentence-transformers' account of the rest."""

import json
import posixpath
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import reading
from graphkiln.engine.hub import SCHEME, HubFile

_GENERIC_FOLDERS = ("onnx", "")


class ModelFiles:
    """Those beside the model's file, or else one folder up, on this machine or on the hub."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._remote = HubFile.parse(source) if source.startswith(SCHEME) else None
        if self._remote:
            self._path = self._remote.download()
        else:
            self._path = Path(source).absolute()  # Not resolved: in the hub's cache, a file is a link to a blob.
            with reading(source):
                self._path.open("rb").close()

    @property
    def name(self) -> str:
        """What clients call the model. Exporters name every file `model`, so then the folder says more."""
        if self._remote:
            return self._remote.repo
        if not self._path.stem.startswith("model"):
            return self._path.stem
        folders = (folder.name for folder in self._path.parents)
        return next((name for name in folders if name not in _GENERIC_FOLDERS), self._path.stem)

    def find(self, name: str) -> Path | None:
        for relative in (PurePosixPath(name), PurePosixPath("..", name)):
            if found := self._download(relative) if self._remote else self._local(relative):
                return found
        return None

    def require(self, name: str) -> Path:
        if found := self.find(name):
            return found
        raise GraphkilnError(f"{self.source} needs {name}, beside it or one folder up")

    def settings(self, name: str, kind: type = dict, *, required: bool = False) -> Any:
        """The content of a JSON file, which is empty if there is none."""
        path = self.require(name) if required else self.find(name)
        if path is None:
            return kind()
        with reading(path):
            try:
                content = json.loads(path.read_bytes())
            except (ValueError, RecursionError) as error:
                raise GraphkilnError(f"it is not JSON: {error}") from None
            if not isinstance(content, kind):
                raise GraphkilnError(f"it must hold a JSON {'object' if kind is dict else 'list'}")
        return content

    def _local(self, relative: PurePosixPath) -> Path | None:
        path = self._path.parent / relative
        return path if path.is_file() else None

    def _download(self, relative: PurePosixPath) -> Path | None:
        assert self._remote
        beside = self._remote.sibling(self._remote.file.name, self._path)
        file = PurePosixPath(posixpath.normpath(beside.file.parent / relative))
        if file.parts[0] in ("..", "/"):
            return None
        try:
            return replace(beside, file=file).download()
        except GraphkilnError as error:
            if _means_absent(error.__cause__):
                return None
            raise


def _means_absent(error: BaseException | None) -> bool:
    """Offline, the copies from before are all that there is. A hub that is failing says nothing about the file."""
    if not isinstance(error, EntryNotFoundError):
        return False
    refusal = error.__cause__
    return not isinstance(refusal, HfHubHTTPError) or refusal.response.status_code in (403, 404)
