"""Prints reductions and scans whose rows are long and few, so that a program takes one part of them.

Each stage of reductions is a launch, which leaves the parts' results in scratch. Later launches join those in a fixed
order, and not by atomics, so the result is the same in every run.
"""

from collections.abc import Sequence

from graphkiln.backends.common import fitted, padded, volume
from graphkiln.backends.gpu.emit.loops import LoopPrinter, Walked, folded
from graphkiln.backends.gpu.emit.values import applied, from_memory, in_memory, scratch_of, typed
from graphkiln.backends.gpu.loop_schedules import LoopSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import BOOL, UINT8
from graphkiln.ir.expr import Expr, Reduce, walk
from graphkiln.ir.kernel import MapReduce, Scan
from graphkiln.ir.ops import identity
from graphkiln.ir.plan.backend import Emitted

_SLOT = 8  # The bytes of scratch for one part's result, whatever its type.


def emit_loops(kernel: Walked, schedule: LoopSchedule) -> list[Emitted]:
    """All launches are in the plan. At any one shape, either that for whole rows or the others have no programs."""
    launches = [LoopPrinter(kernel, schedule).whole()] if schedule.is_split != 1 else []
    if schedule.is_split != 0:
        launches += [_SplitPrinter(kernel, schedule).stage(number) for number in range(len(_stages(kernel)))]
        launches.append(_SplitPrinter(kernel, schedule).last())
    return launches


def _stages(kernel: Walked) -> list[list[Reduce]]:
    """A scan needs the total of each part."""
    if isinstance(kernel, Scan):
        return [[Reduce(kernel.value.dtype, kernel.combine, kernel.value, kernel.row)]]
    return kernel.stages if isinstance(kernel, MapReduce) else []


class _SplitPrinter(LoopPrinter):
    def __init__(self, kernel: Walked, schedule: LoopSchedule) -> None:
        super().__init__(kernel, schedule)
        self.stages = _stages(self.kernel)
        self.reductions = [each for stage in self.stages for each in stage]  # In the order of their results in scratch.
        self.part = Axis("part", schedule.parts)
        self.parts = schedule.parts if isinstance(schedule.parts, int) else variable("parts")
        self.span, self.share = "first, last", padded(dims.ceil_div(self.r.extent, self.parts), schedule.columns)

    def stage(self, number: int) -> Emitted:
        programs, stage, values = self._place(in_parts=True), self.stages[number], self.values
        self._join_for([each.body for each in stage])
        self._reduce(stage)
        for each in stage:
            result = in_memory(values.operand(each), each.dtype)
            self.function.line(f"tl.store({self._partial(each, self.part)}, {result}, i_valid)")
        return self._finish(programs, "split")

    def last(self) -> Emitted:
        kernel = self.kernel
        programs = self._place(in_parts=not isinstance(kernel, MapReduce) or kernel.stores_row)
        if isinstance(kernel, Scan):
            self.function.line(f"before = {self._join(self.reductions[0], 'part')}")
            self._scan(kernel)
        elif isinstance(kernel, MapReduce):
            self._join_for([kernel.value, *kernel.also])
            self._store(kernel)
            if kernel.also and kernel.stores_row:
                with self.function.block("if part == 0"):
                    self._store_others(kernel)
            else:
                self._store_others(kernel)
        return self._finish(programs, "join")

    def _place(self, in_parts: bool) -> Dim:
        """Finds this program's points and its part of their rows, and returns the number of programs."""
        function, rows, columns = self.function, self.schedule.rows, self.schedule.columns
        block = Axis("block", self.blocks)
        grid = (self.part, block) if in_parts else (block,)
        function.split(function.program(), grid)
        self.values.lay_out(self.i, f"{variable('block') * rows} + {function.arange(rows, '[:, None]')}")
        if not isinstance(self.parts, int):
            function.line(f"parts = {function.index(self.part.extent)}")
        if in_parts:
            length = function.index(self.r.extent)
            steps = f"tl.cdiv({length}, {self.parts * columns}) * {columns}"
            function.line(f"share = {self.share if isinstance(self.share, int) else steps}")
            function.line(f"first, last = part * share, tl.minimum(part * share + share, {length})")
        return volume(grid)

    def _join_for(self, roots: Sequence[Expr]) -> None:
        """Defines the reductions that `roots` read."""
        for expr in walk(*roots, into=lambda expr: not isinstance(expr, Reduce)):
            if isinstance(expr, Reduce):
                self.values.define(expr, self._join(expr, str(self.parts)))

    def _join(self, reduction: Reduce, count: str) -> str:
        """The fold of the first `count` parts' results."""
        function, combine, dtype = self.function, reduction.combine, reduction.dtype
        total, other = self.values.fresh("joined"), Axis("p", self.part.extent)
        width = fitted(self.part.extent, self.schedule.columns)
        self._start(total, combine, dtype, width)
        with function.block(f"for start in range(0, {count}, {width})"):
            self.values.lay_out(other, f"start + {function.arange(width, '[None, :]')}", end=count)
            nothing = in_memory(typed(identity(combine, dtype), dtype), dtype)
            terms = f"tl.load({self._partial(reduction, other)}, i_valid & p_valid, {nothing})"
            function.line(f"{total} = {applied(combine, dtype, total, from_memory(terms, dtype))}")
        return folded(total, combine, dtype)

    def _partial(self, reduction: Reduce, part: Axis) -> str:
        """Where a part's result is."""
        dtype = UINT8 if reduction.dtype == BOOL else reduction.dtype
        start = self.reductions.index(reduction) * (_SLOT // dtype.itemsize) * self.parts
        return self.values.address(scratch_of(dtype), (start + dims.of(part)) * self.i.extent + dims.of(self.i), [])

    def _finish(self, programs: Dim, variant: str) -> Emitted:
        scratch_bytes = len(self.reductions) * _SLOT * self.part.extent * self.i.extent
        return self.function.finish(programs * self.schedule.is_split, variant, scratch_bytes * self.schedule.is_split)
