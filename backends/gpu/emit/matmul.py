"""Prints matmul kernels: one for tall products, and for thin ones another, or a pair that splits the depth."""

import math

from graphkiln.backends.common import padded
from graphkiln.backends.gpu.arithmetic import BYTES, Arithmetic
from graphkiln.backends.gpu.emit.function import Function
from graphkiln.backends.gpu.emit.values import Values, pointer, scratch_of, type_name
from graphkiln.backends.gpu.schedules import BlockSchedule, GpuMatmulSchedule
from graphkiln.backends.writer import enclosed, variable
from graphkiln.ir import dims
from graphkiln.ir.decoding import decoded
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.expr import Apply, Expr, Index, Load
from graphkiln.ir.kernel import Matmul
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.quantized import FORMATS


def correction(weights: int, shape: tuple[int, ...], column: Dim) -> str:
    """What sums in `arithmetic.BYTES` lack. `shape` is that of the packed weights."""
    return f"tl.load({pointer(f'x{weights} + {math.prod(shape)}', INT32)} + {column})"


def packed_shape(kernel: Matmul, schedule: GpuMatmulSchedule) -> tuple[int, ...]:
    columns = math.lcm(schedule.tall.columns, schedule.thin.columns)
    depth = math.lcm(schedule.tall.depth, schedule.thin.depth)
    return Sizes({}).shape((padded(kernel.n.extent, columns), padded(kernel.k.extent, depth)))


def emit_matmul(kernel: Matmul, schedule: GpuMatmulSchedule, arithmetic: Arithmetic) -> list[Emitted]:
    """All launches are in the plan. At any one shape, those for the other size class have no programs."""
    is_tall = dims.minimum(dims.maximum(kernel.m.extent - schedule.thin_rows, 0), 1)

    def printer(block: BlockSchedule, enabled: Dim) -> _Matmul:
        return _Matmul(kernel, schedule, block, enabled, arithmetic)

    launches = [printer(schedule.tall, is_tall).whole("")]
    if schedule.splits == 1:
        launches.append(printer(schedule.thin, 1 - is_tall).whole("thin"))
    else:
        launches += [printer(schedule.thin, 1 - is_tall).split(), printer(schedule.thin, 1 - is_tall).join()]
    return [launch for launch in launches if launch.tasks != 0]


class _Matmul:
    def __init__(
        self, kernel: Matmul, schedule: GpuMatmulSchedule, block: BlockSchedule, enabled: Dim, arithmetic: Arithmetic
    ) -> None:
        self.kernel, self.schedule, self.block, self.enabled = kernel, schedule, block, enabled
        self.arithmetic = arithmetic
        self.function = Function(kernel, block)
        self.values = Values(self.function)
        self.packed = kernel.params[kernel.b.param].packable and not kernel.format
        if self.packed:
            self.function.dtypes[kernel.b.param] = arithmetic.weights
        self.down = Axis("down", dims.ceil_div(kernel.m.extent, block.rows))
        self.across = Axis("across", dims.ceil_div(kernel.n.extent, block.columns))
        self.part_size = schedule.thin_rows * kernel.n.extent  # Of one split's sums, in scratch.

    def whole(self, variant: str) -> Emitted:
        programs = self._place(self.kernel.axes)
        self._multiply(0, self.kernel.k.extent)
        self._finish()
        return self.function.finish(programs, variant)

    def split(self) -> Emitted:
        """The partial sums go through memory, not atomics, so that the result is the same in every run."""
        part, k = Axis("part", self.schedule.splits), self.kernel.k.extent
        programs, share = self._place((part,)), padded(dims.ceil_div(k, self.schedule.splits), self.block.depth)
        self._multiply(variable("part") * share, dims.minimum(variable("part") * share + share, k))
        self.function.line(f"tl.store({self._partial()}, total, row_valid & col_valid)")
        return self.function.finish(programs, "split", self.schedule.splits * self.part_size * 4)

    def join(self) -> Emitted:
        programs = self._place(())
        with self.function.block(f"for part in range({self.schedule.splits})"):
            self.function.line(f"total += tl.load({self._partial()}, row_valid & col_valid, 0)")
        self._finish()
        return self.function.finish(programs, "join", self.schedule.splits * self.part_size * 4)

    def _partial(self) -> str:
        kernel = self.kernel
        offset = variable("part") * self.part_size + dims.of(kernel.m) * kernel.n.extent + dims.of(kernel.n)
        return self.values.address(scratch_of(self.arithmetic.sums), offset, [kernel.m, kernel.n])

    def _place(self, outer: tuple[Axis, ...]) -> Dim:
        """Finds this program's block, and returns the number of programs."""
        function, block, group = self.function, self.block, self.schedule.group
        tile = Axis("tile", self.down.extent * self.across.extent)
        if block is self.schedule.thin or dims.at_most(self.down.extent, group):
            function.split(function.program(), (*outer, self.across, self.down))
        else:
            function.split(function.program(), (*outer, tile))
            band = enclosed(function.index(self.across.extent * group))
            function.line(f"top = tile // {band} * {group}")
            function.line(f"height = tl.minimum({function.index(self.down.extent)} - top, {group})")
            function.line(f"down, across = top + tile % {band} % height, tile % {band} // height")
        self.values.lay_out(self.kernel.m, f"down * {block.rows} + {function.arange(block.rows, '[:, None]')}")
        self.values.lay_out(self.kernel.n, f"across * {block.columns} + {function.arange(block.columns, '[None, :]')}")
        function.line(f"total = tl.zeros(({block.rows}, {block.columns}), {type_name(self.arithmetic.sums)})")
        return dims.product(axis.extent for axis in (*outer, tile)) * self.enabled

    def _multiply(self, start: Dim, stop: Dim) -> None:
        kernel, function, values, depth = self.kernel, self.function, self.values, self.block.depth
        ragged = kernel.k.extent % depth != 0
        if kernel.b.indirect:
            values.named(kernel.b.indirect)
        with function.block(f"for start in range({function.index(start)}, {function.index(stop)}, {depth})"):
            values.lay_out(kernel.k, f"start + {function.arange(depth, '[None, :]')}", ragged)
            function.line(f"a = {values.load(kernel.a, [kernel.m, kernel.k])}")
            values.lay_out(kernel.k, f"start + {function.arange(depth, '[:, None]')}", ragged and not self.packed)
            if self.packed:
                function.line(f"b = tl.load(x{kernel.b.param} + col * {packed_shape(kernel, self.schedule)[1]} + k)")
            elif kernel.format:
                with values.nested():
                    function.line(f"b = {values.operand(self._dequantized())}")
            else:
                function.line(f"b = {values.load(kernel.b, [kernel.k, kernel.n])}")
            function.line(f"total = {self.arithmetic.dot('a', 'b', 'total', self.packed)}")

    def _dequantized(self) -> Expr:
        """Block weights stay as the file has them. Bytes that are masked off make a weight of 0."""
        row = self.kernel.b
        form, position = FORMATS[self.kernel.format], dims.of(self.kernel.k)
        size = Index(INT64, self.kernel.n.extent * (self.kernel.k.extent // form.values * form.nbytes))
        matrix = row.indirect and Apply(INT64, Op.MUL, (row.indirect, size))
        return decoded(form, position, lambda byte: Load(row.dtype, row.param, row.offset + byte, matrix, None))

    def _finish(self) -> None:
        if self.arithmetic is BYTES:
            shape = packed_shape(self.kernel, self.schedule)
            self.function.line(f"total += {correction(self.kernel.b.param, shape, variable('col'))}")
        self.values.define_product(self.kernel.value, "total")
        self.values.store([self.kernel.m, self.kernel.n])
