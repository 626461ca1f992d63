"""Under which of a scope's entries each kernel's time appears."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from graphkiln.instruments.scope import Entry
from graphkiln.ir.plan import Launch, Plan


def with_steps(entries: Sequence[Entry], plan: Plan, left_out: Collection[str]) -> list[Entry]:
    """A step goes to the node that does most of its work, or else to its result, or else to a step that reads that.

    `left_out` are the model's nodes that the filter hides. Their time is not blamed on another.
    """
    by_origin: dict[str, list[int]] = defaultdict(list)
    by_step: dict[int, list[int]] = defaultdict(list)
    for number, entry in sorted(enumerate(entries), key=lambda pair: pair[1].plumbing):
        if entry.watched and not entry.leaf:
            by_origin[entry.origin].append(number)
            for step in entry.watched.steps:
                by_step[step].append(number)
    owned: dict[int, list[int]] = defaultdict(list)
    read_for: dict[int, int] = {}  # For each buffer, the entry of the next step that reads it.
    for step, launch in reversed(list(enumerate(plan.steps))):
        if not isinstance(launch, Launch) or launch.about.op == "watch":
            continue
        named = by_origin.get(launch.about.origin or "\0", [])
        if not named and launch.about.origin in left_out:
            continue
        choices = (*(n for n in by_step[step] if n in named), *named, *by_step[step], read_for.get(launch.buffers[-1]))
        if (owner := choices[0]) is not None:
            owned[owner].append(step)
            read_for |= dict.fromkeys(launch.buffers, owner)
    return [replace(entry, steps=tuple(owned[number])) for number, entry in enumerate(entries)]
