"""ONNX's integers of 4 and 2 bits. A graph has no such type: they are packed in constants, and bytes anywhere else."""

from dataclasses import dataclass

from onnx import TensorProto

from graphkiln.base.reading import Folder
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.onnx.files import element_type, read_packed, read_tensor
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import INT8, INT32, UINT8, DType, extremes

_CONVERSIONS = ("Cast", "CastLike", "QuantizeLinear")


@dataclass(frozen=True)
class ElementType:
    """One of ONNX's types, and the dtype that holds it."""

    dtype: DType
    bits: int = 0  # Only if it is narrower than its dtype.

    @staticmethod
    def named(code: int) -> "ElementType":
        return NARROW_TYPES.get(code) or ElementType(element_type(code))

    @staticmethod
    def of(x: Tensor) -> "ElementType":
        return x.element if isinstance(x, _Narrow) else ElementType(x.dtype)

    def saturate(self, x: Tensor) -> Tensor:
        """From `dtype`, to the nearest value that the type has."""
        if not self.bits:
            return x
        low, high = (int(limit) >> 8 - self.bits for limit in extremes(self.dtype))
        return _Narrow(ops.minimum(ops.maximum(x, low), high), self)

    def cast(self, x: Tensor) -> Tensor:
        """Drops the higher bits."""
        if not self.bits:
            return Tensor(x.builder, x.node).astype(self.dtype)
        return _Narrow(x.astype(INT32).astype(self.dtype) << 8 - self.bits >> 8 - self.bits, self)


NARROW_TYPES: dict[int, ElementType] = {
    TensorProto.INT4: ElementType(INT8, 4),
    TensorProto.UINT4: ElementType(UINT8, 4),
    TensorProto.INT2: ElementType(INT8, 2),
    TensorProto.UINT2: ElementType(UINT8, 2),
}


class _Narrow(Tensor):
    """Bytes that remember their narrower type, which sets the range that a quantize saturates to."""

    def __init__(self, x: Tensor, element: ElementType) -> None:
        super().__init__(x.builder, x.node)
        self.element = element


def keep_type(result: Tensor, op: str, operand: object) -> Tensor:
    """ONNX has no arithmetic on narrow types, so an op that does not convert its first operand only moves it."""
    if isinstance(operand, _Narrow) and op not in _CONVERSIONS and result.dtype == operand.dtype:
        return _Narrow(result, operand.element)
    return result


def unpacked(rows: Tensor, bits: int, dtype: DType = UINT8) -> Tensor:
    """The codes along the last axis of some bytes, the lowest bits first. No step grows its operands, so it folds."""
    shifts = range(8 - bits, -1, -bits)
    codes = ops.concat([(rows[..., None] << shift).astype(dtype) >> 8 - bits for shift in shifts], -1)
    return codes.reshape(*rows.shape[:-1], rows.shape[-1] * len(shifts))


def constant_of(builder: Builder, tensor: TensorProto, folder: Folder | None) -> Tensor:
    if (element := NARROW_TYPES.get(tensor.data_type)) is None:
        return builder.adopt(read_tensor(tensor, folder))
    codes = unpacked(builder.adopt(read_packed(tensor, element.bits, folder)), element.bits, element.dtype)
    return _Narrow(codes[: dims.product(tensor.dims)].reshape(tuple(tensor.dims)), element)
