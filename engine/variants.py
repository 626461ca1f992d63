"""A source whose graph depends on the call: on which of its axes share a length, and on which defaults it overrides."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest

from graphkiln.base.digest import digest
from graphkiln.base.reading import Folder
from graphkiln.engine.sources import Imported, ModelSource, Outputs
from graphkiln.ir.signature import Unshared
from graphkiln.ir.undecided import Answer, OfInput, Question

Answers = Mapping[Question, Answer]


def fed_names(answers: Answers) -> list[str]:
    return [asked.name for asked in answers if isinstance(asked, OfInput) and asked.wanted == "fed"]


def with_variants(
    key: str,
    read: Callable[[Outputs, Answers], Imported],
    folder: Folder | None = None,
    unshared: Unshared = (),
    fed: tuple[str, ...] = (),
) -> ModelSource:
    def own(key: str) -> str:
        return digest(key, repr(unshared), *fed) if unshared or fed else key

    def load(outputs: Outputs) -> Imported:
        answers: dict[Question, Answer] = {OfInput("axes", name): numbers for name, numbers in unshared}
        imported = read(outputs, answers | {OfInput("fed", name): 1 for name in fed})
        return replace(imported, digest=own(imported.digest))

    def with_unshared(further: Unshared) -> ModelSource:
        """Axes then share a length only if they have the same number in both."""
        numbers, base = dict(unshared), 1 + max((max(each) for _, each in unshared), default=0)
        for name, added in further:
            numbers[name] = tuple(a + b * base for a, b in zip_longest(numbers.get(name, ()), added, fillvalue=0))
        return with_variants(key, read, folder, tuple(numbers.items()), fed)

    def with_fed(names: tuple[str, ...]) -> ModelSource:
        return with_variants(key, read, folder, unshared, names)

    return ModelSource(own(key), load, folder, with_unshared=with_unshared, with_fed=with_fed, may_change=True)
