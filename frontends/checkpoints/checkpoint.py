"""What a family of models reads, from a GGUF file and from a Hugging Face folder alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.ir.dtypes import Array

Locate: TypeAlias = Callable[[str], Path]  # Finds one of a model's files by its name.


class Matrix(NamedTuple):
    blocks: Array  # uint8 [rows, bytes], or a stack of those
    format: str


@dataclass(frozen=True)
class Naming:
    """How transformers stores one family. A GGUF file needs only the defaults."""

    # For each role, the names that it may have, without `.weight` or `.bias`. `{}` stands for the number of a layer,
    # and a second one for that of an expert.
    tensors: Mapping[str, str | tuple[str, ...]]
    prefixes: tuple[str, ...] = ("",)  # A name may follow any of these.
    ignored: str = "(?!)"  # A pattern that is found in the names of tensors that the result does not depend on.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Of the keys that the config leaves out.


class Checkpoint(ABC):
    """A tensor's role is its name in GGUF, such as `blk.3.attn_q.weight`. Each tensor is read once."""

    architecture: str  # GGUF's `general.architecture`, or transformers' `model_type`.
    config: Config
    is_gguf: bool  # llama.cpp's converter reorders or rescales some weights, and leaves out some keys.

    @property
    @abstractmethod
    def quantized(self) -> bool:
        """Whether any weights are in a block format."""

    @abstractmethod
    def named(self, naming: Naming) -> "Checkpoint":
        """This checkpoint as a family sees it, with no tensor read yet."""

    @abstractmethod
    def has(self, role: str) -> bool:
        """Whether there is such a tensor that has not been read."""

    @abstractmethod
    def shape(self, role: str) -> tuple[int, ...]: ...

    @abstractmethod
    def matrix(self, role: str, *shape: int) -> Matrix:
        """A matrix or a stack of them, in the format that it is stored in, and mapped where that is possible."""

    @abstractmethod
    def values(self, role: str, *shape: int) -> Array:
        """A tensor as float32. Writers differ on whether they keep axes of length 1."""

    @abstractmethod
    def skip(self, role: str) -> None:
        """The result does not depend on this tensor, if there is one."""

    @abstractmethod
    def unread(self) -> list[str]:
        """By the names that they have in their file."""

    def rows(self, role: str) -> int:
        return math.prod(self.shape(role)[:1])

    def refuse_unread(self) -> None:
        """A tensor that the graph does not use means that the model is another one than the graph computes."""
        for name in self.unread():
            raise GraphkilnError(f"tensor {name!r:.200} has no place in the {self.architecture} architecture")


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
