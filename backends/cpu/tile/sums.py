"""The sums of a micro-kernel while they are in vector registers, and its loop along the depth."""

from graphkiln.backends.cpu.micro_kernels import FMA, MicroKernel
from graphkiln.backends.cpu.tile.arithmetic import cast
from graphkiln.backends.cpu.tile.instructions import add_block, add_pair, add_products, broadcast_words, in_order
from graphkiln.backends.cpu.tile.memory import load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.vec import Operand, Pointer, Variable, Vec, fma, integer, repeat, select
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64, DType
from graphkiln.ir.plan.target import CACHE_LINE

Rows = tuple[Pointer, Vec]
Strided = tuple[Pointer, Vec | Pointer, Vec]
Ahead = Rows | tuple[Pointer, Vec, Vec]  # Rows to prefetch, and how much of each if that is less than their stride.


def row_of(a: Strided, row: Vec | int) -> Pointer:
    return a[0] + (load(a[1] + row, 1) if isinstance(a[1], Pointer) else a[1] * row)


class Sums:
    """Each lane has the sum of one row and one column."""

    def __init__(self, micro: MicroKernel, a: Strided, b: Rows, rows: int, columns: range) -> None:
        self.micro, self.a, self.b, self.columns, self.lanes = micro, a, b, columns, columns.step
        self.rows = [row_of(a, row) for row in range(rows)]
        self.sums: dict[tuple[int, int], Variable] = {}

    def _header(self, dtype: DType, back: int, column: int) -> Vec:
        return load(self.b[0].retyped(dtype) + (column - back * self.columns.stop), self.lanes)

    def _of_row(self, row: int, back: int) -> Vec:
        return load(self.rows[row].retyped(FLOAT32) + -back, 1)

    def start(self, c: Pointer, scaled: bool, asymmetric: bool) -> None:
        for column in self.columns:
            zero = zeros(c.retyped(self.micro.sums) if scaled else c, self.lanes)
            first = self._header(INT32, 1, column) * 128 if asymmetric and not scaled else zero
            self.sums |= {(row, column): Variable(first) for row in range(len(self.rows))}

    def multiply(
        self, depth: Vec, run: int, ahead: Ahead | None, unroll: bool, shift: Operand = 0, top: Operand = 0
    ) -> None:
        itemsize = self.b[0].dtype.itemsize
        lines = -(-self.columns.stop * self.micro.word * run * itemsize // CACHE_LINE)

        def step(k: Vec, prefetches: int) -> None:
            if ahead is not None:
                for line in range(prefetches):
                    prefetch(ahead[0] + ahead[-1] * line / lines + k * ahead[1])
            self._step(k * self.a[2] + shift, self.b[0] + (k + top) * self.b[1], run)

        # The usual case takes fewer instructions. That counts when a core's other thread has half of the issue slots.
        pairs = integer(depth.b, 0)
        if unroll:
            pairs = depth >> 1 if ahead is None else select(ahead[-1] * 2 * itemsize <= CACHE_LINE, depth >> 1, 0)
            with repeat(pairs) as pair:
                step(pair * 2, prefetches=1)
                step(pair * 2 + 1, prefetches=1 if ahead and len(ahead) > 2 else 0)
        with repeat(depth - pairs * 2) as k:
            step(pairs * 2 + k, prefetches=lines)

    def add_outliers(self) -> None:
        for vector, column in enumerate(self.columns):
            header = self.b[0].retyped(INT32) + -2 * (vector + 1)
            start, count = (load(header + place, 1).convert(INT64) for place in (0, 1))
            with repeat(count) as number:
                outlier = self.b[0] + (start + number * (4 + 4 * self.lanes))
                along = load(outlier.retyped(INT32), 1).convert(INT64) * 4
                self._add_products(along, {column: [load(outlier + 4, 4 * self.lanes)]}, run=1)

    def _words(self, values: Pointer) -> Pointer:
        return values if self.micro.word == 1 else values.retyped(INT32)

    def _right(self, panel: Pointer, run: int) -> dict[int, list[Vec]]:
        """A run of words for each vector of columns."""
        micro, lanes, word = self.micro, self.lanes, self.micro.word
        dtype, half = self.a[0].dtype if micro is FMA else micro.right, panel.b.module.native_half
        return {
            column: [
                cast(load(panel + (n * self.columns.stop + column) * word, lanes * word), dtype, half)
                for n in range(run)
            ]
            for column in self.columns
        }

    def _step(self, along: Vec, panel: Pointer, run: int) -> None:
        self._add_products(along, self._right(panel, run), run)

    def _add_products(self, along: Vec, right: dict[int, list[Vec]], run: int) -> None:
        for row, start in enumerate(self.rows):
            left = broadcast_words(self._words(start + along), run, self.lanes)
            for column, words in right.items():
                total = self.sums[row, column]
                total.set(add_products(self.micro, total.get(), left, words))

    def finish(self, c: Rows, add: Vec, scaled: bool, asymmetric: bool) -> None:
        """What `c` holds is added last, so that a deep product is a sum of short sums, which drifts far less."""
        with add.b.if_else(add.scalar) as sides:
            for side, adding in zip(sides, (True, False), strict=True):
                with side:
                    for (row, column), total in sorted(self.sums.items()):
                        place, value = c[0] + c[1] * row + column, total.get()
                        if scaled:
                            value, scale = self._in_steps(value, row, column, asymmetric), self._of_row(row, 1)
                            value *= self._header(FLOAT32, 1, column)
                            store(place, fma(value, scale, load(place, self.lanes)) if adding else value * scale)
                        else:
                            store(place, value + load(place, self.lanes) if adding else value)

    def _in_steps(self, total: Vec, row: int, column: int, asymmetric: bool) -> Vec:
        """Of the two scales. A block's sums of bytes are under 2**24, so taking off the zero point is exact."""
        total = total.convert(FLOAT32)
        return fma(-self._header(FLOAT32, 2, column), self._of_row(row, 2), total) if asymmetric else total


class PairedSums(Sums):
    """Winograd's inner product, `a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1`, on two words of every three.

    The sums start from the last two terms. Three words then take two multiplies and two adds, so all four pipes work.
    """

    def start(self, c: Pointer, scaled: bool, asymmetric: bool) -> None:
        for row, start in enumerate(self.rows):
            own = load(start.retyped(self.micro.sums) + -2, 1)
            for column in self.columns:
                self.sums[row, column] = Variable(self._header(self.micro.sums, 2, column) + own)

    def multiply(
        self, depth: Vec, run: int, ahead: Ahead | None, unroll: bool, shift: Operand = 0, top: Operand = 0
    ) -> None:
        turns, line = depth / 3, CACHE_LINE // self.b[0].dtype.itemsize

        def loop(count: Vec, prefetches: int) -> None:
            along, down, onward = (Variable(integer(depth.b, 0)) for _ in range(3))
            with repeat(count):
                if ahead is not None:
                    for number in range(prefetches):
                        prefetch(ahead[0] + onward.get() + number * line)
                    onward.set(onward.get() + ahead[1] * 3)
                self._pair(along.get(), self.b[0] + down.get())
                self._step(along.get() + self.a[2] * 2, self.b[0] + down.get() + self.b[1] * 2, 1)
                along.set(along.get() + self.a[2] * 3)
                down.set(down.get() + self.b[1] * 3)

        # The more tiles share a block, the less each has to prefetch of the next.
        left = turns
        if unroll and ahead is not None:
            usual = select(ahead[1] * 3 <= 2 * line, turns, 0)
            loop(usual, prefetches=2)
            left = turns - usual
        loop(left, prefetches=-(-3 * self.micro.word * self.columns.stop // line))
        with repeat(depth - turns * 3) as rest:
            k = turns * 3 + rest
            self._step(k * self.a[2], self.b[0] + k * self.b[1], 1)

    def _pair(self, along: Vec, panel: Pointer) -> None:
        right = self._right(panel, 2)
        for row, start in enumerate(self.rows):
            left = [in_order(word) for word in broadcast_words(self._words(start + along), 2, self.lanes)]
            for column in self.columns:
                total = self.sums[row, column]
                total.set(add_pair(self.micro, total.get(), left, right[column]))


class BlockSums(Sums):
    """A register has the sums of two rows by two columns. An odd row at the end is taken twice."""

    def multiply(
        self, depth: Vec, run: int, ahead: Ahead | None, unroll: bool, shift: Operand = 0, top: Operand = 0
    ) -> None:
        zero = zeros(self.b[0].retyped(INT32), 4)
        corners = [(row, column) for row in range(0, len(self.rows), 2) for column in range(0, self.columns.stop, 2)]
        self.blocks = {corner: Variable(zero) for corner in corners}
        super().multiply(depth, run, ahead, unroll, shift, top)
        for (row, column), total in self.sums.items():
            parts = [self.blocks[row - row % 2, column + n].get() for n in range(0, self.lanes, 2)]
            parts = [part.shuffle([row % 2 * 2, row % 2 * 2 + 1]) for part in parts]
            while len(parts) > 1:
                parts = [x.shuffle(range(2 * x.lanes), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
            total.set(total.get() + parts[0])

    def _step(self, along: Vec, panel: Pointer, run: int) -> None:
        word, left = self.micro.word, {}
        for row in range(0, len(self.rows), 2):
            upper, lower = (load(self.rows[min(n, len(self.rows) - 1)] + along, word) for n in (row, row + 1))
            left[row] = upper.shuffle(range(2 * word), lower)
        for column in range(0, self.columns.stop, 2):
            right = load(panel + column * word, 2 * word)
            for row, both in left.items():
                total = self.blocks[row, column]
                total.set(add_block(self.micro, total.get(), both, right))
