"""Refuses a model to which onnxruntime gives another meaning than ONNX's standard does. graphkiln follows that."""

from onnx import GraphProto, ModelProto, numpy_helper

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.onnx.functions import op_name, subgraphs


def refuse_differences(model: ModelProto) -> None:
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:  # It grows by those of each inner graph.
        for graph in subgraphs(node):
            nodes += graph.node
            if op_name(node) == "Loop" and not any(node.input[1:2]) and _may_stop(graph):
                raise GraphkilnError(
                    f"node {node.name or node.output[0]!r} is a Loop with no `cond` input, "
                    "which onnxruntime lets its body end, and the standard does not"
                )


def _may_stop(body: GraphProto) -> bool:
    """Unless its condition is the one that it was given, or its own constant that is true."""
    makers = {name: node for node in body.node for name in node.output}
    name = body.output[0].name
    while (maker := makers.pop(name, None)) and maker.op_type in ("Identity", "Cast"):
        name = maker.input[0]
    constants = [tensor for tensor in body.initializer if tensor.name == name]
    if maker and maker.op_type == "Constant":
        constants = [attribute.t for attribute in maker.attribute if attribute.name == "value"]
    return name != body.input[1].name and not any(numpy_helper.to_array(tensor).all() for tensor in constants)
