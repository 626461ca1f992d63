"""One ONNX node, as the function that converts it sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from graphkiln.frontends.builder import Builder
from graphkiln.frontends.onnx.files import read_tensor
from graphkiln.frontends.onnx.shapes import KnownValues
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.errors import GraphkilnError

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Call:
    proto: onnx.NodeProto
    inputs: list[Tensor | None]
    opset: int
    builder: Builder
    known: KnownValues
    folder: Path | None

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise GraphkilnError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    return read_tensor(value, self.folder)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        if default is _REQUIRED:
            raise GraphkilnError(f"attribute {name!r} is missing")
        return default

    def value(self, position: int) -> Array:
        """An input that must be known at import, because the graph's structure depends on it."""
        if (value := self.known.of(self[position])) is None:
            raise GraphkilnError(f"input {self.proto.input[position]!r} must be constant, but it depends on data")
        return value

    def items(self, position: int, attr: str = "", default: Any = _REQUIRED) -> list[Dim | Tensor]:
        """Integers from an input or, as older opsets have them, from an attribute. Those from data are scalars."""
        if self.optional(position) is None and (attr or default is not _REQUIRED):
            return list(self.attr(attr, default))
        if kind(self[position].dtype) not in "iu":
            raise GraphkilnError(f"input {self.proto.input[position]!r} must hold integers")
        if (items := self.known.items(self[position])) is None:
            raise GraphkilnError(
                f"input {self.proto.input[position]!r} sets a shape, so it must be short and of a fixed length, "
                f"not {self[position]}"
            )
        return items

    def dims(self, position: int, attr: str = "", default: Any = _REQUIRED) -> list[Dim]:
        """Like `items`, for lengths. Each one from data costs a segment of the plan, and must not be negative."""
        return [self.known.length(item) for item in self.items(position, attr, default)]

    def ints(self, position: int, attr: str = "", default: Any = _REQUIRED) -> list[int]:
        """Like `items`, for axes and steps, which cannot vary."""
        values = self.items(position, attr, default)
        if len(fixed := [value for value in values if isinstance(value, int)]) < len(values):
            raise GraphkilnError(f"input {self.proto.input[position]!r} must be constant, but is {values}")
        return fixed


Converter = Callable[[Call], Tensor | Sequence[Tensor]]
