"""Prints depthwise convs.

The micro-kernel finds each position through a table. An input that is float32 and channels-last in memory is read where
it lies, and its padding is a row of zeros. Any other is staged as float32, in which sums of bytes are exact too.
"""

import math

from graphkiln.backends.cpu.emit.function import offset
from graphkiln.backends.cpu.emit.panels import Matrix, pack
from graphkiln.backends.cpu.emit.staging import Block, strides_of, weighted
from graphkiln.backends.cpu.schedules import DepthwiseSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

_COST = 4  # A tap takes as long as this many multiply-adds of a dense product.


def emit_depthwise(kernel: Conv, schedule: DepthwiseSchedule) -> Emitted:
    return _Depthwise(kernel, schedule).emit()


class _Depthwise(Block):
    def __init__(self, kernel: Conv, schedule: DepthwiseSchedule) -> None:
        super().__init__(kernel, schedule.tiling, schedule.width, schedule.lanes)
        self.schedule, self.on_line = schedule, [c == self.line for c in range(len(self.tiling))]
        self.function.dtypes[kernel.weights] = FLOAT32
        self.runs = [t.taps // schedule.run if on else t.taps for t, on in zip(self.tiling, self.on_line, strict=True)]
        spans = [dims.fixed(tiled.span(tiled.tiles)) for tiled in self.tiling]
        self.spare = schedule.outputs * self.tiling[self.line].stride  # The last tile of a line may reach that far on.
        length = spans.pop(self.line) + self.spare
        self.table_strides = strides_of(spans, length)
        self.table_strides.insert(self.line, 1)
        self.function.scratch("places", INT64, length * math.prod(spans))

    def emit(self) -> Emitted:
        function, tiling, schedule, width = self.function, self.tiling, self.schedule, self.width
        source, line, taps = self._find_inputs(), tiling[self.line], math.prod(self.kernel.taps)
        dtype = FLOAT32 if self.kernel.source.dtype == FLOAT32 else INT32
        sums = Matrix(function.scratch("sums", dtype, (line.tiles + schedule.outputs) * width), dtype, 0, width)
        weights = self._weights(taps)
        function.scratch("starts", INT64, math.prod(self.runs))
        with self.loops("tap", self.runs) as index:
            steps = (t.dilation * (schedule.run if on else 1) for t, on in zip(tiling, self.on_line, strict=True))
            offsets = [at * step for at, step in zip(index, steps, strict=True)]
            run = weighted(index, strides_of(self.runs, 1))
            function.line(f"starts[{run}] = {weighted(offsets, self.table_strides)}")
        with self.loops("t", [1 if on else n for on, n in zip(self.on_line, self.counts, strict=True)]) as index:
            read = [at * tiled.stride for at, tiled in zip(index, tiling, strict=True)]
            shape = f"outputs={schedule.outputs}, run={schedule.run}, stride={line.stride}, lanes={self.lanes}"
            function.call(
                f"slide_{schedule.run}",
                f"slide(sums, source, places, weights, starts, runs, length, {width}, {shape})",
                sums=(dtype, "sums"),
                source=(FLOAT32, source),
                places=(INT64, offset("places", weighted(read, self.table_strides))),
                weights=(FLOAT32, weights),
                starts=(INT64, "starts"),
                runs=(None, math.prod(self.runs)),
                length=(None, self.counts[self.line]),
            )
            with self.loops("p", [self.counts[self.line]]) as (position,):
                index[self.line] = position
                with self.at_output([first + at for first, at in zip(self.firsts, index, strict=True)]):
                    self.epilogue(sums.at(position, 0))
        return function.finish(self.tasks, self.work(taps * _COST))

    def _weights(self, taps: int) -> str:
        """Returns the pointer to the task's weights. Those that are not packed ahead are copied to scratch."""
        kernel = self.kernel
        if kernel.params[kernel.weights].packable:
            return offset(f"x{kernel.weights}", variable("chunk") * taps * self.width)
        panel = Matrix(self.function.scratch("weights", FLOAT32, taps * self.width), FLOAT32, 0, self.width)
        source = Matrix(f"x{kernel.weights}", FLOAT32, self.col0, kernel.n.extent)
        pack(self.function, panel, source, taps, self.columns, self.lanes)
        return panel.pointer

    def _find_inputs(self) -> str:
        """Fills the table, and returns the pointer from which it counts."""
        function, kernel, load = self.function, self.kernel, self.kernel.source
        spans = [span + self.spare if on else span for span, on in zip(self.spans, self.on_line, strict=True)]
        if not self.schedule.in_place:
            self.lay_out(FLOAT32, self.width, spare=self.spare)
            self.stage(self.col0, self.col0 + self.columns)
            with self.loops("s", spans) as index:
                function.line(f"places[{weighted(index, self.table_strides)}] = {weighted(index, self.strides)}")
            return "staged"
        assert isinstance(load, Load)
        function.scratch("zeros", FLOAT32, self.width)
        with function.loop("k", 0, self.width, self.lanes):
            function.line(f"store(zeros + k, fill(f32(0.0), {self.lanes}))")
        function.line(f"padding = distance(x{load.param}, zeros)")
        with self.loops("s", spans) as index:
            place = dims.substitute(load.offset, {kernel.k: self.col0})
            inside = self.locate_input(index)
            function.line(f"places[{weighted(index, self.table_strides)}] = {place} if {inside} else padding")
        return f"x{load.param}"
