"""What the anchors share: strided matrices, copying one into a panel, and the call of the micro-kernel."""

from dataclasses import dataclass

from graphkiln.backends.common import matrix_layout
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.ir.backend import Tile
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Load


@dataclass(frozen=True)
class Matrix:
    pointer: str
    start: Dim
    row_stride: Dim
    column_stride: Dim = 1

    @classmethod
    def of(cls, load: Load, rows: Axis, columns: Axis) -> "Matrix":
        return cls(f"x{load.param}", *matrix_layout(load, rows, columns))

    def at(self, row: Dim, column: Dim) -> "Matrix":
        start = self.start + row * self.row_stride + column * self.column_stride
        return Matrix(self.pointer, start, self.row_stride, self.column_stride)

    @property
    def address(self) -> str:
        return offset(self.pointer, self.start)

    @property
    def rows(self) -> str:
        return f"({self.address}, {self.row_stride})"


def pack(function: Function, panel: Matrix, source: Matrix, depth: Dim, width: Dim, lanes: int) -> None:
    """Copies `depth` by `width` of `source`. `panel` needs room for both, rounded up to a multiple of `lanes`."""
    if source.row_stride == 1 and source.column_stride != 1:
        with function.loop("j", 0, width, lanes) as j, function.loop("d", 0, depth, lanes) as d:
            columns = f"({source.at(d, j).address}, {source.column_stride})"
            function.line(f"transpose({panel.at(d, j).rows}, {columns}, {width - j}, {depth - d}, {lanes})")
        return
    with function.loop("d", 0, depth) as d, function.loop("j", 0, width, lanes) as j:
        start, stride = source.at(d, j).address, source.column_stride
        read = f"load({start}" if stride == 1 else f"load_strided({start}, {stride}"
        function.line(f"store({panel.at(d, j).address}, {read}, {lanes}, {width - j}))")


def dot(function: Function, c: Matrix, a: Matrix, b: Matrix, rows: Dim, depth: Dim, tile: Tile, **options: str) -> None:
    function.line(f"a = ({a.address}, {a.row_stride}, {a.column_stride})")
    keywords = {"max_rows": tile.rows, "columns": tile.columns, "lanes": tile.lanes, **options}
    function.line(f"dot({c.rows}, a, {b.rows}, {rows}, {depth}, {', '.join(f'{k}={v}' for k, v in keywords.items())})")
