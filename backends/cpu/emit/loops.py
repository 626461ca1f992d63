"""Prints map-reduce, scan and scatter kernels.

A task takes a run of the points of the kernel's parallel axes. At each point it makes passes over the kernel's row: one
for each stage of reductions, and one more if it stores the row. The lanes lie along the row, or along the last axis.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from graphkiln.backends.common import accumulator_type, literal, volume
from graphkiln.backends.cpu.emit.bounds import at_every_tap, matters_if, narrowed
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.names import applied, typed
from graphkiln.backends.cpu.emit.transposing import Span
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.flags import counted_flags, sought_flags
from graphkiln.backends.cpu.schedules import LoopSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import Expr, Load, Reduce, is_costly, tested, walk
from graphkiln.ir.kernel import Loops, MapReduce, Scan, Scatter
from graphkiln.ir.ops import Op, identity
from graphkiln.ir.plan.backend import Emitted

_UNROLLED, _SMALL_BODY = 5, 32  # A loop of so many taps is unrolled if its body has at most so many expressions.
_LARGE = 1 << 18  # Elements. Tasks grow by one grain for each so many, up to four grains.
_NARROW_TERMS = 16  # That one lane sums in float32 at a time, as in NumPy.
_SHORT_ROW = 8192  # Elements. The cache holds a few such rows at once.


def emit_loops(kernel: Loops, schedule: LoopSchedule) -> Emitted:
    return _LoopNest(kernel, schedule).emit()


def loop_work(kernel: Loops) -> Dim:
    cost = sum(16 if is_costly(expr) else 4 for expr in walk(kernel.value))
    return volume((*kernel.axes, *kernel.row)) * cost


def points_per_task(grain: Dim, elements_each: Dim) -> Dim:
    return dims.maximum(grain // dims.maximum(elements_each, 1), 1)


def blocks_of(name: str, axis: Axis, size: int) -> tuple[Axis, Span]:
    """An axis that counts the blocks of `axis`, and the span of the present one."""
    blocks = Axis(name, 1 if dims.at_most(axis.extent, size) else dims.ceil_div(axis.extent, size))
    start = 0 if blocks.extent == 1 else variable(name) * size
    return blocks, Span(axis, start, dims.minimum(start + size, axis.extent), size)


class _LoopNest:
    def __init__(self, kernel: Loops, schedule: LoopSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.function = CpuFunction(kernel)
        self.values = Values(self.function)
        self.row, self.row_size = kernel.row, volume(kernel.row)
        self.along_row = schedule.vector in self.row
        self.saved: dict[Expr, str] = {}  # Values that one pass over the row leaves in scratch for the next.

    def emit(self) -> Emitted:
        """If the lanes lie along a parallel axis, that is cut into chunks. A task is a run of points, or of chunks."""
        axes, vector = self.kernel.axes, self.schedule.vector
        if vector is None or self.along_row:
            with self._each_point(axes, self.row_size) as tasks:
                self._body()
        else:
            chunks, span = blocks_of("chunk", vector, self._chunk_length())
            grid = axes[:-1] if dims.at_most(vector.extent, span.most) else (*axes[:-1], chunks)
            with self._each_point(grid, self.row_size * dims.minimum(vector.extent, span.most)) as tasks:
                self._chunk(vector, span.start, span.stop)
        return self.function.finish(tasks, loop_work(self.kernel))

    def _chunk_length(self) -> int:
        """A whole number of tiles, whose rows together are about one grain."""
        grain, lanes = self.schedule.grain, self.schedule.lanes
        if not self.row:
            return grain
        tiles = grain // lanes // self.row_size if isinstance(self.row_size, int) and self.row_size else 1
        return max(tiles, 1) * lanes

    def _each_point(self, axes: Sequence[Axis], elements_each: Dim) -> AbstractContextManager[Dim]:
        grain = self.schedule.grain * dims.minimum(volume(self.kernel.axes) * self.row_size // _LARGE + 1, 4)
        return self.function.each_point(axes, points_per_task(grain, elements_each))

    def _chunk(self, vector: Axis, start: Dim, stop: Dim) -> None:
        """Where windows hang over the ends of the axis, those positions are taken one at a time, after the others."""
        function, values, lanes = self.function, self.values, self.schedule.lanes
        roots = [] if self.row else [self.kernel.value]
        values.hoist(roots, [vector])
        low, high, inside = narrowed(vector, at_every_tap(self.kernel, vector))
        if not inside or lanes == 1:
            with values.loop(vector, start, stop, lanes, over=roots):
                self._body()
            return
        function.line(f"low = min(max({low}, {start}), {stop})")
        function.line(f"high = max(min({high}, {stop}), low)")
        with values.loop(vector, variable("low"), variable("high"), lanes, aligned=False), values.assuming(inside):
            self._body()
        with function.loop("edge", start, stop + variable("low") - variable("high")), values.nested():
            function.line(f"{vector} = edge + (edge >= low) * (high - low)")
            self._body()

    def _body(self) -> None:
        match self.kernel:
            case MapReduce():
                self._map_reduce(self.kernel)
            case Scan():
                self._scan(self.kernel)
            case Scatter():
                self._scatter(self.kernel)

    def _row_loops(self, loops: ExitStack, roots: Sequence[Expr], tests: Sequence[Expr]) -> None:
        """Opens a loop for each axis of the row, which runs only where `tests` hold."""
        values = self.values
        for place, axis in enumerate(self.row):
            known = (test for test in tests if not values.varies(test) and test.axes.isdisjoint(self.row[place + 1 :]))
            start, stop, settled = narrowed(axis, {test: tested(test) or 0 for test in known})
            loops.enter_context(values.assuming(settled))
            if axis is self.schedule.vector:
                loops.enter_context(values.loop(axis, start, stop, self.schedule.lanes, roots, aligned=not settled))
                continue
            small = values.lanes and len(walk(*roots)) <= _SMALL_BODY and axis is self.row[-1]
            if small and start == 0 and isinstance(stop, int) and 1 < stop <= _UNROLLED:
                loops.enter_context(self.function.block(f"for {axis} in {tuple(range(stop))}"))
            else:
                loops.enter_context(values.loop(axis, start, stop))

    @contextmanager
    def _pass(self, roots: Sequence[Expr], later: Sequence[Expr] = (), tests: Sequence[Expr] = ()) -> Iterator[None]:
        """Opens the loops over the row. Costly values that `later` passes need again are saved for them."""
        values, lanes = self.values, self.schedule.lanes
        values.hoist(roots, self.row)
        needed = walk(*roots, into=lambda expr: expr not in self.saved and not isinstance(expr, Reduce))
        needed_again = set(walk(*later, into=lambda expr: expr not in needed and not isinstance(expr, Reduce)))
        places = {}
        for expr in needed:
            if expr in needed_again and expr not in self.saved and self._worth_saving(expr):
                places[expr] = self.function.scratch(values.fresh("saved"), expr.dtype, self.row_size + lanes)
        with ExitStack() as loops:
            self._row_loops(loops, roots, () if places else tests)  # What is saved is needed for the whole row.
            for expr in needed:
                if expr in self.saved:
                    values.reload(expr, self.saved[expr])
            for expr, place in places.items():
                self.saved[expr] = offset(place, dims.of(self.row[0]))
                values.named(expr)
                self.function.line(f"store({self.saved[expr]}, {values.tile(expr)})")
            yield

    def _worth_saving(self, expr: Expr) -> bool:
        if not self.along_row or len(self.row) > 1 or self.row[0] not in expr.axes:
            return False
        parts = walk(expr, into=lambda part: self.row[0] in part.axes and part not in self.saved)
        return any(is_costly(part) and self.row[0] in part.axes and part not in self.saved for part in parts)

    def _map_reduce(self, kernel: MapReduce) -> None:
        stages = kernel.stages
        for number, stage in enumerate(stages):
            later = [reduction.body for following in stages[number + 1 :] for reduction in following]
            self._stage(stage, number, [*later, kernel.value] if kernel.stores_row else later)
        if kernel.stores_row:
            with self._pass([kernel.value]):
                self._prefetch(len(stages))
                self.values.store()
        else:
            self.values.store()
        for value, at in zip(kernel.also, kernel.also_at, strict=True):
            self.values.store(self.values.tile(value), at)

    def _stage(self, reductions: Sequence[Reduce], number: int, later: Sequence[Expr]) -> None:
        """One pass over the row, which computes reductions that do not depend on each other."""
        totals = {reduction: self._start_total(reduction) for reduction in reductions}
        long_sums = [total for reduction, total in totals.items() if self._accumulator(reduction) != reduction.dtype]
        terms = self._start_carrying(long_sums) if long_sums else ""
        tests = [test for test in matters_if(reductions[0]) if all(test in matters_if(each) for each in reductions)]
        with self._pass([reduction.body for reduction in reductions], later, tests):
            self._prefetch(number)
            for reduction, total in totals.items():
                with self._where_it_matters(reduction):
                    self._accumulate(reduction, total)
            if long_sums:
                self._carry(terms, long_sums)
        for reduction, total in totals.items():
            if total in long_sums:
                total = f"{total}_wide + f64({total})"
            if self._counted_flags(reduction):
                total = f"i64({total})"
            elif self.along_row:
                total = f"reduce_{reduction.combine.value}({total})"
            self.values.define(reduction, total if self._accumulator(reduction) == reduction.dtype else f"f32({total})")

    def _start_carrying(self, totals: Sequence[str]) -> str:
        """Returns the variable that counts the terms in `totals`."""
        for total in totals:
            self.function.line(f"{total}_wide = f64({total})")
        terms = self.values.fresh("terms")
        self.function.line(f"{terms} = 0")
        return terms

    def _carry(self, terms: str, totals: Sequence[str]) -> None:
        """A long float32 sum moves to float64 after every few terms. To widen each would take three times as long."""
        function = self.function
        function.line(f"{terms} += 1")
        with function.block(f"if {terms} == {_NARROW_TERMS}"):
            function.line(f"{terms} = 0")
            for total in totals:
                function.line(f"{total}_wide += f64({total})")
                function.line(f"{total} = zeros_like({total})")

    def _counted_flags(self, reduction: Reduce) -> Expr | None:
        """The bools that a sum along the lanes counts, if that is all it does. Its total is then a scalar."""
        return counted_flags(reduction) if self.along_row else None

    def _start_total(self, reduction: Reduce) -> str:
        total, across_lanes = self.values.fresh("total"), self.along_row or self.values.varies(reduction)
        if self._counted_flags(reduction):
            self.function.line(f"{total} = 0")
        else:
            self._start(total, reduction.combine, reduction.dtype, across_lanes)
        return total

    @contextmanager
    def _where_it_matters(self, reduction: Reduce) -> Iterator[None]:
        """A search for a position, as in argmax, skips the tiles in which nothing matches. That is nearly all."""
        matches = sought_flags(reduction) if self.along_row else None
        if matches is None:
            yield
            return
        with self.function.block(f"if holds(anywhere({self.values.tile(matches)}))"), self.values.nested():
            yield

    def _accumulate(self, reduction: Reduce, total: str) -> None:
        values, dtype = self.values, reduction.dtype
        if flags := self._counted_flags(reduction):
            self.function.line(f"{total} += count_lanes({values.tile(flags, '0')})")
            return
        if self.along_row and values.lanes and values.lanes.left is not None:
            term = values.tile(reduction.body, past_end=literal(identity(reduction.combine, dtype), dtype))
        else:
            term = values.operand(reduction.body, bare=False)
        self.function.line(f"{total} = {applied(reduction.combine, total, term)}")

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
            term = self.values.operand(kernel.value, bare=False)
            self.function.line(f"total = {applied(kernel.combine, 'total', term)}")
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
