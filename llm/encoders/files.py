"""The files that come with an encoder: its tokenizer, and sentence-transformers' account of the rest."""

from pathlib import Path
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import read_json, reading
from graphkiln.engine.addresses import Address
from graphkiln.engine.locations import locate, model_name

_GENERIC_FOLDERS = ("onnx", "")


class ModelFiles:
    """Those in a checkpoint's folder. Or those beside a model's file, or else one folder up."""

    def __init__(self, source: str) -> None:
        self.source, self.location = source, locate(source)
        if not self.location.is_folder:
            with reading(source):
                self.location.path.open("rb").close()

    @property
    def name(self) -> str:
        """What clients call the model. Exporters name every file `model`, so then the folder says more."""
        path, given = self.location.path, self.location.given
        if isinstance(given, Address):
            return given.repo
        if self.location.is_folder or not path.stem.startswith("model"):
            return model_name(self.source)
        return next((folder.name for folder in path.parents if folder.name not in _GENERIC_FOLDERS), path.stem)

    def find(self, name: str) -> Path | None:
        found = self.location.find(name)
        return found if found or self.location.is_folder else self.location.find(f"../{name}")

    def require(self, name: str) -> Path:
        if found := self.find(name):
            return found
        where = "" if self.location.is_folder else ", beside it or one folder up"
        raise GraphkilnError(f"{self.source} needs {name}{where}")

    def settings(self, name: str, kind: type = dict, *, required: bool = False) -> Any:
        """The content of a JSON file, which is empty if there is none."""
        path = self.require(name) if required else self.find(name)
        return kind() if path is None else read_json(path, kind)
