"""The micro-kernel for integer weights, and what feeds it. backends/cpu/blocks.py has the layout.

A row of activations is its int8 codes, and two words for each group of them: the scale, and a correction that stands
for the weights' zero or minimum. For weights that are widened the codes are int16, and of each four the even ones come
first.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from graphkiln.backends.cpu.blocks import PAIR_SHIFTS, PAIRS, STEP, WORDS, BlockLayout, largest_activation
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.tile.arithmetic import cast, fold, larger, minimum
from graphkiln.backends.cpu.tile.instructions import (
    add_block,
    add_halves,
    add_pair,
    add_products,
    broadcast_words,
    in_order,
    look_up,
    pair_sums,
    split,
)
from graphkiln.backends.cpu.tile.matrix import for_each_height
from graphkiln.backends.cpu.tile.memory import load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, opaque, repeat, select
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from graphkiln.ir.plan.target import CACHE_LINE
from graphkiln.ir.quantized import FORMATS

FORMAT_NUMBERS = {name.upper(): number for number, name in enumerate(FORMATS)}
_INT16 = next(row for row in TABLE if row.name == "VPMADDWD")
_HELD_WORDS = 2  # Of a row, in one register. The weights that they meet must stay in registers too.
_AHEAD = 4096  # Bytes. About what memory delivers in the time that a request takes, twice over.


def _layout(form: int, micro: int) -> BlockLayout:
    return BlockLayout(list(FORMATS.values())[form], TABLE[micro])


def quantize(codes: Pointer, words: Pointer, x: Vec, form: int, micro: int) -> None:
    """One step of a row. A NaN or an infinity shows in the scale."""
    layout = _layout(form, micro)
    scale = fold(abs(x).bits_as(INT32), larger).bits_as(FLOAT32) / largest_activation(layout.micro)
    invertible = (scale >= 2.0**-126) & (scale < float("inf"))
    rounded = select(invertible, (x * (scale.full(1) / scale)).intrinsic("rint"), 0).convert(INT32)
    order = [word + place for word in range(0, STEP, 4) for place in (0, 2, 1, 3)]
    store(codes, rounded.convert(INT16).shuffle(order) if layout.widened else rounded.convert(INT8))
    for group, start in enumerate(range(0, STEP, layout.form.group)):
        total = fold(rounded.shuffle(range(start, start + layout.form.group)), operator.add)
        store(words + 2 * group, scale / 256 if layout.widened else scale)
        if layout.factors == 2:
            store(words + (2 * group + 1), -total.convert(FLOAT32) * scale)
        elif layout.zero:
            store(words + (2 * group + 1), (total * -layout.zero).bits_as(FLOAT32))
    if layout.micro.paired:
        store(words + 2, _own_term(rounded, layout).bits_as(FLOAT32))


def _own_term(codes: Vec, layout: BlockLayout) -> Vec:
    """What a row's step adds to each paired sum, to undo its pairs' products, their shifts and the weights' zero."""
    x0, x1 = (codes.shuffle([4 * pair[side] + n for pair in PAIRS for n in range(4)]) for side in (0, 1))
    unwanted = fold(x0 * (x1 + PAIR_SHIFTS[0]) + x1 * PAIR_SHIFTS[1], operator.add)
    return -unwanted - fold(codes, operator.add) * layout.zero


@dataclass(frozen=True)
class _Packed:
    """One step of a panel. Each method reads the tile of columns that starts at `column`."""

    layout: BlockLayout
    panel: Pointer
    step: Vec
    columns: int
    lanes: int

    def factor(self, which: int, group: int, column: int) -> Vec:
        block, start = self._starts()
        d = load(block.retyped(self.layout.factor) + (which * self.columns + column), self.lanes)
        d = cast(d, FLOAT32, d.b.module.native_half)
        if not self.layout.scale_bytes:
            return d
        place = (which * self.layout.groups + group) * self.columns + column
        return d * load(start.retyped(INT8) + place, self.lanes).convert(FLOAT32)

    def codes(self, word: int, column: int) -> Vec:
        planes, parts = (self._starts()[1] + self.layout.scale_bytes * self.columns).retyped(INT32), []
        for plane, bit, width, place in self.layout.parts(word):
            bits = load(planes + (plane * self.columns + column), self.lanes)
            moved = split(bits, UINT8) if self.layout.micro.family == "aarch64" else bits  # x86 cannot shift bytes.
            bits = split(moved >> (bit - place) if bit > place else moved << (place - bit), INT32)
            parts.append(bits if width == 8 else bits & (((1 << width) - 1) << place) * 0x01010101)
        codes: Vec = functools.reduce(operator.or_, parts)
        return look_up(self.layout.micro, self.layout.levels, codes) if self.layout.levels else codes

    def prefetch_ahead(self) -> None:
        for line in range(0, (self.layout.step_bytes + self.layout.factor_bytes) * self.columns, CACHE_LINE):
            prefetch(self._starts()[1] + (_AHEAD + line))

    def _starts(self) -> tuple[Pointer, Pointer]:
        layout, steps = self.layout, self.layout.form.values // STEP
        block = self.panel + (self.step >> steps.bit_length() - 1) * (layout.block_bytes * self.columns)
        return block, block + ((self.step & steps - 1) * layout.step_bytes + layout.factor_bytes) * self.columns


class _Unpacked(_Packed):
    def factor_place(self, which: int, group: int, column: int) -> Pointer:
        return self._start().retyped(FLOAT32) + ((which * self.layout.groups + group) * self.columns + column)

    def codes_place(self, word: int, column: int) -> Pointer:
        return self.factor_place(self.layout.factors, word, column).retyped(INT32)

    def factor(self, which: int, group: int, column: int) -> Vec:
        return load(self.factor_place(which, group, column), self.lanes)

    def codes(self, word: int, column: int) -> Vec:
        return load(self.codes_place(word, column), self.lanes)

    def own_place(self, column: int) -> Pointer:
        return self.codes_place(WORDS, column)

    def _start(self) -> Pointer:
        return self.panel + self.step * (self.layout.unpacked_bytes * self.columns)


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
        return self.start.retyped(INT32) + (self.number * (self.layout.unpacked_bytes // 2) + 2 * word)

    def factors(self, which: int, group: int) -> Pointer:
        return self.codes(WORDS).retyped(FLOAT32) + 4 * (which * self.layout.groups + group)


def _factors(layout: BlockLayout) -> Iterator[tuple[int, int]]:
    return itertools.product(range(layout.factors), range(layout.groups))


def couple_rows(target: Pointer, codes: Pointer, words: Pointer, rows: Vec, steps: Vec, form: int, micro: int) -> None:
    """An odd row at the end is coupled with itself."""
    layout = _layout(form, micro)
    with repeat((rows + 1) >> 1) as number, repeat(steps) as step:
        couple = _Couple(layout, target, number * steps + step)
        places = [minimum(number * 2 + n, rows - 1) * steps + step for n in (0, 1)]
        for word in range(0, WORDS, 2):
            upper, lower = (load(codes.retyped(INT32) + (at * WORDS + word), 2) for at in places)
            store(couple.codes(word), upper.shuffle(range(4), lower))
        for which, group in _factors(layout):
            upper, lower = (load(words + ((at * layout.groups + group) * layout.row_words + which), 1) for at in places)
            store(couple.factors(which, group), upper.shuffle([0, 0, 1, 1], lower))


def _couple_columns(target: Pointer, source: _Packed, column: int) -> None:
    """Of one register of columns. The weights' zero is taken off, so the sums need no correction."""
    layout = source.layout
    words = [split(split(source.codes(word, column), INT8) - layout.zero, INT32) for word in range(WORDS)]
    factors = {(which, group): source.factor(which, group, column) for which, group in _factors(layout)}
    for lane in range(0, source.lanes, 2):
        couple = _Couple(layout, target, source.step * (source.columns // 2) + (column + lane) // 2)
        in_turn = [lane, lane + source.lanes, lane + 1, lane + 1 + source.lanes]
        for word in range(0, WORDS, 2):
            store(couple.codes(word), words[word].shuffle(in_turn, words[word + 1]))
        for place, factor in factors.items():
            store(couple.factors(*place), factor.shuffle([lane, lane + 1] * 2))


def unpack_panel(target: Pointer, panel: Pointer, steps: Vec, form: int, micro: int, columns: int, lanes: int) -> None:
    """For a panel that many rows will use."""
    layout = _layout(form, micro)
    with repeat(steps) as step:
        source, copy = _Packed(layout, panel, step, columns, lanes), _Unpacked(layout, target, step, columns, lanes)
        source.prefetch_ahead()
        for column in range(0, columns, lanes):
            if layout.two_by_two:
                _couple_columns(target, source, column)
                continue
            for which, group in _factors(layout):
                store(copy.factor_place(which, group, column), source.factor(which, group, column))
            if layout.micro.paired:
                _unpack_pairs(copy, source, column)
                continue
            for word in range(WORDS):
                store(copy.codes_place(word, column), source.codes(word, column))


def _unpack_pairs(copy: _Unpacked, source: _Packed, column: int) -> None:
    """Shifts the weights that are in pairs, and finds the column's own term."""
    words = [source.codes(word, column) for word in range(WORDS)]
    own = words[0].full(0)
    for pair in PAIRS:
        for word, shift in zip(pair, PAIR_SHIFTS, strict=True):
            words[word] = split(split(words[word], INT8) + shift, INT32)
        own = add_products(source.layout.micro, own, [words[pair[0]]], [words[pair[1]]])
    for word, codes in enumerate(words):
        store(copy.codes_place(word, column), codes)
    store(copy.own_place(column), -own)


Activations = tuple[Pointer, Pointer]  # Codes and words, of dense rows.
_Totals = dict[tuple[int, int], Vec]  # By row and column.


def integer_dot(
    c: Pointer,
    a: Activations,
    panel: Pointer,
    rows: Vec,
    steps: Vec,
    form: int,
    micro: int,
    max_rows: int,
    columns: int,
    lanes: int,
    ahead: tuple[Pointer, Vec] | None = None,
) -> None:
    """A tile of rows times a packed panel, as that streams from memory.

    With `ahead`, other tiles share the panel, which is then unpacked if the layout gains from that. Each step
    prefetches a run of that many bytes, which is at most half a packed step.
    """
    layout = _layout(form, micro)

    def weights(step: Vec) -> _Packed:
        if ahead is None:
            found = _Packed(layout, panel, step, columns, lanes)
            found.prefetch_ahead()
            return found
        _prefetch_share(ahead, step, layout.mean_step_bytes(columns))
        return (_Unpacked if layout.unpacks else _Packed)(layout, panel, step, columns, lanes)

    for count in for_each_height(rows, max_rows):
        _multiply(c, a, weights, steps, count, range(0, columns, lanes))


def _prefetch_share(ahead: tuple[Pointer, Vec], step: Vec, step_bytes: int) -> None:
    lines = -(-step_bytes // (2 * CACHE_LINE))
    for line in range(lines):
        prefetch(ahead[0] + ahead[1] * line / lines + ahead[1] * step)


def dot_of_couples(
    c: Pointer,
    a: Pointer,
    panel: Pointer,
    rows: Vec,
    steps: Vec,
    form: int,
    micro: int,
    max_rows: int,
    columns: int,
    ahead: tuple[Pointer, Vec],
) -> None:
    """It gives what `integer_dot` does, to the bit. `c` needs room for an even number of rows."""
    layout, across = _layout(form, micro), columns // 2
    for down in for_each_height((rows + 1) >> 1, max_rows // 2):
        sums = {place: Variable(zeros(c, 4)) for place in itertools.product(range(down), range(across))}
        with repeat(steps) as step:
            _prefetch_share(ahead, step, layout.mean_step_bytes(columns))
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


def _multiply(
    c: Pointer, a: Activations, weights: Callable[[Vec], _Packed], steps: Vec, rows: int, columns: range
) -> None:
    """Each group's products are summed in int32, and then scaled and added in float32."""
    lanes = columns.step
    sums = {(row, column): Variable(zeros(c, lanes)) for row in range(rows) for column in columns}
    with repeat(steps) as step:
        w = weights(step)
        layout, span, pitch = w.layout, WORDS // w.layout.groups, WORDS * w.layout.activations.itemsize
        codes = [a[0].retyped(INT32) + (steps * row + step) * pitch for row in range(rows)]
        for group in range(layout.groups):
            words = [a[1] + ((steps * row + step) * layout.groups + group) * layout.row_words for row in range(rows)]
            if layout.micro.paired and isinstance(w, _Unpacked):
                totals = _paired_totals(w, codes, words, columns)
            else:
                start = [
                    broadcast_words((at + 1).retyped(INT32), 1, lanes)[0] if layout.zero else zeros(codes[0], lanes)
                    for at in words
                ]
                totals = {(row, column): start[row] for row, column in sums}
                _way_to_add(layout)(totals, w, codes, range(group * span, (group + 1) * span), columns)
            factor = functools.cache(w.factor)  # `in_order` would keep LLVM from sharing these loads.
            of_row = functools.cache(lambda row, n, words=words: broadcast_words(words[row] + n, 1, lanes)[0])
            for (row, column), total in sums.items():
                scale = factor(0, group, column) * of_row(row, 0)
                total.set(in_order(fma(totals[row, column].convert(FLOAT32), scale, total.get())))
                if layout.factors == 2:
                    total.set(in_order(fma(factor(1, group, column), of_row(row, 1), total.get())))
    for (row, column), total in sums.items():
        store(c + (row * columns.stop + column), total.get())


def _paired_totals(w: _Unpacked, codes: Sequence[Pointer], words: Sequence[Pointer], columns: range) -> _Totals:
    """Of one step. They are exactly those of the plain product; see `sums.PairedSums`."""
    own = {column: load(w.own_place(column), w.lanes) for column in columns}
    totals: _Totals = {}
    for row, at in enumerate(words):
        of_row = in_order(load((at + 2).retyped(INT32), 1).splat(w.lanes))
        totals |= {(row, column): in_order(own[column] + of_row) for column in columns}
    for first, second in PAIRS:
        right = {column: [w.codes(second, column), w.codes(first, column)] for column in columns}
        for row, line in enumerate(codes):
            left = [in_order(load(line + word, 1).splat(w.lanes)) for word in (second, first)]
            for column, weights in right.items():
                totals[row, column] = add_pair(w.layout.micro, totals[row, column], left, weights)
        _add_words(totals, w, codes, range(second + 1, first + WORDS // len(PAIRS)), columns)
    return totals


def _way_to_add(layout: BlockLayout) -> Callable[[_Totals, _Packed, Sequence[Pointer], range, range], None]:
    if layout.micro.saturates:
        return _add_widened if layout.widened else _add_in_runs
    return _add_by_lane if layout.micro.by_lane else _add_words


def _add_words(totals: _Totals, w: _Packed, codes: Sequence[Pointer], words: range, columns: range) -> None:
    for word in words:
        for place, weights, x in _meeting({column: w.codes(word, column) for column in columns}, codes, word):
            totals[place] = add_products(w.layout.micro, totals[place], [weights], [x])


def _add_by_lane(totals: _Totals, w: _Packed, codes: Sequence[Pointer], words: range, columns: range) -> None:
    """A few words of a row take one load. They go on the left, where a lane can be read, as both sides are signed."""
    for start in words[::_HELD_WORDS]:
        right = {column: [w.codes(start + n, column) for n in range(_HELD_WORDS)] for column in columns}
        for row, line in enumerate(codes):
            left = broadcast_words(line + start, _HELD_WORDS, w.lanes)
            for column, weights in right.items():
                totals[row, column] = add_products(w.layout.micro, totals[row, column], left, weights)


def _add_widened(totals: _Totals, w: _Packed, codes: Sequence[Pointer], words: range, columns: range) -> None:
    """A weight goes to the upper byte of an int16, which takes one instruction. So the sums are 256 times too large."""
    for word in words:
        halves = {column: split(w.codes(word, column), INT16) for column in columns}
        for odd in (0, 1):
            right = {column: both & -256 if odd else both << 8 for column, both in halves.items()}
            for place, weights, x in _meeting(right, codes, 2 * word + odd):
                totals[place] = add_products(_INT16, totals[place], [weights], [x])


def _add_in_runs(totals: _Totals, w: _Packed, codes: Sequence[Pointer], words: range, columns: range) -> None:
    """Where sums have 16 bits, those of narrow codes are added to each other for as long as they must fit."""
    length = 2 ** (7 - w.layout.form.level_bits)
    for start in range(0, len(words), length):
        short: _Totals = {}
        for word in words[start : start + length]:
            for place, weights, x in _meeting({column: w.codes(word, column) for column in columns}, codes, word):
                products = pair_sums(weights, x)
                short[place] = opaque(short[place] + products) if place in short else products
        totals |= {place: add_halves(totals[place], halves) for place, halves in short.items()}


def _meeting(right: dict[int, Vec], codes: Sequence[Pointer], word: int) -> Iterator[tuple[tuple[int, int], Vec, Vec]]:
    """Each row and column of a tile, with the column's weights and one word of the row in every lane."""
    lanes = split(next(iter(right.values())), INT32).lanes
    for row, start in enumerate(codes):
        x = load(start + word, 1).splat(lanes)
        yield from (((row, column), weights, x) for column, weights in right.items())
