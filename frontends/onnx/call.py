"""One ONNX node, as the function that converts it sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.known_values import KnownValues, is_small
from graphkiln.frontends.onnx.files import read_tensor
from graphkiln.frontends.onnx.lists import AnySequence
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.ops import Op
from graphkiln.ir.undecided import MAX_VALUES, Answer, OfInput, Question, UndecidedError

_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class Forked:
    """A value whose rank depends on data. Each side is computed in its branch only."""

    condition: Dim
    first: "Value"  # If the condition is 1.
    second: "Value"  # The usual one.
    origin: str


# None is an input that is left out, or an optional that is empty.
Value: TypeAlias = Tensor | AnySequence | Forked | None


@dataclass(frozen=True)
class OnnxNode:
    proto: onnx.NodeProto
    inputs: list[Value]
    opset: int  # Of the node's own domain.
    builder: Builder
    known: KnownValues
    folder: Folder | None
    answers: Mapping[Question, Answer]
    # Imports a graph that the node holds, on these inputs. It is told how many times that may happen.
    subgraph: Callable[[onnx.GraphProto, Sequence[Value], int], list[Value]]

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise GraphkilnError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        if isinstance(value := self.inputs[position] if position < len(self.inputs) else None, AnySequence | Forked):
            raise GraphkilnError(f"input {self.proto.input[position]!r} must be a tensor, not a sequence")
        return value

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
            for length in self[position].shape if self[position].ndim == 1 else ():  # Their number is a rank.
                self._ask(*map(dims.of, dims.variables(length)))
            raise GraphkilnError(
                f"input {self.proto.input[position]!r} sets a shape, so it must be short and of a fixed length, "
                f"not {self[position]}"
            )
        return items

    def dims(self, position: int, attr: str = "", default: Any = _REQUIRED) -> list[Dim]:
        """Like `items`, for lengths. Each one from data costs a segment of the plan, and must not be negative."""
        return [self.known.length(item) for item in self.items(position, attr, default)]

    def ints(self, position: int, attr: str = "", default: Any = _REQUIRED) -> list[int]:
        """Like `items`, for axes. If they come from the model's inputs, it is compiled for each value of those."""
        decided = [self.decide(item) for item in self.items(position, attr, default)]
        if len(fixed := [value for value in decided if value is not None]) < len(decided):
            raise GraphkilnError(f"input {self.proto.input[position]!r} must be constant, but it depends on data")
        return fixed

    def decide(self, item: Dim | Tensor, usual: int | None = None) -> int | None:
        """The value of an integer on which a rank or an axis depends, unless it is computed from data."""
        if isinstance(item, Tensor):
            self._ask(*_short_inputs_behind(item.node))
        elif isinstance(item, Poly):
            self._ask(item, usual=usual)
            return answer if isinstance(answer := self.answers.get(item), int) else None
        return item if isinstance(item, int) else None

    def _ask(self, *questions: Question, usual: int | None = None) -> None:
        for question in questions:
            measured = isinstance(question, Poly) and any(v.name in self.builder.computed for v in question.variables)
            if question not in self.answers and not measured and self.builder.may_ask:
                raise UndecidedError(question, usual)


def _short_inputs_behind(root: Node) -> list[OfInput]:
    """The inputs that a small value follows from, if all are short lists of integers."""
    nodes = post_order([root], lambda node: node.args if is_small(node) else ())
    inputs = [node for node in nodes if node.op is Op.INPUT]
    short = all(kind(x.dtype) in "biu" and len(x.shape) < 2 and dims.at_most(x.size, MAX_VALUES) for x in inputs)
    return [OfInput("values", x.attrs["name"]) for x in inputs] if short and all(map(is_small, nodes)) else []


Converter = Callable[[OnnxNode], Value | Sequence[Value]]


def only_tensor(results: Value | Sequence[Value]) -> Tensor:
    """Of a converter that another calls."""
    (result,) = results if isinstance(results, Sequence) else [results]
    assert isinstance(result, Tensor)
    return result
