"""Prints what launches share when they cut their sums in parts, and when a further one joins those.

The parts go through scratch, not atomics, and are joined in order, so that the result is the same in every run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from graphkiln.backends.common import volume
from graphkiln.backends.gpu.emit.function import GpuFunction
from graphkiln.backends.gpu.emit.values import Values, scratch_of
from graphkiln.backends.gpu.size_classes import SizeClass, Tile, TiledSchedule
from graphkiln.backends.writer import enclosed, variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import FLOAT32, DType
from graphkiln.ir.kernel import Kernel
from graphkiln.ir.plan.backend import Emitted

_JOIN = Tile(rows=4, columns=32, depth=4, warps=1)  # Its depth is the parts whose loads are in flight together.


class Printer(Protocol):
    def multiply(self) -> Emitted: ...
    def join(self) -> Emitted: ...


def launches(schedule: TiledSchedule, printer: Callable[[SizeClass], Printer]) -> list[Emitted]:
    """All are in the plan. At any one size, those that do not apply have no programs."""
    found = [printer(each).multiply() for each in schedule.classes]
    if any(each.parts != 1 for each in schedule.classes):
        found.append(printer(SizeClass("join", _JOIN, dims.minimum(schedule.parts - 1, 1), schedule.parts)).join())
    return [launch for launch in found if launch.tasks != 0]


def function_for(kernel: Kernel, size: SizeClass) -> GpuFunction:
    return GpuFunction(kernel, size.tile, () if isinstance(size.parts, int) else ("parts",))


class Parts:
    """A part's sums are dense arrays of 32-bit values in scratch, after `start` elements that are not theirs."""

    def __init__(self, values: Values, size: SizeClass, dtype: DType = FLOAT32, start: Dim = 0) -> None:
        self.values, self.function, self.size, self.count, self.dtype = values, values.function, size, size.parts, dtype
        self.axes = () if self.count == 1 else (Axis("part", self.count),)  # To go first in the grid.
        self._name, self._end = str(self.count) if isinstance(self.count, int) else "parts", start

    def share(self, steps: str) -> str:
        """The arguments of a `range` over this part's steps."""
        if self.count == 1:
            return steps
        return ", ".join(f"{part} * {enclosed(steps)} // {self._name}" for part in ("part", "(part + 1)"))

    def _array(self, axes: Sequence[Axis]) -> tuple[str, str]:
        """Makes room for one, and returns the present part's addresses in it, and their mask."""
        size = volume(axes)
        place = self.values.address(scratch_of(self.dtype), self._end + variable("part") * size + dense(axes), axes)
        self._end += dims.minimum(self.count, 2 * self.count - 2) * size  # One part alone is never stored.
        return place, self.values.mask(axes)

    def end(self, finish: Callable[[], None], **sums: Sequence[Axis]) -> None:
        """A whole sum is finished at once. Of a part, the variables `sums` are stored, each over its axes."""

        def store() -> None:
            for name, axes in sums.items():
                place, mask = self._array(axes)
                self.function.line(f"tl.store({place}, {name}, {mask})")

        if isinstance(self.count, int):
            return finish() if self.count == 1 else store()
        with self.values.nested(), self.function.block("if parts == 1"):
            finish()
        with self.function.block("else"):
            return store()

    @contextmanager
    def each(self, **sums: Sequence[Axis]) -> Iterator[dict[str, str]]:
        """The join's loop. Given the same `sums` as `end`, it yields a load for each."""
        with self.function.block(f"for part in tl.range({self._name}, loop_unroll_factor={_JOIN.depth})"):
            yield {name: f"tl.load({', '.join(self._array(axes))}, 0)" for name, axes in sums.items()}

    def launch(self, programs: Dim) -> Emitted:
        emitted = self.function.finish(programs * self.size.applies, self.size.name, 4 * self._end)
        return emitted if isinstance(self.count, int) else replace(emitted, arguments=(self.count,))


def dense(axes: Sequence[Axis]) -> Dim:
    """The offset in a dense array that has these axes."""
    return sum((dims.of(axis) * volume(axes[place + 1 :]) for place, axis in enumerate(axes)), 0)
