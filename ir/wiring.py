"""Which of a graph's inputs a runner feeds by itself: state that outputs are tied to, and its place in a stream."""

from dataclasses import dataclass

import numpy as np

from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import UINT8, Array

# A length that is no axis of any data comes as an input of the shape [length, 0].
SEEN = "graphkiln.seen"  # The positions of a stream before this run's.
FINAL = "graphkiln.final"  # 1 in the run that ends a stream, and otherwise 0.
PACE = "graphkiln.pace"  # For a stream whose sources are whole: how far to go on.
# How the names start of the scalars that the first part of such a model hands on: a length, and an output's size.
LENGTH, SIZE = "graphkiln.length.", "graphkiln.size."


def as_length(value: int) -> Array:
    return np.empty((int(value), 0), UINT8)


@dataclass(frozen=True)
class Tie:
    """An output that becomes an input of the next run."""

    input: str
    output: str
    initial: Shape  # Of the zeros that it starts as, over the lengths of the caller's inputs.
    sticky: bool = False  # An empty output is a placeholder, and leaves the state as it is.
    # With an axis, the state grows in place: the input is a buffer with spare room, and the output only what is added.
    axis: int = -1
    length: str = ""  # The input that says how much of the buffer is in use.
    room: Dim = 0  # How much a run may add.
    most: int = -1  # If it is not negative, only this many of the last positions are ever read again.


@dataclass(frozen=True)
class Streamed:
    input: str
    axis: int


@dataclass(frozen=True)
class Wiring:
    ties: tuple[Tie, ...] = ()
    started: str = ""  # A bool input that is true in all runs but the first.
    streamed: tuple[Streamed, ...] = ()
    delay: int = 0  # In positions of the input: by how many a stream's output may lag.
    output_axes: tuple[Streamed, ...] = ()  # The time axis of each output that has one.

    @property
    def own_inputs(self) -> set[str]:
        named = {self.started, *(name for tie in self.ties for name in (tie.input, tie.length))}
        return named - {""} | {SEEN, FINAL}


UNWIRED = Wiring()
