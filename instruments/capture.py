"""Runs a model once on its own kernels, and keeps what each of them read and wrote."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.engine.session import Session
from graphkiln.instruments.scoping import fully_named
from graphkiln.instruments.watch import watch
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Watched
from graphkiln.ir.signature import check_feeds
from graphkiln.runtime.runner import Executor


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
        buffer = self.watched[node].value
        shape = self.sizes.shape(self.executor.plan.buffers[buffer].shape)  # Empty in a branch that was not taken.
        return self.executor.read(buffer, buffer).view(node.dtype).reshape(shape)

    def __iter__(self) -> Iterator[Node]:
        return iter((*self.leaves, *self.watched))

    def __len__(self) -> int:
        return len(self.leaves) + len(self.watched)


def capture(session: Session, feeds: Mapping[str, Any]) -> Capture:
    """On a copy of the model's state."""
    recipe, state = session.recipe, session.private_runner()._state()
    graph = fully_named(recipe.graph())
    scheduled = recipe.plan(graph)
    instrumented, watched = watch(scheduled, {group.root for group in scheduled.fused.groups})
    executor = recipe.load(instrumented).executor()
    executor.set_state(state)
    arrays, _ = check_feeds(graph.input_specs, executor.completed(feeds))
    sizes = executor.trace(feeds)[1].sizes
    leaves = dict(zip(graph.inputs, arrays, strict=True))
    for node in (node for node in graph.nodes if node.op is Op.STATE):
        initial = node.attrs["value"]
        leaves[node] = state.get(node.attrs["name"], initial).view(node.dtype).reshape(initial.shape)
    return Capture(graph, scheduled, sizes, leaves, watched, executor)


def completed(session: Session, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the inputs that the model's next run would feed by itself."""
    return session.private_runner()._open().completed(feeds)
