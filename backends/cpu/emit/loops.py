"""Prints map-reduce, scan and scatter kernels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from graphkiln.backends.common import accumulator_type, literal
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.names import applied, typed
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import LoopSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import Apply, Const, Expr, Load, Reduce, bounds_tests, is_costly, tested, walk
from graphkiln.ir.kernel import Loops, MapReduce, Scan, Scatter
from graphkiln.ir.ops import Op, identity
from graphkiln.ir.plan.backend import Emitted

_SHORT_ROW = 8192  # Elements. The cache holds a few such rows at once.


def emit_loops(kernel: Loops, schedule: LoopSchedule) -> Emitted:
    return _Loops(kernel, schedule).emit()


def loop_work(kernel: Loops) -> Dim:
    cost = sum(16 if is_costly(expr) else 4 for expr in walk(kernel.value))
    return dims.product(axis.extent for axis in (*kernel.axes, *kernel.row)) * cost


class _Loops:
    def __init__(self, kernel: Loops, schedule: LoopSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.function = Function(kernel)
        self.values = Values(self.function)
        self.row = kernel.row
        self.row_size = dims.product(axis.extent for axis in self.row)
        self.along_row = schedule.vector in self.row
        self.saved: dict[Expr, str] = {}  # Values that one pass over the row leaves in scratch for the next.

    def emit(self) -> Emitted:
        kernel = self.kernel
        with self._task() as tasks:
            match kernel:
                case MapReduce():
                    self._map_reduce(kernel)
                case Scan():
                    self._scan(kernel)
                case Scatter():
                    self._scatter(kernel)
        return self.function.finish(tasks, loop_work(kernel))

    @contextmanager
    def _task(self) -> Iterator[Dim]:
        """Opens the loops over one task's points, and yields the number of tasks.

        If the lanes lie along a parallel axis, that is cut into chunks. A task is a run of points, or of chunks.
        """
        function, schedule, axes = self.function, self.schedule, list(self.kernel.axes)
        vector = None if self.along_row else schedule.vector
        unit_size, span = self.row_size, 0
        if vector:
            span = schedule.lanes if self.row else schedule.grain
            unit_size *= dims.minimum(vector.extent, span)
            axes[-1:] = [] if dims.at_most(vector.extent, span) else [Axis("chunk", dims.ceil_div(vector.extent, span))]
        per_task = dims.maximum(schedule.grain // dims.maximum(unit_size, 1), 1)
        with function.each_point(axes, per_task) as tasks, ExitStack() as loops:
            if vector:
                start = 0 if dims.at_most(vector.extent, span) else variable("chunk") * span
                roots = [] if self.row else [self.kernel.value]
                self.values.hoist(roots, [vector])
                stop = dims.minimum(start + span, vector.extent)
                loops.enter_context(self.values.loop(vector, start, stop, schedule.lanes, over=roots))
            yield tasks

    def _row_loops(self, loops: ExitStack, roots: Sequence[Expr], tests: Sequence[Expr]) -> None:
        """Each runs only where the `tests` hold. A loop that changes a mask of the lanes goes outside the others."""
        values, vector = self.values, self.schedule.vector
        masks = [test.axes for root in roots for test in walk(root) if vector in test.axes and tested(test) is not None]
        free = isinstance(self.kernel, MapReduce) and not self.along_row
        order = sorted(self.row, key=lambda axis: free and not any(axis in axes for axes in masks))
        for place, axis in enumerate(order):
            if axis is vector:
                loops.enter_context(values.loop(axis, width=self.schedule.lanes, over=roots))
                continue
            own = [test for test in tests if test.axes.isdisjoint([vector, *order[place + 1 :]])]
            start, stop, settled = _narrowed(axis, own)
            loops.enter_context(values.loop(axis, start, stop))
            loops.enter_context(values.assuming(settled))

    @contextmanager
    def _pass(self, roots: Sequence[Expr], later: Sequence[Expr] = (), tests: Sequence[Expr] = ()) -> Iterator[None]:
        """Opens the loops over the row. Costly values that `later` passes need again are saved for them."""
        values = self.values
        values.hoist(roots, self.row)
        needed = walk(*roots, into=lambda expr: expr not in self.saved and not isinstance(expr, Reduce))
        again = set(walk(*later, into=lambda expr: expr not in needed))
        to_save = [expr for expr in needed if expr in again and expr not in self.saved and self._worth_saving(expr)]
        lanes = self.schedule.lanes
        places = {
            expr: self.function.scratch(values.fresh("saved"), expr.dtype, self.row_size + lanes) for expr in to_save
        }
        with ExitStack() as loops:
            self._row_loops(loops, roots, tests)
            for expr in needed:
                if expr in self.saved:
                    values.define(expr, f"load({self.saved[expr]}, {lanes})")
            for expr, place in places.items():
                self.saved[expr] = offset(place, dims.of(self.row[0]))
                self.function.line(f"store({self.saved[expr]}, {values.named(expr)})")
            yield

    def _worth_saving(self, expr: Expr) -> bool:
        if not self.along_row or len(self.row) > 1 or self.row[0] not in expr.axes:
            return False
        parts = walk(expr, into=lambda part: self.row[0] in part.axes and part not in self.saved)
        return any(is_costly(part) and self.row[0] in part.axes and part not in self.saved for part in parts)

    def _map_reduce(self, kernel: MapReduce) -> None:
        stages = kernel.stages
        passes = [[reduction.body for reduction in stage] for stage in stages] + [[kernel.value]] * kernel.stores_row
        for number, stage in enumerate(stages):
            self._stage(stage, number, later=[root for roots in passes[number + 1 :] for root in roots])
        if kernel.stores_row:
            with self._pass([kernel.value]):
                self._prefetch(len(stages))
                self.values.store()
        else:
            self.values.store()
        for value, at in zip(kernel.also, kernel.also_at, strict=True):
            self.values.store(self.values.tile(value), at)

    def _stage(self, reductions: Sequence[Reduce], number: int, later: Sequence[Expr]) -> None:
        values = self.values
        totals = {reduction: values.fresh("total") for reduction in reductions}
        for reduction, total in totals.items():
            across = self.along_row or values.varies(reduction)
            self._start(total, reduction.combine, self._accumulator(reduction), across)
        tests = [test for test in _counted_if(reductions[0]) if all(test in _counted_if(each) for each in reductions)]
        with self._pass([reduction.body for reduction in reductions], later, tests):
            self._prefetch(number)
            for reduction, total in totals.items():
                if self.along_row and values.lanes and values.lanes.left is not None:
                    term = values.tile(
                        reduction.body, literal(identity(reduction.combine, reduction.dtype), reduction.dtype)
                    )
                else:
                    term = values.operand(reduction.body, bare=False)
                term = term if self._accumulator(reduction) == reduction.dtype else f"f64({term})"
                self.function.line(f"{total} = {applied(reduction.combine, total, term)}")
        for reduction, total in totals.items():
            result = f"reduce_{reduction.combine.value}({total})" if self.along_row else total
            values.define(reduction, result if self._accumulator(reduction) == reduction.dtype else f"f32({result})")

    def _prefetch(self, number: int) -> None:
        """Memory would idle between a row's first pass and its last. So the first asks for the row of the output, and
        the second for the next row of the inputs."""
        kernel, vector, lanes = self.kernel, self.schedule.vector, self.schedule.lanes
        if not (isinstance(kernel, MapReduce) and kernel.stages and kernel.axes and vector and self.along_row):
            return
        if not dims.at_most(self.row_size, _SHORT_ROW):
            return
        if number == 0 and kernel.stores_row:
            self.function.prefetch_output(vector, lanes, {})
        if number == 1:
            across = kernel.axes[-1]
            for load in (expr for expr in walk(kernel.value) if isinstance(expr, Load) and across in expr.axes):
                self.function.prefetch(load, vector, lanes, {across: dims.of(across) + 1})

    def _accumulator(self, reduction: Reduce) -> DType:
        return accumulator_type(reduction, self.row_size, self.schedule.lanes if self.along_row else 1)

    def _start(self, total: str, combine: Op, dtype: DType, across_lanes: bool) -> None:
        start = typed(identity(combine, dtype), dtype)
        self.function.line(f"{total} = fill({start}, {self.schedule.lanes})" if across_lanes else f"{total} = {start}")

    def _scan(self, kernel: Scan) -> None:
        self._start("total", kernel.combine, kernel.value.dtype, across_lanes=self.values.lanes is not None)
        with self._pass([kernel.value]):
            self.function.line(
                f"total = {applied(kernel.combine, 'total', self.values.operand(kernel.value, bare=False))}"
            )
            self.values.store("total")

    def _scatter(self, kernel: Scatter) -> None:
        values = self.values
        with self._pass([kernel.value, kernel.indirect, kernel.mask]):
            update, place = values.tile(kernel.value), offset(f"out + {values.named(kernel.indirect)}", kernel.offset)
            width, count = (values.lanes.width, values.lanes.count) if values.lanes else (1, "")
            if kernel.combine:
                update = applied(kernel.combine, f"load({place}, {width}{count})", f"({update})")
            with self.function.block(f"if holds({values.operand(kernel.mask)})"):
                self.function.line(f"store({place}, {update}{count})")


def _counted_if(reduction: Reduce) -> list[Expr]:
    """The bounds tests outside which a term changes nothing, as in the padding of a pool."""
    match reduction.body:
        case Apply(op=Op.WHERE, args=(condition, _, Const(value=padding))):
            return bounds_tests(condition) if padding == identity(reduction.combine, reduction.dtype) else []
    return []


def _narrowed(axis: Axis, tests: Sequence[Expr]) -> tuple[Dim, Dim, list[Expr]]:
    """The range of an axis outside which some test fails, and the tests that are sure to hold inside it."""
    starts: list[Dim] = [0]
    stops, settled = [axis.extent], []
    for test in tests:
        slope, rest = dims.linear(tested(test) or 0, axis) or (0, 0)
        if isinstance(slope, int) and slope:
            starts += [-(rest // slope)] * (slope > 0)
            stops += [rest // -slope + 1] * (slope < 0)
            settled.append(test)
    return dims.maximum(*starts), dims.minimum(*stops), settled
