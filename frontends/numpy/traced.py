"""What traced arrays and traced Python numbers have in common: NumPy hands their calls to us."""

from __future__ import annotations

import math
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphkiln.frontends.numpy.recorder import ACTIVE, Recorder, UnknownValueError
from graphkiln.frontends.tensor import Tensor

_FOR_A_BRANCH = "for a branch, use np.where, and for Python's max, min, any, all and sorted, NumPy's own"
_FOR_A_NUMBER = "keep it a NumPy scalar: use astype for int and float, and NumPy's functions for round and math's"
_FOR_A_COUNT = "it can be an array's index or size, but not a list's, nor an axis or the count of a loop"


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hands a call to the trace that it is part of. Outside any trace, all its values are at hand."""
    kwargs.pop("like", None)
    if trace := ACTIVE.get() or owner_of((args, kwargs)):
        return trace.dispatch(function, args, kwargs)
    return call_on_values(function, args, kwargs)


def call_on_values(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def value(leaf: Any) -> Any:
        if type(leaf) is slice:
            return slice(value(leaf.start), value(leaf.stop), value(leaf.step))
        return leaf.value() if isinstance(leaf, Traced) else leaf

    return function(*map_leaves(value, args), **map_leaves(value, kwargs))


def on_value(function: Any, advice: str = "") -> Callable[..., Any]:
    """A method that needs the value itself. `advice` says what to write if that is not known."""

    def method(self: Traced, *args: Any, **kwargs: Any) -> Any:
        try:
            value = self.value()
        except UnknownValueError as error:
            raise (UnknownValueError(f"{error}; {advice}") if advice else error) from None
        return function(value, *args, **kwargs)

    return method


class Traced:
    """`isinstance` takes one for what it stands for, through `__class__`. So test for `Traced` first."""

    @property
    def tensor(self) -> Tensor:
        raise NotImplementedError

    @property
    def recorder(self) -> Recorder | None:
        """None if the value is at hand, and so belongs to no trace."""
        raise NotImplementedError

    def value(self) -> Any:
        """Pins the lengths that it depends on. It is an error if it depends on an argument's elements."""
        raise NotImplementedError

    __bool__ = on_value(bool, _FOR_A_BRANCH)
    __index__ = on_value(operator.index, _FOR_A_COUNT)
    __int__, __float__, __complex__, __round__ = (on_value(f, _FOR_A_NUMBER) for f in (int, float, complex, round))
    __floor__, __ceil__, __trunc__ = (on_value(f, _FOR_A_NUMBER) for f in (math.floor, math.ceil, math.trunc))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value(), dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)


def leaves(tree: Any) -> Iterator[Any]:
    """Of a call's arguments."""
    if type(tree) is slice:
        yield from (tree.start, tree.stop, tree.step)
    elif isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def traced_in(tree: Any) -> list[Traced]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Traced)]


def owner_of(tree: Any) -> Recorder | None:
    """The trace that any of these values belongs to."""
    return next((owner for value in traced_in(tree) if (owner := value.recorder)), None)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuilds nested tuples, lists and dicts around new leaves."""
    if isinstance(tree, dict):
        rebuilt: dict[Any, Any] = tree.copy() if isinstance(tree, OrderedDict | defaultdict) else {}
        for key, value in tree.items():
            rebuilt[key] = map_leaves(function, value)
        return rebuilt
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return function(tree)
