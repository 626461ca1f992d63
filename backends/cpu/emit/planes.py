"""Prints the convs whose results are channels-first. Each sums few channels, so the lanes go along a line of the image.

A block's input is staged plane by plane, with its padding. A line with a stride is parted into its phases, so that
every tap reads a run.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.backends.common import padded, volume
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import PlaneSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

_GRAIN = 8192  # The least results of a task.
_FILTERS = 32  # The most that share a staged block.


def emit_planes(kernel: Conv, schedule: PlaneSchedule) -> Emitted:
    return _Planes(kernel, schedule).emit()


class _Planes:
    def __init__(self, kernel: Conv, schedule: PlaneSchedule) -> None:
        self.kernel, self.schedule, self.lanes = kernel, schedule, schedule.lanes
        self.function = CpuFunction(kernel)
        self.values = Values(self.function)
        self.down, self.across = schedule.tiling
        self.is_image = self.down.axis > 0  # A signal has the batch for its rows, and one of them in a block.
        self.channels = 1 if kernel.depthwise else dims.fixed(kernel.k.extent)
        self.filters = 1 if kernel.depthwise else dims.fixed(kernel.n.extent)
        self.most_rows, self.most_columns = (tiled.tiles * tiled.outputs for tiled in schedule.tiling)
        span = dims.fixed(self.across.span(self.across.tiles))
        self.phase = dims.fixed(padded(-(-span // self.across.stride), self.lanes)) + self.lanes
        self.pitch = self.phase * self.across.stride
        self.plane = self.pitch * dims.fixed(self.down.span(self.down.tiles))
        self.runs = self.channels, self.down.taps // schedule.run, self.across.taps

    def emit(self) -> Emitted:
        kernel, function, schedule = self.kernel, self.function, self.schedule
        function.scratch("staged", FLOAT32, self.channels * self.plane)
        function.scratch("sums", FLOAT32, schedule.filters * schedule.slots * self.most_columns)
        function.scratch("weights", FLOAT32, math.prod(self.runs) * schedule.run * schedule.filters)
        function.scratch("starts", INT64, math.prod(self.runs))
        if self.across.stride > 1:
            function.scratch("lines", FLOAT32, self.plane + self.lanes)
        with self._each_run() as (number, (channel, row, tap)):
            reach, stride = tap * self.across.dilation, self.across.stride
            start = channel * self.plane + row * self.down.dilation * self.pitch
            function.line(f"starts[{number}] = {start + reach % stride * self.phase + reach // stride}")
        with self._each_block() as tasks:
            self._stage()
            first = variable("chunk") * _FILTERS
            with function.loop("filter0", first, dims.minimum(first + _FILTERS, self.filters), schedule.filters) as top:
                self._copy_weights(top)
                with function.loop("t", 0, self.counts[0]) as tile:
                    self._multiply(tile)
                    self._finish(top, tile)
        depth = self.channels * math.prod(kernel.taps)
        return function.finish(tasks, volume((*kernel.axes, *kernel.positions, kernel.n)) * (2 * depth + 16))

    @contextmanager
    def _each_run(self) -> Iterator[tuple[Dim, tuple[Dim, Dim, Dim]]]:
        """A run is some taps down one column of one channel's window. Yields its number, and its place."""
        _, rows, columns = self.runs
        with self.function.loop("run", 0, math.prod(self.runs)) as run:
            yield run, (run // (rows * columns), run // columns % rows, run % columns)

    @contextmanager
    def _each_block(self) -> Iterator[Dim]:
        """Defines each block of the task, and yields the number of tasks."""
        kernel, function, tiling = self.kernel, self.function, self.schedule.tiling
        totals = [dims.ceil_div(tiled.length, tiled.outputs) for tiled in tiling]
        blocks = [Axis(f"block{c}", dims.ceil_div(totals[c], tiled.tiles)) for c, tiled in enumerate(tiling)]
        planes = [*kernel.positions[: self.down.axis], *kernel.axes, *([kernel.n] if kernel.depthwise else [])]
        size = dims.minimum(self.down.length, self.most_rows) * dims.minimum(self.across.length, self.most_columns)
        per_task = _GRAIN // dims.maximum(size * min(self.filters, _FILTERS), 1) + 1
        with function.each_point([*planes, *blocks, Axis("chunk", -(-self.filters // _FILTERS))], per_task) as tasks:
            shares = [function.share(f"tile{c}", block, totals[c]) for c, block in enumerate(blocks)]
            self.firsts = [start * tiled.outputs for (start, _), tiled in zip(shares, tiling, strict=True)]
            self.counts = [function.let(f"count{c}", stop - start) for c, (start, stop) in enumerate(shares)]
            yield tasks

    def _stage(self) -> None:
        kernel, function, down, across = self.kernel, self.function, self.down, self.across
        row = kernel.inputs[down.axis]
        if self.is_image:
            function.line(f"{kernel.inputs[0]} = {kernel.positions[0]}")
        with function.loop("c", 0, self.channels) as channel:
            function.line(f"{kernel.k} = {kernel.n if kernel.depthwise else channel}")
            plane = offset("staged", channel * self.plane)
            with function.loop("s", 0, down.span(self.counts[0])) as s:
                function.line(f"{row} = {self.firsts[0] * down.stride + s - kernel.pads[down.axis]}")
                function.line(f"place = {offset(plane if across.stride == 1 else 'lines', s * self.pitch)}")
                self._stage_line(f"0 <= {row} < {row.extent}")
            if across.stride > 1:
                self._part_phases(plane)

    def _part_phases(self, plane: str) -> None:
        """In a pass of its own, since a load that spans two recent stores would wait for them."""
        function, lanes, stride = self.function, self.lanes, self.across.stride
        length = dims.ceil_div(self.across.span(self.counts[1]), stride)
        with function.loop("s", 0, self.down.span(self.counts[0])) as s, function.loop("at", 0, length, lanes) as at:
            for phase in range(stride):
                part = f"load_spaced({offset('lines', s * self.pitch + at * stride + phase)}, {stride}, 1, {lanes})"
                function.line(f"store({offset(plane, s * self.pitch + phase * self.phase + at)}, {part})")

    def _stage_line(self, is_inside: str) -> None:
        kernel, function, values, axis = self.kernel, self.function, self.values, self.kernel.inputs[-1]
        first, span = self.firsts[1] * self.across.stride - kernel.pads[-1], self.across.span(self.counts[1])
        start, stop = dims.maximum(first, 0), dims.minimum(first + span, axis.extent)

        def pad(begin: Dim, end: Dim) -> None:
            with function.loop("at", begin, end, self.lanes):
                function.line(f"store(place + at, fill(f32(0.0), {self.lanes}))")

        function.line("done = 0")
        with function.block(f"if {is_inside} and {start} < {stop}"), values.nested():
            pad(0, start - first)
            values.hoist([kernel.source], [axis])
            with values.loop(axis, start, stop, self.lanes, over=[kernel.source], aligned=False):
                function.line(f"store({offset('place', dims.of(axis) - first)}, {values.tile(kernel.source)})")
            function.line(f"done = {stop - first}")
        pad(variable("done"), span)

    def _copy_weights(self, top: Dim) -> None:
        """Those of a tile's filters, in the micro-kernel's order. They are few beside the positions that use them."""
        kernel, function, run, count = self.kernel, self.function, self.schedule.run, self.schedule.filters
        column = dims.of(kernel.n) if kernel.depthwise else sum(map(dims.of, kernel.axes), 0) * self.filters + top
        columns = volume((*kernel.axes, kernel.n))
        with self._each_run() as (number, (channel, row, across)), function.loop("tap", 0, run) as tap:
            place = (((row + tap) * self.across.taps + across) * self.channels + channel) * columns + column
            source = f"load({offset(f'x{kernel.weights}', place)}, {count})"
            function.line(f"store({offset('weights', (number * run + tap) * count)}, {source})")

    def _multiply(self, tile: Dim) -> None:
        """A tile's slots are rows of an image, or neighbouring vectors of a signal."""
        schedule = self.schedule
        pitches = (self.pitch, self.most_columns) if self.is_image else (self.lanes, self.lanes)
        shape = f"slots={schedule.slots}, filters={schedule.filters}, run={schedule.run}, stride={self.down.stride}"
        layout = f"pitches={(*pitches, schedule.slots * self.most_columns)}, step={self.across.outputs}"
        self.function.call(
            f"slide_down_{schedule.run}",
            f"slide_down(sums, source, weights, starts, runs, tiles, {layout}, {shape}, lanes={self.lanes})",
            sums=(FLOAT32, "sums"),
            source=(FLOAT32, offset("staged", tile * self.down.outputs * self.down.stride * self.pitch)),
            weights=(FLOAT32, "weights"),
            starts=(INT64, "starts"),
            runs=(None, math.prod(self.runs)),
            tiles=(None, self.counts[1]),
        )

    def _finish(self, top: Dim, tile: Dim) -> None:
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.lanes
        row, column = kernel.positions[self.down.axis], kernel.positions[-1]
        row0, column0 = self.firsts[0] + tile * self.down.outputs, self.firsts[1]
        column_stop = dims.minimum(column0 + self.counts[1] * self.across.outputs, column.extent)
        with function.loop("f", 0, self.schedule.filters) as number:
            if not kernel.depthwise:
                function.line(f"{kernel.n} = {top + number}")
            with values.loop(row, row0, dims.minimum(row0 + self.down.outputs, row.extent)):
                values.hoist([kernel.value], [column])
                with values.loop(column, column0, column_stop, lanes, over=[kernel.value]):
                    line = number * self.schedule.slots + dims.of(row) - row0
                    place = offset("sums", line * self.most_columns + dims.of(column) - column0)
                    values.define_product(kernel.value, f"load({place}, {lanes})")
                    values.store()
                    if self.filters > self.schedule.filters:  # The next tile writes far from here.
                        function.prefetch_output(column, lanes, {kernel.n: dims.of(kernel.n) + self.schedule.filters})
