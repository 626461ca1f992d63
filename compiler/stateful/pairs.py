"""Which outputs are bound to which inputs, by the names that exporters give them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.plan.options import AUTO_OF_FORMAT_2
from graphkiln.ir.signature import suggest

Asked = str | Sequence[tuple[str, str]]
_Patterns = Mapping[str, tuple[str, ...]]  # For the whole of an input's name: what the output may then be called.

# These say that an output succeeds an input.
_SUCCESSORS: _Patterns = {
    r"past_key_values(.*)": (r"present\1", r"present_key_values\1", r"presents\1"),
    r"(.*?)past(.*)": (r"\1present\2",),
    r"(.*?)_?0": (r"\1n", r"\1_n"),
    r"(.+)": (r"\1N", r"\1n", r"\1_next", r"\1_new", r"new_\1", r"next_\1"),
}
_NEWER_SUCCESSORS: _Patterns = {r"(.+)_len": (r"\1_next_len",), r"(.*\d)i": (r"\1o",), r"(.+_cache)": (r"r_\1",)}
# These fit a signal as well as a cache.
_PORTS: _Patterns = {
    r"(.*)([_.])in(put)?(\b.*|_.*)": (r"\1\2out\3\4",),
    r"in(put)?([_.].*)": (r"out\1\2",),
    r"(.+)": (r"\1_out", r"\1.out", r"out_\1"),
}
_OF_STATE = re.compile(
    r"cache|state|past|hidden|history|memory|lstm|gru|rnn|(?<![a-z])(h|c|hx|cx|kv|mem|cell)(?![a-z])"
)
_OF_SIGNAL = re.compile(r"audio|signal|speech|sound|image|(?<![a-z])(wav|waveform|pcm|mel|frames?|chunk|mic)(?![a-z])")


def find_pairs(graph: Graph, asked: Asked) -> dict[str, str]:
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    if isinstance(asked, str):
        return pairs_by_names(inputs, graph.outputs, asked, lambda x, y: _alike(inputs[x], graph.outputs[y]))
    for name, output in asked:
        for kind, wanted, known in ("input", name, inputs), ("output", output, graph.outputs):
            if wanted not in known:
                raise GraphkilnError(f"state: the model has no {kind} named {wanted!r}{suggest(wanted, known)}")
        if not _alike(inputs[name], graph.outputs[output]):
            raise GraphkilnError(
                f"state: output {output!r} is {graph.outputs[output]}, but input {name!r} is {inputs[name]}"
            )
    return dict(asked)


def pairs_by_names(
    inputs: Collection[str], outputs: Collection[str], asked: Asked, alike: Callable[[str, str], bool] = lambda *_: True
) -> dict[str, str]:
    """It serves a model that has no graph yet, too."""
    if not isinstance(asked, str):
        return dict(asked)

    def matches(patterns: _Patterns) -> list[tuple[str, str]]:
        found = ((name, output) for name in inputs for output in _candidates(name, patterns) if output in outputs)
        return [pair for pair in dict.fromkeys(found) if alike(*pair)]

    successors = matches(_SUCCESSORS) + ([] if asked == AUTO_OF_FORMAT_2 else matches(_NEWER_SUCCESSORS))
    candidates = list(dict.fromkeys(successors + matches(_PORTS)))
    if asked == AUTO_OF_FORMAT_2:
        return _as_in_format_2(dict(reversed(candidates)), list(inputs), outputs)
    states = [pair for pair in candidates if _OF_STATE.search(pair[0].lower())]
    others = [pair for pair in candidates if pair not in states and not _OF_SIGNAL.search(pair[0].lower())]
    sure = states + [pair for pair in others if pair in successors]
    doubtful = [pair for pair in others if pair not in successors]
    exhaustive = len(sure + doubtful) in (len(inputs), len(outputs))
    if len(doubtful) == 1 and exhaustive and sure:  # Something must be left for the caller.
        doubtful = []
    elif len(doubtful) == 1 and not exhaustive and not sure:  # Something must be the state.
        sure, doubtful = doubtful, []
    repeated = any(count > 1 for side in zip(*sure, strict=True) for count in Counter(side).values())
    if doubtful or repeated or (candidates and not sure) or len(sure) in (len(inputs), len(outputs)):
        listed = ", ".join(f"{name!r}: {output!r}" for name, output in candidates)
        raise GraphkilnError(
            f"state='auto' cannot tell by their names which of these are state: {{{listed:.2000}}};"
            " pass state={input: output} with those that are"
        )
    return dict(sure)


def _as_in_format_2(pairs: Mapping[str, str], inputs: Sequence[str], outputs: Collection[str]) -> dict[str, str]:
    """Such a file binds every candidate. If nothing would be left for the caller, the likeliest signal is."""
    names = [name for name in inputs if name in pairs]
    if names and len(names) in (len(inputs), len(outputs)):
        names.remove(min(names, key=lambda name: bool(_OF_STATE.search(name.lower()))))
    return {name: pairs[name] for name in names}


def _candidates(name: str, patterns: _Patterns) -> list[str]:
    found = ((re.fullmatch(pattern, name), templates) for pattern, templates in patterns.items())
    return [match.expand(template) for match, templates in found if match for template in templates]


def _alike(x: Node, y: Node) -> bool:
    fixed = ((a, b) for a, b in zip(x.shape, y.shape, strict=False) if isinstance(a, int) and isinstance(b, int))
    return (x.dtype, len(x.shape)) == (y.dtype, len(y.shape)) and all(a == b for a, b in fixed)
