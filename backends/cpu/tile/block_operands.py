"""The operands of a product with weights in a block format. backends/cpu/blocks.py has the layout of those.

A step of a row of activations is its int8 codes, and a few words: the scale, and corrections that stand for the
weights' zero or minima. For weights that are widened the codes are int16, and of each four the even ones come first.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from graphkiln.backends.cpu.blocks import (
    PAIR_SHIFTS,
    PAIRS,
    STEP,
    STREAMS,
    WORDS,
    BlockLayout,
    largest_activation,
    parts,
)
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.tile.arithmetic import UINT32, cast, fold, larger
from graphkiln.backends.cpu.tile.instructions import add_products, in_order, look_up, split
from graphkiln.backends.cpu.tile.memory import load, prefetch, store
from graphkiln.backends.cpu.tile.vec import Pointer, Vec, integer, on_stack, on_x86, repeat, select
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from graphkiln.ir.plan.target import CACHE_LINE
from graphkiln.ir.quantized import FORMATS

FORMAT_NUMBERS = {name.upper(): number for number, name in enumerate(FORMATS)}
_AHEAD = 4096 // STREAMS  # In all, about twice the bytes that memory delivers in the time that a request takes.

Index = Vec | int


def layout_of(form: int, micro: int) -> BlockLayout:
    return BlockLayout(list(FORMATS.values())[form], TABLE[micro])


def each_step(layout: BlockLayout, b: object) -> AbstractContextManager[Index]:
    """A loop over the steps of a block."""
    return repeat(integer(b, layout.steps), scalar=True) if layout.steps > 1 else nullcontext(0)


def quantize(target: Pointer, x: Vec, form: int, micro: int) -> None:
    """One step of a row. A NaN or an infinity shows in the scale."""
    layout = layout_of(form, micro)
    codes, words = target.retyped(layout.activations), target + layout.code_words
    scale = fold(abs(x).bits_as(INT32), larger).bits_as(FLOAT32) / largest_activation(layout.micro)
    invertible = (scale >= 2.0**-126) & (scale < float("inf"))
    rounded = select(invertible, (x * (scale.full(1) / scale)).intrinsic("rint"), 0).convert(INT32)
    order = [word + place for word in range(0, STEP, 4) for place in (0, 2, 1, 3)]
    store(codes, rounded.convert(INT16).shuffle(order) if layout.widened else rounded.convert(INT8))
    store(words, scale / 256 if layout.widened else scale)
    for number in range(layout.corrections):
        length = STEP // layout.corrections
        some = rounded.shuffle(range(number * length, (number + 1) * length))
        store(words + (1 + number), _correction(some, scale, layout).bits_as(FLOAT32))
    if layout.micro.paired:
        store(target + (layout.row_words - 1), _own_term(rounded, layout).bits_as(FLOAT32))


def _correction(codes: Vec, scale: Vec, layout: BlockLayout) -> Vec:
    if layout.has_minima:
        return -fold(codes, operator.add).convert(FLOAT32) * scale
    if not layout.short_sums:
        return fold(codes, operator.add) * -layout.zero
    while (half := codes.lanes // 2) >= 4:
        codes = codes.shuffle(range(half)) + codes.shuffle(range(half, 2 * half))
    halves = codes.shuffle([0, 2]) + codes.shuffle([1, 3])
    return split((halves * -layout.zero).convert(INT16), INT32)


def _own_term(codes: Vec, layout: BlockLayout) -> Vec:
    """What a row's step adds to each paired sum, to undo its pairs' products, their shifts and the weights' zero."""
    x0, x1 = (codes.shuffle([4 * pair[side] + n for pair in PAIRS for n in range(4)]) for side in (0, 1))
    unwanted = fold(x0 * (x1 + PAIR_SHIFTS[0]) + x1 * PAIR_SHIFTS[1], operator.add)
    return -unwanted - fold(codes, operator.add) * layout.zero


Weights = tuple[
    Pointer, Vec, Vec
]  # A packed matrix, the bytes of each stream, and the number of a panel's first block.
Shared = tuple[Pointer, Vec, Vec]  # A panel's unpacked copy, a tile's number, and how many tiles use it.


@dataclass(frozen=True)
class Packed:
    """One block of a panel. Each method reads the tile of columns that starts at `column`."""

    layout: BlockLayout
    weights: Weights
    number: Vec  # In the panel.
    columns: int
    lanes: int

    def codes(self, step: Index, word: int, column: int) -> Vec:
        layout = self.layout
        codes = self._word(self._step(step), layout.form.bits, word, column)
        return look_up(layout.micro, layout.levels, codes) if layout.levels else codes

    def entry(self, number: Index, column: int) -> Vec:
        """Of a block of one step. A longer one's header is decoded at once, by `entries`."""
        assert isinstance(number, int) and self.layout.steps == 1
        return self._factor(number, column)

    def entries(self, column: int) -> Iterator[Vec]:
        """See `BlockLayout.entries`. An integer scale fills both halves of a word, and minima are then over `d`."""
        layout, form = self.layout, self.layout.form
        factors = [self._factor(which, column) for which in range(layout.factors)]
        if layout.steps == 1:
            yield from factors
        elif layout.integer_scales and layout.has_minima:
            factors[1] /= factors[0]
        for word in range(layout.scale_words):
            which = word * layout.factors // layout.scale_words
            four = (
                split(
                    self._word(self._header() + layout.factor_bytes * self.columns, form.scale_bits, word, column), INT8
                )
                - form.scale_zero
            )
            signed = form.scale_bits == 8 or form.scale_zero != 0
            for byte in range(4):
                if layout.integer_scales and which == 0:
                    yield split(_widened(four, byte, INT16, signed), FLOAT32)
                else:
                    yield factors[which] * _widened(four, byte, INT32, signed).convert(FLOAT32)
        if layout.integer_scales:
            yield factors[0]

    def prefetch_ahead(self, step: Index) -> None:
        length = self.layout.header_bytes * self.columns // self.layout.steps
        prefetch(self._header() + (step * length + _AHEAD), length)
        prefetch(self._step(step) + _AHEAD, self.layout.step_bytes * self.columns)

    def prefetch_share(self, turn: Vec, tiles: Vec) -> None:
        """Of the panel that starts here. Two or more tiles share the work, and each has a turn for each block."""
        layout = self.layout

        def share_of(starts: list[Pointer], block_bytes: int) -> None:
            share = (tiles + (block_bytes - 1)) / tiles

            def ask(line: Index) -> None:
                for start in starts:
                    prefetch(start + (turn * share + line * CACHE_LINE))

            if layout.steps == 1:
                for line in range(-(-block_bytes // (2 * CACHE_LINE))):
                    ask(line)
            else:
                with repeat((share + (CACHE_LINE - 1)) / CACHE_LINE, scalar=True) as number:
                    ask(number)

        share_of([self._header()], layout.header_bytes * self.columns)
        codes = layout.steps * layout.step_bytes * self.columns // STREAMS
        share_of([self._step(step) for step in range(STREAMS)], codes)

    def _header(self) -> Pointer:
        matrix, stream, first = self.weights
        return matrix + stream * STREAMS + (first + self.number) * (self.layout.header_bytes * self.columns)

    def _step(self, step: Index) -> Pointer:
        matrix, stream, first = self.weights
        number, length = (first + self.number) * self.layout.steps + step, self.layout.step_bytes * self.columns
        return matrix + (number & STREAMS - 1) * stream + (number >> STREAMS.bit_length() - 1) * length

    def _factor(self, which: int, column: int) -> Vec:
        stored = load(self._header().retyped(self.layout.factor) + (which * self.columns + column), self.lanes)
        factor = cast(stored, FLOAT32, stored.b.module.native_half)
        return factor if self.layout.form.unit == 1 else factor * self.layout.form.unit

    def _word(self, start: Pointer, bits: int, word: int, column: int) -> Vec:
        planes, found = start.retyped(INT32), []
        for plane, bit, width, place in parts(bits, word):
            stored = load(planes + (plane * self.columns + column), self.lanes)
            if width < bits and on_x86(stored.b):  # Masked before they move, such parts share a register for the mask.
                part = in_order(stored & (((1 << width) - 1) << bit) * 0x01010101).bits_as(UINT32)
                found.append(_moved(part, bit, place).bits_as(INT32))
                continue
            moved = split(stored, UINT8) if self.layout.micro.family == "aarch64" else stored  # x86 cannot shift bytes.
            moved = split(_moved(moved, bit, place), INT32)
            found.append(moved if width == 8 else moved & (((1 << width) - 1) << place) * 0x01010101)
        joined: Vec = functools.reduce(operator.or_, found)
        return joined


def _moved(x: Vec, bit: int, place: int) -> Vec:
    return x >> (bit - place) if bit > place else x << (place - bit)


def _widened(words: Vec, byte: int, dtype: DType, signed: bool) -> Vec:
    """Fills each word with integers that all have the value of one of its bytes."""
    size = dtype.itemsize
    place = size - 1 if signed else 0
    order = [n // 4 * 4 + byte if n % size == place else words.lanes for n in range(words.lanes)]
    return split(words.shuffle(order, words.full(0)), dtype) >> 8 * place


@dataclass(frozen=True)
class Unpacked:
    """One block of a panel, as the entries of its header and then a byte for each code."""

    layout: BlockLayout
    start: Pointer
    columns: int
    lanes: int

    @classmethod
    def of(cls, layout: BlockLayout, panel: Pointer, number: Vec, columns: int, lanes: int) -> "Unpacked":
        return cls(layout, panel + number * (layout.unpacked_bytes * columns), columns, lanes)

    @classmethod
    def header_of(cls, block: Packed) -> "Unpacked":
        """A copy on the stack, which has no codes."""
        start = on_stack(block.number.b, FLOAT32, block.layout.entries * block.columns)
        copy = cls(block.layout, start, block.columns, block.lanes)
        copy.decode_header(block)
        return copy

    def codes(self, step: Index, word: int, column: int) -> Vec:
        """A paired step's own term is the word after its codes."""
        return load(self._word_place(step, word, column), self.lanes)

    def entry(self, number: Index, column: int) -> Vec:
        return load(self._entry_place(number, column), self.lanes)

    def decode_header(self, block: Packed) -> None:
        for column in range(0, self.columns, self.lanes):
            for number, entry in enumerate(block.entries(column)):
                store(self._entry_place(number, column), entry)

    def decode_step(self, block: Packed, step: Index) -> None:
        for column in range(0, self.columns, self.lanes):
            words = [block.codes(step, word, column) for word in range(WORDS)]
            for word, codes in enumerate(self._in_pairs(words) if self.layout.micro.paired else words):
                store(self._word_place(step, word, column), codes)

    def _in_pairs(self, words: list[Vec]) -> list[Vec]:
        """Shifts the weights that are in pairs, and appends the column's own term."""
        own = words[0].full(0)
        for pair in PAIRS:
            for word, shift in zip(pair, PAIR_SHIFTS, strict=True):
                words[word] = split(split(words[word], INT8) + shift, INT32)
            own = add_products(self.layout.micro, own, [words[pair[0]]], [words[pair[1]]])
        return [*words, -own]

    def _entry_place(self, number: Index, column: int) -> Pointer:
        return self.start.retyped(FLOAT32) + number * self.columns + column

    def _word_place(self, step: Index, word: int, column: int) -> Pointer:
        first = self._entry_place(step * self.layout.unpacked_words, column).retyped(INT32)
        return first + (self.layout.entries + word) * self.columns


def header_of(block: Packed | Unpacked) -> Packed | Unpacked:
    """What has a block's entries."""
    return Unpacked.header_of(block) if isinstance(block, Packed) and block.layout.steps > 1 else block


def unpack_panel(
    target: Pointer, weights: Weights, blocks: Vec, form: int, micro: int, columns: int, lanes: int
) -> None:
    """For a panel that many rows will use."""
    layout = layout_of(form, micro)
    with repeat(blocks, scalar=True) as number:
        block = Packed(layout, weights, number, columns, lanes)
        copy = Unpacked.of(layout, target, number, columns, lanes)
        copy.decode_header(block)
        with each_step(layout, target.b) as step:
            block.prefetch_ahead(step)
            copy.decode_step(block, step)
