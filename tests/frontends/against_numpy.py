"""Holds a traced function to NumPy running the same code."""

import warnings

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.frontends.numpy.trace import record
from graphkiln.frontends.numpy.traced import leaves
from graphkiln.ir.interpreter import interpret
from tests.support import assert_close


class Interpreted:
    """`gk.jit` on the interpreter, and without the second run that would hide a fault of the first."""

    def __init__(self, function):
        self.function, self.traces = function, []

    def __call__(self, *arrays):
        trace = next((trace for trace in self.traces if trace.fits(arrays)), None)
        if trace is None:
            self.traces.append(trace := record(self.function, arrays, {}))
        return trace.result_from(interpret(trace.graph, trace.feeds(arrays)))


def by_numpy(function, *args):
    with warnings.catch_warnings(action="ignore"):
        return function(*args)


def assert_same(actual, expected, **tolerance):
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
    for place, (ours, theirs) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        try:
            if isinstance(theirs, np.ndarray | np.generic):
                assert type(ours) is type(theirs if theirs.ndim else theirs[()])
                assert_close(ours, theirs, **tolerance)
            else:
                assert (type(ours), ours) == (type(theirs), pytest.approx(theirs))
        except AssertionError as error:
            error.add_note(f"in result {place}")
            raise


def same_as_numpy(function, *args, engine=gk.jit, **tolerance):
    assert_same(engine(function)(*args), by_numpy(function, *args), **tolerance)


def agrees_or_refuses(ours, function, *args, **tolerance):
    """Where NumPy raises an error, so must `ours`. Returns whether there was a result."""
    try:
        expected = by_numpy(function, *args)
    except (ValueError, IndexError, ZeroDivisionError, OverflowError):
        with pytest.raises((gk.GraphkilnError, ZeroDivisionError)):
            ours(*args)
        return False
    assert_same(ours(*args), expected, **tolerance)
    return True
