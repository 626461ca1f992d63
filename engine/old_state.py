"""Reads the state in a pickle of release 0.2, which kept a model's own states as bytes, and counted its runs."""

from collections.abc import Mapping

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.stateful.binding import CACHE_FLAG
from graphkiln.engine.programs import Programs
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import RANDOM_STATE, State
from graphkiln.ir.streaming import LAST, SEEN, as_length

_COUNTS, _HISTORY = "graphkiln.counts", "graphkiln.state"


def migrate(old: Mapping[str, Array], programs: Programs) -> dict[str, Array]:
    states = {state.name: state for program in programs.compiled for state in program.executable.plan.states}
    runs, seen = old[_COUNTS].tolist() if _COUNTS in old else (0, 0)
    found: dict[str, Array] = {}
    for name, array in old.items():
        if name == RANDOM_STATE:
            found[name] = array.view(np.uint64).reshape(())
        elif name in states and not states[name].bound:
            found[name] = array.view(states[name].dtype).reshape(Sizes({}).shape(states[name].shape))
        elif name != _COUNTS:
            found[name.replace(f"{_COUNTS}.", LAST)] = array
    if runs and programs.recipe.options.state and (not states or CACHE_FLAG in states):
        found[CACHE_FLAG] = np.ones([1] * len(states[CACHE_FLAG].shape) if states else [1], bool)
    if runs and SEEN in states:
        found[SEEN] = as_length(seen)
        for name in {*states, *found}:
            if name.startswith(_HISTORY) and not (
                name in states and name in found and _fits(found[name], states[name])
            ):
                raise GraphkilnError(
                    "the model was pickled in mid-stream by release 0.2, which kept too little or too much of its past"
                    " for this release to carry on; pickle it between streams"
                )
    return found


def _fits(array: Array, state: State) -> bool:
    lengths = zip(array.shape, state.shape, strict=False)
    alike = (array.dtype, array.ndim) == (state.dtype, len(state.shape))
    return alike and all(own == dim for own, dim in lengths if isinstance(dim, int))
