"""Runs a model once on its own kernels, and keeps what each of them read and wrote."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.instruments.calls import Call
from graphkiln.instruments.scoping import fully_named
from graphkiln.instruments.watch import watch
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.interpreter import leaves_of
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Watched
from graphkiln.runtime.executor import Executor


@dataclass(frozen=True)
class Capture(Mapping[Node, Array]):
    """The values of a plan's leaves and kernel results. A result is copied out each time that it is asked for."""

    graph: Graph  # As imported.
    scheduled: Scheduled
    sizes: Sizes
    leaves: dict[Node, Array]
    watched: dict[Node, Watched]
    executor: Executor

    def __getitem__(self, node: Node) -> Array:
        if node.op is Op.CONSTANT:
            value: Array = node.attrs["value"]
            return value
        if node in self.leaves:
            return self.leaves[node]
        return self.executor.value(self.watched[node].value)  # It is empty in a branch that was not taken.

    def __iter__(self) -> Iterator[Node]:
        return iter((*self.leaves, *self.watched))

    def __len__(self) -> int:
        return len(self.leaves) + len(self.watched)


def capture(call: Call) -> Capture:
    recipe = call.program.recipe
    graph = fully_named(recipe.graph())
    scheduled = recipe.plan(graph)
    instrumented, watched = watch(scheduled, {*(group.root for group in scheduled.fused.groups), *scheduled.joins})
    executor, memory = call.executor(recipe.load(instrumented)), recipe.device.memory
    leaves, _ = leaves_of(graph, call.feeds, {name: np.array(x.on_host(memory)) for name, x in executor.state.items()})
    for node in scheduled.fused.graph.states:  # Its kernels see a state's whole buffer, with any spare room.
        leaves.setdefault(node, np.array(memory.on_host(executor.state[node.attrs["name"]].array)))
    return Capture(graph, scheduled, executor.trace(call.feeds)[1].sizes, leaves, watched, executor)
