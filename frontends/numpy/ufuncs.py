"""NumPy's ufuncs, over tensors that already have the dtype of the loop that NumPy would pick."""

import math
import operator
from collections.abc import Callable

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.ops import elementary
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL, INT32, compute_type, kind
from graphkiln.ir.ops import Op

Rule = Callable[..., Tensor]


def _by_kind(kinds: str, special: Rule, general: Rule) -> Rule:
    return lambda x, *rest: (special if kind(x.dtype) in kinds else general)(x, *rest)


def _logical(function: Rule) -> Rule:
    return lambda *args: function(*(arg.astype(BOOL) for arg in args))


def _same(x: Tensor) -> Tensor:
    return x


def _logarithm(base: int) -> Rule:
    def rule(x: Tensor) -> Tensor:
        """A quotient within rounding of an integer is that integer, so that exact powers have exact logarithms."""
        wide = x.astype(compute_type(x.dtype))
        quotient = ops.log(wide) / math.log(base)
        whole, error = ops.rint(quotient), 1.5 * float(np.finfo(wide.dtype).eps)
        return ops.where(abs(quotient - whole) <= abs(whole) * error, whole, quotient)

    return rule


UFUNCS: dict[np.ufunc, Rule] = {
    np.add: _by_kind("b", operator.or_, operator.add),
    np.subtract: operator.sub,
    np.multiply: _by_kind("b", operator.and_, operator.mul),
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.fmod: lambda a, b: a._builder._compute(Op.REM, a, b),
    np.power: operator.pow,
    np.matmul: _by_kind("b", lambda a, b: a.astype(INT32) @ b.astype(INT32) > 0, operator.matmul),
    np.negative: operator.neg,
    np.positive: _same,
    np.absolute: _by_kind("b", _same, abs),
    np.fabs: abs,
    np.sign: ops.sign,
    np.square: lambda x: x * x,
    np.reciprocal: _by_kind("iu", lambda x: ops.where(abs(x) == 1, x, 0), lambda x: 1 / x),
    np.sqrt: ops.sqrt,
    np.exp: ops.exp,
    np.exp2: lambda x: 2**x,
    np.expm1: elementary.expm1,
    np.log: ops.log,
    np.log2: _logarithm(2),
    np.log10: _logarithm(10),
    np.log1p: elementary.log1p,
    np.logaddexp: elementary.logaddexp,
    np.sin: ops.sin,
    np.cos: ops.cos,
    np.tan: elementary.tan,
    np.sinh: elementary.sinh,
    np.cosh: elementary.cosh,
    np.tanh: ops.tanh,
    np.floor: _by_kind("biu", _same, ops.floor),
    np.ceil: _by_kind("biu", _same, ops.ceil),
    np.trunc: _by_kind("biu", _same, ops.trunc),
    np.rint: ops.rint,
    np.minimum: ops.minimum,
    np.maximum: ops.maximum,
    np.fmin: lambda a, b: ops.where((a < b) | ops.isnan(b), a, b),
    np.fmax: lambda a, b: ops.where((a > b) | ops.isnan(b), a, b),
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.isnan: ops.isnan,
    np.isinf: ops.isinf,
    np.isfinite: lambda x: ~(ops.isnan(x) | ops.isinf(x)),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_xor: _logical(operator.xor),
    np.logical_not: _logical(operator.invert),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
}
