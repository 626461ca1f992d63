"""How a front end says that a graph's ranks or axes depend on what the model is called with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims import Poly
from graphkiln.ir.signature import TensorSpec

MAX_VALUES = 16  # An input with more elements is data, and is never asked for.


@dataclass(frozen=True)
class OfInput:
    wanted: Literal["rank", "values", "axes"]  # "axes" numbers those of one name: equal numbers are equal lengths.
    name: str

    def __str__(self) -> str:
        return f"the {self.wanted} of input {self.name!r}"


Question: TypeAlias = OfInput | Poly  # A formula is over the lengths of the inputs.
Answer: TypeAlias = int | tuple[int, ...]


class UndecidedError(GraphkilnError):
    """There is no one graph. `resume` imports the one for an answer, or asks a further question."""

    inputs: Sequence[TensorSpec]  # One of unknown rank has no axes.
    outputs: Sequence[str]
    resume: Callable[[Answer], object]  # It gives a graph, or whatever else can be compiled.

    def __init__(self, question: Question) -> None:
        super().__init__(f"the model's ranks or axes depend on {question}, so it has no one graph")
        self.question = question
