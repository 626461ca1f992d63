"""What the anchors share: strided matrices, copying one into a panel, and the call of the micro-kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from graphkiln.backends.common import matrix_layout
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.micro_kernels import FMA, Arithmetic
from graphkiln.backends.cpu.schedules import MAX_ADDRESSED_ROWS, Tile
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Shape
from graphkiln.ir.dtypes import FLOAT32, INT8, INT64, DType
from graphkiln.ir.expr import Load
from graphkiln.ir.plan.target import CACHE_LINE


@dataclass(frozen=True)
class Matrix:
    pointer: str
    dtype: DType
    start: Dim
    row_stride: Dim
    column_stride: Dim = 1

    @classmethod
    def of(cls, load: Load, rows: Axis, columns: Axis) -> "Matrix":
        return cls(f"x{load.param}", load.dtype, *matrix_layout(load, rows, columns))

    @classmethod
    def picked(cls, values: Values, load: Load, rows: Axis, columns: Axis) -> "Matrix":
        """For an operand whose place may come from data."""
        return replace(cls.of(load, rows, columns), pointer=picked(values, load))

    def at(self, row: Dim, column: Dim) -> "Matrix":
        start = self.start + row * self.row_stride + column * self.column_stride
        return replace(self, start=start)

    @property
    def address(self) -> str:
        return offset(self.pointer, self.start)

    def passed_as(self, name: str) -> dict[str, tuple[DType | None, Dim | str]]:
        """Two arguments of a micro-kernel: the address, and the stride between rows."""
        return {name: (self.dtype, self.address), f"{name}_stride": (None, self.row_stride)}


def picked(values: Values, load: Load, stride: Dim = 1) -> str:
    """The pointer of an operand, moved by `stride` for each unit of its `indirect`."""
    if load.indirect is None:
        return f"x{load.param}"
    index, name = values.operand(load.indirect, bare=stride == 1), values.fresh("picked")
    distance = index if stride == 1 else f"{index} * ({stride})"
    values.function.line(f"{name} = x{load.param} + {distance}")
    return name


@dataclass(frozen=True)
class IndirectionBuffer:
    """A matrix whose rows start at the offsets in a table."""

    pointer: str
    dtype: DType
    start: Dim
    table: str

    def at(self, row: Dim, column: Dim) -> "IndirectionBuffer":
        return replace(self, start=self.start + column, table=offset(self.table, row))

    @property
    def address(self) -> str:
        return offset(self.pointer, self.start)


def pack(function: CpuFunction, panel: Matrix, source: Matrix, depth: Dim, width: Dim, lanes: int) -> None:
    """Copies `depth` by `width` of `source`. `panel` needs room for both, rounded up to a multiple of `lanes`."""
    if source.row_stride == 1 and source.column_stride != 1:
        transpose(function, panel, replace(source, row_stride=source.column_stride), width, depth, lanes)
        return
    with function.loop("d", 0, depth) as d, function.loop("j", 0, width, lanes) as j:
        start, stride = source.at(d, j).address, source.column_stride
        read = f"load({start}" if stride == 1 else f"load_strided({start}, {stride}"
        value = staged_as(f"{read}, {lanes}, {width - j})", source.dtype, panel.dtype)
        function.line(f"store({panel.at(d, j).address}, {value})")


def transpose(function: CpuFunction, target: Matrix, source: Matrix, rows: Dim, columns: Dim, lanes: int) -> None:
    """Transposes `rows` by `columns` of `source`. `target` needs room for both, rounded up to whole `lanes`."""
    whole = ", whole=1" if columns % lanes == 0 else ""
    function.call(
        "transpose",
        f"transpose((target, target_stride), (source, source_stride), rows, columns, {lanes}{whole})",
        **target.passed_as("target"),
        **source.passed_as("source"),
        rows=(None, rows),
        columns=(None, columns),
    )


class RowTiles:
    """Cuts rows into tiles whose heights differ by 1 at most, since a very short tile is slow.

    A matrix unit takes as long over a short tile as over a full one, so there all but the last are `full`.
    """

    def __init__(self, function: CpuFunction, count: Dim, most: int, full: bool = False) -> None:
        self.function, self.count = function, function.let("tiles", dims.ceil_div(count, most))
        self._rows, self._full = count, most if full else None
        if full:
            return
        self._height = function.let("height", count // self.count)
        self._taller = function.let("taller", count % self.count)

    @contextmanager
    def each(self, top: Dim = 0) -> Iterator[tuple[Dim, Dim]]:
        """Yields a tile's first row, and its height."""
        with self.function.loop("t", 0, self.count) as t:
            if self._full:
                rows = self.function.let("rows", dims.minimum(self._rows - t * self._full, self._full))
                yield self.function.let("row0", top + t * self._full), rows
            elif self._taller == 0:
                yield self.function.let("row0", top + t * self._height), self._height
            else:
                self.function.line(f"rows = {self._height} + (t < {self._taller})")
                row0 = self.function.let("row0", top + t * self._height + dims.minimum(t, self._taller))
                yield row0, variable("rows")


def dot(
    function: CpuFunction,
    c: Matrix,
    a: Matrix | IndirectionBuffer,
    b: Matrix,
    rows: Dim,
    depth: Dim,
    tile: Tile,
    arithmetic: Arithmetic | None = None,
    add: str = "False",
    ahead: Matrix | None = None,
    shifts: tuple[str, int, int] | None = None,
    ahead_width: Dim | None = None,
) -> None:
    """See `tile.matrix.dot`. A stride is built into the micro-kernel only where its loop would lack the registers."""
    micro, step = (arithmetic.micro, arithmetic.step) if arithmetic else (FMA, 1)
    depth, b = dims.ceil_div(depth, step), replace(b, row_stride=b.row_stride * step)
    ahead = ahead and replace(ahead, row_stride=ahead.row_stride * step)
    args: dict[str, tuple[DType | None, Dim | str]] = {}

    def passed(name: str, value: Dim | str, dtype: DType | None = None, built_in: bool = False) -> Dim | str:
        if built_in and isinstance(value, int):
            return value
        args[name] = dtype, value
        return name

    def matrix(name: str, x: Matrix, built_in: bool) -> str:
        return f"{passed(name, x.address, x.dtype)}, {passed(f'{name}_stride', x.row_stride, built_in=built_in)}"

    operands = [matrix("c", c, built_in=False)]
    if isinstance(a, Matrix):
        left = matrix("a", a, built_in=tile.rows > MAX_ADDRESSED_ROWS and not micro.on_tiles)
        operands.append(f"{left}, {passed('a_step', a.column_stride * step, built_in=True)}")
    else:
        operands.append(f"{passed('a', a.address, a.dtype)}, {passed('starts', a.table, INT64)}, {step}")
    operands.append(matrix("b", b, built_in=True))
    body = f"dot({', '.join(f'({x})' for x in operands)}, {passed('rows', rows)}, {passed('depth', depth)}"
    body += f", max_rows={tile.rows}, columns={tile.columns}, lanes={tile.lanes}, add={passed('add', add)} != 0"
    if arithmetic and arithmetic.staged:
        body += f", micro={micro.name}, scaled={arithmetic.scaled:d}, asymmetric={arithmetic.asymmetric:d}"
        body += f", run={arithmetic.run}"
    if shifts:
        table, pieces, down = passed("shifts", shifts[0], INT64), passed("pieces", shifts[1]), passed("step", shifts[2])
        body += f", shifts=({table}, {pieces}, {down})"
    if ahead:
        rows_ahead = matrix("ahead", ahead, built_in=False)
        width = "" if ahead_width is None else f", {passed('ahead_width', ahead_width)}"
        body += f", ahead=({rows_ahead}{width})"
    function.call(f"{micro.name.lower()}_{tile.rows}x{tile.columns}", f"{body})", **args)


def dot_transposed(function: CpuFunction, c: Matrix, a: Matrix, b: Matrix, shape: Shape, rows: int, lanes: int) -> None:
    """See `tile.matrix.dot_transposed`. `shape` is the rows, the depth and the columns. A tile has up to `rows`."""
    function.call(
        f"dot_transposed_{rows}",
        f"dot_transposed((c, c_stride), (a, a_stride), (b, b_stride), rows, depth, columns, {rows}, {lanes})",
        **c.passed_as("c"),
        **a.passed_as("a"),
        b=(b.dtype, b.address),
        b_stride=(None, b.column_stride),
        rows=(None, shape[0]),
        depth=(None, shape[1]),
        columns=(None, shape[2]),
    )


def round_rows(
    function: CpuFunction, target: Matrix, source: Matrix, rows: Dim, most: int, depth: Dim, how: Arithmetic, lanes: int
) -> None:
    """Makes a left operand of up to `most` float32 rows, which must be dense."""
    group = min((4, 3, 2, 1), key=lambda n: -(-(rows if isinstance(rows, int) else most) // n) * (n + 2))
    shape = f"micro={how.micro.name}, block={how.block}, lanes={lanes}, group={group}"
    status = {"status": function.status_to_give_way()} if how.micro.gives_way else {}
    if status:
        shape += ", status=status"
    function.call(
        f"round_to_{target.dtype}",
        f"round_rows((target, target_stride), (source, source_stride), rows, depth, {shape})",
        **target.passed_as("target"),
        **source.passed_as("source"),
        rows=(None, rows),
        depth=(None, depth),
        **status,
    )


def round_panel(function: CpuFunction, target: Matrix, source: Matrix, depth: Dim, how: Arithmetic, tile: Tile) -> None:
    """Makes one block of a right operand."""
    function.call(
        "round_panel",
        f"round_panel(target, (source, stride), depth, block={how.block}, columns={tile.columns}, lanes={tile.lanes})",
        target=(target.dtype, target.address),
        source=(FLOAT32, source.address),
        stride=(None, source.row_stride),
        depth=(None, depth),
    )


def staged_as(value: str, dtype: DType, target: DType) -> str:
    """A left operand's value in the type of its scratch. Bytes that become signed move down by 128."""
    if dtype == target:
        return value
    return f"{TYPE_NAMES[target.name]}({f'({value}) ^ 128' if target == INT8 else value})"


def lanes_along(length: Dim, lanes: int, dtype: DType) -> int:
    """For a loop that reads or writes `dtype`. A narrow one takes a few vectors at a time, to fill a register."""
    return next((n * lanes for n in (4, 2) if n * dtype.itemsize <= 4 and length % (n * lanes) == 0), lanes)


def odd_lines(length: Dim, dtype: DType) -> int:
    """A stride of an odd number of cache lines, so that the rows of a tile fall in different cache sets."""
    line = CACHE_LINE // dtype.itemsize
    return (-(-dims.fixed(length) // line) | 1) * line


def thin_dot(
    function: CpuFunction, c: Matrix, a: Matrix, b: Matrix, shape: tuple[Dim, Dim, Dim], width: int, add: bool
) -> None:
    """`shape` is the rows, the depth and the columns. `b` must be dense along one of its axes."""
    if b.column_stride == 1:
        name, operands, b_stride = "thin_dot", "(a, a_stride, a_step), (b, b_stride)", b.row_stride
        options = f"{width}, {add:d}"
    else:
        name, operands, b_stride = "thin_dot_transposed", "(a, a_stride), (b, b_stride)", b.column_stride
        options = f"{width}"
    function.call(
        name,
        f"{name}((c, c_stride), {operands}, rows, depth, columns, {options})",
        c=(c.dtype, c.address),
        a=(a.dtype, a.address),
        b=(b.dtype, b.address),
        c_stride=(None, c.row_stride),
        a_stride=(None, a.row_stride),
        a_step=(None, a.column_stride),
        b_stride=(None, b_stride),
        rows=(None, shape[0]),
        depth=(None, shape[1]),
        columns=(None, shape[2]),
    )
