"""Recurrent cells, and the native loop that runs one over a sequence.

The product with the input does not depend on the states, so a front end takes it for all times at once, before the
loop. A cell gets one time's share of it, called `driven`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.frontends.ops.arrays import full_like
from graphkiln.frontends.ops.basic import scatter, take, where
from graphkiln.frontends.tensor import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Cell:
    gates: Sequence[str]  # Their names, in the order in which they lie side by side in the last axis.
    activations: Sequence[Activation]
    weights: Tensor  # Of the product with the hidden state.
    bias: Tensor | None = None  # Added to that product.
    rounded: Activation = lambda hidden: hidden  # What the product sees of the hidden state.

    def step(self, driven: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """The next states. The first is the hidden state, which is also the output."""
        raise NotImplementedError

    def recall(self, hidden: Tensor) -> Tensor:
        product = self.rounded(hidden) @ self.weights
        return product if self.bias is None else product + self.bias

    def columns(self, x: Tensor, gate: str) -> Tensor:
        size, place = self.weights.shape[-1] // len(self.gates), self.gates.index(gate)
        return x[..., place * size : (place + 1) * size]


@dataclass(frozen=True)
class RnnCell(Cell):
    def step(self, driven: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [self.activations[0](self.recall(states[0]) + driven)]


@dataclass(frozen=True)
class GruCell(Cell):
    """Its gates are "reset" and "update", in either order, and "candidate". The second activation is for the last."""

    resets_first: bool = False  # The reset gate scales the hidden state, and not its product. There is then no bias.

    def step(self, driven: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden,), (on_gate, on_candidate) = states, self.activations
        recalled = hidden @ self.weights[:, : 2 * hidden.shape[-1]] if self.resets_first else self.recall(hidden)
        update, reset = (on_gate(self.columns(driven, g) + self.columns(recalled, g)) for g in ("update", "reset"))
        if self.resets_first:
            memory = (reset * hidden) @ self.columns(self.weights, "candidate")
        else:
            memory = reset * self.columns(recalled, "candidate")
        return [(1 - update) * on_candidate(memory + self.columns(driven, "candidate")) + update * hidden]


@dataclass(frozen=True)
class LstmCell(Cell):
    """Its gates are "input", "forget", "output" and "candidate".

    The activations are for the first three, for the candidate, and for the cell state on its way to the output.
    """

    peepholes: Tensor | None = None  # Each gate's weights for the cell state, in the order of `gates`.
    coupled: bool = False  # The forget gate is one minus the input gate.
    projection: Tensor | None = None  # Of the output.

    def step(self, driven: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden, cell), (on_gate, on_candidate, on_cell) = states, self.activations
        sums = self.recall(hidden) + driven

        def gate(name: str, cell: Tensor) -> Tensor:
            total = self.columns(sums, name)
            return on_gate(total if self.peepholes is None else total + self.columns(self.peepholes, name) * cell)

        input_gate = gate("input", cell)
        forget_gate = 1 - input_gate if self.coupled else gate("forget", cell)
        cell = forget_gate * cell + input_gate * on_candidate(self.columns(sums, "candidate"))
        hidden = gate("output", cell) * on_cell(cell)
        return [hidden if self.projection is None else hidden @ self.projection, cell]


def recur(
    cell: Cell,
    driven: Tensor,
    initial: Sequence[Tensor],
    *,
    backward: bool,
    lengths: Tensor | None = None,
    collects: bool = True,
) -> list[Tensor]:
    """The output at every time, and then the last states. `driven` is [time, batch, width].

    Past its length, a row gives zeros and keeps its states. Without `collects`, all the outputs are left as zeros.
    """
    builder, (time, batch, _) = driven.builder, driven.shape
    # The gather fails the run for a length that is out of range.
    ends = None if lengths is None else take(builder.arange(time + 1), lengths.astype("uint64")).reshape(batch, 1)
    blank = full_like(driven, 0, [time, *initial[0].shape])

    def body(count: Tensor, values: list[Tensor]) -> list[Tensor]:
        now, old = -count + (time - 1) if backward else count, values[: len(initial)]
        new = cell.step(take(driven, now), old)
        output = new[0] if ends is None else where(now < ends, new[0], 0)
        new = new if ends is None else [where(now < ends, a, b) for a, b in zip(new, old, strict=True)]
        return [*new, scatter(values[-1], output, now)] if collects else new

    final = builder.loop(time, [*initial, blank] if collects else initial, body)
    return [final.pop() if collects else blank, *final]
