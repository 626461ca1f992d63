"""The micro-kernel on Intel's tile registers (AMX), and a twin of their instructions in plain vector code.

Each of the eight registers has 16 rows of 64 bytes. The first four hold 32 by 32 sums, the next two 32 rows of the
left operand, and the last two 32 columns of the right.
"""

from dataclasses import replace
from typing import Any

from llvmlite import ir

from graphkiln.backends.cpu.micro_kernels import TABLE, TILE_SIDE, MicroKernel
from graphkiln.backends.cpu.tile.arithmetic import minimum
from graphkiln.backends.cpu.tile.instructions import add_products
from graphkiln.backends.cpu.tile.memory import load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.sums import Ahead, Rows, Strided, Sums, row_of
from graphkiln.backends.cpu.tile.vec import I8, Pointer, Variable, Vec, call, fma, integer, memory_type, repeat, select
from graphkiln.ir.dtypes import FLOAT32, INT32, UINT8, DType
from graphkiln.ir.plan.target import CACHE_LINE

_VOID = ir.VoidType()
_REGISTERS, _LEFT, _RIGHT = 8, 4, 6
_ROW_BYTES = 4 * TILE_SIDE
_SIDE = 2 * TILE_SIDE
# Palette 1, then each register's bytes in a row as 16 bits, and then each register's rows.
CONFIGURATION = bytes([1, *[0] * 15, *[_ROW_BYTES, 0] * _REGISTERS, *[0] * 16, *[TILE_SIDE] * _REGISTERS, *[0] * 8])
# Which piece of the left operand meets which of the right. From one product to the next, only one side is loaded.
_PRODUCTS = {1: [(0, 0)], 2: [(1, 0), (0, 0), (0, 1)], 3: [(2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)]}
_GATHERED_STEPS = 8
_UPPER = -(1 << 16)  # The second bfloat16 of a word.


def _on_stack(b: Any, dtype: DType, count: int) -> Pointer:
    with b.goto_block(b.function.entry_basic_block):
        b.position_at_start(b.block)
        room = b.alloca(memory_type(dtype), count)
    room.align = CACHE_LINE
    return Pointer(b, room, dtype)


def set_up_tiles(start: Vec, micro: int) -> None:
    """Configures this thread's tile registers, or gives them back, since other code may configure them otherwise."""
    b = start.b
    if not (TABLE[micro].on_tiles and TABLE[micro].family):
        return
    with b.if_else(start.scalar) as (starting, ending):
        with starting:
            place = _on_stack(b, UINT8, len(CONFIGURATION))
            store(place, Vec(b, ir.VectorType(I8, len(CONFIGURATION))(list(CONFIGURATION)), UINT8))
            call(b, "llvm.x86.ldtilecfg", _VOID, place.value)
        with ending:
            call(b, "llvm.x86.tilerelease", _VOID)


class _Registers:
    """The instructions."""

    def __init__(self, b: Any, micro: MicroKernel) -> None:
        self.b, self.micro = b, micro

    def zero(self, tile: int) -> None:
        call(self.b, "llvm.x86.tilezero", _VOID, I8(tile))

    def load(self, tile: int, source: Rows) -> None:
        """The weights pass by, and should not push the rows out of the first-level cache."""
        self._move("tileloaddt164" if tile >= _RIGHT else "tileloadd64", tile, source)

    def store(self, tile: int, target: Rows) -> None:
        self._move("tilestored64", tile, target)

    def multiply(self, sums: int, left: int, right: int) -> None:
        name = self.micro.name.partition("_")[0].lower()
        call(self.b, f"llvm.x86.{name}", _VOID, I8(sums), I8(left), I8(right))

    def _move(self, name: str, tile: int, place: Rows) -> None:
        stride = place[1] * place[0].dtype.itemsize
        call(self.b, f"llvm.x86.{name}", _VOID, I8(tile), place[0].to(I8), stride.scalar)


class _TwinRegisters(_Registers):
    """What the instructions mean, on registers that lie in memory."""

    def __init__(self, b: Any, micro: MicroKernel) -> None:
        super().__init__(b, micro)
        self._words = _on_stack(b, INT32, _REGISTERS * TILE_SIDE * TILE_SIDE)

    def _row(self, tile: int, row: Vec) -> Pointer:
        return self._words + (row + tile * TILE_SIDE) * TILE_SIDE

    def zero(self, tile: int) -> None:
        with repeat(integer(self.b, TILE_SIDE)) as row:
            store(self._row(tile, row), zeros(self._words, TILE_SIDE))

    def load(self, tile: int, source: Rows) -> None:
        with repeat(integer(self.b, TILE_SIDE)) as row:
            store(self._row(tile, row), load((source[0] + source[1] * row).retyped(INT32), TILE_SIDE))

    def store(self, tile: int, target: Rows) -> None:
        with repeat(integer(self.b, TILE_SIDE)) as row:
            store((target[0] + target[1] * row).retyped(INT32), load(self._row(tile, row), TILE_SIDE))

    def multiply(self, sums: int, left: int, right: int) -> None:
        """As in the instruction, the first and the second floats of the words have sums of their own, from 0."""
        with repeat(integer(self.b, TILE_SIDE)) as row:
            place = self._row(sums, row).retyped(self.micro.sums)
            first, second = Variable(zeros(place, TILE_SIDE)), Variable(zeros(place, TILE_SIDE))
            with repeat(integer(self.b, TILE_SIDE)) as k:
                x, y = load(self._row(left, row) + k, 1).splat(TILE_SIDE), load(self._row(right, k), TILE_SIDE)
                if self.micro.sums == INT32:
                    first.set(add_products(self.micro, first.get(), [x], [y]))
                else:
                    first.set(fma((x << 16).bits_as(FLOAT32), (y << 16).bits_as(FLOAT32), first.get()))
                    second.set(fma((x & _UPPER).bits_as(FLOAT32), (y & _UPPER).bits_as(FLOAT32), second.get()))
            store(place, load(place, TILE_SIDE) + (first.get() + second.get()))


class _Product:
    """Up to 32 rows by 32 columns. Rows are read in place if they fill their registers and have a stride.

    Any others are gathered first, a few steps at a time. The rest of a register is then junk, and so are its sums.
    """

    def __init__(self, micro: MicroKernel, a: Strided, b: Rows, rows: Vec, ahead: Ahead | None) -> None:
        self.micro, self.a, self.b, self.rows, self.ahead = micro, a, b, rows, ahead
        self.registers = (_Registers if micro.family else _TwinRegisters)(rows.b, micro)
        self.step = micro.shape[2] * micro.pieces  # The values of a row that one step reads.
        self.pitch = _GATHERED_STEPS * self.step + micro.shape[2]
        self.gathered = _on_stack(rows.b, a[0].dtype, _SIDE * self.pitch)
        self.sums = _on_stack(rows.b, micro.sums, _SIDE * _SIDE)

    def multiply(self, depth: Vec, halves: int) -> None:
        for tile in range(2 * halves):
            self.registers.zero(tile)
        with repeat((depth + (_GATHERED_STEPS - 1)) / _GATHERED_STEPS) as turn:
            first = turn * _GATHERED_STEPS
            steps = minimum(depth - first, depth.full(_GATHERED_STEPS))
            left, stride = self._left(first, steps, halves)
            with repeat(steps) as k:
                self._prefetch(first + k)
                self._step((left + k * self.step, stride), self.b[0] + (first + k) * self.b[1], halves)
        for tile in range(2 * halves):
            corner = self.sums + (tile // 2 * _SIDE + tile % 2) * TILE_SIDE
            self.registers.store(tile, (corner, depth.full(_SIDE)))

    def _left(self, first: Vec, steps: Vec, halves: int) -> Rows:
        start, stride, _ = self.a
        if isinstance(stride, Pointer):
            self._gather(first, steps)
            return self.gathered, steps.full(self.pitch)
        short = self.rows < halves * TILE_SIDE
        with start.b.if_then(short.scalar):
            self._gather(first, steps)
        chosen = start.b.select(short.scalar, self.gathered.value, (start + first * self.step).value)
        return replace(start, value=chosen), select(short, self.pitch, stride)

    def _gather(self, first: Vec, steps: Vec) -> None:
        line = self.micro.shape[2]
        with repeat(self.rows) as row:
            source, target = row_of(self.a, row) + first * self.step, self.gathered + row * self.pitch
            with repeat(steps * self.micro.pieces) as n:
                store(target + n * line, load(source + n * line, line))

    def _prefetch(self, k: Vec) -> None:
        if self.ahead is not None:
            start, stride = self.ahead[:2]
            line = CACHE_LINE // start.dtype.itemsize
            with repeat((stride + (line - 1)) / line) as n:
                prefetch(start + (k * stride + n * line))

    def _step(self, left: Rows, panel: Pointer, halves: int) -> None:
        depth, word = self.micro.shape[2], self.micro.word
        held: dict[int, int] = {}  # The piece that is in each register.

        def hold(tile: int, piece: int, start: Pointer, stride: Vec) -> int:
            if held.get(tile) != piece:
                held[tile] = piece
                self.registers.load(tile, (start, stride))
            return tile

        for mine, theirs in _PRODUCTS[self.micro.pieces]:
            for tile in range(2 * halves):
                down, across = divmod(tile, 2)
                x = hold(_LEFT + down, mine, left[0] + (left[1] * (down * TILE_SIDE) + mine * depth), left[1])
                columns = panel + (theirs * depth * _SIDE + across * TILE_SIDE * word)
                y = hold(_RIGHT + across, theirs, columns, integer(panel.b, _SIDE * word))
                self.registers.multiply(tile, x, y)


def dot_on_tiles(
    micro: MicroKernel,
    c: Rows,
    a: Strided,
    b: Rows,
    rows: Vec,
    depth: Vec,
    lanes: int,
    add: Vec,
    scaled: bool,
    asymmetric: bool,
    ahead: Ahead | None,
) -> None:
    """See `matrix.dot`. The depth counts whole registers, so a row is read up to the end of its last one."""
    product = _Product(micro, a, b, rows, ahead)
    with rows.b.if_else((rows > TILE_SIDE).scalar) as sides:
        for side, halves in zip(sides, (2, 1), strict=True):
            with side:
                product.multiply(depth, halves)
    with repeat(rows) as row:
        one = Sums(micro, (row_of(a, row), row.full(0), a[2]), b, 1, range(0, _SIDE, lanes))
        for column in one.columns:
            one.sums[0, column] = Variable(load(product.sums + (row * _SIDE + column), lanes))
        one.finish((c[0] + c[1] * row, c[1]), add, scaled, asymmetric)
