"""Converters for the ONNX ops that compute."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.files import element_type
from graphkiln.frontends.onnx.narrow_types import ElementType
from graphkiln.frontends.onnx.options import choice, of_rank
from graphkiln.frontends.ops import elementary
from graphkiln.frontends.ops.arrays import along, cumulative, flip
from graphkiln.frontends.ops.basic import bitcast, like, positions, rounds_once
from graphkiln.frontends.ops.einsum import einsum
from graphkiln.frontends.ops.linalg import determinant
from graphkiln.frontends.ops.norms import layer_statistics, over, vector_norm
from graphkiln.frontends.slicing import resolve_axis, with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import BOOL, FLOAT64, compute_type, kind
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import Op, identity

Reducer = Callable[[Tensor, list[int], bool], Tensor]
_ELEMENTARY = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh", "Tan")


def _unary(function: Callable[[Tensor], Tensor]) -> Converter:
    return lambda call: function(call[0])


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda call: function(call[0], call[1])


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda call: functools.reduce(function, call.operands)


def _reduction(function: Reducer) -> Converter:
    def convert(call: OnnxNode) -> Tensor:
        x, axes = call[0], call.ints(1, "axes", ())
        if not axes and not call.attr("noop_with_empty_axes", 0):
            axes = list(range(x.ndim))
        return function(x, axes, bool(call.attr("keepdims", 1)))

    return convert


def _arg_reduction(function: Callable[[Tensor, int, bool], Tensor]) -> Converter:
    def convert(call: OnnxNode) -> Tensor:
        x, axis, keepdims = call[0], int(call.attr("axis", 0)), bool(call.attr("keepdims", 1))
        if call.attr("select_last_index", 0):
            return -function(flip(x, axis), axis, keepdims) + (x.shape[axis] - 1)
        return function(x, axis, keepdims)

    return convert


def _softmax(function: Callable[[Tensor, Sequence[int]], Tensor]) -> Converter:
    def convert(call: OnnxNode) -> Tensor:
        x = call[0]
        if call.opset >= 13:
            return function(x, [call.attr("axis", -1)])
        return function(x, range(resolve_axis(call.attr("axis", 1), x.ndim), x.ndim))

    return convert


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a.builder.compute(Op.TRUNC_DIV, a, b) if kind(a.dtype) in "iu" else a / b


def _in_floats(function: Reducer) -> Converter:
    """A reduction that rounds once, at the end."""

    def reduce(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        return like(x, function(x.astype(compute_type(x.dtype) if kind(x.dtype) in "fs" else FLOAT64), axes, keepdims))

    return _reduction(reduce)


def _norm(order: int) -> Reducer:
    return lambda x, axes, keepdims: vector_norm(x, order, over(axes, keepdims))


def _sum_of_squares(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    wide = x.astype(compute_type(x.dtype))
    return like(x, (wide * wide).sum(axes, keepdims))


def _mean(call: OnnxNode) -> Tensor:
    parts = [x.astype(compute_type(x.dtype)) for x in call.operands]
    return like(call[0], functools.reduce(operator.add, parts) / len(parts))


def _log_of_sum(powers: Tensor, axes: Sequence[int]) -> Tensor:
    """A 1 is kept out of the sum, which would round away the small terms that are then all of the result."""
    ones = like(powers, powers == 1).sum(axes, keepdims=True)
    rest = ops.where(powers == 1, 0, powers).sum(axes, keepdims=True)
    return ops.where(ones == 0, ops.log(rest), elementary.log1p(rest + (ones - 1)))


@rounds_once
def _log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - x.max(axes, keepdims=True)
    return shifted - _log_of_sum(ops.exp(shifted), axes)


def _log(x: Tensor) -> Tensor:
    """Makes a log-softmax that is written out as accurate as the op."""
    total = _unrounded(x.node)
    if total.op is Op.REDUCE and total.attrs["combine"] is Op.ADD and _unrounded(total.args[0]).op is Op.EXP:
        return like(x, _log_of_sum(Tensor(x.builder, total.args[0]), total.attrs["axes"]))
    return ops.log(x)


def _unrounded(node: Node) -> Node:
    """What lies behind the casts to and from a storage type."""
    while node.op is Op.CAST and {kind(node.dtype), kind(node.args[0].dtype)} == {"f", "s"}:
        node = node.args[0]
    return node


def _hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    first, last = resolve_axis(axes[0], x.ndim), resolve_axis(axes[-1], x.ndim)
    rows = x.reshape(*x.shape[:first], dims.product(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return like(x, ops.argmax(rows, first, keepdims=True) == positions(rows, first)).reshape(x.shape)


def _einsum(call: OnnxNode) -> Tensor:
    return like(call[0], einsum(call.attr("equation"), *(x.astype(compute_type(x.dtype)) for x in call.operands)))


def _shift(call: OnnxNode) -> Tensor:
    return call[0] << call[1] if choice(call, "direction", ("LEFT", "RIGHT")) == "LEFT" else call[0] >> call[1]


def _bit_cast(call: OnnxNode) -> Tensor:
    x, dtype = call[0], element_type(call.attr("to"))
    if dtype.itemsize != x.dtype.itemsize:
        raise GraphkilnError(f"{x.dtype} and {dtype} differ in width")
    return x.astype(dtype) if BOOL in (x.dtype, dtype) else bitcast(x, dtype)


def _pow(call: OnnxNode) -> Tensor:
    base, exponent = call[0], call[1]
    if kind(base.dtype) in "fs":
        return base ** exponent.astype(base.dtype)
    value = call.known.of(exponent)
    if value is not None and value.ndim == 0 and value.dtype.kind in "iu" and value >= 0:
        return base ** int(value)
    return (base.astype(FLOAT64) ** exponent.astype(FLOAT64)).astype(base.dtype)


def _mod(call: OnnxNode) -> Tensor:
    a, b = call[0], call[1]
    return call.builder.compute(Op.REM, a, b) if call.attr("fmod", 0) else a % b


def _clip(call: OnnxNode) -> Tensor:
    x = call[0]
    for position, name, limit in ((1, "min", ops.maximum), (2, "max", ops.minimum)):
        if (bound := call.attr(name, call.optional(position))) is not None:
            x = limit(x, bound)
    return x


def _is_inf(call: OnnxNode) -> Tensor:
    x = call[0]
    above, below = bool(call.attr("detect_positive", 1)), bool(call.attr("detect_negative", 1))
    return ((x == math.inf) & above) | ((x == -math.inf) & below)


def gemm(call: OnnxNode) -> Tensor:
    a, b = call[0] if call.opset >= 29 else of_rank(call, 0, 2), of_rank(call, 1, 2)
    a = a.swapaxes(-1, -2) if call.attr("transA", 0) and a.ndim > 1 else a
    b = b.transpose() if call.attr("transB", 0) else b
    alpha, beta, c = call.attr("alpha", 1.0), call.attr("beta", 1.0), call.optional(2)
    y = a @ b if alpha == 1 else (a @ b) * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _layer_norm(call: OnnxNode) -> list[Tensor]:
    x, eps = call[0], call.attr("epsilon", 1e-5)
    axes = range(resolve_axis(call.attr("axis", -1), x.ndim), x.ndim)
    y = ops.layer_norm(x, call[1], call.optional(2), axes, eps)
    if len(call.proto.output) == 1:
        return [y]
    stashed = x.astype(element_type(call.attr("stash_type", 1)))
    return [y, *layer_statistics(stashed, axes, eps)]


def _cumulative(combine: Op) -> Converter:
    def convert(call: OnnxNode) -> Tensor:
        (axis,) = (resolve_axis(axis, call[0].ndim) for axis in call.ints(1))
        backwards = [axis] if call.attr("reverse", 0) else []
        x = flip(call[0], backwards)
        if call.attr("exclusive", 0):
            start = like(x, identity(combine, compute_type(x.dtype))).broadcast_to(with_axis(x.shape, axis, 1))
            x = along(ops.concat([start, x], axis), axis, slice(-1))
        return flip(cumulative(x, combine, axis), backwards)

    return convert


CONVERTERS: dict[str, Converter] = {
    **{name: _unary(getattr(elementary, name.lower())) for name in _ELEMENTARY},
    "Abs": _unary(abs),
    "Add": _binary(operator.add),
    "And": _binary(operator.and_),
    "ArgMax": _arg_reduction(ops.argmax),
    "ArgMin": _arg_reduction(ops.argmin),
    "BitCast": _bit_cast,
    "BitShift": _shift,
    "BitwiseAnd": _binary(operator.and_),
    "BitwiseNot": _unary(operator.invert),
    "BitwiseOr": _binary(operator.or_),
    "BitwiseXor": _binary(operator.xor),
    "Cast": lambda call: ElementType.named(call.attr("to")).cast(call[0]),
    "CastLike": lambda call: ElementType.of(call[1]).cast(call[0]),
    "Ceil": _unary(ops.ceil),
    "Clip": _clip,
    "Cos": _unary(ops.cos),
    "CumProd": _cumulative(Op.MUL),
    "CumSum": _cumulative(Op.ADD),
    "Det": _unary(determinant),
    "Div": _binary(_divide),
    "Einsum": _einsum,
    "Equal": _binary(operator.eq),
    "Erf": _unary(ops.erf),
    "Exp": _unary(ops.exp),
    "Floor": _unary(ops.floor),
    "Gelu": lambda call: ops.gelu(call[0], call.attr("approximate", "none") == "tanh"),
    "Gemm": gemm,
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "Hardmax": _softmax(_hardmax),
    "IsInf": _is_inf,
    "IsNaN": _unary(ops.isnan),
    "LayerNormalization": _layer_norm,
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "Log": _unary(_log),
    "LogSoftmax": _softmax(_log_softmax),
    "MatMul": _binary(operator.matmul),
    "Max": _variadic(ops.maximum),
    "Mean": _mean,
    "Min": _variadic(ops.minimum),
    "Mod": _mod,
    "Mul": _binary(operator.mul),
    "Neg": _unary(operator.neg),
    "Not": _unary(operator.invert),
    "Or": _binary(operator.or_),
    "Pow": _pow,
    "Reciprocal": _unary(lambda x: 1 / x),
    "ReduceL1": _reduction(_norm(1)),
    "ReduceL2": _in_floats(_norm(2)),
    "ReduceLogSum": _in_floats(lambda x, axes, keepdims: ops.log(x.sum(axes, keepdims))),
    "ReduceLogSumExp": _in_floats(elementary.logsumexp),
    "ReduceMax": _reduction(Tensor.max),
    "ReduceMean": _in_floats(Tensor.mean),
    "ReduceMin": _reduction(Tensor.min),
    "ReduceProd": _reduction(Tensor.prod),
    "ReduceSum": _reduction(Tensor.sum),
    "ReduceSumSquare": _reduction(_sum_of_squares),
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
