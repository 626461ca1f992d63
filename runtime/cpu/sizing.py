"""The numbers that follow from a segment's lengths. A decoder's change at every token, so this is compiled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.formulas import Formulas
from graphkiln.ir.dims.guards import RELATIONS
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


class Places(NamedTuple):
    """Where one of the numbers goes."""

    steps: list[int]  # Words of the step table.
    lengths: list[int]  # Words of the frame.
    addresses: list[int]  # Words of the frame, for which it is an offset into the arena.


class Sizing:
    """`new_evaluator()` gives a function from the symbols to the fields of `Sized`."""

    def __init__(self, plan: Plan, segment: Segment, length_slots: Mapping[Dim, int], threads: int) -> None:
        self._formulas = formulas = Formulas()
        places: dict[str, Places] = defaultdict(lambda: Places([], [], []))
        tasks, teams, scratch = ["0"], ["0"], ["0"]
        for row in segment.steps:
            step, at = plan.steps[row], row * abi.STEP_WORDS
            if isinstance(step, Repeat):
                places[formulas(step.count)].steps.append(at + abi.COUNT)
            elif isinstance(step, Launch) and not step.on_gpu:
                share = self._share_out(step, threads)
                for word, number in zip((abi.TASKS, abi.TEAM, abi.CUTS), share, strict=True):
                    places[number].steps.append(at + word)
                tasks.append(share[0])
                teams.append(share[1])
                scratch.append(formulas(step.scratch_bytes))
        for length, slot in length_slots.items():
            places[formulas(length)].lengths.append(slot)
        starts, arena_bytes = self._lay_out(plan, segment)
        for buffer, start in starts.items():
            places[start].addresses.append(abi.VALUES + buffer)
        tests = {RELATIONS[g.relation].test.format(formulas(g.left), formulas(g.right)): None for g in segment.guards}
        results = (
            formulas.let(f"all({formulas.listed(map(formulas.let, tests))})"),
            formulas.greatest(tasks),
            formulas.greatest(teams),
            arena_bytes,
            formulas.greatest(scratch),
            formulas.listed(formulas.listed(map(formulas, plan.buffers[n].shape)) for n in segment.outputs),
            formulas.listed(formulas(room.nbytes) for room in segment.rooms),
            formulas.listed(places),
        )
        self.symbols, self.places = list(formulas.symbols), list(places.values())
        self.new_evaluator = formulas.compile_incremental(formulas.listed(results), best_cut)

    def _share_out(self, step: Launch, threads: int) -> tuple[str, str, str]:
        """A step's tasks, its team, and its cut. Tasks are sized for two workers, who are spared the cut's formula."""
        formulas, cut = self._formulas, "1"
        tasks, let = formulas(step.tasks), formulas.let
        if threads == 1:
            return tasks, "1", cut
        team = formulas.least([let(f"{formulas(step.work)} // {_WORKER_SHARE}"), str(threads)])
        if step.finest_cut != 1 and threads > 2:
            cut = let(f"best_cut({tasks}, {team}, {formulas(step.finest_cut)})")
            tasks = let(f"{tasks} * {cut}")
        return tasks, formulas.greatest([formulas.least([team, tasks]), "1"]), cut

    def _lay_out(self, plan: Plan, segment: Segment) -> tuple[dict[int, str], str]:
        """As `arena_layout` does. Many buffers end at the same formula, and few of those can be the highest."""
        formulas = self._formulas
        starts: dict[int, str] = {}
        ends: dict[int, str] = {}
        under: dict[str, set[str]] = defaultdict(set)  # For an end, some that are never above it.

        def highest(candidates: Iterable[str]) -> str:
            distinct = set(candidates)
            return formulas.greatest(distinct.difference(*(under[end] for end in distinct)) or ["0"])

        for slot in (slot for slot in segment.slots if not plan.buffers[slot.buffer].on_gpu):
            nbytes = formulas.greatest(["0", formulas(plan.buffers[slot.buffer].nbytes)])
            room = formulas.let(f"{nbytes} + {ALIGNMENT - 1} & -{ALIGNMENT}")
            below = {ends[buffer] for buffer in slot.below}
            starts[slot.buffer] = highest(below)
            ends[slot.buffer] = formulas.let(f"{starts[slot.buffer]} + {room}")
            under[ends[slot.buffer]] |= below
        return starts, highest(ends.values())
