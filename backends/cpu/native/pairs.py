"""The scalar parts of a sort, in the language of kernels. `tile/sorting.py` says what pairs are."""

from typing import Any

from graphkiln.backends.cpu.native.primitives import Primitive
from graphkiln.backends.cpu.tile import memory, sorting

bit_length = Primitive(sorting.bit_length)
load = Primitive(memory.load)
sort_by_counting = Primitive(sorting.sort_by_counting)
store = Primitive(memory.store)

DIGIT_BITS = 11


def sort_pairs(pairs: Any, spare: Any, slots: Any, count: int, lanes: int) -> None:
    """Stably, by counting if they are few, or else by as many digits as the keys differ in."""
    source, target, passes = pairs, spare, 1
    if count <= 12 * lanes:
        sort_by_counting(spare, pairs, count, lanes)
    else:
        least = most = pairs[0]
        for i in range(count):
            least, most = min(least, pairs[2 * i]), max(most, pairs[2 * i])
        bits, widest = bit_length(most - least), min(bit_length(count) - 2, DIGIT_BITS)
        passes = (bits + widest - 1) // widest
        width = (bits + passes - 1) // passes
        for digit in range(passes):
            distribute(target, source, slots, count, least, digit * width, (1 << width) - 1)
            source, target = target, source
    if passes & 1:
        for i in range(0, 2 * count, lanes):
            store(pairs + i, load(spare + i, lanes))


def distribute(target: Any, source: Any, slots: Any, count: int, least: int, shift: int, mask: int) -> None:
    """One pass of a radix sort."""
    for digit in range(mask + 1):
        slots[digit] = 0
    for i in range(count):
        slots[source[2 * i] - least >> shift & mask] += 2
    total = 0
    for digit in range(mask + 1):
        slots[digit], total = total, total + slots[digit]
    for i in range(count):
        slot = slots + (source[2 * i] - least >> shift & mask)
        place = slot[0]
        slot[0] = place + 2
        store(target + place, load(source + 2 * i, 2))


def bracket(ends: Any, sample: Any, count: int, length: int, first: int, stop: int, part: int, parts: int) -> None:
    """Narrows `ends` to the keys of one of the parts of the ranks from `first` up to `stop`, by a sorted sample.

    Neighbouring parts meet exactly. The outer ends are three deviations out, and so all but surely hold those ranks.
    """
    least = ends[0]
    for side in range(2):
        at = (first + (stop - first) * (part + side) // parts) * count // length
        if 0 < part + side < parts:
            ends[side] = max(sample[2 * min(at, count - 1)], least + 1) - side
        else:
            deviation = 1
            while deviation * deviation * count < at * (count - at):
                deviation += 1
            at += (2 * side - 1) * (3 * deviation + 3)
            if 0 <= at < count:
                ends[side] = sample[2 * at]


FUNCTIONS = sort_pairs, bracket
