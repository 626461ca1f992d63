"""Converters for the ATen ops that make tensors from nothing, and for its assertions, which make nothing."""

import math
import operator
from functools import reduce

from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter, Number, table
from graphkiln.frontends.torch.scalars import require
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT64, INT64, DType, compute_type, kind


def _filled(value: int) -> Converter:
    return lambda call, *_: call.full(value)


def _arange(call: AtenNode, start: Number, stop: Number, step: Number = 1) -> Tensor:
    """PyTorch computes in the widest type of the result's kind."""
    wide = FLOAT64 if kind(call.dtype) in "fs" else INT64
    return call.builder.arange(call.shape[0]).astype(wide) * call.cast(step, wide) + call.cast(start, wide)


def _blank(call: AtenNode, dtype: DType | None = None) -> Tensor:
    return call.cast(0, compute_type(call.dtype) if dtype is None else dtype).broadcast_to(call.shape)


def _uniform(call: AtenNode, low: float = 0, high: float = 1) -> Tensor:
    """Rounding to a storage type must not reach `high`."""
    drawn = call.cast(ops.random_uniform(_blank(call), low, high))
    return ops.where(drawn == high, low, drawn) if kind(call.dtype) == "s" else drawn


def _normal(call: AtenNode, mean: Number = 0, deviation: Number = 1) -> Tensor:
    return ops.random_normal(_blank(call), call.operand(mean), call.operand(deviation))


def _integers(call: AtenNode, low: Dim, high: Dim) -> Tensor:
    return (ops.random_uniform(_blank(call, FLOAT64)) * (high - low)).astype(INT64) + low


def _dropout(call: AtenNode, x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    rate = 0 if train is False else rate
    kept = ops.random_uniform(_blank(call)) >= rate if rate else call.full(1) == 1
    return call.operand(x) * call.operand(kept) * (1 / (1 - rate) if rate < 1 else 0), kept


def _multinomial(call: AtenNode, chances: Tensor, count: Dim, replacement: bool) -> Tensor:
    """A race: each entry arrives after an exponential wait, at a rate that is its chance."""
    rates = chances.astype(FLOAT64)
    require(((rates >= 0) & (rates < math.inf)).all() & (rates.sum(-1) > 0).all())
    if replacement:
        rates = rates[..., None, :].broadcast_to((*call.shape, rates.shape[-1]))
    speeds = rates / -ops.log(ops.random_uniform(rates))
    return ops.argmax(speeds, -1) if replacement else arrays.top_k(speeds, count)[1]


def _cosine_window(call: AtenNode, size: Dim, periodic: bool, *weights: float) -> Tensor:
    """A window of one sample is 1."""
    period = dims.maximum(size if periodic else size - 1, 1)
    turns = call.builder.arange(size).astype(FLOAT64) * (2 * math.pi) / period
    window = reduce(operator.add, (ops.cos(turns * k) * (weight * (-1) ** k) for k, weight in enumerate(weights)))
    return ops.where(call.builder.literal(size, INT64) == 1, 1, window)


def _hamming(call: AtenNode, size: Dim, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return _cosine_window(call, size, periodic, alpha, beta)


def _assert_scalar(call: AtenNode, condition: Number, message: str) -> None:
    if isinstance(condition, Tensor):
        with call.builder.scope(message):
            call.scalars.require(call.node.args[0].meta["val"].node._expr)


def _assert_tensor(call: AtenNode, condition: Tensor, message: str = "") -> None:
    with call.builder.scope(f"assert {message or call.node.name}"):
        require(condition)


CONVERTERS = table(
    {
        "empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided": _filled(0),
        "zeros zeros_like new_zeros": _filled(0),
        "ones ones_like new_ones": _filled(1),
        "full full_like new_full fill.Scalar fill.Tensor scalar_tensor": lambda call, *args: call.full(args[-1]),
        "arange": lambda call, stop: _arange(call, 0, stop),
        "arange.start arange.start_step": _arange,
        "rand rand_like": lambda call, _: _uniform(call),
        "uniform": lambda call, x, low, high: _uniform(call, low, high),
        "randn randn_like": lambda call, _: _normal(call),
        "normal_functional": lambda call, x, mean, deviation: _normal(call, mean, deviation),
        "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor": _normal,
        "normal.float_float": lambda call, mean, deviation, size: _normal(call, mean, deviation),
        "randint": lambda call, high, size: _integers(call, 0, high),
        "randint.low": lambda call, low, high, size: _integers(call, low, high),
        "randperm": lambda call, size: arrays.argsort(ops.random_uniform(_blank(call, FLOAT64))),
        "bernoulli.p": lambda call, x, chance: ops.random_uniform(_blank(call, FLOAT64)) < chance,
        "multinomial": _multinomial,
        "hamming_window hamming_window.periodic": _hamming,
        "hamming_window.periodic_alpha hamming_window.periodic_alpha_beta": _hamming,
        "blackman_window blackman_window.periodic": lambda call, size, periodic=True: _cosine_window(
            call, size, periodic, 0.42, 0.5, 0.08
        ),
        "native_dropout": _dropout,
        "_assert_scalar": _assert_scalar,
        "_assert_async _assert_async.msg": _assert_tensor,
        # Tracing has checked the first. The others come with an `_assert_scalar`.
        "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size": lambda call, *_: None,
    }
)
