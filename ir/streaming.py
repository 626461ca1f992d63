"""What a runner must know of a stream."""

from dataclasses import dataclass

import numpy as np

from graphkiln.ir.dtypes import UINT8, Array

# A length that is no axis of any data comes as an input of the shape [length, 0].
SEEN = "graphkiln.seen"  # The positions of a stream before this run's.
FINAL = "graphkiln.final"  # 1 in the run that ends a stream, and otherwise 0.
LAST = "graphkiln.last."  # How the name starts of the state that keeps an input for the flush.
PACE = "graphkiln.pace"  # For a stream whose sources are whole: how far to go on.
# How the names start of the scalars that the first part of such a model hands on: a length, and an output's size.
LENGTH, SIZE = "graphkiln.length.", "graphkiln.size."


def as_length(value: int) -> Array:
    return np.empty((int(value), 0), UINT8)


@dataclass(frozen=True)
class TimeAxis:
    name: str  # Of an input or an output.
    axis: int


@dataclass(frozen=True)
class Streaming:
    inputs: tuple[TimeAxis, ...] = ()
    delay: int = 0  # In positions of the input: by how many a stream's output may lag.
    outputs: tuple[TimeAxis, ...] = ()  # The time axis of each output that has one.


NO_STREAM = Streaming()
