"""The memory plan: which arena buffer lies above which. That order is right for every shape."""

from collections import defaultdict
from dataclasses import replace

from graphkiln.ir.dims import Sizes
from graphkiln.ir.plan import Place, Plan, Slot, align

_TYPICAL_LENGTH = 64  # Stands in for every symbol while the order is chosen.


def plan_memory(plan: Plan) -> Plan:
    return replace(plan, slots=(*_arrange(plan, on_gpu=False), *_arrange(plan, on_gpu=True)))


def _arrange(plan: Plan, on_gpu: bool) -> list[Slot]:
    """Largest first, each buffer takes the lowest gap among those that are live with it."""
    lives = _lifetimes(plan, on_gpu)
    rivals = _overlaps(lives)
    sizes = Sizes(defaultdict(lambda: _TYPICAL_LENGTH))
    nbytes = {number: align(max(sizes(plan.buffers[number].nbytes), 1)) for number in lives}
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
        for number in (number for number, buffer in plan.placed(place).items() if buffer.on_gpu == on_gpu):
            slots.append(Slot(number, 0, len(plan.steps) - 1, below))
            below = (number,)
    return slots


def _lifetimes(plan: Plan, on_gpu: bool) -> dict[int, tuple[int, int]]:
    """The first and last step that touches each arena buffer, in order of the first."""
    lives: dict[int, tuple[int, int]] = {}
    for step, launch in enumerate(plan.steps):
        for number in launch.buffers:
            if plan.buffers[number].place is Place.ARENA and plan.buffers[number].on_gpu == on_gpu:
                lives[number] = lives.get(number, (step, step))[0], step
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
