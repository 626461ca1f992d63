"""Converters for the ONNX ops that compute."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Call, Converter
from graphkiln.frontends.onnx.files import element_type
from graphkiln.frontends.ops.arrays import along, flip
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import FLOAT64, compute_type, kind
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.ops import Op

Reducer = Callable[[Tensor, list[int], bool], Tensor]


def _unary(function: Callable[[Tensor], Tensor]) -> Converter:
    return lambda call: function(call[0])


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda call: function(call[0], call[1])


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda call: functools.reduce(function, call.operands)


def _reduction(function: Reducer) -> Converter:
    def convert(call: Call) -> Tensor:
        x, axes = call[0], call.ints(1, "axes", ())
        if not axes and not call.attr("noop_with_empty_axes", 0):
            axes = list(range(x.ndim))
        return function(x, axes, bool(call.attr("keepdims", 1)))

    return convert


def _arg_reduction(function: Callable[[Tensor, int, bool], Tensor]) -> Converter:
    def convert(call: Call) -> Tensor:
        x, axis, keepdims = call[0], int(call.attr("axis", 0)), bool(call.attr("keepdims", 1))
        if call.attr("select_last_index", 0):
            return -function(flip(x, axis), axis, keepdims) + (x.shape[axis] - 1)
        return function(x, axis, keepdims)

    return convert


def _softmax(function: Callable[[Tensor, Sequence[int]], Tensor]) -> Converter:
    def convert(call: Call) -> Tensor:
        x = call[0]
        if call.opset >= 13:
            return function(x, [call.attr("axis", -1)])
        return function(x, range(resolve_axis(call.attr("axis", 1), x.ndim), x.ndim))

    return convert


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a._builder._compute(Op.TRUNC_DIV, a, b) if kind(a.dtype) in "iu" else a / b


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return (x if kind(x.dtype) in "fs" else x.astype(FLOAT64)).mean(axes, keepdims).astype(x.dtype)


def _l2(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    wide = x.astype(compute_type(x.dtype) if kind(x.dtype) in "fs" else FLOAT64)
    return ops.sqrt((wide * wide).sum(axes, keepdims)).astype(x.dtype)


def _pow(call: Call) -> Tensor:
    base, exponent = call[0], call[1]
    if kind(base.dtype) in "fs":
        return base ** exponent.astype(base.dtype)
    value = call.known.of(exponent)
    if value is not None and value.ndim == 0 and value.dtype.kind in "iu" and value >= 0:
        return base ** int(value)
    return (base.astype(FLOAT64) ** exponent.astype(FLOAT64)).astype(base.dtype)


def _mod(call: Call) -> Tensor:
    a, b = call[0], call[1]
    return call.builder._compute(Op.REM, a, b) if call.attr("fmod", 0) else a % b


def _clip(call: Call) -> Tensor:
    x = call[0]
    for position, name, limit in ((1, "min", ops.maximum), (2, "max", ops.minimum)):
        if (bound := call.attr(name, call.optional(position))) is not None:
            x = limit(x, bound)
    return x


def _is_inf(call: Call) -> Tensor:
    x = call[0]
    above, below = bool(call.attr("detect_positive", 1)), bool(call.attr("detect_negative", 1))
    return ((x == math.inf) & above) | ((x == -math.inf) & below)


def _gemm(call: Call) -> Tensor:
    if (call[0].ndim, call[1].ndim) != (2, 2):
        raise GraphkilnError(f"it takes matrices, not {call[0]} and {call[1]}")
    a, b = (call[i].transpose() if call.attr(name, 0) else call[i] for i, name in enumerate(("transA", "transB")))
    alpha, beta, c = call.attr("alpha", 1.0), call.attr("beta", 1.0), call.optional(2)
    y = a @ b if alpha == 1 else (a @ b) * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _layer_norm(call: Call) -> list[Tensor]:
    x, eps = call[0], call.attr("epsilon", 1e-5)
    axes = range(resolve_axis(call.attr("axis", -1), x.ndim), x.ndim)
    y = ops.layer_norm(x, call[1], call.optional(2), axes, eps)
    if len(call.proto.output) == 1:
        return [y]
    stashed = x.astype(element_type(call.attr("stash_type", 1)))
    mean = stashed.mean(axes, keepdims=True)
    return [y, mean, 1 / ops.sqrt(((stashed - mean) ** 2).mean(axes, keepdims=True) + eps)]


def _cumsum(call: Call) -> Tensor:
    (axis,) = call.ints(1)
    x = flip(call[0], axis) if call.attr("reverse", 0) else call[0]
    if call.attr("exclusive", 0):
        shape = [1 if a == resolve_axis(axis, x.ndim) else dim for a, dim in enumerate(x.shape)]
        x = along(ops.concat([call.builder.constant(0, x.dtype).broadcast_to(shape), x], axis), axis, slice(-1))
    return flip(x.cumsum(axis), axis) if call.attr("reverse", 0) else x.cumsum(axis)


CONVERTERS: dict[str, Converter] = {
    "Abs": _unary(abs),
    "Add": _binary(operator.add),
    "And": _binary(operator.and_),
    "ArgMax": _arg_reduction(ops.argmax),
    "ArgMin": _arg_reduction(ops.argmin),
    "Atan": _unary(ops.atan),
    "Cast": lambda call: call[0].astype(element_type(call.attr("to"))),
    "CastLike": lambda call: call[0].astype(call[1].dtype),
    "Ceil": _unary(ops.ceil),
    "Clip": _clip,
    "Cos": _unary(ops.cos),
    "CumSum": _cumsum,
    "Div": _binary(_divide),
    "Equal": _binary(operator.eq),
    "Erf": _unary(ops.erf),
    "Exp": _unary(ops.exp),
    "Floor": _unary(ops.floor),
    "Gelu": lambda call: ops.gelu(call[0], call.attr("approximate", "none") == "tanh"),
    "Gemm": _gemm,
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "IsInf": _is_inf,
    "IsNaN": _unary(ops.isnan),
    "LayerNormalization": _layer_norm,
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "Log": _unary(ops.log),
    "LogSoftmax": _softmax(ops.log_softmax),
    "MatMul": _binary(operator.matmul),
    "Max": _variadic(ops.maximum),
    "Min": _variadic(ops.minimum),
    "Mod": _mod,
    "Mul": _binary(operator.mul),
    "Neg": _unary(operator.neg),
    "Not": _unary(operator.invert),
    "Or": _binary(operator.or_),
    "Pow": _pow,
    "Reciprocal": _unary(lambda x: 1 / x),
    "ReduceL2": _reduction(_l2),
    "ReduceMax": _reduction(Tensor.max),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(Tensor.min),
    "ReduceProd": _reduction(Tensor.prod),
    "ReduceSum": _reduction(Tensor.sum),
    "Round": _unary(ops.rint),
    "Sign": _unary(ops.sign),
    "Sin": _unary(ops.sin),
    "Softmax": _softmax(ops.softmax),
    "Sqrt": _unary(ops.sqrt),
    "Sub": _binary(operator.sub),
    "Sum": _variadic(operator.add),
    "Where": lambda call: ops.where(call[0], call[1], call[2]),
    "Xor": _binary(operator.xor),
}
