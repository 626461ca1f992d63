"""The arithmetic that a product may use, and what each is expected to cost, in vector operations."""

import math

from graphkiln.backends.cpu.micro_kernels import FMA, Arithmetic, MicroKernel, fastest
from graphkiln.ir.dtypes import INT8, INT16, UINT8, DType
from graphkiln.ir.plan.target import Target

SLICE_BYTES = 32 << 10  # Of weights, which stay in the first-level cache while a block's rows pass by.
_BYTES_PER_OP = 2  # What a core reads from memory in the time of one vector operation.
_ROUNDED_BLOCK = {INT16: 192, INT8: 128}  # The most values under one scale. More would cost accuracy.
_FINISH = 7  # For one vector of sums, at the end of a block.
_ROUND_VECTOR, _ROUND_BLOCK = 6, 60


def choices(
    left: DType, right: DType, rounding: str, target: Target, least_bytes: int = 1
) -> list[tuple[MicroKernel, DType, bool]]:
    """Each is a micro-kernel, the type of the weights, and whether the operands are rounded."""
    narrowest = INT8 if least_bytes == 1 else INT16
    if (left, right) == (UINT8, INT8):
        return [(fastest(target, least_bytes), narrowest, False)]
    if not rounding:
        return [(FMA, right, False)]
    weights = narrowest if rounding == "int8" else INT16
    return [(FMA, right, False), (fastest(target, weights.itemsize), weights, True)]


def in_blocks(micro: MicroKernel, weights: DType, scaled: bool, depth: int, most: int, lanes: int) -> Arithmetic:
    """With blocks of even size. Those of integers are whole tiles of `round_rows`."""
    most, unit = min(most, _ROUNDED_BLOCK[weights]) if scaled else most, 1 if micro is FMA else 2 * lanes
    even = -(-depth // -(-depth // most))
    return Arithmetic(micro, weights, -(-even // unit) * unit, scaled)


def product_cost(how: Arithmetic, rows: int, depth: int, columns: int, lanes: int) -> float:
    """Arithmetic hides most of the time that the weights take to arrive, or the reverse."""
    each = depth / how.micro.rate + _FINISH * how.scaled * -(-depth // how.block)
    return math.hypot(rows * each * columns / lanes, depth * columns * how.weights.itemsize / _BYTES_PER_OP)


def rounding_cost(how: Arithmetic, rows: float, depth: int, lanes: int) -> float:
    return how.scaled * rows * (depth / lanes * _ROUND_VECTOR + -(-depth // how.block) * _ROUND_BLOCK)
