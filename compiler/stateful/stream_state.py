"""What a stream carries from run to run, and the inputs that tell a run its place in the signal."""

from collections.abc import Iterable
from dataclasses import replace

from graphkiln.compiler.passes.rewrite import zero
from graphkiln.compiler.stateful.binding import bind_state
from graphkiln.compiler.stateful.nodes import length_input
from graphkiln.ir import dims
from graphkiln.ir.dims import Shape, Symbol
from graphkiln.ir.dtypes import INT64, UINT8, DType
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op
from graphkiln.ir.streaming import FINAL, SEEN, Streaming, TimeAxis


class StreamState:
    def __init__(self, symbol: Symbol) -> None:
        # The positions before this run, those in it, and 1 if it ends the signal.
        self.seen, self.chunk, self.final = (dims.symbol(f"{symbol}_{part}") for part in ("seen", "chunk", "final"))
        self.symbols = {self.seen, self.chunk, self.final}  # These and the lengths of the states that grow.
        self.updates: dict[Node, Node] = {}  # Each state's value in the next run.
        self.read_back: dict[Node, int] = {}  # Of some states that grow, only this many last positions are read again.

    def new(self, dtype: DType, shape: Shape) -> Node:
        """A state that starts as zeros. Its next value is to be put in `updates`."""
        node = make(Op.INPUT, name=f"graphkiln.state{len(self.updates)}", dtype=dtype, shape=shape)
        self.updates[node] = node
        return node

    def growing_length(self) -> dims.Poly:
        """The length of an axis along which the next new state grows. It starts as 0."""
        length = dims.symbol(f"{self.seen}_kept{len(self.updates)}")
        self.symbols.add(length)
        return length

    def bind(self, graph: Graph, inputs: Iterable[TimeAxis], outputs: Iterable[TimeAxis], delay: int) -> Graph:
        """Adds the states to a graph that reads them."""
        seen, seen_next = (
            length_input(SEEN, self.seen),
            make(Op.BROADCAST, zero(UINT8), shape=(self.seen + self.chunk, 0)),
        )
        final = make(Op.INPUT, name=FINAL, dtype=INT64, shape=(self.final,), default=())
        updates = {**self.updates, seen: seen_next}
        pairs = {state.attrs["name"]: f"{state.attrs['name']}.next" for state in updates}
        graph = replace(
            graph,
            inputs=(*graph.inputs, final, *updates),
            outputs={**graph.outputs, **dict(zip(pairs.values(), updates.values(), strict=True))},
            streaming=Streaming(inputs=tuple(inputs), delay=delay, outputs=tuple(outputs)),
        )
        return bind_state(graph, pairs, {state.attrs["name"]: most for state, most in self.read_back.items()})
