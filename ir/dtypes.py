"""Element types. They are NumPy dtypes; this module says which ones exist here and how they are classed."""

import math
import struct
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphkiln.base.errors import GraphkilnError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = bool | int | float

# b: bool, i: signed, u: unsigned, f: float, s: a float that is only stored and converted, never computed with.
KINDS = {
    "bool": "b",
    **dict.fromkeys(("int8", "int16", "int32", "int64"), "i"),
    **dict.fromkeys(("uint8", "uint16", "uint32", "uint64"), "u"),
    **dict.fromkeys(("float32", "float64"), "f"),
    **dict.fromkeys(("float16", "bfloat16"), "s"),
}

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

_ROWS = (list, tuple, np.ndarray)
_MAX_NESTING = 64  # NumPy's. A list may hold itself.


def as_dtype(like: DTypeLike) -> DType:
    """The supported, native-endian dtype that `like` names."""
    try:
        name = like if isinstance(like, str) and like in KINDS else _name(np.dtype(like))
    except TypeError:
        name = str(like)
    if name not in KINDS:
        raise GraphkilnError(f"dtype {name} is not supported; use one of {', '.join(KINDS)}")
    if name == "bfloat16":
        import_module("ml_dtypes")  # It registers the name with NumPy.
    return np.dtype(str(name))


@lru_cache(maxsize=64)
def _name(dtype: DType) -> str:
    """NumPy spells it out anew each time, which takes longer than making a node."""
    return dtype.name


@cache
def kind(dtype: DType) -> str:
    return KINDS[dtype.name]


def compute_type(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if kind(dtype) == "s" else dtype


def extremes(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and the greatest value of a type."""
    if kind(dtype) in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def from_python(value: object, dtype: DType) -> Array:
    """Python numbers, or nested lists of them, in `dtype`. Floats may be rounded; nothing else may change."""
    if type(value) in (list, tuple):
        with suppress(struct.error, TypeError, OverflowError, ValueError):  # The slow way says which item is at fault.
            return _packed(value, dtype)
    items = np.array(value, object)  # NumPy's own choice for large integers would be float64.
    low, high = extremes(dtype)
    for position, item in np.ndenumerate(items):
        if isinstance(item, int | float | np.number | np.bool) and (kind(dtype) in "fs" or low <= item <= high):
            with np.errstate(over="ignore"), suppress(OverflowError):
                if (math.isinf(dtype.type(item)) == math.isinf(item)) if kind(dtype) in "fs" else item == int(item):
                    continue
        raise GraphkilnError(f"{item!r:.40}{f' at {list(position)}' if position else ''} does not fit {dtype}")
    return items.astype(dtype)


def _packed(lists: Any, dtype: DType) -> Array:
    """`struct` checks each number as it converts it, and still takes less time than NumPy, which would truncate."""
    rows, shape = [lists], [len(lists)]
    while shape[-1] and isinstance(rows[0][0], _ROWS):
        rows = [row for outer in rows for row in outer]
        shape.append(len(rows[0]))
        if len(shape) > _MAX_NESTING or not all(isinstance(row, _ROWS) and len(row) == shape[-1] for row in rows):
            raise ValueError("the lists are ragged")
    if shape[-1] and not isinstance(rows[0][0], int | float | np.integer | np.floating):
        raise TypeError("the items are not real numbers")
    wide = {"f": FLOAT64, "s": FLOAT64, "b": UINT8}.get(kind(dtype), dtype)
    pack = struct.Struct(f"{shape[-1]}{wide.char}").pack
    array = np.ndarray(shape, wide, bytearray().join([pack(*row) for row in rows]))
    if wide == dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if (narrow != array if dtype == BOOL else np.isinf(narrow) != np.isinf(array)).any():
        raise OverflowError("an item is too large")
    return narrow
