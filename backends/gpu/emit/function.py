"""A Triton function while it is being written, and its index arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from graphkiln.backends.common import volume
from graphkiln.backends.gpu.reach import reach
from graphkiln.backends.gpu.size_classes import Tile
from graphkiln.backends.writer import Writer, enclosed, variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Atom, Axis, Call, Dim, Symbol
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.kernel import Kernel, contents
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.plan.driver import NARROW_REACH

_CALLS = {"min": "tl.minimum", "max": "tl.maximum", "broadcast": "broadcast"}


class GpuFunction(Writer):
    """Its indices are 64-bit if it is `wide`, which means that even the least lengths need that.

    Otherwise they have the type of its lengths, and the same text is compiled for 32 bits or for 64.
    """

    trailing_params = "scratch, status"

    def __init__(self, kernel: Kernel, schedule: Tile, arguments: Sequence[str] = ()) -> None:
        """`arguments` name integers that each launch is passed after the lengths."""
        super().__init__(kernel)
        self.schedule = schedule
        self._volume = dims.product(item.extent for item in contents(kernel) if isinstance(item, Axis))
        self.wide = typical(reach(kernel), 1) >= NARROW_REACH
        self._may_widen = bool(self.lengths) and not self.wide
        self._as_index = ".to(tl.int64)" if self.wide else ""
        if self._may_widen:
            self._as_index = f".to({self.lengths[0]}.dtype)"
        self.lengths += tuple(map(Symbol, arguments))

    def program(self) -> Dim:
        self.line(f"program = tl.program_id(0){self._as_index}")
        return variable("program")

    def arange(self, size: int, shape: str = "") -> str:
        """`shape` is a subscript such as "[:, None]"."""
        return f"tl.arange(0, {size}){self._as_index}{shape}"

    def split(self, number: Dim, axes: Sequence[Axis]) -> None:
        """Defines each axis as a digit of `number`, the last one varying fastest. No extent is 0 in a launch."""
        for position, axis in enumerate(axes):
            stride = volume(axes[position + 1 :])
            digit = self.index(number) + (f" // {enclosed(self.index(stride))}" if stride != 1 else "")
            digit += f" % {enclosed(self.index(axis.extent))}" if position else ""
            self.line(f"{axis} = {0 if axis.extent == 1 else digit}")

    def index(self, dim: Dim) -> str:
        return str(dim) if isinstance(dim, int) else dim.format(self._atom)

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Call):
            return str(atom)
        args = [self.index(arg) for arg in atom.args]
        if atom.function in _CALLS:
            return reduce(lambda left, right: f"{_CALLS[atom.function]}({left}, {right})", args)
        a, b = atom.args
        in_loop = any(isinstance(v, Axis) for v in dims.variables(a)) and self._volume % b == 0  # So it is not 0.
        if dims.at_most(0, a) and (dims.at_most(1, b) or (dims.at_most(0, b) and in_loop)):  # Triton's // truncates.
            return f" {atom.function} ".join(map(enclosed, args))
        typed = (
            f"tl.full((), {t}, tl.int64)" if isinstance(d, int) else t for d, t in zip(atom.args, args, strict=True)
        )
        return f"{'floor_div' if atom.function == '//' else 'floor_mod'}({', '.join(typed)})"

    def finish(self, programs: Dim, variant: str = "", scratch_bytes: Dim = 0) -> Emitted:
        source = self.source(variant, self.schedule.warps, self.schedule.stages)
        if not self.wide:
            source = replace(source, params=tuple("length32" if name == "length" else name for name in source.params))
        most = reach(self.kernel) + scratch_bytes // 4 if self._may_widen else 0
        return Emitted(source, programs, 0, scratch_bytes, reach=most)
