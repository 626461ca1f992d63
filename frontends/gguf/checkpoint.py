"""A GGUF file as a checkpoint."""

import copy
from pathlib import Path
from typing import Any

from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Locate, Matrix, Naming
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.frontends.gguf.parts import open_whole
from graphkiln.ir.dtypes import Array

# GGUF's names for the keys of transformers.
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
}


def open_gguf(path: Path, locate: Locate | None = None) -> "GgufCheckpoint":
    """By default, the later parts of a split model are beside the first."""
    return GgufCheckpoint(open_whole(path, locate or path.with_name))


class GgufConfig(Config):
    """The metadata keys that start with `prefix`, which is the name of the architecture."""

    noun = "metadata key"

    def __init__(self, file: GgufFile, prefix: str) -> None:
        self.file, self.prefix = file, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.get(self.spelled(key), default)

    def spelled(self, key: str) -> str:
        return f"{self.prefix}.{_KEYS.get(key, key)}"


class GgufCheckpoint(Checkpoint):
    is_gguf = True

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, str(file.get("general.architecture"))
        self.config = GgufConfig(file, self.architecture)
        self._tensors = file.unread.copy()

    @property
    def quantized(self) -> bool:
        return any(tensor.tensor_type.name not in ("F32", "F16", "BF16") for tensor in self._tensors.values())

    def named(self, naming: Naming) -> "GgufCheckpoint":
        file = copy.copy(self.file)
        file.unread = self._tensors.copy()
        return GgufCheckpoint(file)

    def has(self, role: str) -> bool:
        return role in self.file.unread

    def shape(self, role: str) -> tuple[int, ...]:
        return self.file.shape(role)

    def matrix(self, role: str, *shape: int) -> Matrix:
        return self.file.matrix(role, *shape)

    def values(self, role: str, *shape: int) -> Array:
        return self.file.values(role, *shape)

    def skip(self, role: str) -> None:
        for name in [name for name in self.file.unread if name == role or name.startswith(f"{role}.")]:
            del self.file.unread[name]

    def unread(self) -> list[str]:
        return list(self.file.unread)
