"""The transforms of Winograd's convolution, on one tile of channels. backends/cpu/winograd.py has the method.

A grid is a tuple: a pointer, and a stride for each transformed axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.backends.cpu.tile.memory import load, store
from graphkiln.backends.cpu.tile.vec import Operand, Pointer, Vec, fma
from graphkiln.backends.cpu.winograd import DENOMINATORS, even_polynomial, pairs_for
from graphkiln.ir.dtypes import kind

Grid = tuple[Any, ...]


def to_points(target: Grid, source: Grid, points: int, lanes: int) -> None:
    def transform(inputs: Sequence[Vec]) -> list[Vec]:
        pairs = pairs_for(points, inputs[0].dtype)
        whole = even_polynomial(pairs)
        result = [_weighted(inputs[::2], whole)]
        for p in pairs:
            others = even_polynomial(tuple(q for q in pairs if q != p))
            even, odd = _weighted(inputs[2::2], others), _weighted(inputs[1:-1:2], others)
            result += [_weighted([odd, even], [p, 1]), _weighted([odd, even], [-p, 1])]
        return [*result, _weighted(inputs[1::2], whole)]

    _along_each_axis(transform, target, source, points, lanes)


def from_points(target: Grid, source: Grid, points: int, outputs: int, lanes: int) -> Vec:
    """Returns the sum of the outputs' squares."""

    def transform(products: Sequence[Vec]) -> list[Vec]:
        zero, *middle, infinity = products
        if kind(infinity.dtype) != "f":
            infinity *= DENOMINATORS[points]
        pairs = list(zip(middle[::2], middle[1::2], strict=True))
        halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
        result = []
        for power in range(outputs):
            ends = {0: [zero], outputs - 1: [infinity]}.get(power, [])
            powers = (p**power for p in pairs_for(points, zero.dtype))
            result.append(_weighted([*halves[power % 2], *ends], [*powers, *[1] * len(ends)]))
        return result

    return _sum_of_squares(_along_each_axis(transform, target, source, points, lanes))


def _sum_of_squares(terms: Sequence[Vec]) -> Vec:
    """By halves, since each step of one long chain would wait for the last."""
    if len(terms) > 4:
        return _sum_of_squares(terms[::2]) + _sum_of_squares(terms[1::2])
    return functools.reduce(lambda total, x: _multiply_add(x, x, total), terms[1:], terms[0] * terms[0])


def _weighted(terms: Sequence[Vec], weights: Sequence[float]) -> Vec:
    (weight, total), *rest = sorted(zip(weights, terms, strict=True), key=lambda pair: pair[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, term in rest:
        if abs(weight) == 1:
            total = total + term if weight > 0 else total - term
        else:
            total = _multiply_add(term, weight, total)
    return total


def _multiply_add(x: Vec, factor: Operand, total: Vec) -> Vec:
    return fma(x, factor, total) if kind(x.dtype) == "f" else x * factor + total


def _along_each_axis(
    transform: Callable[[Sequence[Vec]], list[Vec]], target: Grid, source: Grid, points: int, lanes: int
) -> list[Vec]:
    def step(grid: Grid, index: Sequence[int]) -> Pointer:
        pointer: Pointer = grid[0]
        for stride, position in zip(grid[1:], index, strict=True):
            pointer += stride * position
        return pointer

    def transformed(outer: tuple[int, ...]) -> dict[tuple[int, ...], Vec]:
        """The part of the grid at `outer`, along all further axes."""
        if len(outer) == len(source) - 1:
            return {(): load(step(source, outer), lanes)}
        parts = [transformed((*outer, position)) for position in range(points)]
        lines = {inner: transform([part[inner] for part in parts]) for inner in parts[0]}
        return {(position, *inner): x for inner, line in lines.items() for position, x in enumerate(line)}

    results = transformed(())
    for index, value in results.items():
        store(step(target, index), value)
    return list(results.values())
