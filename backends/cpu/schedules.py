"""The heuristics that choose a schedule for each kind of kernel."""

from graphkiln.ir import dims
from graphkiln.ir.backend import AttentionSchedule, LoopSchedule, MatmulSchedule, Schedule, Tile
from graphkiln.ir.dims import stride
from graphkiln.ir.dtypes import FLOAT32, DType
from graphkiln.ir.expr import is_costly, walk
from graphkiln.ir.kernel import Attention, Kernel, Loops, MapReduce, Matmul, strided_accesses
from graphkiln.ir.target import Target

_GRAIN = 4096  # Elements. Claiming a task then costs a few percent of even the lightest kernel.
_PANEL_BYTES = 320 << 10  # A block of weights, and the next one being prefetched, stay in the second-level cache.


def choose(kernel: Kernel, target: Target) -> Schedule:
    match kernel:
        case Matmul():
            return _matmul(kernel, target)
        case Attention():
            return AttentionSchedule(_tile(target, kernel.v.dtype, vectors=2), block_queries=128, block_keys=256)
    return _loops(kernel, target)


def _tile(target: Target, dtype: DType, vectors: int) -> Tile:
    """As many rows as leave registers for one row of `b` and a broadcast of `a`. Past 8, addressing them costs more."""
    lanes = target.lanes(dtype)
    return Tile(min((target.registers - vectors - 1) // vectors, 8), vectors * lanes, lanes)


def _matmul(kernel: Matmul, target: Target) -> MatmulSchedule:
    dtype, width = kernel.a.dtype, kernel.n.extent
    tiles = [_tile(target, dtype, vectors) for vectors in ((3, 2, 1) if target.registers >= 32 else (2, 1))]
    tile = tiles[0]
    if isinstance(width, int):  # The widest tile that pads the columns by little more than the best does.
        padded = [-(-width // tile.columns) * tile.columns for tile in tiles]
        tile = next(tile for tile, total in zip(tiles, padded, strict=True) if total <= 1.1 * min(padded))
    packed = kernel.params[kernel.b.param].packable
    depth = _PANEL_BYTES // (tile.columns * dtype.itemsize) // 64 * 64 if packed else 256
    return MatmulSchedule(tile, block_rows=tile.rows * (16 if packed else 32), block_depth=depth)


def _loops(kernel: Loops, target: Target) -> LoopSchedule:
    exprs = walk(kernel.value)
    if isinstance(kernel, MapReduce):
        candidates = [*kernel.row[-1:], *kernel.axes[-1:]]
    else:  # The row is taken in order.
        candidates = [axis for axis in kernel.axes[-1:] if stride(kernel.offset, axis) == 1]
    if not candidates:
        return LoopSchedule(None, 1, _GRAIN)

    vector = min(candidates, key=lambda axis: strided_accesses(kernel, axis))
    varying = [expr for expr in exprs if vector in expr.axes]
    lanes = min(target.lanes(dtype) for dtype in (FLOAT32, *(expr.dtype for expr in varying)))
    if not strided_accesses(kernel, vector):  # Independent vectors hide latency, as long as they fit in the registers.
        lanes *= 4 if isinstance(kernel, MapReduce) and kernel.row and not any(map(is_costly, varying)) else 2
    while lanes > 1 and dims.at_most(vector.extent, lanes // 2):
        lanes //= 2
    return LoopSchedule(vector, lanes, _GRAIN)
