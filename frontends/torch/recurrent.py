"""Converters for ATen's recurrent ops. Each direction of a layer is one native loop, after one product."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.ops.recurrent import Activation, Cell, GruCell, LstmCell, RnnCell, recur
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter
from graphkiln.frontends.torch.layers import linear

_MakeCell: TypeAlias = Callable[..., Cell]  # From the recurrent weights and their bias.


def _direction(
    call: AtenNode,
    make_cell: _MakeCell,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    backward: bool,
) -> list[Tensor]:
    """The output at every time, and the last states. After the weights come any biases, and then any projection."""
    weights = list(map(call.operand, weights))
    input_bias, state_bias = weights[2:4] if biased else (None, None)
    options = {"projection": weights[-1].transpose()} if len(weights) % 2 else {}
    cell = make_cell(weights[1].transpose(), state_bias, **options)
    return recur(cell, linear(call, x, weights[0], input_bias), states, backward=backward)


def _recurrence(kind: type[Cell], gates: Sequence[str], *activations: Activation) -> Converter:
    make_cell = partial(kind, gates, activations)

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
        x = x.swapaxes(0, 1) if batch_first else x
        ways = 2 if both_ways else 1
        share, last = len(weights) // (layers * ways), []
        for layer in range(layers):
            outputs = []
            for number in range(layer * ways, (layer + 1) * ways):
                states = [call.operand(state[number]) for state in _listed(initial)]
                own = weights[number * share : (number + 1) * share]
                y, *states = _direction(call, make_cell, x, states, own, biased, backward=number % ways == 1)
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
    y = x.new_empty(time, batch, states[0].shape[-1] * (2 if both_ways else 1))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(state.shape) for state in states)


CONVERTERS = {
    "lstm.input": _recurrence(LstmCell, ("input", "forget", "candidate", "output"), ops.sigmoid, ops.tanh, ops.tanh),
    "gru.input": _recurrence(GruCell, ("reset", "update", "candidate"), ops.sigmoid, ops.tanh),
    "rnn_tanh.input": _recurrence(RnnCell, ("candidate",), ops.tanh),
    "rnn_relu.input": _recurrence(RnnCell, ("candidate",), ops.relu),
}
