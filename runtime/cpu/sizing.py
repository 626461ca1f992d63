"""The numbers that follow from a segment's lengths. A decoder's change at every token, so this is compiled."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.formulas import Formulas
from graphkiln.ir.dims.guards import RELATIONS
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import ALIGNMENT, Launch, Plan, Repeat, Segment, abi

_WORKER_SHARE = 75_000  # Multiply-adds. For less than about this, passing work and its data to another core costs more.
_REPEATED = 0.03  # The share of a task that each of its pieces does again, such as loading the weights.


@lru_cache(4096)
def best_cut(tasks: int, team: int, finest: int) -> int:
    """Into how many pieces to cut each task, so that the team's last round of them ends soonest."""
    cuts = range(1, min(finest, team) + 1)
    return min(cuts, key=lambda cut: -(-tasks * cut // team) * (1 / cut + _REPEATED), default=1)


class Sized(NamedTuple):
    guards_hold: bool
    most_tasks: int
    widest_team: int
    arena_bytes: int
    scratch_bytes: int
    output_shapes: tuple[tuple[int, ...], ...]
    rooms: tuple[int, ...]
    numbers: tuple[int, ...]


class Spread(NamedTuple):
    """Which of the numbers goes to each of some places."""

    places: Array
    numbers: Array


class Sizing:
    def __init__(self, plan: Plan, segment: Segment, length_slots: Mapping[Dim, int], threads: int) -> None:
        self._formulas = formulas = Formulas()
        self._numbers: dict[str, int] = {}
        steps = {row * abi.STEP_WORDS: plan.steps[row] for row in segment.steps}
        launches = {at: step for at, step in steps.items() if isinstance(step, Launch) and not step.on_gpu}
        shares = {at: self._share_out(step, threads) for at, step in launches.items()}
        tasks, teams, cuts = (
            {at + word: share[place] for at, share in shares.items()}
            for place, word in enumerate((abi.TASKS, abi.TEAM, abi.CUTS))
        )
        counts = {at + abi.COUNT: formulas(step.count) for at, step in steps.items() if isinstance(step, Repeat)}
        starts, ends = self._lay_out(plan, segment)
        self.steps = self._spread(tasks | teams | cuts | counts)  # In the step table,
        self.lengths = self._spread({length_slots[n]: formulas(n) for step in launches.values() for n in step.lengths})
        self.offsets = self._spread({abi.VALUES + buffer: start for buffer, start in starts.items()})  # and the frame.
        tests = {RELATIONS[g.relation].test.format(formulas(g.left), formulas(g.right)): None for g in segment.guards}
        scratch = (formulas(step.scratch_bytes) for step in launches.values())
        results = (
            f"all({formulas.listed(tests)})",
            *(formulas.greatest(["0", *each]) for each in (tasks.values(), teams.values(), ends, scratch)),
            formulas.listed(formulas.listed(map(formulas, plan.buffers[n].shape)) for n in segment.outputs),
            formulas.listed(formulas(room.nbytes) for room in segment.rooms),
            formulas.listed(self._numbers),
        )
        self.symbols = formulas.symbols
        self._evaluate = formulas.compile(formulas.listed(results), best_cut)

    def __call__(self, symbols: Mapping[str, int]) -> Sized:
        return Sized._make(self._evaluate(symbols))

    def _share_out(self, step: Launch, threads: int) -> tuple[str, str, str]:
        """A step's tasks, its team, and its cut. Tasks are sized for two workers, who are spared the cut's formula."""
        formulas, cut = self._formulas, "1"
        tasks, let = formulas(step.tasks), formulas.let
        if threads == 1:
            return tasks, "1", cut
        team = let(f"min({formulas(step.work)} // {_WORKER_SHARE}, {threads})")
        if step.finest_cut != 1 and threads > 2:
            cut = let(f"best_cut({tasks}, {team}, {formulas(step.finest_cut)})")
            tasks = let(f"{tasks} * {cut}")
        return tasks, let(f"max(min({team}, {tasks}), 1)"), cut

    def _lay_out(self, plan: Plan, segment: Segment) -> tuple[dict[int, str], list[str]]:
        """As `arena_layout` does."""
        formulas = self._formulas
        starts: dict[int, str] = {}
        ends: dict[int, str] = {}
        for slot in (slot for slot in segment.slots if not plan.buffers[slot.buffer].on_gpu):
            nbytes = formulas.greatest(["0", formulas(plan.buffers[slot.buffer].nbytes)])
            room = formulas.let(f"{nbytes} + {ALIGNMENT - 1} & -{ALIGNMENT}")
            starts[slot.buffer] = formulas.greatest([ends[below] for below in slot.below] or ["0"])
            ends[slot.buffer] = formulas.let(f"{starts[slot.buffer]} + {room}")
        return starts, list(ends.values())

    def _spread(self, values: Mapping[int, str]) -> Spread:
        numbers = [self._numbers.setdefault(value, len(self._numbers)) for value in values.values()]
        return Spread(np.array(list(values), np.intp), np.array(numbers, np.intp))
