"""Dims as messages show them: with no long formula, and with no name that the model's author has not given."""

import re
from collections.abc import Iterable, Mapping

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim

_LONGEST_FORMULA = 32
_MAX_SYMBOLS = 8
# Lengths that are measured from data, and those of a state or a stream.
_INTERNAL = re.compile(r"length\d+|graphkiln_.*|.*_(seen|chunk|final|seen_kept\d+)")


def brief(dim: Dim) -> str:
    """Its formula, if a reader can make sense of that, or else a question mark."""
    text = str(dim)
    if isinstance(dim, int):
        return text
    is_internal = "broadcast(" in text or any(_INTERNAL.fullmatch(variable.name) for variable in dim.variables)
    is_long = len(text) > _LONGEST_FORMULA and not isinstance(dims.as_atom(dim), dims.Symbol)
    return "?" if is_internal or is_long else text


def brief_type(dtype: object, shape: Iterable[Dim]) -> str:
    lengths = ", ".join(map(brief, shape))
    return f"{dtype}[{lengths}]" if lengths else str(dtype)


def input_lengths(names: Iterable[str], symbols: Mapping[str, int]) -> str:
    """The end of a message about a run, which says where these lengths came from."""
    distinct = dict.fromkeys(names)
    given = [f"{name} = {symbols[name]}" for name in distinct if not _INTERNAL.fullmatch(name)]
    if len(given) > _MAX_SYMBOLS:
        given[_MAX_SYMBOLS:] = [f"and {len(given) - _MAX_SYMBOLS} more"]
    return f"; the inputs have {', '.join(given)}" if given else ""
