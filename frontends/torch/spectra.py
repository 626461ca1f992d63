"""Converters for the ATen ops on complex tensors, which are pairs of real ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays, elementary
from graphkiln.frontends.ops.basic import like, positions
from graphkiln.frontends.ops.einsum import einsum
from graphkiln.frontends.ops.elementary import hypot
from graphkiln.frontends.ops.fourier import conjugate, dft
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch import creation, indexing, movement, pointwise, reductions
from graphkiln.frontends.torch.call import AtenNode, Converter, Number, table
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim

_SUMS = "sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum"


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

    def times(self, other: Complex) -> Complex:
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)


def _complex(call: AtenNode, x: Complex | Number | complex) -> Complex:
    if isinstance(x, Tensor):
        return Complex(call.operand(x), call.operand(0).broadcast_to(x.shape))
    return Complex(call.operand(x.real), call.operand(x.imag))


def _by_parts(convert: Converter, *values: int) -> Converter:
    """For an op that is linear in its arguments at the positions `values`, which by default are all its tensors."""

    def part(call: AtenNode, name: str, x: Any) -> Any:
        if isinstance(x, list):
            return [part(call, name, item) for item in x]
        return getattr(_complex(call, x), name) if values or isinstance(x, Complex | Tensor) else x

    def both(call: AtenNode, *args: Any) -> Any:
        chosen = {position % len(args) for position in values} or range(len(args))
        real, imag = (
            convert(call, *(part(call, name, x) if at in chosen else x for at, x in enumerate(args)))
            for name in ("real", "imag")
        )
        if not call.example.is_complex():  # A cast drops the imaginary part, unless it is to bool.
            return (real != 0) | (imag != 0) if call.dtype == bool else real
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)

    return both


def _filled(value: int) -> Converter:
    return lambda call, *_: Complex(call.full(value), call.full(0))


def _add(sign: int) -> Converter:
    def convert(call: AtenNode, x: Any, y: Any, alpha: Any) -> Complex:
        a, b = _complex(call, x), _multiply(call, y, alpha * sign)
        return Complex(*(part.broadcast_to(call.shape) for part in (a.real + b.real, a.imag + b.imag)))

    return convert


def _multiply(call: AtenNode, a: Any, b: Any) -> Complex:
    if isinstance(b, Complex | complex):
        return _complex(call, a).times(_complex(call, b))
    return _complex(call, a).map(lambda part: part * call.operand(b))


def _divide(call: AtenNode, a: Any, b: Any) -> Complex:
    """Dividing by the size twice keeps its square from overflowing."""
    if not isinstance(b, Complex | complex):
        return _complex(call, a).map(lambda part: part / call.operand(b))
    divisor = _complex(call, b)
    size = hypot(divisor.real, divisor.imag)
    return _complex(call, a).times(Complex(divisor.real / size, -divisor.imag / size)).map(lambda part: part / size)


def _product(multiply: Callable[..., Tensor], factors: Sequence[Complex], *chosen: Tensor) -> Complex:
    """Expands a function that is linear in each factor over their parts. `chosen` are the parts of those before."""
    first, *rest = factors
    if not rest:
        return first.map(lambda part: multiply(*chosen, part))
    a, b = (_product(multiply, rest, *chosen, part) for part in (first.real, first.imag))
    return Complex(a.real - b.imag, a.imag + b.real)


def _einsum(call: AtenNode, equation: str, operands: Sequence[Any], path: object) -> Complex:
    return _product(partial(einsum, equation), [_complex(call, x) for x in operands])


def _exp(call: AtenNode, x: Complex) -> Complex:
    return Complex(ops.cos(x.imag), ops.sin(x.imag)).map(lambda part: part * ops.exp(x.real))


def _transform(x: Complex | Tensor, axis: int, forward: bool = True) -> Complex:
    """Neither direction divides by the length."""
    z = (x.pairs() if isinstance(x, Complex) else x[..., None]).swapaxes(axis, -2)
    return Complex.of_pairs((dft(z) if forward else conjugate(dft(conjugate(z)))).swapaxes(axis, -2))


def _normalised(x: Tensor, sizes: Sequence[Dim], mode: int) -> Tensor:
    """By nothing, by the root of the number of samples, or by that number."""
    count = like(x, dims.product(sizes))
    return x / (count if mode == 2 else ops.sqrt(count)) if mode else x


def _complex_fft(call: AtenNode, x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    for axis in axes:
        x = _transform(x, axis, forward)
    return x.map(lambda part: _normalised(part, [part.shape[axis] for axis in axes], mode))


def _real_fft(call: AtenNode, x: Tensor, axes: Sequence[int], mode: int, onesided: bool) -> Complex:
    *others, last = axes
    spectrum = _transform(_normalised(x, [x.shape[last]], mode), last)
    kept = spectrum.map(lambda part: arrays.narrow(part, last, 0, call.shape[last]))
    return _complex_fft(call, kept, others, mode, True)


def _inverse_real_fft(call: AtenNode, x: Complex, axes: Sequence[int], mode: int, size: Dim) -> Tensor:
    """The upper half of the spectrum is the conjugate of the lower, mirrored."""
    (*others, last), bins = axes, call.builder.arange(size)
    x = _complex_fft(call, x, others, mode, False)
    x = x.map(lambda part: ops.take(part, ops.minimum(bins, -bins + size), axis=last))
    whole = Complex(x.real, ops.where(positions(x.imag, last) * 2 > size, -x.imag, x.imag))
    return _normalised(_transform(whole, last, False).real, [size], mode)


CONVERTERS = table(
    {
        **{name: _by_parts(movement.CONVERTERS[name]) for name in movement.BY_PARTS},
        **{name: _by_parts(reductions.CONVERTERS[name], 0) for name in _SUMS},
        **{name: _by_parts(indexing.CONVERTERS[name], 0) for name in ("index.Tensor", "index_select", "gather")},
        "index_put": _by_parts(indexing.CONVERTERS["index_put"], 0, 2),
        "constant_pad_nd": _by_parts(movement.CONVERTERS["constant_pad_nd"], 0, 2),
        "where.self": _by_parts(pointwise.CONVERTERS["where.self"], 1, 2),
        "full full_like new_full scalar_tensor": _by_parts(creation.CONVERTERS["full"], -1),
        "empty.memory_format empty_like new_empty zeros zeros_like new_zeros": _filled(0),
        "ones ones_like new_ones": _filled(1),
        "matmul mm bmm": lambda call, a, b: _product(operator.matmul, [a, b]),
        "einsum": _einsum,
        "div.Tensor div.Scalar": _divide,
        "reciprocal": lambda call, x: _divide(call, 1, x),
        "view_as_complex": lambda call, x: Complex.of_pairs(x),
        "view_as_real": lambda call, x: x.pairs(),
        "complex": lambda call, real, imag: Complex(real, imag).map(call.full),
        "polar": lambda call, size, angle: Complex(size * ops.cos(angle), size * ops.sin(angle)),
        "_conj _conj_physical": lambda call, x: Complex(x.real, -x.imag),
        "neg _neg_view": lambda call, x: x.map(operator.neg),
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
