"""Compares a model with its twin, such as a quantized file with its float32 original, value by value."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.session import Session
from graphkiln.instruments.checking import relative_error
from graphkiln.instruments.scoping import open_scope
from graphkiln.ir.dtypes import as_dtype, kind
from graphkiln.runtime.executor import Feeds


@dataclass(frozen=True)
class Difference:
    value: str
    op: str
    error: float  # Relative L2.
    inherited: float  # The greatest among the values that it is computed from.


def differences(model: Session, twin: Session, feeds: Feeds) -> list[Difference]:
    """Of the floats that have one name and one shape in both, in the order in which `model` computes them."""
    with open_scope(model.programs, None, "values") as ours, open_scope(twin.programs, None, "values") as theirs:
        for each in model, twin:
            each.run(feeds)
        nodes, others = ((scope.next_frame(0) or {})["nodes"] for scope in (ours, theirs))
        shared = {(node["name"], *node["shape"]) for node in others if "stats" in node and _kind(node) in "fs"}

        def compared() -> Iterator[Difference]:
            errors: list[float] = []
            for node in nodes:
                inherited = max((errors[source] for source in node["src"]), default=0)
                errors.append(inherited)
                if (node["name"], *node["shape"]) in shared and "stats" in node and _kind(node) in "fs":
                    errors[-1] = relative_error(ours.tensor(node["name"]), theirs.tensor(node["name"]))
                    if not node["plumbing"] or errors[-1] > 2 * inherited:
                        yield Difference(node["name"], node["op"], errors[-1], inherited)

        if not (found := list(compared())):
            raise GraphkilnError("the two models have no value with the same name and shape")
        return found


def _kind(node: dict[str, str]) -> str:
    return kind(as_dtype(node["type"]))
