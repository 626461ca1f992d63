"""Converters for ONNX's recurrent ops. Each direction is one native loop, after one product with all the inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.activations import ACTIVATIONS
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import compute_type

_Function: TypeAlias = Callable[[Tensor], Tensor]
_Step: TypeAlias = Callable[..., list[Tensor]]  # From the projected input and the states to the next states.
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction. Their last axis holds the gates side by side."""

    call: OnnxNode
    weights: Tensor  # The recurrent ones.
    biases: Tensor  # For the input and for the recurrence.
    peepholes: Tensor | None
    functions: Sequence[_Function]

    def gates(self, x: Tensor, count: int) -> list[Tensor]:
        size = self.weights.shape[0]
        return [x[..., gate * size : (gate + 1) * size] for gate in range(count)]

    def activate(self, number: int, x: Tensor) -> Tensor:
        limit = self.call.attr("clip", None)
        return self.functions[number](x if limit is None else ops.minimum(ops.maximum(x, -limit), limit))


def _rnn(d: _Direction) -> tuple[Tensor, _Step]:
    return d.biases.sum(0), lambda x, h: [d.activate(0, h @ d.weights + x)]


def _gru(d: _Direction) -> tuple[Tensor, _Step]:
    size, linear = d.weights.shape[0], d.call.attr("linear_before_reset", 0)

    def step(x: Tensor, h: Tensor) -> list[Tensor]:
        both = h @ d.weights + d.biases[1] if linear else h @ d.weights[:, : 2 * size]
        update, reset = (d.activate(0, a + b) for a, b in zip(d.gates(x, 2), d.gates(both, 2), strict=True))
        recalled = reset * both[:, 2 * size :] if linear else (reset * h) @ d.weights[:, 2 * size :]
        return [(1 - update) * d.activate(1, recalled + x[:, 2 * size :]) + update * h]

    return d.biases[0] if linear else d.biases.sum(0), step


def _lstm(d: _Direction) -> tuple[Tensor, _Step]:
    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = d.gates(h @ d.weights + x, 4)  # Input, output, forget and cell.

        def gate(number: int, cell: Tensor) -> Tensor:
            total = sums[number]
            return d.activate(0, total if d.peepholes is None else total + d.gates(d.peepholes, 3)[number] * cell)

        admitted = gate(0, c)
        kept = 1 - admitted if d.call.attr("input_forget", 0) else gate(2, c)
        c = kept * c + admitted * d.activate(1, sums[3])
        return [gate(1, c) * d.functions[2](c), c]

    return d.biases.sum(0), step


@dataclass(frozen=True)
class _Recurrence:
    cell: Callable[[_Direction], tuple[Tensor, _Step]]  # Gives the bias to add before the loop, and the step.
    gates: int
    states: int
    activations: list[str]

    def convert(self, call: OnnxNode) -> list[Tensor]:
        if (backwards := _BACKWARDS.get(call.attr("direction", "forward"))) is None:
            raise GraphkilnError(f"direction {call.attr('direction')!r:.40} is unknown")
        if call[0].ndim != 3:
            raise GraphkilnError(f"the input must have rank 3, not be {call[0]}")
        swapped, ways = call.attr("layout", 0), len(backwards)
        x = (call[0].swapaxes(0, 1) if swapped else call[0]).astype(compute_type(call[0].dtype))
        (_, batch, depth), size = x.shape, call.attr("hidden_size", call[2].shape[-1])

        def given(position: int, *shape: Dim) -> Tensor:
            """Zeros, if it is left out."""
            if (tensor := call.optional(position)) is None:
                return like(x, 0).broadcast_to(shape)
            fixed = (pair for pair in zip(tensor.shape, shape, strict=True) if set(map(type, pair)) == {int})
            if tensor.ndim != len(shape) or any(a != b for a, b in fixed):
                raise GraphkilnError(f"input {call.proto.input[position]!r} must be {list(shape)}, not {tensor}")
            return like(x, tensor).reshape(shape)

        width, functions = self.gates * size, self._functions(call, ways)
        w, r, b = given(1, ways, width, depth), given(2, ways, width, size), given(3, ways, 2 * width)
        initial = [
            given(5 + n, batch, ways, size).swapaxes(0, 1) if swapped else given(5 + n, ways, batch, size)
            for n in range(self.states)
        ]
        results = []
        for way, backward in enumerate(backwards):
            peepholes = None if call.optional(7) is None else given(7, ways, 3 * size)[way]
            bias, step = self.cell(
                _Direction(call, r[way].transpose(), b[way].reshape(2, width), peepholes, functions[way])
            )
            driven = x @ w[way].transpose()
            driven = driven if call.optional(3) is None else driven + bias
            results.append(_scan(call, step, driven, [state[way] for state in initial], backward))
        y, *last = (ops.concat([x[..., None, :, :] for x in each], -3) for each in zip(*results, strict=True))
        outputs = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)] if swapped else [y, *last]
        return [like(call[0], output) for output in outputs]

    def _functions(self, call: OnnxNode, ways: int) -> list[list[_Function]]:
        """For each direction. Each function that has an alpha or a beta takes the next from a list."""
        count = len(self.activations)
        names = [name.decode(errors="replace") for name in call.attr("activations", ())] or self.activations * ways
        known = {name.lower(): activation for name, activation in ACTIVATIONS.items()}
        if len(names) < count * ways or any(name.lower() not in known for name in names):
            raise GraphkilnError(f"it needs {count * ways} activations from {', '.join(ACTIVATIONS)}, not {names}")
        lists = {name: iter(call.attr(f"activation_{name}", ())) for name in ("alpha", "beta")}
        functions = [known[name.lower()].given(lambda which, default: next(lists[which], default)) for name in names]
        return [functions[way * count : (way + 1) * count] for way in range(ways)]


def _scan(call: OnnxNode, step: _Step, driven: Tensor, initial: list[Tensor], backward: bool) -> list[Tensor]:
    """The first state at every time, and each one's last value. Past its length, a row gives zeros and stands still."""
    (time, batch, _), ends = driven.shape, call.optional(4)
    if ends is not None:  # The gather fails the run for a length that is out of range.
        ends = ops.take(call.builder.arange(time + 1), ends.astype(np.uint64)).reshape(batch, 1)
    blank, collects = like(driven, 0).broadcast_to([time, *initial[0].shape]), bool(call.proto.output[0])

    def body(count: Tensor, values: list[Tensor]) -> list[Tensor]:
        now, old = -count + (time - 1) if backward else count, values[: len(initial)]
        new = step(ops.take(driven, now), *old)
        row = new[0] if ends is None else ops.where(now < ends, new[0], 0)
        new = new if ends is None else [ops.where(now < ends, a, b) for a, b in zip(new, old, strict=True)]
        return [*new, ops.scatter(values[-1], row, now)] if collects else new

    final = call.builder._loop(time, [*initial, *[blank] * collects], body)
    return [final.pop() if collects else blank, *final]


CONVERTERS: dict[str, Converter] = {
    "GRU": _Recurrence(_gru, gates=3, states=1, activations=["Sigmoid", "Tanh"]).convert,
    "LSTM": _Recurrence(_lstm, gates=4, states=2, activations=["Sigmoid", "Tanh", "Tanh"]).convert,
    "RNN": _Recurrence(_rnn, gates=1, states=1, activations=["Tanh"]).convert,
}
