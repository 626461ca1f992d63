"""Prints scalar expressions as operations on tiles."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphkiln.backends.common import literal
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.names import INFIX, PREFIX, applied, typed
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import Scope
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Apply, Checked, Const, Expr, Index, Load, Reinterpreted
from graphkiln.ir.ops import Op


@dataclass(frozen=True)
class Lanes:
    """An axis that is laid across tiles. Its variable is the position of lane 0."""

    axis: Axis
    width: int
    left: Dim | None  # How many positions are left from lane 0 on, if that can be fewer than `width`.

    def stride(self, dim: Dim) -> Dim | None:
        """From one lane to the next. A tile starts at a multiple of its width, so in `i % 64` that may still be 1."""
        if (stride := dims.stride(dim, self.axis)) is not None:
            return stride
        lane = Axis("lane", self.width)
        stride = dims.stride(dims.substitute(dim, {self.axis: dims.symbol("tile") * self.width + dims.of(lane)}), lane)
        return stride if isinstance(stride, int) else None

    @property
    def count(self) -> str:
        """The optional last argument of a load or a store."""
        return "" if self.left is None else f", {self.left}"


class Values(Scope):
    function: Function

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.lanes: Lanes | None = None

    @contextmanager
    def loop(self, axis: Axis, start: Dim = 0, stop: Dim | None = None, width: int | None = None) -> Iterator[None]:
        """A loop over an axis. With a `width` it goes by tiles, and only the axis's own end may cut one short."""
        outer, stop = self.lanes, axis.extent if stop is None else stop
        with self.nested(), self.function.loop(axis.name, start, stop, width or 1):
            if width:
                left = None if axis.extent % width == 0 else self.function.let("left", axis.extent - dims.of(axis))
                self.lanes = Lanes(axis, width, left)
            yield
        self.lanes = outer

    def tile(self, expr: Expr, past_end: str | None = None) -> str:
        """Like `operand`, but as wide as the loop's tiles, and with `past_end` in any lanes beyond the axis."""
        text, lanes = self.operand(expr), self.lanes
        if lanes and not self.varies(expr):
            text = f"fill({text}, {lanes.width})"
        return f"keep({text}, {lanes.left}, {past_end})" if lanes and lanes.left is not None and past_end else text

    def store(self, value: str | None = None, at: Dim | None = None) -> None:
        """Writes a tile, by default the kernel's value, to the output."""
        kernel, lanes = self.function.kernel, self.lanes
        value, at = value or self.tile(kernel.value), kernel.offset if at is None else at
        if lanes is None or lanes.stride(at) == 1:
            self.function.line(f"store({offset('out', at)}, {value}{lanes.count if lanes else ''})")
        else:
            self.function.line(f"scatter(out, {self._positions(at)}, {value}{lanes.count})")

    def varies(self, expr: Expr | None) -> bool:
        return expr is not None and self.lanes is not None and self.lanes.axis in expr.axes

    def _print(self, expr: Expr) -> str:
        match expr:
            case Const():
                return typed(expr.value, expr.dtype)
            case Index():
                return self._positions(expr.dim) if self.varies(expr) else f"i64({expr.dim})"
            case Load():
                return self._load(expr)
            case Checked():
                index = self.operand(expr.index)
                return (
                    f"checked({index}, {expr.length}, status, {expr.check}{self._mask(expr.mask, self.varies(expr))})"
                )
            case Reinterpreted():
                return f"as_{TYPE_NAMES[expr.dtype.name]}({self.operand(expr.bits)})"
            case Apply(op=Op.CAST):
                return f"{TYPE_NAMES[expr.dtype.name]}({self.operand(expr.args[0])})"
            case Apply():
                return self._apply(expr)
        raise AssertionError(f"{type(expr).__name__} is defined by the kernel's loops")

    def _apply(self, expr: Apply) -> str:
        bare = expr.op not in INFIX and expr.op not in PREFIX
        # A plain number takes the dtype of a tile beside it.
        beside_tile = expr.op is not Op.WHERE and not all(isinstance(arg, Const) for arg in expr.args)
        args = (
            literal(arg.value, arg.dtype) if beside_tile and isinstance(arg, Const) else self.operand(arg, bare)
            for arg in expr.args
        )
        return applied(expr.op, *args)

    def _positions(self, dim: Dim) -> str:
        """A formula's value in each lane."""
        assert self.lanes
        axis, width = self.lanes.axis, self.lanes.width
        stride = self.lanes.stride(dim)
        if stride == 1:
            return f"arange({dim}, {width})"
        if stride == 0:
            return f"fill(i64({dim}), {width})"
        tile = Axis(self.fresh("at"), axis.extent)
        self.function.line(f"{tile} = arange({axis}, {width})")
        return f"({dims.substitute(dim, {axis: dims.of(tile)})})"

    def _mask(self, mask: Expr | None, across_lanes: bool) -> str:
        if not (across_lanes and self.lanes):
            return f", {self.operand(mask)}" if mask else ""
        if mask is None:
            return self.lanes.count
        tail = "" if self.lanes.left is None else f" & first({self.lanes.left}, {self.lanes.width})"
        return f", {self.operand(mask, bare=not tail)}{tail}"

    def _load(self, load: Load) -> str:
        base, scattered = f"x{load.param}", self.varies(load.indirect)
        indirect = self.operand(load.indirect, bare=False) if load.indirect else None
        if indirect and not scattered:
            base += f" + {indirect}"
        mask = self._mask(load.mask, self.varies(load))
        if not (self.lanes and self.varies(load)):
            return f"load({offset(base, load.offset)}, 1{mask})"
        stride = self.lanes.stride(load.offset)
        if scattered and stride == 0:
            return f"gather({offset(base, load.offset)}, {indirect}{mask})"
        if scattered or stride is None:
            return f"gather({base}, {self._positions(load.offset)}{f' + {indirect}' if scattered else ''}{mask})"
        if stride == 1:
            return f"load({offset(base, load.offset)}, {self.lanes.width}{mask})"
        if stride == 0 and load.mask is None:
            return f"fill(load({offset(base, load.offset)}, 1), {self.lanes.width})"
        return f"load_strided({offset(base, load.offset)}, {stride}, {self.lanes.width}{mask})"
