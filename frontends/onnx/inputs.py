"""Declares a model's inputs, with whatever has been decided about their ranks, lengths and values."""

from collections.abc import Mapping

from onnx import ValueInfoProto

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.onnx.files import element_type
from graphkiln.frontends.onnx.survey import require_text
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.text.syntax import symbol_name
from graphkiln.ir.undecided import Answer, OfInput, Question


class Inputs:
    def __init__(self, builder: Builder, answers: Mapping[Question, Answer]) -> None:
        self._builder, self._answers = builder, answers
        self._symbols: dict[object, str] = {}
        self.unranked: list[OfInput] = []

    def declare(self, info: ValueInfoProto) -> Tensor:
        require_text(info.name)
        try:
            if not info.type.HasField("tensor_type"):
                raise GraphkilnError("only tensors are supported, not sequences, maps or optionals")
            x = self._builder.input(info.name, element_type(info.type.tensor_type.elem_type), self._shape(info))
        except GraphkilnError as error:
            raise GraphkilnError(f"input {info.name!r}: {error}") from None
        values = self._answers.get(OfInput("values", info.name))
        return x if values is None else self._builder.constant(values, x.dtype).reshape(x.shape)

    def _shape(self, info: ValueInfoProto) -> list[Dim]:
        if info.type.tensor_type.HasField("shape"):
            variants = self._answers.get(OfInput("axes", info.name))
            return [
                dim.dim_value
                if dim.HasField("dim_value") and dim.dim_value >= 0
                else self._symbol(
                    dim.dim_param, f"{info.name}_{axis}", variants[axis] if isinstance(variants, tuple) else 0
                )
                for axis, dim in enumerate(info.type.tensor_type.shape.dim)
            ]
        if not isinstance(rank := self._answers.get(question := OfInput("rank", info.name)), int):
            self.unranked.append(question)
            return []
        return [self._symbol("", f"{info.name}_{axis}") for axis in range(rank)]

    def _symbol(self, declared: str, position: str, variant: int = 0) -> Dim:
        """Axes that are declared with one name share a symbol, in each `variant`. Every other axis has its own."""
        require_text(declared)
        anonymous = declared in ("", "?", "None", "-1")
        key = object() if anonymous else (declared, variant)
        if key not in self._symbols:
            name = symbol_name(position if anonymous else declared)
            while name in self._symbols.values():
                name += "_"
            self._symbols[key] = name
        length = dims.symbol(self._symbols[key])
        return fixed if isinstance(fixed := self._answers.get(length), int) else length
