"""Prints chains. A task is one band of one image, and it calls every task of each stage on that band.

The values between the stages are in scratch. A thread's next band is usually the one below, and then the rows that both
read are kept, and not computed again.
"""

from collections.abc import Sequence

from graphkiln.backends.common import volume
from graphkiln.backends.cpu.emit.function import CpuFunction
from graphkiln.backends.cpu.schedules import ChainSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Variable
from graphkiln.ir.dtypes import INT64, UINT8, as_dtype
from graphkiln.ir.kernel import BAND, Chain, symbols
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.backend import Emitted

Rows = tuple[Dim, Dim]  # A start and a stop.


def emit_chain(kernel: Chain, schedule: ChainSchedule, stages: Sequence[Emitted]) -> Emitted:
    return _Chain(kernel, schedule, stages).emit()


class _Chain:
    def __init__(self, kernel: Chain, schedule: ChainSchedule, code: Sequence[Emitted]) -> None:
        self.kernel, self.stages, self.schedule, self.code = kernel, kernel.stages, schedule, code
        self.function = CpuFunction(kernel)
        self.most_rows = kernel.rows_held(-(-self.stages[-1].height // schedule.bands))

    def emit(self) -> Emitted:
        function, stages, bands = self.function, self.stages, self.schedule.bands
        function.tag_scratch()
        band = Axis("band", bands * function.cut(stages[-1].height // bands))
        grid = *self.kernel.axes, band
        function.split(variable("task"), grid)
        held = self._find_rows(function.share("row", band, stages[-1].height))
        self._lay_out()
        previous = ""
        for number, stage in enumerate(stages):
            (start, stop), result = held[number], "out"
            if number < len(stages) - 1:
                result, place = f"result{number}", (variable("image") * stage.height + start) * stage.pitch
                function.line(f"{result} = rows{number} - ({place})  # Where the whole value would start.")
                start = self._keep_halo(number, start, top=held[-1][0])
            self._run(number, (start, stop), held[number - 1], previous, result)
            previous = result
        function.line("tag[0] = task")
        if any(code.source.gives_way for code in self.code):
            with function.block(f"if own_status[{abi.STATUS}] != 0"):
                function.give_way()
        whole = (
            dims.substitute(code.work, {BAND.rows: each.height}) for each, code in zip(stages, self.code, strict=True)
        )
        return function.finish(volume(grid), volume(self.kernel.axes) * sum(whole))

    def _find_rows(self, band: Rows) -> list[Rows]:
        """For each stage, the rows of its result that the band needs."""
        held = [band]
        for number in reversed(range(len(self.stages) - 1)):
            reader, (top, bottom) = self.stages[number + 1], held[0]
            if reader.is_pointwise:
                held.insert(0, held[0])
            else:
                start = self.function.let(f"start{number}", dims.maximum(top * reader.stride - reader.pad, 0))
                stop = dims.minimum(reader.reach(bottom), self.stages[number].height)
                held.insert(0, (start, self.function.let(f"stop{number}", stop)))
        return held

    def _lay_out(self) -> None:
        """The stages share one scratch, and have a status of their own, in which their tasks are never cut."""
        function, largest = self.function, max(self.most_rows)
        function.scratch("own_status", INT64, abi.VALUES)
        function.line(f"own_status[{abi.STATUS}] = 0")
        function.line(f"own_status[{abi.CUT}] = 1")
        for number, stage in enumerate(self.stages[:-1]):
            function.scratch(f"rows{number}", stage.kernel.value.dtype, self.most_rows[number] * stage.pitch)
        lengths: dict[Variable, Dim] = dict.fromkeys(BAND, largest)
        needed = (dims.substitute(code.scratch_bytes, lengths) for code in self.code)
        function.scratch("own_scratch", UINT8, dims.maximum(INT64.itemsize, *needed))
        function.alias("own_tag", INT64, "own_scratch", "Each stage finds it cleared, as a step does.")

    def _keep_halo(self, number: int, start: Dim, top: Dim) -> Dim:
        """Moves up the rows that the band above has left in scratch. Returns the first that remains to be computed."""
        function, stage, reader = self.function, self.stages[number], self.stages[number + 1]
        if reader.span <= reader.stride:
            return start
        function.line(f"fresh = {start}")
        with function.block("if band > 0 and tag[0] == task - 1"):
            function.line(f"fresh = {dims.minimum(reader.reach(top), stage.height)}")
            function.line(f"halo = rows{number} + ({start} - tag[1]) * {stage.pitch}")
            count = function.let("count", (variable("fresh") - start) * stage.pitch)
            lanes = self.schedule.lanes
            with function.loop("at", 0, count, lanes):
                function.line(f"store(rows{number} + at, load(halo + at, {lanes}, {count} - at), {count} - at)")
        function.line(f"tag[1] = {start}")
        return variable("fresh")

    def _run(self, number: int, rows: Rows, given: Rows, previous: str, result: str) -> None:
        function, stage, code = self.function, self.stages[number], self.code[number]
        band = variable("image"), rows[0], rows[1] - rows[0], given[0], given[1] - given[0]
        lengths: dict[Variable, Dim] = dict(zip(BAND, band, strict=True))
        buffers = [previous if arg is None else f"x{arg}" for arg in stage.args]
        for arg, dtype in zip(stage.args, code.source.params, strict=False):
            if arg is not None:
                function.dtypes[arg] = as_dtype(dtype)
        args = [*buffers, result, *(str(lengths[symbol]) for symbol in symbols(stage.kernel))]
        with function.block(f"if {rows[0]} < {rows[1]}"):
            function.line("own_tag[0] = -1")
            with function.loop("own_task", 0, dims.substitute(code.tasks, lengths)):
                function.call_kernel(code.source, *args, "own_task", "own_scratch", "own_status")
