"""A model's state. It belongs to no plan, so it goes from one program of a model to another without a copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.base.mapping import check_files
from graphkiln.ir.dims import variables
from graphkiln.ir.dims.formulas import Formulas
from graphkiln.ir.dims.guards import check_guards
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Place, Plan, Program, State
from graphkiln.ir.signature import TensorSpec, symbol_binder
from graphkiln.runtime.held import Held, Lengths, Memory, Values
from graphkiln.runtime.spans import SpanTable

_LEAST_ROOM = 64  # Positions.


class StateKeeper:
    """Takes the state to and from the runs of one program."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self._memory = memory
        self._plan = plan = program.plan
        self.buffers = {buffer.name: number for number, buffer in plan.placed(Place.STATE).items()}
        self._initial = {name: program.data[number] for name, number in self.buffers.items() if number in program.data}
        inputs = plan.specs(Place.INPUT)
        self._bind_inputs = symbol_binder(inputs)
        self._bind = symbol_binder([*inputs, *(TensorSpec(s.name, s.dtype, s.shape) for s in plan.states)])
        self.tables = [SpanTable(state, plan.states, memory) for state in plan.states if state.placed_by]
        placing = {name for table in self.tables for name in table.state.placed_by}
        self._placing = {spec.name: number for number, spec in enumerate(inputs) if spec.name in placing}

        given = {symbol for spec in inputs for dim in spec.shape for symbol in variables(dim)}
        guards = plan.guards if self.tables else ()
        self._input_guards = [each for each in guards if given >= {*variables(each.left), *variables(each.right)}]

        rewritten = {buffer.name for buffer in plan.placed(Place.NEXT_STATE).values()}
        self._growing = [state for state in plan.states if state.axis >= 0]
        self._resized = [s for s in plan.states if s.following != s.shape and (s.axis >= 0 or s.name not in rewritten)]
        self._conditional = [state for state in plan.states if state.replaced != 1]
        self._rooms = _evaluator([[state.room for state in self._growing]])
        self._changes = _evaluator([[s.replaced for s in self._conditional], *(s.following for s in self._resized)])

    def make_room(self, values: Values, shapes: Sequence[Lengths], read: Callable[[int], Array]) -> None:
        """Lays out the pools for a run, in place. `read` gives the value of an input, by its number."""
        if self.tables:
            sizes, inputs = self._bind_inputs(shapes), {name: read(number) for name, number in self._placing.items()}
            check_guards(self._input_guards, sizes)
            for table in self.tables:
                table.make_room(values, inputs, sizes(table.state.count))

    def prepare(self, values: Values, shapes: Sequence[Lengths]) -> tuple[Values, Sizes]:
        """The state as a run on inputs of these shapes needs it, and the lengths of that run."""
        states, prepared = self._plan.states, dict(values)
        if missing := [state for state in states if state.name not in values]:
            given = self._bind_inputs(shapes)
            prepared |= {state.name: self._start(state, given.shape(state.initial)) for state in missing}
        symbols = dict(self._bind([*shapes, *(prepared[state.name].shape for state in states)]).symbols)
        for state in states:  # Another program may have left spare room in it.
            array, shape = held = prepared[state.name]
            if array.shape != shape and state.axis < 0 and 0 not in shape:
                prepared[state.name] = self._moved(state, held.on_host(self._memory), shape)
        trimmed = False
        for state, room in zip(self._growing, self._rooms(symbols)[0], strict=True):
            held = prepared[state.name]
            capacity = held.array.shape[state.axis]
            alike = held.array.shape == _with_length(held.shape, state.axis, capacity)
            if not alike or held.shape[state.axis] + room > capacity:
                held = self._with_room(state, held, room)
            trimmed |= held.shape != prepared[state.name].shape
            prepared[state.name] = held
            symbols[str(self._plan.buffers[self.buffers[state.name]].shape[state.axis])] = held.array.shape[state.axis]
        return self.prepare(prepared, shapes) if trimmed else (prepared, Sizes(symbols))

    def advance(self, values: Values, written: Mapping[str, Any], sizes: Sizes) -> Values:
        """The state after a run that has filled these next states."""
        following = {**values, **{name: Held(array, array.shape) for name, array in written.items()}}
        if self._resized or self._conditional:
            replaced, *shapes = self._changes(sizes.symbols)
            for state, shape in zip(self._resized, shapes, strict=True):
                following[state.name] = Held(following[state.name].array, shape)
            for state, happened in zip(self._conditional, replaced, strict=True):
                if not happened:
                    following[state.name] = values[state.name]
        return following

    def undo(self, values: Values, begun: int, read: Callable[[int], Array]) -> None:
        """Puts back what the first `begun` steps of a run have overwritten. `read` gives the value of a buffer."""
        plan = self._plan
        written = {step.buffers[-1] for step in plan.steps[:begun] if step.buffers}
        kept = {buffer.name: number for number, buffer in plan.placed(Place.KEPT).items()}
        for state in plan.states:
            if state.journal and self.buffers.get(state.name) in written:
                *indices, saved = (read(kept[name]) for name in state.journal)
                with self._memory.editing(values[state.name].array) as array:
                    _put_back(array, state.journal_axis, indices, saved)

    def _start(self, state: State, shape: Lengths) -> Held:
        if state.name not in self._initial:
            return Held(self._memory.zeros(state.name, shape, state.dtype), shape)
        value = self._initial[state.name].reshape(-1).view(state.dtype).reshape(shape)
        held = Held(self._memory.copy_of(state.name, value), shape)
        check_files([value])
        return held

    def _with_room(self, state: State, held: Held, room: int) -> Held:
        """A full buffer moves to one of twice the size that it needs, without what will never be read again."""
        used = held.shape[state.axis]
        kept = used if state.keep < 0 else min(used, state.keep)
        last = held.on_host(self._memory)[(slice(None),) * state.axis + (slice(used - kept, used),)]
        return self._moved(state, last, _with_length(held.shape, state.axis, max(2 * (kept + room), _LEAST_ROOM)))

    def _moved(self, state: State, value: Array, capacity: Lengths) -> Held:
        buffer = self._memory.zeros(state.name, capacity, state.dtype)
        if value.size:
            with self._memory.editing(buffer) as array:
                array[tuple(map(slice, value.shape))] = value
        return Held(buffer, value.shape)


def journal_steps(plan: Plan) -> set[int]:
    """Those that fill the journals."""
    names = {name for state in plan.states for name in state.journal}
    return {number for number, step in plan.launches().items() if plan.buffers[step.buffers[-1]].name in names}


def _evaluator(rows: Sequence[Sequence[Any]]) -> Callable[[Mapping[str, int]], Sequence[Lengths]]:
    formulas = Formulas()
    return formulas.compile(formulas.listed([formulas.listed(map(formulas, row)) for row in rows]))


def _with_length(shape: Lengths, axis: int, length: int) -> Lengths:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _put_back(array: Array, axis: int, indices: Sequence[Array], saved: Array) -> None:
    """A GPU goes on past an index that is out of range, and writes nothing for it."""
    indices = np.broadcast_arrays(*indices)
    valid = np.all([(-n <= index) & (index < n) for index, n in zip(indices, array.shape[axis:], strict=False)], 0)
    leading = (slice(None),) * axis
    array[(*leading, *(index[valid] for index in indices))] = saved[(*leading, valid)]
