"""Converters for ONNX's random ops."""

from collections.abc import Callable

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Call, Converter
from graphkiln.frontends.onnx.files import element_type
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import FLOAT32, DType, compute_type


def _dtype(call: Call, default: DType) -> DType:
    return default if (code := call.attr("dtype", None)) is None else element_type(code)


def _random(draw: Callable[..., Tensor], first: str, second: str, like: bool) -> Converter:
    def convert(call: Call) -> Tensor:
        dtype, shape = (call[0].dtype, call[0].shape) if like else (FLOAT32, call.attr("shape"))
        blank = call.builder.constant(0, _dtype(call, dtype)).broadcast_to(shape)
        return draw(blank, call.attr(first, 0), call.attr(second, 1), seed=call.attr("seed", None))

    return convert


def _bernoulli(call: Call) -> Tensor:
    chance = call[0].astype(compute_type(call[0].dtype))
    return (ops.random_uniform(chance, seed=call.attr("seed", None)) < chance).astype(_dtype(call, call[0].dtype))


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "RandomNormal": _random(ops.random_normal, "mean", "scale", like=False),
    "RandomNormalLike": _random(ops.random_normal, "mean", "scale", like=True),
    "RandomUniform": _random(ops.random_uniform, "low", "high", like=False),
    "RandomUniformLike": _random(ops.random_uniform, "low", "high", like=True),
}
