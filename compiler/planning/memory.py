"""The memory plan: which arena buffer lies above which. That order is right for every shape."""

from collections import defaultdict
from dataclasses import replace

from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.plan import Place, Plan, Repeat, Slot, align


def plan_memory(plan: Plan) -> Plan:
    arenas: dict[tuple[bool, int], dict[int, tuple[int, int]]] = defaultdict(dict)
    for number, life in _lifetimes(plan).items():
        buffer = plan.buffers[number]
        arenas[buffer.on_gpu, plan.segment_of(buffer.nbytes)][number] = life
    return replace(plan, slots=tuple(slot for lives in arenas.values() for slot in _arrange(plan, lives)))


def _arrange(plan: Plan, all_lives: dict[int, tuple[int, int]]) -> list[Slot]:
    """Largest first, each buffer takes the lowest gap among those that are live with it."""
    lives = {number: life for number, life in all_lives.items() if plan.buffers[number].place is Place.ARENA}
    rivals = _overlaps(lives)
    nbytes = {number: align(max(typical(plan.buffers[number].nbytes), 1)) for number in lives}
    starts: dict[int, int] = {}
    for number in sorted(lives, key=lambda number: -nbytes[number]):
        start = 0
        for other in sorted((other for other in rivals[number] if other in starts), key=starts.__getitem__):
            if starts[other] >= start + nbytes[number]:
                break
            start = max(start, starts[other] + nbytes[other])
        starts[number] = start
    slots = [
        Slot(number, *lives[number], below=tuple(other for other in rivals[number] if starts[other] < starts[number]))
        for number in sorted(starts, key=starts.__getitem__)
    ]
    below = tuple(starts)
    for place in (Place.KEPT, Place.SUMMARY):  # They pile up on top.
        for number in sorted(number for number in all_lives if plan.buffers[number].place is place):
            slots.append(Slot(number, 0, len(plan.steps) - 1, below))
            below = (number,)
    return slots


def _lifetimes(plan: Plan) -> dict[int, tuple[int, int]]:
    """The first and last step that needs each buffer of the arenas, in order of the first."""
    lives: dict[int, tuple[int, int]] = {}
    for at, step in enumerate(plan.steps):
        for number in step.buffers:
            if plan.buffers[number].place in (Place.ARENA, Place.KEPT, Place.SUMMARY):
                lives[number] = lives.get(number, (at, at))[0], at
        if isinstance(step, Repeat):
            lives |= {number: (first, at) for number, (first, last) in lives.items() if first < step.first <= last}
    return lives


def _overlaps(lives: dict[int, tuple[int, int]]) -> dict[int, list[int]]:
    rivals: dict[int, list[int]] = {}
    live: list[int] = []
    for number, (first, _) in lives.items():
        live = [other for other in live if lives[other][1] >= first]
        rivals[number] = live.copy()
        for other in live:
            rivals[other].append(number)
        live.append(number)
    return rivals
