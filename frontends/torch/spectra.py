"""Converters for the ATen ops on complex tensors, which are pairs of real ones. A Fourier transform is a product."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays, elementary
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.ops.windows import _fourier_basis
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch import movement
from graphkiln.frontends.torch.call import Call, Converter, Number, table
from graphkiln.frontends.torch.pointwise import hypot
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim


@dataclass(frozen=True, eq=False)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of_pairs(x: Tensor) -> Complex:
        return Complex(x[..., 0], x[..., 1])

    def pairs(self) -> Tensor:
        return ops.concat([self.real[..., None], self.imag[..., None]], -1)

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def times(self, other: Complex, product: Callable[[Tensor, Tensor], Tensor] = operator.mul) -> Complex:
        return Complex(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )


def _complex(call: Call, x: Complex | Number | complex) -> Complex:
    if isinstance(x, Tensor):
        return Complex(call.operand(x), call.operand(0).broadcast_to(x.shape))
    return Complex(call.operand(x.real), call.operand(x.imag))


def _by_parts(convert: Converter) -> Converter:
    def part(call: Call, name: str, x: Any) -> Any:
        if isinstance(x, list):
            return [part(call, name, item) for item in x]
        return getattr(_complex(call, x), name) if isinstance(x, Complex | Tensor) else x

    def both(call: Call, *args: Any) -> Any:
        real, imag = (convert(call, *part(call, name, list(args))) for name in ("real", "imag"))
        if not call.example.is_complex():  # A cast drops the imaginary part, unless it is to bool.
            return (real != 0) | (imag != 0) if call.dtype == bool else real
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)

    return both


def _add(sign: int) -> Converter:
    def convert(call: Call, x: Any, y: Any, alpha: Any) -> Complex:
        a, b = _complex(call, x), _multiply(call, y, alpha * sign)
        return Complex(*(part.broadcast_to(call.shape) for part in (a.real + b.real, a.imag + b.imag)))

    return convert


def _multiply(call: Call, a: Any, b: Any) -> Complex:
    if isinstance(b, Complex | complex):
        return _complex(call, a).times(_complex(call, b))
    return _complex(call, a).map(lambda part: part * call.operand(b))


def _exp(call: Call, x: Complex) -> Complex:
    return Complex(ops.cos(x.imag), ops.sin(x.imag)).map(lambda part: part * ops.exp(x.real))


def _basis(x: Tensor, size: Dim, bins: Dim, forward: bool) -> Complex:
    roots = Complex.of_pairs(_fourier_basis(x, size, bins))
    return roots if forward else Complex(roots.real, -roots.imag)


def _along(axis: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, matrix: (x.swapaxes(axis, -1) @ matrix).swapaxes(axis, -1)


def _normalised(x: Tensor, sizes: Sequence[Dim], mode: int) -> Tensor:
    """By nothing, by the root of the number of samples, or by that number."""
    count = like(x, dims.product(sizes))
    return x / (count if mode == 2 else ops.sqrt(count)) if mode else x


def _transform(x: Complex, axes: Sequence[int], forward: bool) -> Complex:
    for axis in axes:
        x = x.times(_basis(x.real, x.real.shape[axis], x.real.shape[axis], forward), _along(axis))
    return x


def _complex_fft(call: Call, x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    return _transform(x, axes, forward).map(lambda part: _normalised(part, [call.shape[a] for a in axes], mode))


def _real_fft(call: Call, x: Tensor, axes: Sequence[int], mode: int, onesided: bool) -> Complex:
    *others, last = axes
    spectrum = _basis(x, x.shape[last], call.shape[last], True).map(lambda part: _along(last)(x, part))
    return _transform(spectrum, others, True).map(lambda part: _normalised(part, [x.shape[a] for a in axes], mode))


def _inverse_real_fft(call: Call, x: Complex, axes: Sequence[int], mode: int, size: Dim) -> Tensor:
    """Each bin but the first and the middle one also stands for its mirror image."""
    (*others, last), bins = axes, call.builder.arange(size // 2 + 1)[:, None]
    x = _transform(x, others, False).map(lambda part: arrays.narrow(part, last, 0, bins.shape[0]))
    weights = call.operand(ops.where((bins == 0) | (bins * 2 == size), 1, 2))
    basis = _basis(x.real, size, bins.shape[0], False).map(lambda part: part.transpose() * weights)
    return _normalised(x.times(basis, _along(last)).real, [call.shape[a] for a in axes], mode)


CONVERTERS = table(
    {
        **{name: _by_parts(movement.CONVERTERS[name]) for name in movement.BY_PARTS},
        "view_as_complex": lambda call, x: Complex.of_pairs(x),
        "view_as_real": lambda call, x: x.pairs(),
        "complex": lambda call, real, imag: Complex(real, imag).map(call.full),
        "polar": lambda call, size, angle: Complex(size * ops.cos(angle), size * ops.sin(angle)),
        "_conj _conj_physical": lambda call, x: Complex(x.real, -x.imag),
        "neg": lambda call, x: x.map(operator.neg),
        "abs": lambda call, x: hypot(x.real, x.imag),
        "angle": lambda call, x: elementary.atan2(x.imag, x.real),
        "exp": _exp,
        "add.Tensor add.Scalar": _add(1),
        "sub.Tensor sub.Scalar": _add(-1),
        "mul.Tensor mul.Scalar": _multiply,
        "_fft_c2c": _complex_fft,
        "_fft_r2c": _real_fft,
        "_fft_c2r": _inverse_real_fft,
    }
)
