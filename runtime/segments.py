"""The order in which a run visits a plan's segments, and the symbols' values at each visit. Both devices follow it."""

from collections.abc import Callable, Mapping

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims.carried import first_values, next_values
from graphkiln.ir.dims.guards import GuardError, check_length
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan import Length, LoopEnd, LoopStart, Plan

_MAX_SOURCES = 3  # That an error names.


def run_later_segments(
    plan: Plan, sizes: Sizes, run: Callable[[int, dict[str, int]], object], read: Callable[[int], int]
) -> Sizes:
    """Goes on from the end of the first segment, and returns all that the run came to know.

    `run` binds a segment and runs it. `read` gives the int64 that a buffer holds.
    """
    symbols, segments, number = dict(sizes.symbols), plan.segments, 0
    left: dict[int, int] = {}  # For each loop in progress, by its first segment: the most iterations to come.
    while end := segments[number].ends_with:
        if isinstance(end, Length):
            symbols[end.symbol] = check_length(end.origin, read(end.buffer))
            number += 1
        elif isinstance(end, LoopStart):
            symbols |= dict.fromkeys(end.inner_symbols, 0)
            sizes = Sizes(symbols)
            left[end.body.start] = sizes(end.repeat.count)
            number = _go_on(end, symbols, first_values(end.repeat.lengths, sizes), left[end.body.start] > 0)
        else:
            left[end.body.start] -= 1
            again = left[end.body.start] > 0 and all(map(read, end.repeat.buffers))
            number = _go_on(end, symbols, next_values(end.repeat.lengths, Sizes(symbols)), again)
        run(number, symbols)
    return Sizes(symbols)


def _go_on(end: LoopStart | LoopEnd, symbols: dict[str, int], values: list[int], again: bool) -> int:
    """Into the loop's body, or past it. The body's symbols keep the values of the last iteration, for instruments."""
    for length, value in zip(end.repeat.lengths, values, strict=True):
        symbols[length.symbol if again else length.final] = value
    return end.body.start if again else end.body.stop


def explained(error: GraphkilnError, plan: Plan, symbols: Mapping[str, int]) -> GraphkilnError:
    """For a guard that has failed: says which nodes have computed its lengths."""
    names = error.symbols if isinstance(error, GuardError) else ()
    sources = [
        f"node {end.origin!r} has computed a length of {symbols[end.symbol]} from the data"
        for end in (segment.ends_with for segment in plan.segments)
        if isinstance(end, Length) and end.symbol in names
    ]
    return GraphkilnError(f"{error} ({'; '.join(sources[-_MAX_SOURCES:])})") if sources else error
