"""How a front end says that a graph's ranks or axes depend on what the model is called with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims import Poly
from graphkiln.ir.dims.wording import brief
from graphkiln.ir.signature import TensorSpec

MAX_VALUES = 16  # An input with more elements is data, and is never asked for.


@dataclass(frozen=True)
class OfInput:
    """Two are answered without being asked. "axes" numbers those of one name: equal numbers are equal lengths. "fed"
    says that the caller overrides the input's default."""

    wanted: Literal["rank", "values", "axes", "fed"]
    name: str

    def __str__(self) -> str:
        return f"the {self.wanted} of input {self.name!r}"


Question: TypeAlias = OfInput | Poly  # A formula is over the lengths of the inputs.
Answer: TypeAlias = int | tuple[int, ...]


def in_words(question: Question) -> str:
    if isinstance(question, OfInput) or brief(question) != "?":
        return str(question)
    return f"the lengths {', '.join(variable.name for variable in question.variables):.100}"


class UndecidedError(GraphkilnError):
    """There is no one graph. `resume` imports the one for an answer, or asks a further question."""

    inputs: Sequence[TensorSpec]  # One of unknown rank has no axes.
    outputs: Sequence[str]
    resume: Callable[[Answer], object]  # It gives a graph, or whatever else can be compiled.

    def __init__(self, question: Question, usual: Answer | None = None) -> None:
        super().__init__(f"the model's ranks or axes depend on {in_words(question)}, so it has no one graph")
        self.question = question
        self.usual = usual  # The answer for all but special inputs, if there is one. Its graph refuses those.

    def presume(self) -> object:
        """`resume`, with the usual answer to this and to each further question."""
        error = self
        while error.usual is not None:
            try:
                return error.resume(error.usual)
            except UndecidedError as further:
                error = further
        raise GraphkilnError(str(error))


class NoDefaultError(GraphkilnError):
    """A call feeds a name that is no input with a default. `hint` ends the message about that unknown input."""

    def __init__(self, name: str, hint: str = "") -> None:
        super().__init__(f"the model has no input {name!r} with a default")
        self.name, self.hint = name, hint
