"""The loop that takes one row of an anchor's sums through its epilogue, to the output."""

from graphkiln.backends.cpu.emit.lanes import Lanes
from graphkiln.backends.cpu.emit.panels import Matrix
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.kernel import Conv, Matmul

_LIGHT = 16  # An epilogue of up to this many expressions leaves registers for more vectors.


def finish_row(
    values: Values, kernel: Matmul | Conv, sums: Matrix, span: tuple[Dim, Dim], lanes: int, product: str = "{}"
) -> None:
    """`sums` has the columns of the `span`, and a task's width as its stride. `product` makes the result of them."""
    (start, stop), columns = span, dims.fixed(sums.row_stride)
    lanes = _lanes(kernel, columns, lanes, looks_up=bool(values.tables))
    aligned = columns % lanes == 0
    values.hoist([kernel.value], [kernel.n])
    with values.loop(kernel.n, start, stop, lanes, over=[kernel.value], aligned=aligned):
        assert values.lanes
        place, count = sums.at(0, dims.of(kernel.n) - start).address, "" if aligned else values.lanes.count
        values.define_product(kernel.value, product.format(f"load({place}, {lanes}{count})"))
        values.store()


def _lanes(kernel: Matmul | Conv, columns: int, lanes: int, looks_up: bool) -> int:
    """A few vectors, unless a load would then be no run."""
    exprs, axis = walk(kernel.value), kernel.n
    light = len(exprs) <= _LIGHT and all(expr.dtype == FLOAT32 for expr in exprs)
    quantized = any(expr.dtype in (UINT8, INT8, INT32) for expr in exprs)  # Four vectors of codes pack into one.
    multiples = [n * lanes for n in ((4, 3, 2) if light else (4, 2) if quantized else (2,))]
    if looks_up:  # That takes as long for one vector as for four, so a last tile may be short.
        wider = [width for width in multiples if not dims.at_most(dims.minimum(axis.extent, columns), width // 2)]
    else:
        wider = [width for width in multiples if axis.extent % width == 0 and columns % width == 0]
    offsets = [expr.offset for expr in exprs if isinstance(expr, Load)]

    def has_runs(width: int) -> bool:
        return all(map(Lanes(axis, width, None, aligned=columns % width == 0).spacing, offsets))

    return next(filter(has_runs, (*wider, lanes, max(lanes // 2, min(lanes, 8)))), lanes)
