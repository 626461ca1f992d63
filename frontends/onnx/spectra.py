"""Converters for ONNX's Fourier transforms and its mel filters."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import dtype_attr
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.ops.elementary import expm1, log1p
from graphkiln.frontends.ops.fourier import conjugate, dft, inverse_dft, times_i
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, compute_type

_MEL_BREAK = 700  # In hertz. The mel scale is the logarithm of 1 + frequency / this.


def _stft(call: OnnxNode) -> Tensor:
    x, (hop,), window, onesided = call[0], call.dims(1), call.optional(2), bool(call.attr("onesided", 1))
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim != 3 or x.shape[2] not in (1, 2) or (x.shape[2] == 2 and onesided):
        raise GraphkilnError(f"the signal must be [batch, samples, 1], or [batch, samples, 2] if two-sided, not {x}")
    size: Dim = (x.shape[1] if window is None else window.shape[0]) if call.optional(3) is None else call.dims(3)[0]
    y = ops.stft(x[..., 0], size, hop, window, onesided=onesided)
    return y if x.shape[2] == 1 else y + times_i(ops.stft(x[..., 1], size, hop, window, onesided=False))


def _dft(call: OnnxNode) -> Tensor:
    x, inverse, onesided = call[0], call.attr("inverse", 0), call.attr("onesided", 0)
    (axis,) = call.ints(2, default=[call.attr("axis", 1 if call.opset < 20 else -2)])
    if (axis := resolve_axis(axis, x.ndim)) == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise GraphkilnError(f"the last axis holds 1 or 2 parts and is not transformed, unlike axis {axis} of {x}")
    z = x.astype(compute_type(x.dtype)).swapaxes(axis, -2)
    (n,) = call.dims(1, default=[2 * (z.shape[-2] - 1) if inverse and onesided else z.shape[-2]])

    def fitted(length: Dim) -> Tensor:
        return ops.pad(z, [(0, length - z.shape[-2]), 0])

    if inverse and onesided:
        at = call.builder.arange(n)
        half = ops.take(fitted(n // 2 + 1), ops.minimum(at, -at + n), axis=-2)
        y = inverse_dft(ops.where(at[:, None] > n // 2, conjugate(half), half))[..., :1]
    else:
        y = (inverse_dft if inverse else dft)(fitted(n))[..., : n // 2 + 1 if onesided else None, :]
    return like(x, y.swapaxes(axis, -2))


def _mel_weight_matrix(call: OnnxNode) -> Tensor:
    """Triangles whose corners are whole bins, as the standard has them."""
    (bands,), (size,) = call.dims(0), call.dims(1)
    rate, *limits = (call[position].reshape(()).astype(FLOAT64) for position in (2, 3, 4))
    low, high = (log1p(hertz / _MEL_BREAK) for hertz in limits)
    mels = like(low, call.builder.arange(bands + 2)) * ((high - low) / (bands + 2)) + low
    corners = ops.floor(expm1(mels) * _MEL_BREAK * (size + 1) / rate)
    left, peak, right = (corners[start : start + bands] for start in range(3))
    at = like(low, call.builder.arange(size // 2 + 1))[:, None]
    slopes = ops.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return ops.where(at == peak, 1, ops.relu(slopes)).astype(dtype_attr(call, "output_datatype", FLOAT32))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "MelWeightMatrix": _mel_weight_matrix, "STFT": _stft}
