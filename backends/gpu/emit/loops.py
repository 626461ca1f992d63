"""Prints map-reduce, scan and scatter kernels. A program takes a block of points `i`, and walks their rows `r`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeAlias, TypeVar

from graphkiln.backends.common import volume
from graphkiln.backends.gpu.emit.function import GpuFunction
from graphkiln.backends.gpu.emit.values import Values, applied, in_memory, type_name, typed
from graphkiln.backends.gpu.loop_schedules import LoopSchedule
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Variable
from graphkiln.ir.dtypes import BOOL, FLOAT32, DType
from graphkiln.ir.expr import Expr, Reduce
from graphkiln.ir.kernel import MapReduce, Scan, Scatter, Sort, substitute
from graphkiln.ir.ops import Op, identity
from graphkiln.ir.plan.backend import Emitted

Walked: TypeAlias = MapReduce | Scan | Scatter
K = TypeVar("K", bound=Walked | Sort)

_VECTOR = 16  # A mask lets loads be 128 bits wide only if its bound is known to be a multiple of about this.
_MAX_PLAIN_TERMS = 32  # In one lane of a float32 sum. A longer one is compensated.


def flattened(kernel: K) -> tuple[K, Axis, Axis]:
    """The kernel with one axis of points and one for its row. A scatter's updates may happen in any order."""
    points, row = ((*kernel.row, *kernel.axes), ()) if isinstance(kernel, Scatter) else (kernel.axes, kernel.row)
    kernel, i = _joined(kernel, "i", points)
    kernel, r = _joined(kernel, "r", row)
    return kernel, i, r


def _joined(kernel: K, name: str, axes: Sequence[Axis]) -> tuple[K, Axis]:
    """Makes one axis of several, with each of them as a digit of it."""
    joint = Axis(name, volume(axes))
    digits: dict[Variable, Dim] = {}
    for position, axis in enumerate(axes):
        digit = dims.of(joint) // volume(axes[position + 1 :])
        digits[axis] = digit % axis.extent if position else digit
    loops = {axis: (joint,) if axis is axes[0] else () for axis in axes}
    return substitute(kernel, digits, loops, magnify=False), joint


def _combiner(combine: Op, dtype: DType) -> str:
    """The library's function for a fold."""
    names = {Op.MIN: "both", Op.MAX: "either"} if dtype == BOOL else {Op.MIN: "minimum", Op.MAX: "maximum"}
    return names.get(combine, combine.value)


def folded(block: str, combine: Op, dtype: DType) -> str:
    return f"tl.reduce({block}, 1, {_combiner(combine, dtype)}, keep_dims=True)"


class LoopPrinter:
    def __init__(self, kernel: Walked, schedule: LoopSchedule) -> None:
        self.schedule, self.function = schedule, GpuFunction(kernel, schedule)
        self.has_row = bool(kernel.row) and not isinstance(kernel, Scatter)
        self.kernel, self.i, self.r = flattened(kernel)
        self.function.kernel = self.kernel
        self.values = Values(self.function)
        self.resident = dims.at_most(self.r.extent, schedule.columns)  # The whole row is one block.
        self.blocks = dims.ceil_div(self.i.extent, schedule.rows)
        self.span = f"0, {self.function.index(self.r.extent)}"  # The part of the row that a program walks.
        self.share = self.r.extent  # How long that part is at most.

    def whole(self) -> Emitted:
        kernel, function, rows = self.kernel, self.function, self.schedule.rows
        start = function.program() * rows
        positions = f"{start} + {function.arange(rows, '[:, None]' if self.has_row else '')}"
        if isinstance(kernel, MapReduce) and not self.has_row and not kernel.also:
            self._map(start, positions)
        else:
            self.values.lay_out(self.i, positions)
            if self.has_row and self.resident:
                self.values.lay_out(self.r, function.arange(self.schedule.columns, "[None, :]"))
            match kernel:
                case MapReduce():
                    for stage in kernel.stages:
                        self._reduce(stage)
                    self._store(kernel)
                    self._store_others(kernel)
                case Scan():
                    self._start("before", kernel.combine, kernel.value.dtype, 1)
                    self._scan(kernel)
                case Scatter():
                    self._scatter(kernel)
        return function.finish(self.blocks * (1 - self.schedule.is_split))

    def _map(self, start: Dim, positions: str) -> None:
        function, size, rows = self.function, self.i.extent, self.schedule.rows

        def body(masked: bool) -> None:
            with self.values.nested():
                self.values.lay_out(self.i, positions, masked)
                self.values.store([self.i])

        if size % _VECTOR == 0 or dims.at_most(size, rows):
            return body(masked=size % rows != 0)
        with function.block(f"if {start + rows} <= {function.index(size)}"):
            body(masked=False)
        with function.block("else"):
            return body(masked=True)

    @contextmanager
    def _pass(self, roots: Sequence[Expr]) -> Iterator[None]:
        if self.resident:
            yield
            return
        function, columns = self.function, self.schedule.columns
        self.values.hoist(roots, [self.r])
        with self.values.nested(), function.block(f"for start in range({self.span}, {columns})"):
            self.values.lay_out(self.r, f"start + {function.arange(columns, '[None, :]')}")
            yield

    def _terms(self, expr: Expr, combine: Op) -> str:
        """A block of values to fold, with the identity past the row's end."""
        return f"tl.where(r_valid, {self.values.operand(expr)}, {typed(identity(combine, expr.dtype), expr.dtype)})"

    def _start(self, name: str, combine: Op, dtype: DType, columns: int) -> None:
        self.function.line(f"{name} = {typed(identity(combine, dtype), dtype, f'({self.schedule.rows}, {columns})')}")

    def _reduce(self, stage: Sequence[Reduce]) -> None:
        blocks = [self._terms(each.body, each.combine) for each in stage] if self.resident else self._accumulate(stage)
        for each, block in zip(stage, blocks, strict=True):
            self.values.define(each, folded(block, each.combine, each.dtype))

    def _accumulate(self, stage: Sequence[Reduce]) -> list[str]:
        """For each reduction, a block whose fold along its columns is the result."""
        columns, line = self.schedule.columns, self.function.line
        long = not dims.at_most(self.share, _MAX_PLAIN_TERMS * columns)
        totals = {each: self.values.fresh("total") for each in stage}
        sums = [each for each in stage if long and each.combine is Op.ADD and each.dtype == FLOAT32]
        lost = {each: self.values.fresh("lost") for each in sums}
        for each, name in (*totals.items(), *lost.items()):
            self._start(name, each.combine, each.dtype, columns)
        with self._pass([each.body for each in stage]):
            for each, total in totals.items():
                terms = self._terms(each.body, each.combine)
                if each in lost:
                    line(f"{total}, {lost[each]} = add_exactly({total}, {lost[each]}, {terms})")
                else:
                    line(f"{total} = {applied(each.combine, each.dtype, total, terms)}")
        return [f"restored({total}, {lost[each]})" if each in lost else total for each, total in totals.items()]

    def _store(self, kernel: MapReduce) -> None:
        with self._pass([kernel.value]) if kernel.stores_row else nullcontext():
            self.values.store([self.i, self.r] if kernel.stores_row else [self.i])

    def _store_others(self, kernel: MapReduce) -> None:
        for value, at in zip(kernel.also, kernel.also_at, strict=True):
            self.values.store([self.i], self.values.operand(value), at)

    def _scan(self, kernel: Scan) -> None:
        """It goes on from the variable `before`."""
        function, combine, dtype = self.function, kernel.combine, kernel.value.dtype
        with self._pass([kernel.value]):
            function.line(f"terms = {self._terms(kernel.value, combine)}")
            running = f"tl.associative_scan(terms, 1, {_combiner(combine, dtype)})"
            running = f"tl.cumsum(terms, 1).to({type_name(dtype)})" if combine is Op.ADD else running
            self.values.store([self.i, self.r], applied(combine, dtype, "before", running))
            if not self.resident:
                total = folded("terms", combine, dtype)
                function.line(f"before = {applied(combine, dtype, 'before', total)}")

    def _scatter(self, kernel: Scatter) -> None:
        values = self.values
        value = in_memory(values.operand(kernel.value), kernel.value.dtype)
        place = values.address("out", kernel.offset, [self.i], kernel.indirect)
        args = f"{place}, {value}, {values.mask([self.i], kernel.mask)}"
        self.function.line(
            f'tl.atomic_{kernel.combine.value}({args}, sem="relaxed")' if kernel.combine else f"tl.store({args})"
        )
