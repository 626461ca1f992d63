"""Finds the body of an op that is a function: the model's own, or one from ONNX's standard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, helper

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.frontends.onnx.call import Value
from graphkiln.frontends.onnx.lists import Ragged, Rows, TensorList
from graphkiln.frontends.tensor import Tensor

Opsets = Mapping[str, int]  # By domain; the standard one is "".
_OLDEST_OPSET = 7  # Before it, broadcasting had other rules.
_NEWEST_OPSET = 29  # That the converters were checked against.


def domain_of(proto: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def op_name(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".removeprefix(".")


def opsets_of(entries: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in sorted(entries, key=lambda entry: entry.version)}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


class Functions:
    def __init__(self, local: Iterable[FunctionProto]) -> None:
        self._local = {(domain_of(f), f.name, f.overload): f for f in local}

    def local(self, node: NodeProto) -> FunctionProto | None:
        return self._local.get((domain_of(node), node.op_type, node.overload))

    def body(self, node: NodeProto, opsets: Opsets, inputs: Sequence[Value]) -> FunctionProto:
        """Some standard bodies are written for the node's attributes and input types. Each carries its defaults."""
        if (found := self.local(node)) is not None:
            return found
        if (schema := standard_function(node, opsets)) is None:
            raise GraphkilnError(f"its op, {op_name(node)}, is not supported")
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((v for v in versions if v <= opsets[domain_of(node)]), default=min(versions))
        try:
            text = (
                schema.get_function_with_opset_version(version)
                if schema.has_function
                else schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), [_type(x).SerializeToString() for x in inputs]
                )
            )
        except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise GraphkilnError(f"ONNX cannot expand it: {error}") from None
        body: FunctionProto = FunctionProto.FromString(text)
        if not body.node:
            raise GraphkilnError("ONNX defines no function body for these attributes and input types")
        body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
        return body


def standard_function(node: NodeProto, opsets: Opsets) -> Any:
    """The op's schema, if it has a body. ONNX's type stubs leave out all that is needed of it."""
    try:
        schema: Any = onnx.defs.get_schema(
            node.op_type, min(opsets.get(domain_of(node), 0), 2**31 - 1), domain_of(node)
        )
    except (onnx.defs.SchemaError, TypeError):
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def require_modern(node: NodeProto, opset: int) -> None:
    """An older opset will do for an op that is the same in it."""
    if domain_of(node) or opset >= _OLDEST_OPSET:
        return
    with suppress(onnx.defs.SchemaError):
        if onnx.defs.get_schema(node.op_type, _OLDEST_OPSET).since_version <= opset:
            return
    raise GraphkilnError(f"opset {opset} is too old; convert the model to opset {_OLDEST_OPSET} or later")


def warn_if_newer(opsets: Opsets) -> None:
    """Most ops keep their meaning from one opset to the next. The installed onnx has the standard functions."""
    if (opset := opsets.get("", 0)) > (known := min(_NEWEST_OPSET, onnx.defs.onnx_opset_version())):
        log.warning(
            "the model has ONNX opset %d, and its ops are read as in %d, the newest that is known here; check its"
            " results, or upgrade %s",
            opset,
            known,
            "graphkiln" if opset > _NEWEST_OPSET else "onnx",
        )


def with_attributes(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function's body, with the caller's attributes in place of the references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        if (source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute) is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def _type(value: Value) -> onnx.TypeProto:
    if isinstance(value, TensorList):
        return helper.make_sequence_type_proto(_type(next(iter(value.tensors), None)))
    if isinstance(value, Rows):
        return helper.make_sequence_type_proto(_type(value.stacked.sum(0)))
    if isinstance(value, Ragged):
        return helper.make_sequence_type_proto(_type(value.flat))
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def reads_of(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its graphs take from around them."""
    yield from node.input
    for graph in subgraphs(node):
        own = {*(v.name for v in (*graph.input, *graph.initializer)), *(n for each in graph.node for n in each.output)}
        used = (*(name for each in graph.node for name in reads_of(each)), *(value.name for value in graph.output))
        yield from (name for name in used if name not in own)
