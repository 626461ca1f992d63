"""What can be told of a model before any of it is converted: which nodes are needed, and whether they are supported."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnx import NodeProto

from graphkiln.base.errors import GraphkilnError, unsupported_ops
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.frontends.onnx.functions import (
    Functions,
    Opsets,
    op_name,
    opsets_of,
    reads_of,
    standard_function,
    subgraphs,
)
from graphkiln.ir.graph import post_order

MAX_DEPTH = 32  # Of graphs and functions within each other.
MAX_NODES = 1_000_000  # With the model's own functions expanded.


def needed_nodes(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """In an order in which they can run."""
    nodes = list(nodes)
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}

    def producing(values: Sequence[str] | Iterator[str]) -> list[int]:
        return [producers[name] for name in values if name in producers]

    return [nodes[number] for number in post_order(producing(outputs), lambda n: producing(reads_of(nodes[n])))]


def refuse_unsupported(nodes: Sequence[NodeProto], opsets: Opsets, functions: Functions) -> None:
    """One error lists every op that is missing. Each function is looked at once, however often it is called."""
    missing: Counter[str] = Counter()
    sizes: dict[int, int] = {}

    def size_of(nodes: Sequence[NodeProto], opsets: Opsets, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise GraphkilnError(f"graphs and functions nest more than {MAX_DEPTH} deep, or a function calls itself")
        total = len(nodes)
        for node in nodes:
            for text in (node.name, node.op_type, node.domain, *node.input, *node.output):
                require_text(text)
            total += sum(size_of(graph.node, opsets, depth + 1) for graph in subgraphs(node))
            if (function := functions.local(node)) is not None:
                if id(function) not in sizes:
                    sizes[id(function)] = size_of(
                        function.node, {**opsets, **opsets_of(function.opset_import)}, depth + 1
                    )
                total += sizes[id(function)]
            elif op_name(node) not in CONVERTERS and standard_function(node, opsets) is None:
                missing[op_name(node)] += 1
        return total

    if size_of(nodes, opsets, 0) > MAX_NODES:
        raise GraphkilnError(f"the model has more than {MAX_NODES:,} nodes once its functions are expanded")
    if missing:
        raise unsupported_ops("ONNX", missing)


def require_text(name: object) -> None:
    """Protobuf hands over a string that it cannot decode as bytes."""
    if not isinstance(name, str):
        raise GraphkilnError(f"the name {name!r:.60} is not UTF-8, so the model is damaged")
