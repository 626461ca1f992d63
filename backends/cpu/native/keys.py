"""Sorts keys that have no positions, in the language of kernels.

A quicksort cuts them into short runs, which `tile/networks.py` sorts. A run whose pivot was poor goes to the network as
it is, however long, so no input takes quadratic time.
"""

import math
from typing import Any

from graphkiln.backends.cpu.native.primitives import Primitive
from graphkiln.backends.cpu.tile import compress, memory, networks, sorting, vec

count_lanes = Primitive(memory.count_lanes)
fill_with_greatest = Primitive(networks.fill_with_greatest)
finish_block = Primitive(networks.finish_block)
is_negative_zero = Primitive(sorting.is_negative_zero)
load = Primitive(memory.load)
median = Primitive(sorting.median)
sort_block = Primitive(networks.sort_block)
split_in_eighths = Primitive(networks.split_in_eighths)
store = Primitive(memory.store)
store_wanted = Primitive(compress.store_wanted)
where = Primitive(vec.select)

SHORT = 64  # Vectors.
LOPSIDED = 32  # A cut is poor if one side has less than one part in this many.


def sort_keys(target: Any, keys: Any, ends: Any, count: int, lanes: int) -> None:
    """It overwrites `keys`, and `target` needs room for ten more vectors. `ends` is a stack of the runs to come."""
    start, depth, ends[0] = 0, 1, count
    while depth:
        length = ends[depth - 1] - start
        if length > SHORT * lanes:
            partition(keys + start, target + start, ends + depth, length, lanes)
            cut = ends[depth]
            if length // LOPSIDED < cut < length - length // LOPSIDED:
                ends[depth] = start + cut
                depth += 1
                continue
        for at in range(start, start + length, lanes):
            store(target + at, load(keys + at, lanes))
        sort_by_network(target + start, length, lanes)
        start += length
        depth -= 1


def partition(keys: Any, spare: Any, cut: Any, count: int, lanes: int) -> None:
    """Moves the lesser keys to the front, and leaves their number in `cut`.

    Those that equal the pivot go to either side by turns, so that even a run of equal keys is halved.
    """
    gap = count // 9
    for third in range(3):
        first = keys + 3 * third * gap
        store(spare + third, median(load(first + third, 1), load(first + gap + 7, 1), load(first + 2 * gap + 3, 1)))
    pivot = median(load(spare, 1), load(spare + 1, 1), load(spare + 2, 1))
    low, whole = 0, count // (2 * lanes) * 2 * lanes
    for pair in range(0, whole, 2 * lanes):
        for turn in (0, 1):
            at = pair + turn * lanes
            x = load(keys + at, lanes)
            lesser = x <= pivot if turn else x < pivot
            store_wanted(keys + low, x, lesser, lanes)
            store_wanted(spare + (at - low), x, ~lesser, lanes)
            low += count_lanes(lesser)
    for at in range(whole, count):
        x = load(keys + at, 1)
        store(keys + low, x)
        store(spare + (at - low), x)
        low += count_lanes(x < pivot)
    for at in range(0, count - low, lanes):
        store(keys + low + at, load(spare + at, lanes), count - low - at)
    cut[0] = low


def sort_by_network(keys: Any, count: int, lanes: int) -> None:
    """Runs are merged as soon as they can be, while they are in the cache."""
    block = networks.VECTORS * lanes
    end = (count + block - 1) // block * block
    for at in range(count, end + lanes, lanes):
        fill_with_greatest(keys + at, lanes)
    for at in range(0, end, block):
        sort_block(keys + at, lanes)
        done, size = at + block, 2 * block
        while size < 2 * end and (done & size - 1 == 0 or done == end):
            start = at & -size
            if done - start > size // 2:
                merge(keys + start, size, done - start, lanes)
            size *= 2


def merge(keys: Any, size: int, end: int, lanes: int) -> None:
    """Two runs of half the size, the second of which stops at `end`. A stage that is done twice changes nothing."""
    block = networks.VECTORS * lanes
    for at in range(0, size // 8, lanes):
        split_in_eighths(keys, at, size // 8, end, lanes, 1)
    for start in range(0, end, block):
        run = size // 8
        while run > block:
            if start & run - 1 == 0:
                for at in range(0, min(run // 8, end - start), lanes):
                    split_in_eighths(keys + start, at, run // 8, end - start, lanes, 0)
            run //= 8
        finish_block(keys + start, lanes)


def sort_floats(target: Any, keys: Any, ends: Any, ties: Any, count: int, lanes: int) -> None:
    """Zeros are equal and may differ, and so may NaNs. They wait in `ties`, and are put back in their order."""
    negatives = nans = negative_zeros = tied = 0
    fill_with_greatest(keys + count, lanes)
    for at in range(0, count, lanes):
        x = load(keys + at, lanes)
        negatives += count_lanes(x < 0)
        is_tied = ~(x < 0) & ~(x > 0)
        if count_lanes(is_tied):
            store(keys + at, where(x != x, math.inf, x))
            store_wanted(ties + tied, x, is_tied, lanes)
            tied += count_lanes(is_tied)
            nans += count_lanes(x != x)
            negative_zeros += count_lanes(is_negative_zero(x))
    sort_keys(target, keys, ends, count, lanes)
    zero, nan = negatives, count - nans
    for at in range(tied if nans + negative_zeros else 0):
        x = load(ties + at, 1)
        is_nan = count_lanes(x != x)
        store(target + (nan if is_nan else zero), x)
        zero, nan = zero + 1 - is_nan, nan + is_nan


FUNCTIONS = sort_keys, sort_floats
