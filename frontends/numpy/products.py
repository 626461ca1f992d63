"""Products, norms and convolutions."""

import functools
import operator
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.numpy.memory import Strides, View
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.numpy.rules import Rule, array, inexact, promoted, require_equal, rule, rules, tensor
from graphkiln.frontends.ops.einsum import einsum
from graphkiln.frontends.ops.linalg import determinant
from graphkiln.frontends.ops.norms import vector_norm
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.ops import Op

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # In the order in which NumPy sorts labels.
_NORM_FOLDS: dict[Op, Rule] = {Op.ADD: np.sum, Op.MAX: functools.partial(np.max, initial=0), Op.MIN: np.min}


@rule(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = array(a), array(b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = normalize_axis_tuple(pair[0], a.ndim), normalize_axis_tuple(pair[1], b.ndim)
    for i, j in zip(left, right, strict=True):
        require_equal(a.shape[i], b.shape[j], f"the summed axes of {a!r} and {b!r} differ in length")
    x, y = promoted(a, b)
    rows, columns = [i for i in range(x.ndim) if i not in left], [j for j in range(y.ndim) if j not in right]
    tall, wide = [x.shape[i] for i in rows], [y.shape[j] for j in columns]
    depth = dims.product(x.shape[i] for i in left)
    x = x.transpose([*rows, *left]).reshape(dims.product(tall), depth)
    y = y.transpose([*right, *columns]).reshape(depth, dims.product(wide))
    return tensor(np.matmul(array(x), array(y))).reshape([*tall, *wide])


@rule(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = array(a), array(b)
    if not a.ndim or not b.ndim:
        return a * b
    return np.matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@rule(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return _tensordot(a, b, (-1, -1)) if array(a).ndim and array(b).ndim else _dot(a, b)


@rule(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Tensor:
    a, b = (np.moveaxis(array(x), axis, -1) for x in (x1, x2))
    return tensor(np.matmul(a[..., None, :], b[..., None]))[..., 0, 0]


@rule(np.einsum)
def _einsum(*operands: Any, dtype: Any = None, optimize: Any = False, order: Any = "K", casting: Any = "safe") -> Any:
    if isinstance(operands[0], str):
        equation, *given = operands
    else:  # Each operand is followed by its labels, as numbers.
        given, output = list(operands[:-1:2]), operands[-1:] if len(operands) % 2 else ()
        equation = "->".join([",".join(map(_spelled, operands[1::2])), *map(_spelled, output)])
    tensors = promoted(*(array(x) if dtype is None else array(x).astype(dtype, casting=casting) for x in given))
    logical = tensors[0].dtype == BOOL
    try:
        result = einsum(equation, *(x.astype(INT64) if logical else x for x in tensors)).astype(tensors[0].dtype)
    except GraphkilnError as error:
        raise MismatchError(f"np.einsum: {error}") from None
    if result.ndim and len(given) == 1 and _sums_nothing(equation) and result.dtype == array(given[0]).dtype:
        return array(given[0]).viewed(View(lambda x: einsum(equation, x), None), Strides.ANY)  # NumPy gives a view too.
    return result


def _sums_nothing(equation: str) -> bool:
    left, arrow, right = equation.partition("->")
    letters = [letter for letter in left if letter.isalpha()]
    return set(letters) <= set(right) if arrow else len(set(letters)) == len(letters)


def _spelled(labels: Any) -> str:
    return "".join("..." if label is ... else _LETTERS[label] for label in labels)


@rule(np.kron)
def _kron(a: Any, b: Any) -> Tensor:
    x, y = promoted(array(a), array(b))
    x, y = x[(None,) * (y.ndim - x.ndim)], y[(None,) * (x.ndim - y.ndim)]
    product = array(x[(slice(None), None) * x.ndim]) * array(y[(None, slice(None)) * y.ndim])
    return tensor(product).reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


@rule(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(array(x), axis, -1) for x in (a, b))
    for x in (a, b):
        require_equal(x.shape[-1], 3, "np.cross is supported only for vectors of length 3")
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@rule(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    require_equal(a.shape[-2], a.shape[-1], "only a square matrix has powers")
    if n < 0:
        raise TypeError("a negative power needs an inverse")
    if n == 0:
        x = tensor(a)
        return (ops.basic.positions(x, -1) == ops.basic.positions(x, -2)).astype(x.dtype).broadcast_to(x.shape)
    result = a
    for bit in bin(n)[3:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result


def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    def fold(terms: Tensor, combine: Op) -> Tensor:
        return tensor(_NORM_FOLDS[combine](array(terms), axis, keepdims=keepdims))

    return vector_norm(tensor(inexact(x)), float(ord), fold)


@rule(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord in ("fro", "f") and len(axes) == 2):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise TypeError(f"the order {ord!r} over {len(axes)} axes")
    sums = np.sum(abs(inexact(x)), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return np.max(sums, axes, keepdims=keepdims, initial=0) if ord > 0 else np.min(sums, axes, keepdims=keepdims)


def _slide(a: Any, v: Any, mode: str, flipped: bool) -> Tensor:
    """Correlates, or with `flipped` convolves. The shorter vector slides over the longer."""
    x, taps = (each.reshape(1) if not each.ndim else each for each in promoted(array(a), array(v)))
    if x.ndim != 1 or taps.ndim != 1 or mode not in ("full", "same", "valid"):
        raise MismatchError("it needs two vectors, and a mode of 'full', 'same' or 'valid'")
    for each in (x, taps):
        recorder().require(each.shape[0], "!=", 0, "the vectors cannot be empty")
    if not recorder().holds(taps.shape[0], "<=", x.shape[0]):
        swapped = _slide(taps, x, mode, flipped)
        return swapped if flipped else swapped[::-1]
    (size,) = taps.shape
    before, after = {"full": (size - 1, size - 1), "same": (size // 2, (size - 1) // 2), "valid": (0, 0)}[mode]
    at = recorder().arange(x.shape[0] + before + after - size + 1)[:, None] + recorder().arange(size) - before
    inside = (at >= 0) & (at < x.shape[0])
    terms = array(ops.take(x, ops.where(inside, at, 0))) * array(taps[::-1] if flipped else taps)
    return tensor(np.sum(terms, 1, x.dtype, where=array(inside)))


rules(
    {
        np.outer: lambda a, b: np.ravel(array(a))[:, None] * np.ravel(array(b)),
        np.linalg.outer: lambda x1, x2: array(x1)[:, None] * array(x2),
        np.vdot: lambda a, b: _dot(np.ravel(array(a)), np.ravel(array(b))),
        np.linalg.matmul: lambda x1, x2: np.matmul(x1, x2),
        np.linalg.multi_dot: lambda arrays: functools.reduce(operator.matmul, map(array, arrays)),
        getattr(np, "matvec", None): lambda x1, x2: tensor(np.matmul(x1, array(x2)[..., None]))[..., 0],
        getattr(np, "vecmat", None): lambda x1, x2: tensor(np.matmul(array(x1)[..., None, :], x2))[..., 0, :],
        np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: np.diagonal(a, offset, axis1, axis2).sum(-1, dtype),
        np.linalg.trace: lambda x, *, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype),
        np.linalg.det: lambda a: determinant(tensor(inexact(a))),
        np.linalg.vector_norm: _vector_norm,
        np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims),
        np.convolve: lambda a, v, mode="full": _slide(a, v, mode, flipped=True),
        np.correlate: lambda a, v, mode="valid": _slide(a, v, mode, flipped=False),
    }
)
