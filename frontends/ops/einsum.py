"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.arrays import diagonal
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import typical

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label = str | int  # An ellipsis stands for numbers, which count back from its end.


@dataclass(frozen=True, eq=False)
class _Term:
    tensor: Tensor
    labels: list[Label]

    @property
    def lengths(self) -> dict[Label, Dim]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def summed_to(self, wanted: Collection[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return _Term(self.tensor.sum(axes), [label for label in self.labels if label in wanted]) if axes else self

    def ordered(self, labels: Sequence[Label]) -> Tensor:
        return self.tensor.transpose([self.labels.index(label) for label in labels])


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """The operands have one dtype. The pair with the smallest product is multiplied first."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise GraphkilnError(f"{equation!r:.60} has {len(texts)} operands, not {len(operands)}")
    written = [_labels(text, x.ndim) for text, x in zip(texts, operands, strict=True)]
    counts = Counter(label for labels in written for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label in counts if isinstance(label, str) and counts[label] == 1))
    spread = sum(isinstance(label, int) for label in counts) if "..." in right else 0
    output = _labels(right, len(right.replace("...", "")) + spread)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise GraphkilnError(f"the result of {equation!r:.60} repeats a letter, or has one that no operand has")

    terms = list(map(_without_repeats, operands, written))

    def wanted(pair: tuple[_Term, _Term]) -> set[Label]:
        return {*output, *(label for term in terms if term not in pair for label in term.labels)}

    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=lambda pair: _size(pair, wanted(pair)))
        terms = [_product(*pair, wanted(pair)), *(term for term in terms if term not in pair)]
    return terms[0].summed_to(output).ordered(output)


def _labels(text: str, rank: int) -> list[Label]:
    match = _TERM.fullmatch(text)
    rest = rank - len(text.replace("...", ""))  # The axes that an ellipsis stands for.
    if not match or rest < 0 or (rest and not match[2]):
        raise GraphkilnError(f"{text!r:.60} does not label the axes of a tensor of rank {rank}")
    return [*match[1], *range(-rest, 0), *match[3]]


def _without_repeats(x: Tensor, labels: list[Label]) -> _Term:
    while label := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(label)
        second = labels.index(label, first + 1)
        x.builder.assume(x.shape[first], "==", x.shape[second], "one length for a letter that repeats, not {0} and {1}")
        x = diagonal(x, first, second)
        labels = [*(each for axis, each in enumerate(labels) if axis not in (first, second)), label]
    return _Term(x, labels)


def _size(pair: tuple[_Term, _Term], wanted: Collection[Label]) -> int:
    a, b = pair
    return math.prod(typical(length) for label, length in (a.lengths | b.lengths).items() if label in wanted)


def _product(a: _Term, b: _Term, wanted: Collection[Label]) -> _Term:
    a, b = a.summed_to({*wanted, *b.labels}), b.summed_to({*wanted, *a.labels})
    batch, depth = ([x for x in a.labels if x in b.labels and (x in wanted) == kept] for kept in (True, False))
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    lengths = a.lengths | b.lengths | {x: dims.broadcast(a.lengths[x], b.lengths[x]) for x in (*batch, *depth)}

    def matrices(term: _Term, *sides: list[Label]) -> Tensor:
        stack, labels = [term.lengths[x] for x in batch], [x for side in sides for x in side]
        whole = term.ordered([*batch, *labels]).broadcast_to([*stack, *(lengths[x] for x in labels)])
        return whole.reshape([*stack, *(dims.product(lengths[x] for x in side) for side in sides)])

    left, right, labels = matrices(a, rows, depth), matrices(b, depth, columns), [*batch, *rows, *columns]
    return _Term((left @ right if depth else left * right).reshape([lengths[x] for x in labels]), labels)
