"""Lets the kernels of a plan that differ only in offsets, sizes and scalars be one kernel, which is passed those."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphkiln.compiler.planning.patterns import Parameter, fill_parameters
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly, Shape, Symbol
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.expr import Const, Expr, Load
from graphkiln.ir.kernel import Chain, Kernel, Param, key, symbols
from graphkiln.ir.plan.backend import Backend, Emitted, Schedule
from graphkiln.ir.plan.tuning import Choices, Knobs, Tuning

_MAX_SYMBOLS = 8


@dataclass(frozen=True)
class Implementation:
    """The code that computes a kernel, and what it takes besides the kernel's own params."""

    schedule: Schedule
    launches: list[Emitted]
    lengths: dict[Symbol, Dim]  # For each of the code's symbols, in order: its value, over the kernel's own.
    scalars: tuple[Array, ...] = ()  # Further params.


def implement(kernels: Sequence[Kernel], backend: Backend, tuning: Tuning) -> dict[Kernel, Implementation]:
    """Each kernel is scheduled as it is, under its own key. Only those that come to the same choices can share code."""
    schedules: dict[Kernel, Schedule] = {}
    families: dict[tuple[Hashable, tuple[tuple[str, int], ...]], dict[Kernel, list[Parameter]]] = defaultdict(dict)
    for kernel in kernels:
        knobs = Knobs(tuning.kernels.get(key(kernel)))
        schedules[kernel] = backend.schedule(kernel, knobs)
        may_share = backend.capabilities.shares_kernels and not isinstance(kernel, Chain)
        pattern, parameters = _pattern(kernel) if may_share else (kernel, [])
        families[pattern, tuple(knobs.values.items())][kernel] = parameters
    shared: dict[Kernel, Implementation] = {}
    for (_, choices), family in families.items():
        if len(family) > 1 or any(_is_involved(each) for own in family.values() for each in own):
            shared |= _share(family, backend, dict(choices))

    def alone(kernel: Kernel) -> Implementation:
        own: dict[Symbol, Dim] = {symbol: dims.of(symbol) for symbol in symbols(kernel)}
        return Implementation(schedules[kernel], backend.emit(kernel, schedules[kernel]), own)

    return {kernel: shared.get(kernel) or alone(kernel) for kernel in kernels}


def _pattern(kernel: Kernel) -> tuple[Hashable, list[Parameter]]:
    parameters: list[Parameter] = []

    def number(parameter: Parameter) -> Dim | Expr:
        parameters.append(parameter)
        mark = dims.symbol(f"parameter{len(parameters)}")
        return Load(parameter.value.dtype, -1, mark, None, None) if isinstance(parameter.value, Const) else mark

    return (fill_parameters(kernel, number), *(each.traits for each in parameters)), parameters


def _is_involved(parameter: Parameter) -> bool:
    """Even for one kernel, a length such as `((n + 1) // 2 + 1) // 2` is better worked out once, by the caller.

    So is a sum of many lengths.
    """
    value = parameter.value
    return isinstance(value, Poly) and (dims.count_calls(value) > 0 or len(value.variables) > _MAX_SYMBOLS)


def _share(family: dict[Kernel, list[Parameter]], backend: Backend, choices: Choices) -> dict[Kernel, Implementation]:
    """Gives nothing if the back end would not make the same choices for the general kernel."""
    first, columns = next(iter(family)), zip(*family.values(), strict=True)
    arguments = _FamilyArguments(len(first.params))
    general = fill_parameters(first, lambda _: arguments.covering(next(columns)))
    general = replace(general, params=(*first.params, *map(Param, arguments.scalars)))
    knobs = Knobs(choices)
    schedule = backend.schedule(general, knobs)
    if knobs.values != choices:
        return {}
    launches, lengths = backend.emit(general, schedule), {s: column for column, s in arguments.lengths.items()}
    return {
        kernel: Implementation(
            schedule,
            launches,
            {symbol: lengths[symbol][member] for symbol in symbols(general)},
            tuple(
                np.frombuffer(b"".join(column[member].bits for column in columns), dtype)
                for dtype, columns in arguments.scalars.items()
            ),
        )
        for member, kernel in enumerate(family)
    }


class _FamilyArguments:
    """What a general kernel is passed. A column has one parameter's value in each member of the family."""

    def __init__(self, n_params: int) -> None:
        self.n_params = n_params
        self.lengths: dict[Shape, Symbol] = {}
        self.scalars: dict[DType, dict[tuple[Const, ...], int]] = {}

    def covering(self, parameters: Sequence[Parameter]) -> Dim | Expr:
        """Something that can stand for each of these."""
        values = [parameter.value for parameter in parameters]
        if constants := tuple(value for value in values if isinstance(value, Const)):
            return constants[0] if len(set(constants)) == 1 else self._load(constants)
        column = tuple(value for value in values if not isinstance(value, Const))
        return self._extent(column) if parameters[0].is_extent else self._integer(column)

    def _load(self, column: tuple[Const, ...]) -> Load:
        dtype = column[0].dtype
        table = self.scalars.setdefault(dtype, {})
        param = self.n_params + list(self.scalars).index(dtype)
        return Load(dtype, param, table.setdefault(column, len(table)), None, None)

    def _extent(self, column: Shape) -> Dim:
        """A kernel does not run if an extent is negative. An upper limit is kept, since it spares loops and tests."""
        return self._natural(column, most=max(dims.bounds(extent)[1] for extent in column))

    def _integer(self, column: Shape) -> Dim:
        """A symbol is never negative, so a column of both signs takes two."""
        if all(isinstance(dim, Poly) and dim.bounds == (0, 1) for dim in column):  # The stride of a broadcast.
            return self._natural(column, most=1)
        constants = set(map(dims.constant_term, column))
        shift = constants.pop() if len(constants) == 1 else 0
        above, below = (tuple(dims.maximum(sign * (dim - shift), 0) for dim in column) for sign in (1, -1))
        return shift + self._natural(above) - self._natural(below)

    def _natural(self, column: Shape, most: float = math.inf) -> Dim:
        """A common factor stays in the kernel, where it may show that no vector is cut short."""
        if len(set(column)) == 1 and isinstance(column[0], int):
            return column[0]
        factor = math.gcd(*map(dims.content, column))
        reduced = tuple(dim // factor for dim in column)
        length = dims.of(self.lengths.setdefault(reduced, Symbol(f"n{len(self.lengths)}")))
        return factor * (dims.minimum(length, int(most) // factor) if math.isfinite(most) else length)
