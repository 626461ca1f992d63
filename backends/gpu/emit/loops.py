"""Prints map-reduce, scan and scatter kernels. A program takes a block of points `i`, and walks their rows `r`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphkiln.backends.common import accumulator_type
from graphkiln.backends.gpu.emit.function import Function
from graphkiln.backends.gpu.emit.values import Values, applied, cast, in_memory, type_name, typed
from graphkiln.backends.gpu.schedules import BlockSchedule
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Variable
from graphkiln.ir.dtypes import BOOL, DType
from graphkiln.ir.expr import Expr, Reduce
from graphkiln.ir.kernel import Loops, MapReduce, Scan, Scatter, substitute
from graphkiln.ir.ops import Op, identity
from graphkiln.ir.plan.backend import Emitted

_VECTOR = 16  # A mask lets loads be 128 bits wide only if its bound is known to be a multiple of about this.


def emit_loops(kernel: Loops, schedule: BlockSchedule) -> Emitted:
    return _Loops(kernel, schedule).emit()


def _joined(kernel: Loops, name: str, axes: Sequence[Axis]) -> tuple[Loops, Axis]:
    """Makes one axis of several, with each of them as a digit of it."""
    joint = Axis(name, dims.product(axis.extent for axis in axes))
    digits: dict[Variable, Dim] = {}
    for position, axis in enumerate(axes):
        digit = dims.of(joint) // dims.product(inner.extent for inner in axes[position + 1 :])
        digits[axis] = digit % axis.extent if position else digit
    return substitute(kernel, digits, {axis: (joint,) * (axis is axes[0]) for axis in axes}), joint


def _combiner(combine: Op, dtype: DType) -> str:
    """The library's function for a fold."""
    names = {Op.MIN: "both", Op.MAX: "either"} if dtype == BOOL else {Op.MIN: "minimum", Op.MAX: "maximum"}
    return names.get(combine, combine.value)


class _Loops:
    def __init__(self, kernel: Loops, schedule: BlockSchedule) -> None:
        self.schedule, self.function = schedule, Function(kernel, schedule)
        # A scatter's updates may happen in any order.
        points, row = ((*kernel.row, *kernel.axes), ()) if isinstance(kernel, Scatter) else (kernel.axes, kernel.row)
        kernel, self.i = _joined(kernel, "i", points)
        self.kernel, self.r = _joined(kernel, "r", row)
        self.function.kernel, self.has_row = self.kernel, bool(row)
        self.values = Values(self.function)
        self.resident = dims.at_most(self.r.extent, schedule.columns)  # The whole row is one block.

    def emit(self) -> Emitted:
        kernel, function, rows = self.kernel, self.function, self.schedule.rows
        start = function.program() * rows
        positions = f"{start} + {function.arange(rows, '[:, None]' * self.has_row)}"
        if isinstance(kernel, MapReduce) and not self.has_row and not kernel.also:
            self._map(start, positions)
        else:
            self.values.lay_out(self.i, positions)
            if self.has_row and self.resident:
                self.values.lay_out(self.r, function.arange(self.schedule.columns, "[None, :]"))
            match kernel:
                case MapReduce():
                    self._reduce(kernel)
                case Scan():
                    self._scan(kernel)
                case Scatter():
                    self._scatter(kernel)
        return function.finish(dims.ceil_div(self.i.extent, rows))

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
        with self.values.nested(), function.block(f"for start in range(0, {function.index(self.r.extent)}, {columns})"):
            self.values.lay_out(self.r, f"start + {function.arange(columns, '[None, :]')}")
            yield

    def _terms(self, expr: Expr, combine: Op) -> str:
        """A block of values to fold, with the identity past the row's end."""
        return f"tl.where(r_valid, {self.values.operand(expr)}, {typed(identity(combine, expr.dtype), expr.dtype)})"

    def _start(self, name: str, combine: Op, dtype: DType, columns: int) -> None:
        self.function.line(f"{name} = {typed(identity(combine, dtype), dtype, f'({self.schedule.rows}, {columns})')}")

    def _reduce(self, kernel: MapReduce) -> None:
        for stage in kernel.stages:
            for reduction, (terms, dtype) in self._accumulate(stage).items():
                folded = f"tl.reduce({terms}, 1, {_combiner(reduction.combine, dtype)}, keep_dims=True)"
                self.values.define(reduction, cast(folded, dtype, reduction.dtype))
        if kernel.stores_row:
            with self._pass([kernel.value]):
                self.values.store([self.i, self.r])
        else:
            self.values.store([self.i])
        for value, at in zip(kernel.also, kernel.also_at, strict=True):
            self.values.store([self.i], self.values.operand(value), at)

    def _accumulate(self, stage: Sequence[Reduce]) -> dict[Reduce, tuple[str, DType]]:
        """For each reduction, a block whose fold along its columns is the result."""
        if self.resident:
            return {each: (self._terms(each.body, each.combine), each.dtype) for each in stage}
        columns = self.schedule.columns
        totals = {each: (self.values.fresh("total"), accumulator_type(each, self.r.extent, columns)) for each in stage}
        for each, (total, dtype) in totals.items():
            self._start(total, each.combine, dtype, columns)
        with self._pass([each.body for each in stage]):
            for each, (total, dtype) in totals.items():
                terms = cast(self._terms(each.body, each.combine), each.dtype, dtype)
                self.function.line(f"{total} = {applied(each.combine, dtype, total, terms)}")
        return totals

    def _scan(self, kernel: Scan) -> None:
        function, combine, dtype = self.function, kernel.combine, kernel.value.dtype
        self._start("before", combine, dtype, 1)
        with self._pass([kernel.value]):
            function.line(f"terms = {self._terms(kernel.value, combine)}")
            running = f"tl.associative_scan(terms, 1, {_combiner(combine, dtype)})"
            running = f"tl.cumsum(terms, 1).to({type_name(dtype)})" if combine is Op.ADD else running
            self.values.store([self.i, self.r], applied(combine, dtype, "before", running))
            if not self.resident:
                total = f"tl.reduce(terms, 1, {_combiner(combine, dtype)}, keep_dims=True)"
                function.line(f"before = {applied(combine, dtype, 'before', total)}")

    def _scatter(self, kernel: Scatter) -> None:
        values = self.values
        value = in_memory(values.operand(kernel.value), kernel.value.dtype)
        place = values.address("out", kernel.offset, [self.i], kernel.indirect)
        args = f"{place}, {value}, {values.mask([self.i], kernel.mask)}"
        self.function.line(
            f'tl.atomic_{kernel.combine.value}({args}, sem="relaxed")' if kernel.combine else f"tl.store({args})"
        )
