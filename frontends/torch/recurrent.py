"""Converters for ATen's recurrent ops. Each direction of a layer is one native loop, after one product."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter
from graphkiln.frontends.torch.layers import linear

# From the gates' sums over the input and over the last output, and the states, to the next states.
_Cell: TypeAlias = Callable[..., list[Tensor]]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x[:, gate * size : (gate + 1) * size] for gate in range(count)]


def _lstm(driven: Tensor, recalled: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    admit, keep, candidate, emit = _gates(recalled + driven, 4)
    c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(candidate)
    return [ops.sigmoid(emit) * ops.tanh(c), c]


def _gru(driven: Tensor, recalled: Tensor, h: Tensor) -> list[Tensor]:
    x, r = _gates(driven, 3), _gates(recalled, 3)
    candidate = ops.tanh(x[2] + ops.sigmoid(x[0] + r[0]) * r[2])
    return [(h - candidate) * ops.sigmoid(x[1] + r[1]) + candidate]


def _direction(
    call: AtenNode,
    cell: _Cell,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    backward: bool,
) -> list[Tensor]:
    """The output at every time, and the last states. After the weights come any biases, and then any projection."""
    input_bias, state_bias = weights[2:4] if biased else (None, None)
    driven, time = linear(call, x, weights[0], input_bias), x.shape[0]

    def body(count: Tensor, values: list[Tensor]) -> list[Tensor]:
        (outputs, *old), now = values, -count + (time - 1) if backward else count
        h, *rest = cell(ops.take(driven, now), linear(call, old[0], weights[1], state_bias), *old)
        h = linear(call, h, weights[-1]) if len(weights) % 2 else h
        return [ops.scatter(outputs, h, now), h, *rest]

    return call.builder._loop(time, [call.operand(0).broadcast_to([time, *states[0].shape]), *states], body)


def _recurrence(cell: _Cell) -> Converter:
    def convert(
        call: AtenNode,
        x: Tensor,
        initial: Tensor | list[Tensor],
        weights: Sequence[Tensor],
        biased: bool,
        layers: int,
        dropout: float,
        train: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        if dropout and train and layers > 1:
            raise GraphkilnError("dropout between layers is for training; call eval() on the model")
        x, ways = x.swapaxes(0, 1) if batch_first else x, 1 + both_ways
        share, last = len(weights) // (layers * ways), []
        for layer in range(layers):
            outputs = []
            for number in range(layer * ways, (layer + 1) * ways):
                states = [call.operand(state[number]) for state in _listed(initial)]
                own = weights[number * share : (number + 1) * share]
                y, *states = _direction(call, cell, x, states, own, biased, backward=number % ways == 1)
                outputs.append(y)
                last.append([state[None] for state in states])
            x = ops.concat(outputs, -1)
        return [x.swapaxes(0, 1) if batch_first else x, *map(ops.concat, zip(*last, strict=True))]

    return convert


def _listed(states: Any) -> list[Any]:
    return list(states) if isinstance(states, list | tuple) else [states]


def result_examples(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """For tracing. PyTorch finds these by unrolling the loop, which takes long and fixes its length."""
    (*_, both_ways, batch_first), states = options, _listed(initial)
    time, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    y = x.new_empty(time, batch, states[0].shape[-1] * (1 + both_ways))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(state.shape) for state in states)


CONVERTERS = {
    "lstm.input": _recurrence(_lstm),
    "gru.input": _recurrence(_gru),
    "rnn_tanh.input": _recurrence(lambda driven, recalled, h: [ops.tanh(recalled + driven)]),
    "rnn_relu.input": _recurrence(lambda driven, recalled, h: [ops.relu(recalled + driven)]),
}
