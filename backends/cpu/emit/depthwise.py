"""Prints depthwise convs.

Bytes are staged as they are, if the CPU has a fast way to multiply them. For floats, the micro-kernel finds each
position through a table. An input that is float32 and channels-last in memory is read where it lies, and its padding
is a row of zeros. Any other is staged as float32, in which sums of bytes are exact too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from graphkiln.backends.cpu.emit.function import offset
from graphkiln.backends.cpu.emit.panels import Matrix, pack
from graphkiln.backends.cpu.emit.staging import Block, strides_of, weighted
from graphkiln.backends.cpu.micro_kernels import FMA
from graphkiln.backends.cpu.schedules import DepthwiseSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64, UINT8
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

_COST = 4  # A tap takes as long as this many multiply-adds of a dense product.


def emit_depthwise(kernel: Conv, schedule: DepthwiseSchedule) -> Emitted:
    return (_OnFloats if schedule.micro is FMA else _OnBytes)(kernel, schedule).emit()


class _Depthwise(Block, ABC):
    def __init__(self, kernel: Conv, schedule: DepthwiseSchedule) -> None:
        super().__init__(kernel, schedule.tiling, schedule.width, schedule.lanes)
        self.schedule, self.on_line = schedule, [c == self.line for c in range(len(self.tiling))]
        self.function.dtypes[kernel.weights] = schedule.micro.right
        self.runs = [t.taps // schedule.run if on else t.taps for t, on in zip(self.tiling, self.on_line, strict=True)]
        line = self.tiling[self.line]
        self.spare = schedule.outputs * line.stride  # The last tile of a line may reach that far on.
        self.shape = f"outputs={schedule.outputs}, run={schedule.run}, stride={line.stride}, lanes={self.lanes}"
        dtype = FLOAT32 if kernel.source.dtype == FLOAT32 else INT32
        sums = self.function.scratch("sums", dtype, (line.tiles + schedule.outputs) * self.width)
        self.sums = Matrix(sums, dtype, 0, self.width)

    @abstractmethod
    def _prepare(self) -> Sequence[int]:
        """Makes the operands ready, and returns the strides by which the micro-kernel counts the block's input."""

    @abstractmethod
    def _slide(self, start: Dim) -> None:
        """Computes the sums of the line whose input begins there."""

    def emit(self) -> Emitted:
        function, tiling, strides = self.function, self.tiling, self._prepare()
        function.scratch("starts", INT64, math.prod(self.runs))
        with self.loops("tap", self.runs) as index:
            steps = (t.dilation * (self.schedule.run if on else 1) for t, on in zip(tiling, self.on_line, strict=True))
            offsets = [at * step for at, step in zip(index, steps, strict=True)]
            function.line(f"starts[{weighted(index, strides_of(self.runs, 1))}] = {weighted(offsets, strides)}")
        with self.loops("t", [1 if on else n for on, n in zip(self.on_line, self.counts, strict=True)]) as index:
            self._slide(weighted([at * tiled.stride for at, tiled in zip(index, tiling, strict=True)], strides))
            with self.loops("p", [self.counts[self.line]]) as (position,):
                index[self.line] = position
                with self.at_output([first + at for first, at in zip(self.firsts, index, strict=True)]):
                    self.epilogue(self.sums.at(position, 0))
        return function.finish(self.tasks, self.work(math.prod(self.kernel.taps) * _COST))

    def _packed_weights(self) -> str:
        word = self.schedule.micro.word
        taps = -(-math.prod(self.runs) // word) * word * self.schedule.run
        return offset(f"x{self.kernel.weights}", variable("chunk") * taps * self.width)


class _OnBytes(_Depthwise):
    def _prepare(self) -> Sequence[int]:
        self.lay_out(UINT8, self.width, spare=self.spare)
        self.stage(self.col0, self.col0 + self.columns)
        return self.strides

    def _slide(self, start: Dim) -> None:
        micro = self.schedule.micro
        shape = f"width={self.width}, runs={math.prod(self.runs)}, {self.shape}, micro={micro.name}"
        self.function.call(
            f"slide_{micro.name.lower()}_{self.schedule.run}",
            f"slide_bytes(sums, source, weights, starts, length, {shape})",
            sums=(INT32, "sums"),
            source=(UINT8, offset("staged", start)),
            weights=(micro.right, self._packed_weights()),
            starts=(INT64, "starts"),
            length=(None, self.counts[self.line]),
        )


class _OnFloats(_Depthwise):
    def _prepare(self) -> Sequence[int]:
        spans = [dims.fixed(tiled.span(tiled.tiles)) for tiled in self.tiling]
        length = spans.pop(self.line) + self.spare
        strides = strides_of(spans, length)
        strides.insert(self.line, 1)
        self.function.scratch("places", INT64, length * math.prod(spans))
        self.source, self.weights = self._find_inputs(strides), self._weights()
        return strides

    def _slide(self, start: Dim) -> None:
        self.function.call(
            f"slide_{self.schedule.run}",
            f"slide(sums, source, places, weights, starts, runs, length, {self.width}, {self.shape})",
            sums=(self.sums.dtype, "sums"),
            source=(FLOAT32, self.source),
            places=(INT64, offset("places", start)),
            weights=(FLOAT32, self.weights),
            starts=(INT64, "starts"),
            runs=(None, math.prod(self.runs)),
            length=(None, self.counts[self.line]),
        )

    def _weights(self) -> str:
        """Returns the pointer to the task's weights. Those that are not packed ahead are copied to scratch."""
        kernel, taps = self.kernel, math.prod(self.kernel.taps)
        if kernel.params[kernel.weights].packable:
            return self._packed_weights()
        panel = Matrix(self.function.scratch("weights", FLOAT32, taps * self.width), FLOAT32, 0, self.width)
        source = Matrix(f"x{kernel.weights}", FLOAT32, self.col0, kernel.n.extent)
        pack(self.function, panel, source, taps, self.columns, self.lanes)
        return panel.pointer

    def _find_inputs(self, strides: Sequence[int]) -> str:
        """Fills the table, which has those strides, and returns the pointer from which it counts."""
        function, kernel, load = self.function, self.kernel, self.kernel.source
        spans = [span + self.spare if on else span for span, on in zip(self.spans, self.on_line, strict=True)]
        if not self.schedule.in_place:
            self.lay_out(FLOAT32, self.width, spare=self.spare)
            self.stage(self.col0, self.col0 + self.columns)
            with self.loops("s", spans) as index:
                function.line(f"places[{weighted(index, strides)}] = {weighted(index, self.strides)}")
            return "staged"
        assert isinstance(load, Load)
        function.scratch("zeros", FLOAT32, self.width)
        with function.loop("k", 0, self.width, self.lanes):
            function.line(f"store(zeros + k, fill(f32(0.0), {self.lanes}))")
        function.line(f"padding = distance(x{load.param}, zeros)")
        with self.loops("s", spans) as index:
            place = dims.substitute(load.offset, {kernel.k: self.col0})
            inside = self.locate_input(index)
            function.line(f"places[{weighted(index, strides)}] = {place} if {inside} else padding")
        return f"x{load.param}"
