"""The table of NumPy's functions, and what their rules are written with.

A rule takes the arguments of its function that we support, under the same names. It may be written in NumPy itself,
over `array(...)`, or with tensors: one that it returns becomes a new array. A length that it takes for an int is
pinned.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.numpy.lengths import Float, Length, Number, dim_of
from graphkiln.frontends.numpy.memory import NOT_LOCAL, Memory, Strides
from graphkiln.frontends.numpy.recorder import MismatchError, UnknownValueError, recorder
from graphkiln.frontends.numpy.traced import Traced, map_leaves, traced_in
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT64, INT64, DType, extremes, kind

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

FUNCTIONS: dict[Any, Rule] = {}
VIEWS: set[Any] = set()  # Their rules also run on real arrays, so that a later write finds its way to the base.


def rule(*functions: Any, view: bool = False) -> Callable[[R], R]:
    """A function is None if this NumPy lacks it."""

    def register(implementation: R) -> R:
        FUNCTIONS.update({function: implementation for function in functions if function})
        VIEWS.update(functions if view else ())
        return implementation

    return register


def rules(table: dict[Any, Rule], *, view: bool = False) -> None:
    for function, implementation in table.items():
        rule(function, view=view)(implementation)


def new(value: Tensor, layout: Strides = Strides.CONTIGUOUS) -> Any:
    """An array, even if it has no axes."""
    return Tracer(Memory(value), layout)


def array(value: Any) -> Any:
    """`np.asarray`, giving a tracer."""
    if isinstance(value, Tracer):
        return value
    if isinstance(value, Tensor) or traced_in(value):
        return new(tensor(value))
    return Tracer.of(np.asarray(value), local=not isinstance(value, np.ndarray))


def tensor(value: Any, dtype: Any = None) -> Tensor:
    """With a `dtype` that a Python int does not fit, it fails as NumPy does."""
    if isinstance(value, Length) and dtype is not None and kind(np.dtype(dtype)) in "iu":
        low, high = extremes(np.dtype(dtype))
        for left, right in ((int(low), value.dim), (value.dim, min(int(high), 2**63 - 1))):
            recorder().require(left, "<=", right, f"a length is out of bounds for {np.dtype(dtype)}")
    if isinstance(value, Float) and dtype is not None:
        return value.owner.float_input(value.slot, np.dtype(dtype))
    if isinstance(value, Tracer) and value.real_array is not None:
        value = value if dtype in (None, value.dtype) else value.real_array
    if isinstance(value, Traced | Tensor):
        found = value if isinstance(value, Tensor) else value.tensor
        return found if dtype is None else found.astype(dtype)
    if not traced_in(value):
        with np.errstate(over="ignore"):
            return recorder().array(np.asarray(value, dtype))
    rows = [tensor(item, dtype) for item in value]
    joint = np.result_type(*(row.dtype for row in rows))
    return ops.concat([row.astype(joint)[None] for row in rows])


def is_weak(value: Any) -> bool:
    return isinstance(value, Number) or type(value) in (int, float)


def result_type(*values: Any) -> DType:
    return np.result_type(*(x.__class__() if is_weak(x) else array(x).dtype for x in values))


def promoted(*values: Any) -> list[Tensor]:
    dtype = result_type(*values)
    return [tensor(x if traced_in(x) or isinstance(x, Tensor) else np.asarray(x).astype(dtype), dtype) for x in values]


def inexact(a: Any) -> Any:
    a = array(a)
    return a if kind(a.dtype) in "fs" else a.astype(FLOAT64)


def sample(tree: Any) -> Any:
    """With a 1 of its type for each traced value, so that NumPy can work out a dtype."""

    def one(value: Any) -> Any:
        if isinstance(value, Tracer):
            return np.ones((1,) * value.ndim, value.dtype)
        return (1 if isinstance(value, Length) else 1.0) if isinstance(value, Number) else value

    return map_leaves(one, tree)


def listed(value: Any) -> list[Any]:
    """Of an argument that may be one number or several."""
    return list(value) if isinstance(value, tuple | list) or (not is_weak(value) and np.ndim(value)) else [value]


def size_of(value: Any) -> Dim:
    """One that is data, such as `labels.max() + 1`, is measured in the run, which fails if it is negative."""
    try:
        return dim_of(value)
    except UnknownValueError:
        if not isinstance(value, Tracer) or value.ndim or value.dtype.kind not in "iu":
            raise
    return recorder().measure(value.tensor)


def dims_of(shape: Any) -> list[Dim]:
    lengths = list(map(size_of, listed(shape)))
    for each in lengths:
        recorder().require(0, "<=", each, "negative dimensions are not allowed")
    return lengths


def require_equal(a: Any, b: Any, complaint: str) -> None:
    recorder().require(dim_of(a), "==", dim_of(b), complaint)


def require_none(faults: Any, complaint: str) -> None:
    """For what NumPy checks of the elements. The run stops to count the faults."""
    if (real := array(faults).real_array) is None:
        recorder().require(recorder().measure(tensor(faults, INT64).sum()), "==", 0, complaint)
    elif real.any():
        raise MismatchError(complaint)


def writable(target: Any) -> Tracer:
    if not isinstance(target, Tracer):
        raise GraphkilnError(NOT_LOCAL)
    return target


def write_out(out: Any, value: Tensor, casting: Any = "same_kind", where: Any = True) -> Any:
    """For `out=`."""
    if not np.can_cast(value.dtype, writable(out).dtype, casting):
        raise MismatchError(f"cannot write a {value.dtype} result to a {out.dtype} array")
    value = value.astype(out.dtype)
    out.write(value if where is True else ops.where(tensor(where), value, out.tensor))
    return out
