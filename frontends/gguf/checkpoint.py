"""A GGUF file as a checkpoint."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Locate, Matrix, Naming
from graphkiln.frontends.gguf.config import GgufConfig
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.frontends.gguf.parts import open_whole
from graphkiln.ir.dtypes import Array


def open_gguf(path: Path, locate: Locate | None = None) -> "GgufCheckpoint":
    """By default, the later parts of a split model are beside the first."""
    return GgufCheckpoint(open_whole(path, locate or path.with_name))


class GgufCheckpoint(Checkpoint):
    is_gguf = True

    def __init__(self, file: GgufFile, defaults: Mapping[str, Any] | None = None) -> None:
        self.file, self.architecture = file, str(file.get("general.architecture"))
        self.config = GgufConfig(file, self.architecture, defaults)
        GgufConfig(file, "prism").require("hadamard.version", "a Hadamard transform of the weights", None)
        self._tensors = file.unread.copy()

    @property
    def quantized(self) -> bool:
        return any(tensor.tensor_type.name not in ("F32", "F16", "BF16") for tensor in self._tensors.values())

    def named(self, naming: Naming) -> "GgufCheckpoint":
        file = copy.copy(self.file)
        file.unread = self._tensors.copy()
        return GgufCheckpoint(file, naming.defaults)

    def has(self, role: str) -> bool:
        return role in self.file.unread

    def shape(self, role: str) -> tuple[int, ...]:
        return self.file.shape(role)

    def matrix(self, role: str, *shape: int) -> Matrix:
        return self.file.matrix(role, *shape)

    def values(self, role: str, *shape: int) -> Array:
        return self.file.values(role, *shape)

    def skip(self, role: str) -> None:
        self.file.unread.pop(role, None)

    def unread(self) -> list[str]:
        return list(self.file.unread)
