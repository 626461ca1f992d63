"""A graph that Dynamo has captured, split into what kernels compute and what is left to PyTorch.

What is left computes nothing. It writes the inputs that the program mutates, and makes the outputs that share memory
with an input or with each other, as views.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.importer import Importer, needed_nodes, refuse_unsupported
from graphkiln.frontends.torch.movement import viewed
from graphkiln.frontends.torch.tensors import check_tensor, from_array, gpu_among, inverse, memory_order
from graphkiln.frontends.torch.tracing import trace
from graphkiln.ir.graph import Graph

SEED = "random_seed"  # The input that a graph with random ops has.


class Feed(NamedTuple):
    name: str
    position: int  # Among the arguments.
    order: list[int] | None = None  # Of a tensor's axes in memory, unless that is their own.

    def tensor(self, args: Sequence[Any]) -> Any:
        return args[self.position].permute(self.order) if self.order else args[self.position]


class _StatelessBuilder(Builder):
    """A captured graph's only state would be the counter of its random ops. Each call draws that from PyTorch."""

    _seed: Tensor | None = None

    def state(self, name: str, initial: Any, **_: Any) -> Tensor:
        if self._seed is None:
            self._seed = self.input(SEED, np.uint64, [])
        return self._seed

    def update(self, state: Tensor, value: Tensor) -> None:
        pass


class Captured:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self.names = [node.name for node in placeholders]
        examples = [node.meta["example_value"] for node in placeholders]
        for name, example in zip(self.names, examples, strict=True):
            if isinstance(example, torch.Tensor):
                check_tensor(f"input {name!r}", example)
        self._trace = trace(module, examples)
        self.gpu = gpu_among(node.meta.get("val") for node in self._trace.module.graph.nodes)
        self._results: list[Node] = []
        self.finish = self._split()
        self._nodes = needed_nodes(self._trace.module.graph, self._results)
        refuse_unsupported(self._nodes)
        needed, self.computes = set(self._nodes), bool(self._nodes)
        self.read = [position for position, node in enumerate(self._trace.inputs) if node in needed]
        self.written = [position for position, node in enumerate(self._trace.inputs) if node in self._trace.mutated]

    def graph(self, constants: Mapping[int, torch.Tensor]) -> tuple[Graph, list[Feed]]:
        """With the arguments at some positions fixed. Tensors come and go with their axes in the order of memory."""
        importer, inputs = Importer(self._trace, _StatelessBuilder("torch.compile")), self._trace.inputs
        feeds: list[Feed] = []
        tensors = [p for p in self.read if isinstance(inputs[p].meta["val"], torch.Tensor) and p not in constants]
        importer.name_symbols({inputs[position]: self.names[position] for position in tensors}, {})
        for position, node in enumerate(inputs):  # Dynamo also passes each length, so only the others are new.
            if importer.scalars.unbound(node.meta["val"]):
                importer.input(node, self.names[position])
                feeds.append(Feed(self.names[position], position))
        for position in tensors:
            feed = Feed(self.names[position], position, _order(inputs[position]))
            importer.input(inputs[position], feed.name, feed.order)
            feeds.append(feed)
        for position, value in constants.items():
            importer.constant(inputs[position], value)
        importer.convert(self._nodes)
        outputs = {}
        for node in self._results:
            value, order = importer.result(node), _order(node)
            outputs[node.name] = value.transpose(*order, *range(len(order), value.ndim)) if order else value
        return importer.build(outputs or {"asserted": importer.builder.constant(True)}), feeds

    def _split(self) -> Callable[[Sequence[Any], Mapping[str, Any]], Any]:
        """The function from the arguments and the model's outputs to what Dynamo expects."""
        traced, graph = self._trace, torch.fx.Graph()
        arguments, arrays = graph.placeholder("arguments"), graph.placeholder("arrays")
        made: dict[Node, Node] = {}

        def argument(node: Node) -> Node:
            return graph.call_function(operator.getitem, (arguments, traced.inputs.index(node)))

        def computed(node: Node) -> Node:
            self._results.append(node)
            array, example = graph.call_function(operator.getitem, (arrays, node.name)), node.meta["val"]
            if not isinstance(example, torch.Tensor):
                return graph.call_function(_number, (array,))
            tensor = graph.call_function(from_array, (array, example.dtype, example.device))
            return graph.call_method("permute", (tensor, inverse(order))) if (order := _order(node)) else tensor

        def base(node: Node) -> Node:
            while node not in traced.mutated.values() and (source := viewed(node)) is not None:
                node = source
            return node

        def make(node: Node) -> Node:
            if node not in made:
                shared = base(node) in made or base(node).op == "placeholder" or sharers[base(node)] > 1
                if node.op == "placeholder":
                    made[node] = argument(node)
                else:
                    made[node] = graph.node_copy(node, make) if shared and base(node) is not node else computed(node)
            return made[node]

        for node, value in traced.mutated.items():
            target = argument(node)
            graph.call_function(_write, (target, computed(value)))
            made[value] = target
        sharers = Counter(base(node) for node in set(traced.outputs) if isinstance(node, Node))
        graph.output(torch.fx.map_arg(tuple(traced.outputs), make))
        return torch.fx.GraphModule({}, graph).forward  # type: ignore[no-any-return]


def _order(node: Node) -> list[int] | None:
    order = memory_order(node.meta["val"]) if isinstance(node.meta["val"], torch.Tensor) else []
    return None if order == sorted(order) else order


def _number(array: Any) -> Any:
    return (array if isinstance(array, np.ndarray) else array.numpy()).item()


def _write(target: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)
