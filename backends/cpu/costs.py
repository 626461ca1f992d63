"""The arithmetic that a product may use, and what each is expected to cost, in vector operations."""

import math
from dataclasses import replace

from graphkiln.backends.cpu.micro_kernels import FMA, Arithmetic, fastest
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, UINT8, DType
from graphkiln.ir.kernel import Param
from graphkiln.ir.plan.target import Target

SLICE_BYTES = 32 << 10  # Of weights, which stay in the first-level cache while a block's rows pass by.
_BYTES_PER_OP = 2  # What a core reads from memory in the time of one vector operation.
_ROUNDED_BLOCK = {INT16: 192, INT8: 128}  # The most values under one scale. More would cost accuracy.
_UNLIMITED = 1 << 30
_FINISH = 7  # For one vector of sums, at the end of a block.
_ROUND_VECTOR, _ROUND_BLOCK = 6, 60


def choices(left: DType, right: Param, rounding: str, target: Target, least_bytes: int = 1) -> list[Arithmetic]:
    """`least_bytes` is the narrowest that operands may be. The blocks are as long as accuracy allows."""
    narrowest, plain = INT8 if least_bytes == 1 else INT16, Arithmetic(FMA, right.dtype, _UNLIMITED)
    if (left, right.dtype) == (UINT8, INT8):
        micro = fastest(target, least_bytes, may_saturate=right.short_sums > 1)
        return [Arithmetic(micro, narrowest, _UNLIMITED, run=right.short_sums // 2 if micro.saturates else 1)]
    if not rounding:
        return [plain]
    weights = narrowest if rounding.startswith("int8") else INT16
    block = 32 if rounding.endswith("/32") and weights == INT8 else _ROUNDED_BLOCK[weights]
    return [plain, Arithmetic(fastest(target, weights.itemsize), weights, block, scaled=True)]


def in_even_blocks(how: Arithmetic, depth: int, most: int, lanes: int) -> Arithmetic:
    """`most` is as deep as a slice of the weights may be before they are rounded. Integers come in pairs of vectors."""
    most *= FLOAT32.itemsize // how.weights.itemsize if how.scaled else 1
    even, unit = -(-depth // -(-depth // min(most, how.block))), 2 * lanes if how.on_integers else 1
    return replace(how, block=-(-even // unit) * unit)


def product_cost(how: Arithmetic, rows: int, depth: int, columns: int, lanes: int) -> float:
    """Arithmetic hides most of the time that the weights take to arrive, or the reverse."""
    finishes = -(-depth // how.block) if how.scaled else 0
    each = depth / how.rate + _FINISH * finishes
    return math.hypot(rows * each * columns / lanes, depth * columns * how.weights.itemsize / _BYTES_PER_OP)


def rounding_cost(how: Arithmetic, rows: float, depth: int, lanes: int) -> float:
    return rows * (depth / lanes * _ROUND_VECTOR + -(-depth // how.block) * _ROUND_BLOCK) if how.scaled else 0
