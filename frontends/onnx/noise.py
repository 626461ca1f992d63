"""Converters for ONNX's random ops."""

from collections.abc import Callable

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import dtype_attr, of_rank
from graphkiln.frontends.ops.arrays import full_like
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT32, INT64, compute_type


def _random(draw: Callable[..., Tensor], first: str, second: str, copies: bool) -> Converter:
    def convert(call: OnnxNode) -> Tensor:
        dtype, shape = (call[0].dtype, call[0].shape) if copies else (FLOAT32, call.attr("shape"))
        blank = call.builder.constant(0, dtype_attr(call, "dtype", dtype)).broadcast_to(shape)
        return draw(blank, call.attr(first, 0), call.attr(second, 1), seed=call.attr("seed", None))

    return convert


def _bernoulli(call: OnnxNode) -> Tensor:
    chance = call[0].astype(compute_type(call[0].dtype))
    return (ops.random_uniform(chance, seed=call.attr("seed", None)) < chance).astype(
        dtype_attr(call, "dtype", call[0].dtype)
    )


def _dropout(call: OnnxNode) -> list[Tensor]:
    x, training = call[0], call.optional(2)
    if training is None or ((known := call.known.of(training)) is not None and not known.any()):
        return [x, call.builder.constant(1, x.dtype if call.opset < 10 else BOOL).broadcast_to(x.shape)]
    wide = x.astype(compute_type(x.dtype))
    ratio = ops.where(training.reshape(()), like(wide, 0.5 if call.optional(1) is None else call[1].reshape(())), 0)
    kept = ops.random_uniform(wide, seed=call.attr("seed", None)) >= ratio
    return [like(x, wide * like(wide, kept) / (1 - ratio)), kept]


def _multinomial(call: OnnxNode) -> Tensor:
    logits = of_rank(call, 0, 2).astype(compute_type(call[0].dtype))
    totals = ops.softmax(logits).cumsum(1)[:, None]
    blank = full_like(logits, 0, [logits.shape[0], call.attr("sample_size", 1), 1])
    draws = ops.random_uniform(blank, seed=call.attr("seed", None)) * totals[..., -1:]
    return (totals[..., :-1] <= draws).astype(INT64).sum(-1).astype(dtype_attr(call, "dtype", INT32))


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": _random(ops.random_normal, "mean", "scale", copies=False),
    "RandomNormalLike": _random(ops.random_normal, "mean", "scale", copies=True),
    "RandomUniform": _random(ops.random_uniform, "low", "high", copies=False),
    "RandomUniformLike": _random(ops.random_uniform, "low", "high", copies=True),
}
