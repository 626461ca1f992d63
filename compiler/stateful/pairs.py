"""Which outputs are tied to which inputs, by the names that exporters give them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.graph import Graph
from graphkiln.ir.signature import suggest

Pairs = Sequence[tuple[str, str]]

# A pattern for the whole of an input's name, and what the output may then be called.
_NAMES = {
    r"past_key_values(.*)": (r"present\1", r"present_key_values\1", r"presents\1"),
    r"(.*?)past(.*)": (r"\1present\2",),
    r"(.*)([_.])in(put)?(\b.*|_.*)": (r"\1\2out\3\4",),
    r"in(put)?([_.].*)": (r"out\1\2",),
    r"(.*?)_?0": (r"\1n", r"\1_n"),
    r"(.+)": (r"\1_out", r"\1.out", r"\1N", r"\1n", r"\1_next", r"\1_new", r"new_\1", r"next_\1", r"out_\1"),
}


def find_pairs(graph: Graph, asked: str | Pairs) -> dict[str, str]:
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    if isinstance(asked, str):
        found = {name: next((each for each in _candidates(name) if each in graph.outputs), None) for name in inputs}
        pairs = {name: output for name, output in found.items() if output and _alike(graph, name, output)}
        # A model's own data may have such names too, as `audio_in` and `audio_out`. Some must be left for the caller.
        return dict(list(pairs.items())[1:]) if pairs and len(pairs) in (len(inputs), len(graph.outputs)) else pairs
    for name, output in asked:
        for kind, wanted, known in ("input", name, inputs), ("output", output, graph.outputs):
            if wanted not in known:
                raise GraphkilnError(f"state: the model has no {kind} named {wanted!r}{suggest(wanted, known)}")
        if not _alike(graph, name, output):
            raise GraphkilnError(
                f"state: output {output!r} is {graph.outputs[output]}, but input {name!r} is {inputs[name]}"
            )
    return dict(asked)


def tied_inputs(inputs: Iterable[str], outputs: Collection[str], asked: str | Pairs) -> set[str]:
    """By names alone, for a model that has no graph yet."""
    if isinstance(asked, str):
        return {name for name in inputs if any(each in outputs for each in _candidates(name))}
    return set(dict(asked))


def _candidates(name: str) -> Iterator[str]:
    for pattern, templates in _NAMES.items():
        if match := re.fullmatch(pattern, name):
            yield from map(match.expand, templates)


def _alike(graph: Graph, name: str, output: str) -> bool:
    (x,), y = (node for node in graph.inputs if node.attrs["name"] == name), graph.outputs[output]
    fixed = ((a, b) for a, b in zip(x.shape, y.shape, strict=False) if isinstance(a, int) and isinstance(b, int))
    return (x.dtype, len(x.shape)) == (y.dtype, len(y.shape)) and all(a == b for a, b in fixed)
