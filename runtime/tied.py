"""Runs a plan whose outputs are tied to its inputs, on any device. `ir/wiring.py` says what is fed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims.formulas import Formulas
from graphkiln.ir.dtypes import INT64, Array
from graphkiln.ir.signature import as_input, check_names, symbol_binder
from graphkiln.ir.wiring import FINAL, SEEN, Tie, as_length
from graphkiln.runtime.memory import new_zeros
from graphkiln.runtime.runner import Executable, Executor, Forwarding, Trace

_COUNTS = "graphkiln.counts"
_LEAST_ROOM = 64  # Positions.


class TiedExecutable(Executable):
    def __init__(self, inner: Executable) -> None:
        super().__init__(inner.plan)
        self.inner, self.wiring = inner, inner.plan.wiring
        self.specs, own = {spec.name: spec for spec in inner.inputs}, self.wiring.own_inputs
        self.inputs = tuple(spec for spec in inner.inputs if spec.name not in own)
        self.outputs = tuple(spec for spec in inner.outputs if all(spec.name != tie.output for tie in self.wiring.ties))
        self.names = {spec.name for spec in self.inputs}
        self.lengths = [name for name in (SEEN, FINAL) if name in self.specs]
        self.sizes_of = symbol_binder([*self.inputs, *map(self.specs.__getitem__, self.lengths)])
        formulas, self.growing = Formulas(), [tie for tie in self.wiring.ties if tie.length]
        self.rooms = formulas.compile(formulas.listed(formulas(tie.room) for tie in self.growing))
        # After the first run, such state needs only to be handed on.
        self.plain = not (self.growing or self.wiring.streamed or self.wiring.started)

    def executor(self) -> "TiedExecutor":
        return TiedExecutor(self, self.inner.executor())


class _State(NamedTuple):
    """A run makes a new one, so that it changes all at once or not at all."""

    values: dict[str, Any]
    used: dict[str, int]  # Of each buffer that grows in place.
    runs: int = 0
    seen: int = 0
    last: dict[str, Any] | None = None  # A stream's last feeds, emptied along time.


class TiedExecutor(Forwarding):
    def __init__(self, executable: TiedExecutable, inner: Executor) -> None:
        super().__init__(inner)
        self._executable, self._wiring = executable, executable.wiring
        self._state = _State({}, {})
        self.ending = False

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        fed, state = self._feed(feeds)
        return self._keep(state, self._inner.run(fed))

    def trace(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        fed, state = self._feed(feeds)
        outputs, trace = self._inner.trace(fed)
        return self._keep(state, outputs), trace

    def completed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._inner.completed(self._feed(feeds)[0])

    def last_feeds(self) -> Mapping[str, Any]:
        if not self._wiring.streamed:
            return super().last_feeds()
        if self._state.last is None:
            raise GraphkilnError("there is nothing to flush: the stream has had no chunk, not even an empty one")
        return self._state.last

    def _feed(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], _State]:
        """All the plan's inputs, and the state with room for this run."""
        executable, wiring, state = self._executable, self._wiring, self._state
        if executable.plain and state.runs and type(feeds) is dict and feeds.keys() == executable.names:
            return feeds | state.values, _State(state.values.copy(), state.used, state.runs + 1)
        check_names(executable.inputs, feeds)
        fed = {s.name: x if hasattr(x := feeds[s.name], "shape") else as_input(s, x) for s in executable.inputs}
        fed |= zip(executable.lengths, map(as_length, (state.seen, self.ending)), strict=False)
        sizes = executable.sizes_of([tuple(x.shape) for x in fed.values()])
        values, used = dict(state.values), dict(state.used)
        for tie in wiring.ties:
            if tie.input not in values:
                values[tie.input] = new_zeros(tie.input, sizes.shape(tie.initial), executable.specs[tie.input].dtype)
                used[tie.input] = 0
        for tie, room in zip(executable.growing, executable.rooms(sizes.symbols), strict=True):
            values[tie.input], used[tie.input] = _with_room(tie, values[tie.input], used[tie.input], room)
            fed[tie.length] = as_length(used[tie.input])
        if wiring.started:
            fed[wiring.started] = np.full(sizes.shape(executable.specs[wiring.started].shape), state.runs > 0)
        state = state._replace(values=values, used=used, runs=state.runs + 1)
        return fed | values, self._moved_on(state, fed) if wiring.streamed else state

    def _moved_on(self, state: _State, fed: Mapping[str, Any]) -> _State:
        last, specs = {spec.name: fed[spec.name] for spec in self._executable.inputs}, self._executable.specs
        for each in self._wiring.streamed:
            shape = list(fed[each.input].shape)
            count, shape[each.axis] = shape[each.axis], 0
            last[each.input] = np.empty(shape, specs[each.input].dtype)
        return state._replace(seen=state.seen + count, last=last)

    def _keep(self, state: _State, outputs: dict[str, Any]) -> dict[str, Any]:
        values, used = state.values, state.used
        for tie in self._wiring.ties:
            value = outputs[tie.output]
            if tie.length:
                values[tie.input], start = _with_room(tie, values[tie.input], used[tie.input], value.shape[tie.axis])
                used[tie.input] = start + value.shape[tie.axis]
                values[tie.input][_along(tie.axis, start, used[tie.input])] = value
            elif not (tie.sticky and 0 in value.shape):
                values[tie.input] = value
        for tie in self._wiring.ties:
            outputs.pop(tie.output, None)
        self._state = _State({}, {}) if self.ending else state
        return outputs

    def state(self) -> dict[str, Array]:
        state = self._state
        values = {name: np.array(value) for name, value in state.values.items()}
        for tie in (tie for tie in self._wiring.ties if tie.length and tie.input in values):
            values[tie.input] = values[tie.input][_along(tie.axis, 0, state.used[tie.input])]
        last = {f"{_COUNTS}.{name}": np.array(value) for name, value in (state.last or {}).items()}
        return self._inner.state() | values | last | {_COUNTS: np.array([state.runs, state.seen], INT64)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._inner.set_state(state)
        if _COUNTS in state:
            ties, names = (
                [tie for tie in self._wiring.ties if tie.input in state],
                (s.name for s in self._executable.inputs),
            )
            values = {tie.input: np.array(state[tie.input], order="C") for tie in ties}
            used = {tie.input: values[tie.input].shape[tie.axis] if tie.length else 0 for tie in ties}
            last = {name: state[key] for name in names if (key := f"{_COUNTS}.{name}") in state}
            runs, seen = state[_COUNTS].tolist()
            self._state = _State(values, used, runs, seen, last or None)

    def reset(self) -> None:
        self._inner.reset()
        self._state = _State({}, {})

    def recover(self) -> None:
        self.ending = False
        self._inner.recover()


def _along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _with_room(tie: Tie, buffer: Array, used: int, room: int) -> tuple[Array, int]:
    """A full buffer moves to one of twice the size that it needs, without what will never be read again."""
    if used + room <= buffer.shape[tie.axis]:
        return buffer, used
    kept = used if tie.most < 0 else min(used, tie.most)
    shape = (*buffer.shape[: tie.axis], max(2 * (kept + room), _LEAST_ROOM), *buffer.shape[tie.axis + 1 :])
    larger = new_zeros(tie.input, shape, buffer.dtype)
    larger[_along(tie.axis, 0, kept)] = buffer[_along(tie.axis, used - kept, used)]
    return larger, kept
