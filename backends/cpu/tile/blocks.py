"""The micro-kernel for weights in a block format. tile/block_operands.py reads its operands.

The products of a run of words are summed as integers, and then scaled and added in float32.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from graphkiln.backends.cpu.blocks import PAIRS, WORDS, BlockLayout
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.tile.block_operands import (
    Index,
    Packed,
    Shared,
    Unpacked,
    Weights,
    each_step,
    header_of,
    layout_of,
)
from graphkiln.backends.cpu.tile.instructions import add_pair, add_products, broadcast_words, in_order, pair_sums, split
from graphkiln.backends.cpu.tile.matrix import for_each_height
from graphkiln.backends.cpu.tile.memory import load, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, on_stack, on_x86, opaque, repeat
from graphkiln.ir.dtypes import FLOAT32, INT16, INT32

_INT16 = next(row for row in TABLE if row.name == "VPMADDWD")
_HELD_WORDS = 2  # Of a row, in one register. The weights that they meet must stay in registers too.
_HELD_SUMS = 4  # The most for which 16 registers have room, beside those of a run.

_Place = tuple[int, int]  # A row, and the first of a vector of columns.
_Totals = dict[_Place, Vec]


def integer_dot(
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
    shared: Shared | None = None,
) -> None:
    """A tile of rows times a packed panel, as that streams from memory.

    If the panel is `shared`, the tile reads its unpacked copy where the layout gains from one.
    """
    layout = layout_of(form, micro)
    for height in for_each_height(rows, max_rows):
        tile = _Tile(layout, a, blocks * layout.steps, height, range(0, columns, lanes))
        sums = tile.zeros()
        with repeat(blocks, scalar=True) as number:
            block: Packed | Unpacked = Packed(layout, weights, number, columns, lanes)
            if shared:
                copy, t, tiles = shared
                Packed(layout, weights, blocks, columns, lanes).prefetch_share(t * blocks + number, tiles)
                if layout.unpacks:
                    block = Unpacked.of(layout, copy, number, columns, lanes)
            tile.add_block(sums, block, number * layout.steps, streams=not shared)
        for (row, column), total in sums.items():
            store(c + (row * columns + column), total.get())


class _Stored:
    """A variable that stays in memory. Left to spill it, LLVM would also move it from register to register."""

    def __init__(self, initial: Vec) -> None:
        self.slot, self.lanes = on_stack(initial.b, initial.dtype, initial.lanes), initial.lanes
        self.set(initial)

    def get(self) -> Vec:
        return load(self.slot, self.lanes)

    def set(self, value: Vec) -> None:
        store(self.slot, value)


_Sums = dict[_Place, Variable | _Stored]


def _waiting(totals: _Totals) -> _Sums:
    """Sums that wait while a run's take the registers."""
    b = next(iter(totals.values())).b
    has_16_registers = on_x86(b) and not b.module.has_zmm
    kind = _Stored if has_16_registers and len(totals) > _HELD_SUMS else Variable
    return {place: kind(total) for place, total in totals.items()}


@dataclass(frozen=True)
class _Step:
    """The operands of one step of a tile."""

    layout: BlockLayout
    weights: Callable[[int, int], Vec]  # By word and column.
    codes: Sequence[Pointer]  # Of each row. Its other words follow them.
    columns: range
    header: Packed | Unpacked
    number: Index  # In its block.

    def of_columns(self, which: int, group: int) -> Callable[[int], Vec]:
        """A group's scales, or its minima."""
        return _entry(self.header, (self.number + which * self.layout.steps) * self.layout.groups + group)

    def of_rows(self, word: int) -> Callable[[int], Vec]:
        """Loads one of the words after a row's codes to all lanes, when it is first needed."""
        places = [start.retyped(FLOAT32) + (self.layout.code_words + word) for start in self.codes]
        return functools.cache(lambda row: broadcast_words(places[row], 1, self.columns.step)[0])

    def totals(self, words: range) -> _Totals:
        """Of one group."""
        layout, totals = self.layout, _Totals()
        for row, start in enumerate(self.codes):
            first = self._start(row, words) if layout.zero else zeros(start, self.columns.step)
            totals |= {(row, column): first for column in self.columns}
        add = self._add_widened if layout.widened else self._add_by_lane if layout.micro.by_lane else self._add_words
        add(totals, words)
        return totals

    def widened_totals(self, words: range) -> _Totals:
        """Of some runs of short sums, times their scales if those are integers."""
        layout, totals = self.layout, _Totals()
        for start in words[:: layout.run]:
            earlier, scales = _waiting(totals) if totals else {}, self.of_columns(0, start * layout.groups // WORDS)
            for (row, column), halves in self._short_totals(range(start, start + layout.run)).items():
                so_far = earlier[row, column].get() if earlier else split(halves, INT32).full(0)
                multipliers = scales(column) if layout.integer_scales else halves.full(1)
                totals[row, column] = add_products(_INT16, so_far, [halves], [multipliers])
        return totals

    def paired_totals(self) -> _Totals:
        """They are exactly those of the plain product; see `sums.PairedSums`."""
        own, lanes = self._right(WORDS), self.columns.step
        totals: _Totals = {}
        for row, at in enumerate(self.codes):
            of_row = in_order(load(at + (self.layout.row_words - 1), 1).splat(lanes))
            totals |= {(row, column): in_order(own[column] + of_row) for column in self.columns}
        for first, second in PAIRS:
            right = {column: [self.weights(second, column), self.weights(first, column)] for column in self.columns}
            for row, line in enumerate(self.codes):
                left = [in_order(load(line + word, 1).splat(lanes)) for word in (second, first)]
                for column, weights in right.items():
                    totals[row, column] = add_pair(self.layout.micro, totals[row, column], left, weights)
            self._add_words(totals, range(second + 1, first + WORDS // len(PAIRS)))
        return totals

    def _start(self, row: int, words: range) -> Vec:
        return self.of_rows(1 + words.start // len(words))(row).bits_as(INT32)

    def _short_totals(self, words: range) -> _Totals:
        """A row's products come before its additions, which a Zen 3 then spreads better over its pipes."""
        totals: _Totals = {}
        for word in words:
            right = self._right(word)
            for row, line in enumerate(self.codes):
                x = load(line + word, 1).splat(self.columns.step)
                products = {(row, column): opaque(pair_sums(weights, x)) for column, weights in right.items()}
                if word == words.start and self.layout.zero:
                    totals |= dict.fromkeys(products, split(self._start(row, words), INT16))
                for place, halves in products.items():
                    totals[place] = opaque(totals[place] + halves) if place in totals else halves
        return totals

    def _add_words(self, totals: _Totals, words: range) -> None:
        for word in words:
            for place, weights, x in self._meeting(self._right(word), word):
                totals[place] = add_products(self.layout.micro, totals[place], [weights], [x])

    def _add_by_lane(self, totals: _Totals, words: range) -> None:
        """A few words of a row take one load. They go on the left, where a lane can be read, as both are signed."""
        for start in words[::_HELD_WORDS]:
            right = {column: [self.weights(start + n, column) for n in range(_HELD_WORDS)] for column in self.columns}
            for row, line in enumerate(self.codes):
                left = broadcast_words(line + start, _HELD_WORDS, self.columns.step)
                for column, weights in right.items():
                    totals[row, column] = add_products(self.layout.micro, totals[row, column], left, weights)

    def _add_widened(self, totals: _Totals, words: range) -> None:
        """A weight goes to the upper byte of an int16, in one instruction. So the sums are 256 times too large."""
        for word in words:
            halves = {column: split(weights, INT16) for column, weights in self._right(word).items()}
            for odd in (0, 1):
                right = {column: both & -256 if odd else both << 8 for column, both in halves.items()}
                for place, weights, x in self._meeting(right, 2 * word + odd):
                    totals[place] = add_products(_INT16, totals[place], [weights], [x])

    def _right(self, word: int) -> dict[int, Vec]:
        return {column: self.weights(word, column) for column in self.columns}

    def _meeting(self, right: dict[int, Vec], word: int) -> Iterator[tuple[_Place, Vec, Vec]]:
        """Each place of the tile, with the column's weights and one word of the row in every lane."""
        for row, start in enumerate(self.codes):
            x = load(start + word, 1).splat(self.columns.step)
            yield from (((row, column), weights, x) for column, weights in right.items())


@dataclass(frozen=True)
class _Tile:
    layout: BlockLayout
    a: Pointer
    steps: Vec  # Of a row.
    rows: int
    columns: range

    def zeros(self) -> _Sums:
        zero = zeros(self.a, self.columns.step)
        return _waiting({(row, column): zero for row in range(self.rows) for column in self.columns})

    def add_block(self, sums: _Sums, block: Packed | Unpacked, first: Vec, streams: bool) -> None:
        """`first` is the number of its first step."""
        layout, header = self.layout, header_of(block)
        partial = self.zeros() if layout.integer_scales else sums
        with each_step(layout, first.b) as number:
            if streams and isinstance(block, Packed):
                block.prefetch_ahead(number)
            step = self._step(block, header, first, number)
            together = layout.groups if layout.integer_scales else 1
            for group in range(0, layout.groups, together):
                words = range(group * WORDS // layout.groups, (group + together) * WORDS // layout.groups)
                if layout.micro.paired and isinstance(block, Unpacked):
                    totals = step.paired_totals()
                else:
                    totals = step.widened_totals(words) if layout.short_sums else step.totals(words)
                self._add_scaled(partial, totals, step, range(group, group + together))
        if layout.integer_scales:
            d = _entry(header, layout.entries - 1)
            for (row, column), total in sums.items():
                total.set(fma(partial[row, column].get(), d(column), total.get()))

    def _add_scaled(self, sums: _Sums, totals: _Totals, step: _Step, groups: range) -> None:
        """Each operation is done for the whole tile before the next, so that none waits for its neighbour."""
        layout, settled = self.layout, opaque if self.layout.micro.saturates else in_order
        scales, row_scales = step.of_columns(0, groups.start), step.of_rows(0)
        floats = {place: settled(total.convert(FLOAT32)) for place, total in totals.items()}
        for (row, column), total in floats.items():
            scale = row_scales(row) if layout.integer_scales else scales(column) * row_scales(row)
            earlier = sums[row, column]
            # On x86 the sum would otherwise move to a factor's register.
            spared = (total, scale) if on_x86(total.b) and isinstance(earlier, Variable) else ()
            floats[row, column] = settled(fma(total, scale, earlier.get()), *spared)
        for group in groups if layout.has_minima else ():
            minima, row_sums = step.of_columns(1, group), step.of_rows(1 + group)
            for (row, column), total in floats.items():
                floats[row, column] = settled(fma(minima(column), row_sums(row), total))
        for place, total in floats.items():
            sums[place].set(total)

    def _step(self, block: Packed | Unpacked, header: Packed | Unpacked, first: Vec, number: Index) -> _Step:
        layout, places = self.layout, [self.steps * row + first + number for row in range(self.rows)]
        codes = [self.a.retyped(INT32) + at * layout.row_words for at in places]
        return _Step(layout, functools.partial(block.codes, number), codes, self.columns, header, number)


def _entry(header: Packed | Unpacked, number: Index) -> Callable[[int], Vec]:
    """By column. `in_order` would keep LLVM from sharing the loads."""
    return functools.cache(functools.partial(header.entry, number))
