"""Loads that run across the lanes' axis instead of along it. A block of each is first transposed into scratch."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.backends.common import padded
from graphkiln.backends.cpu.emit.panels import Matrix, odd_lines, transpose
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Load


@dataclass(frozen=True)
class Span:
    """The part of an axis that a block has, of at `most` so many positions."""

    axis: Axis
    start: Dim
    stop: Dim
    most: int


class TransposedLoads:
    """For a loop with `lanes` along one span, inside a loop over the other."""

    def __init__(self, values: Values, loads: Sequence[Load], along: Span, across: Span, lanes: int) -> None:
        self.values, self.along, self.across, self.lanes = values, along, across, lanes
        self.blocks: dict[Load, Matrix] = {}
        for load in loads:
            pitch, name = odd_lines(padded(along.most, lanes), load.dtype), values.fresh("transposed")
            values.function.scratch(name, load.dtype, (padded(across.most, lanes) + 8) * pitch)
            self.blocks[load] = Matrix(name, load.dtype, 0, pitch)

    def fill(self) -> None:
        for load, block in self.blocks.items():
            self._transpose(load, block, min(self.lanes, self.lanes * 4 // load.dtype.itemsize))

    def _transpose(self, load: Load, block: Matrix, lanes: int) -> None:
        values, function, along, across = self.values, self.values.function, self.along, self.across
        columns = across.stop - across.start
        if not load.mask and dims.linear(load.offset, along.axis) and dims.stride(load.offset, across.axis) == 1:
            source = Matrix.of(load, along.axis, across.axis).at(along.start, across.start)
            transpose(function, block, source, along.stop - along.start, columns, lanes)
            return
        pitch = odd_lines(padded(across.most, self.lanes) + lanes, load.dtype)
        rows = Matrix(function.scratch(values.fresh("rows"), load.dtype, lanes * pitch), load.dtype, 0, pitch)
        with function.loop("strip", along.start, along.stop, lanes) as top:
            bottom = dims.minimum(top + lanes, along.stop)
            with (
                values.loop(along.axis, top, bottom),
                values.loop(across.axis, across.start, across.stop, lanes, over=[load], aligned=False),
            ):
                place = rows.at(dims.of(along.axis) - top, dims.of(across.axis) - across.start)
                function.line(f"store({place.address}, {values.tile(load)})")
            transpose(function, block.at(0, top - along.start), rows, bottom - top, columns, lanes)

    def read(self) -> None:
        """Inside both loops."""
        assert self.values.lanes
        row, column = (dims.of(span.axis) - span.start for span in (self.across, self.along))
        for load, block in self.blocks.items():
            self.values.define(load, f"load({block.at(row, column).address}, {self.values.lanes.width})")
