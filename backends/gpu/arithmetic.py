"""The ways in which tensor cores multiply: what each makes of its operands, in a kernel and when weights are packed."""

from dataclasses import dataclass

import numpy as np

from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType, as_dtype
from graphkiln.ir.kernel import Attention, Conv, Matmul

# Sums of bytes saturate on tensor cores, where the interpreter's wrap. Up to this depth they cannot reach the limit.
MAX_BYTE_DEPTH = (2**31 - 1) // 128**2


@dataclass(frozen=True)
class Arithmetic:
    operand: str  # Makes the block `{}` an operand. Packed weights are operands already.
    option: str  # Of tl.dot.
    type_name: str = "float32"  # Of the operands.
    sums: DType = FLOAT32

    @property
    def dtype(self) -> DType:
        return as_dtype(self.type_name)

    def dot(self, a: str, b: str, total: str) -> str:
        return f"tl.dot({', '.join(filter(None, (a, b, total, self.option)))})"

    def pack(self, columns: Array, shape: tuple[int, ...], depth_axes: int) -> Array:
        """Pads weights with zeros to `shape`, whose last `depth_axes` are summed over."""
        packed = np.zeros(shape, self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            packed[tuple(map(slice, columns.shape))] = _to_tf32(columns) if self is TF32 else columns
        if self is not BYTES:
            return packed
        corrections = 128 * packed.sum(tuple(range(-depth_axes, 0)), INT32)
        return np.concatenate([packed.ravel(), corrections.ravel().view(INT8)])


TF32 = Arithmetic("to_tf32({})", 'input_precision="tf32"')  # Left to the tensor cores, operands would be truncated.
BFLOAT16 = Arithmetic("to_bfloat16({}).to(tl.bfloat16, bitcast=True)", "", "bfloat16")
_HALVES = {"float16": Arithmetic("{}.to(tl.float16)", "", "float16"), "bfloat16": BFLOAT16}
_BY_PRECISION = {
    "float32": Arithmetic("{}", 'input_precision="tf32x3"'),  # Three products of the operands' high and low parts.
    "tf32": TF32,
    "float16": _HALVES["float16"],
}

# Triton multiplies only signed bytes, so 128 is taken off the activations. What that takes off each column's sums is
# packed after the weights, as int32.
BYTES = Arithmetic("less_128({})", "out_dtype=tl.int32", "int8", INT32)


def multiplies_bytes(kernel: Matmul | Conv) -> bool:
    return (kernel.a if isinstance(kernel, Matmul) else kernel.source).dtype == UINT8


def multiplies_halves(kernel: Matmul | Conv) -> bool:
    return kernel.rounding in _HALVES


def arithmetic_of(kernel: Matmul | Conv | Attention, precision: str) -> Arithmetic:
    if not isinstance(kernel, Attention) and multiplies_bytes(kernel):
        return BYTES
    return _HALVES.get(kernel.rounding, TF32) if kernel.rounding else _BY_PRECISION[precision]


def _to_tf32(x: Array) -> Array:
    """As `library.to_tf32` does."""
    leading = (x.view(INT32) & -(1 << 23)).view(FLOAT32)
    rounded: Array = ((leading * 2**-11 + x).view(INT32) & -(1 << 13)).view(FLOAT32)
    return rounded
