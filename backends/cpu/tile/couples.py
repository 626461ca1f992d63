"""The micro-kernel for integer weights, for an instruction that takes two rows and two columns."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from graphkiln.backends.cpu.blocks import WORDS, BlockLayout
from graphkiln.backends.cpu.tile.arithmetic import minimum
from graphkiln.backends.cpu.tile.block_operands import Packed, Shared, Weights, each_step, header_of, layout_of
from graphkiln.backends.cpu.tile.instructions import add_block, in_order, split
from graphkiln.backends.cpu.tile.matrix import for_each_height
from graphkiln.backends.cpu.tile.memory import load, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, repeat
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32


@dataclass(frozen=True)
class _Couple:
    """One step of two rows or of two columns, for an instruction that gives their four sums in C order.

    A register of codes has eight of the first and then eight of the second. A register of factors has one for each of
    the four sums. So the loop moves nothing between lanes.
    """

    layout: BlockLayout
    start: Pointer
    number: Vec

    def codes(self, word: int) -> Pointer:
        """Of an even word and the next."""
        length = self.layout.unpacked_bytes // self.layout.steps // 2
        return self.start.retyped(INT32) + (self.number * length + 2 * word)

    def factors(self, which: int, group: int) -> Pointer:
        return self.codes(WORDS).retyped(FLOAT32) + 4 * (which * self.layout.groups + group)


def _factors(layout: BlockLayout) -> Iterator[tuple[int, int]]:
    return itertools.product(range(layout.factors), range(layout.groups))


def couple_rows(target: Pointer, a: Pointer, rows: Vec, steps: Vec, form: int, micro: int) -> None:
    """An odd row at the end is coupled with itself."""
    layout = layout_of(form, micro)
    with repeat((rows + 1) >> 1) as number, repeat(steps) as step:
        couple = _Couple(layout, target, number * steps + step)
        places = [a + (minimum(number * 2 + n, rows - 1) * steps + step) * layout.row_words for n in (0, 1)]
        for word in range(0, WORDS, 2):
            upper, lower = (load(at.retyped(INT32) + word, 2) for at in places)
            store(couple.codes(word), upper.shuffle(range(4), lower))
        for which, group in _factors(layout):
            word = layout.code_words + (1 + group if which else 0)
            upper, lower = (load(at + word, 1) for at in places)
            store(couple.factors(which, group), upper.shuffle([0, 0, 1, 1], lower))


def couple_columns(
    target: Pointer, weights: Weights, blocks: Vec, form: int, micro: int, columns: int, lanes: int
) -> None:
    """The weights' zero is taken off, so the sums need no correction."""
    layout = layout_of(form, micro)
    with repeat(blocks) as number:
        block = Packed(layout, weights, number, columns, lanes)
        header = header_of(block)
        with each_step(layout, target.b) as step:
            block.prefetch_ahead(step)
            first = (number * layout.steps + step) * (columns // 2)
            for column in range(0, columns, lanes):
                couples = {lane: _Couple(layout, target, first + (column + lane) // 2) for lane in range(0, lanes, 2)}
                for word in range(0, WORDS, 2):
                    codes = (split(block.codes(step, word + n, column), INT8) - layout.zero for n in (0, 1))
                    even, odd = (split(each, INT32) for each in codes)
                    for lane, couple in couples.items():
                        store(couple.codes(word), even.shuffle([lane, lane + lanes, lane + 1, lane + 1 + lanes], odd))
                for which, group in _factors(layout):
                    factor = header.entry((step + which * layout.steps) * layout.groups + group, column)
                    for lane, couple in couples.items():
                        store(couple.factors(which, group), factor.shuffle([lane, lane + 1] * 2))


def dot_of_couples(
    c: Pointer,
    a: Pointer,
    weights: Weights,
    rows: Vec,
    blocks: Vec,
    form: int,
    micro: int,
    max_rows: int,
    columns: int,
    lanes: int,
    shared: Shared,
) -> None:
    """It gives what `integer_dot` does, to the bit. `c` needs room for an even number of rows."""
    layout, across = layout_of(form, micro), columns // 2
    (panel, t, tiles), steps = shared, blocks * layout.steps
    for down in for_each_height((rows + 1) >> 1, max_rows // 2):
        sums = {place: Variable(zeros(c, 4)) for place in itertools.product(range(down), range(across))}
        with repeat(blocks) as number:
            Packed(layout, weights, blocks, columns, lanes).prefetch_share(t * blocks + number, tiles)
            with each_step(layout, c.b) as within:
                step = number * layout.steps + within
                left = [_Couple(layout, a, steps * n + step) for n in range(down)]
                right = [_Couple(layout, panel, step * across + n) for n in range(across)]
                for group in range(layout.groups):
                    _add_group(sums, left, right, group)
        for (row, column), total in sums.items():
            for n in (0, 1):
                store(c + ((2 * row + n) * columns + 2 * column), total.get().shuffle([2 * n, 2 * n + 1]))


def _add_group(sums: dict[tuple[int, int], Variable], left: list[_Couple], right: list[_Couple], group: int) -> None:
    layout = left[0].layout
    span, totals = WORDS // layout.groups, dict.fromkeys(sums, zeros(left[0].codes(0), 4))
    for word in range(group * span, (group + 1) * span, 2):
        rows = [split(load(couple.codes(word), 4), INT8) for couple in left]
        for column, couple in enumerate(right):
            weights = split(load(couple.codes(word), 4), INT8)
            for row, x in enumerate(rows):
                totals[row, column] = add_block(layout.micro, totals[row, column], x, weights)
    for which in range(layout.factors):
        of_rows = [load(couple.factors(which, group), 4) for couple in left]
        for column, couple in enumerate(right):
            factor = load(couple.factors(which, group), 4)
            for row, of_row in enumerate(of_rows):
                x, y = (factor, of_row) if which else (totals[row, column].convert(FLOAT32), factor * of_row)
                sums[row, column].set(in_order(fma(x, y, sums[row, column].get())))
