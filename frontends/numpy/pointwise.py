"""Calls of ufuncs, with NumPy's choice of dtypes, and the other functions that work element by element."""

from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.numpy.rules import (
    array,
    inexact,
    is_weak,
    promoted,
    rule,
    rules,
    sample,
    tensor,
    write_out,
)
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.numpy.ufuncs import UFUNCS
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL, INT64, UINT64, DType, extremes, kind


def loop_of(ufunc: np.ufunc, inputs: Any, dtype: Any = None, casting: Any = "same_kind") -> tuple[DType, ...]:
    """The dtypes of the operands and the results."""
    types = [x.__class__ if is_weak(x) else array(x).dtype for x in inputs]
    signature: Any = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    loop = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature, casting=casting)
    if loop[-1] == BOOL and any(each is int for each in types) and loop[0].kind in "iuO":  # As in `uint8_array < 256`.
        unsigned = (x >= 2**63 if type(x) is int else each == UINT64 for x, each in zip(inputs, types, strict=True))
        return (*(UINT64 if each else INT64 for each in unsigned), BOOL)
    return loop


def apply(
    ufunc: np.ufunc, *args: Any, out: Any = None, where: Any = True, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    inputs, targets = args[: ufunc.nin], args[ufunc.nin :] or (out if isinstance(out, tuple) else (out,))
    loop = loop_of(ufunc, inputs, dtype, casting)
    operands = list(map(tensor, inputs, loop))
    if loop[-1] == BOOL and loop[0] != loop[-2]:  # An int64 against a uint64: their order decides the outcome.
        a, b = operands
        above, below = (x.astype("uint64") > y.astype("uint64") for x, y in ((a, b), (b, a)))
        operands = [(((first & (x >= 0)) | (y < 0)).astype(INT64)) for first, x, y in ((above, a, b), (below, b, a))]
    found: Any = UFUNCS[ufunc](*operands)
    results = []
    for value, wanted, target in zip_longest(found if ufunc.nout > 1 else [found], loop[ufunc.nin :], targets):
        if target is not None and not (isinstance(target, Tracer) and target.scalar):  # `s += x` makes a new value.
            results.append(write_out(target, value.astype(wanted), casting, where))
        else:  # NumPy leaves what `where` skips uninitialised.
            value = value.astype(wanted)
            results.append(value if where is True else ops.where(tensor(where), value, tensor(0, wanted)))
    return tuple(results) if ufunc.nout > 1 else results[0]


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    return apply(ufunc, array(a)[(..., *[None] * array(b).ndim)], array(b), **options)


rules({ufunc: partial(apply, ufunc) for ufunc in UFUNCS})
rules({ufunc.outer: partial(_outer, ufunc) for ufunc in UFUNCS if ufunc.nin == 2 and not ufunc.signature})


@rule(np.clip, np.ndarray.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    a, limits = array(a), [(ops.maximum, a_min), (ops.maximum, min), (ops.minimum, a_max), (ops.minimum, max)]
    limits = [(limit, bound) for limit, bound in limits if bound is not None]
    if kind(a.dtype) in "iu":  # NumPy ignores a bound that the type cannot reach.
        low, high = extremes(a.dtype)
        limits = [
            (limit, bound)
            for limit, bound in limits
            if not (is_weak(bound) and isinstance(bound, int))
            or (bound >= low if limit is ops.maximum else bound <= high)
        ]
    x, *bounds = promoted(a, *(bound for _, bound in limits))
    for (limit, _), bound in zip(limits, bounds, strict=True):
        x = limit(x, bound)
    return x


@rule(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Tensor:
    a, scale = array(a), 10.0 ** abs(int(decimals))
    if kind(a.dtype) in "iu" and decimals >= 0:
        return tensor(a)
    rounded = np.rint(a) if not decimals else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return tensor(rounded, None if a.dtype == BOOL else a.dtype)


@rule(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    value = tensor(x)
    if kind(value.dtype) in "fs":
        limit, given = np.finfo(value.dtype).max, value
        for test, substitute, default in ((given == np.inf, posinf, limit), (given == -np.inf, neginf, -limit)):
            value = ops.where(test, tensor(default if substitute is None else substitute, value.dtype), value)
        value = ops.where(ops.isnan(given), tensor(nan, value.dtype), value)
    return value if copy or not value.ndim else write_out(x, value)


@rule(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = a if is_weak(a) else array(a), b * 1.0 if is_weak(b) else inexact(b)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@rule(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = array(a1), array(a2)
    if a.ndim != b.ndim or a.shape != b.shape:
        return False
    return np.all((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b)


@rule(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * array(x)
    return tensor(np.where(angle == 0, 1, np.sin(angle) / angle))


@rule(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(array(x))
    for coefficient in array(p):
        total = total * x + coefficient
    return total


@rule(np.result_type)
def _result_type(*values: Any) -> DType:
    return np.result_type(*sample(values))


rules(
    {
        np.fix: lambda x: tensor(np.trunc(x), np.fix(sample(x)).dtype),
        np.real: lambda val: val,
        np.imag: lambda val: np.zeros_like(val)[()],
        np.isposinf: lambda x: x == np.inf,
        np.isneginf: lambda x: x == -np.inf,
        np.allclose: lambda *args, **kwargs: np.all(_isclose(*args, **kwargs)),
        np.iscomplexobj: lambda x: False,
        np.isrealobj: lambda x: True,
        np.can_cast: lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting),
    }
)
