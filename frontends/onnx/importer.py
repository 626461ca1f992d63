"""Turns an ONNX model into a Graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, NodeProto, ValueInfoProto

from graphkiln.frontends.builder import Builder
from graphkiln.frontends.onnx.call import Call
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.frontends.onnx.files import element_type, read_tensor
from graphkiln.frontends.onnx.shapes import KnownValues
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.graph import Graph, post_order
from graphkiln.ir.signature import suggest
from graphkiln.ir.syntax import symbol_name

_STANDARD = ("", "ai.onnx")
_OLDEST_OPSET = 7  # Before it, broadcasting had other rules.


def import_model(model: ModelProto, folder: Path | None = None, outputs: Sequence[str] | None = None) -> Graph:
    """`folder` holds any external data. Only the nodes that `outputs` need are converted."""
    wanted = [output.name for output in model.graph.output] if outputs is None else outputs
    texts = (*wanted, model.graph.name, *(i.name for i in model.graph.input), *(n.name for n in model.graph.node))
    symbols = (dim.dim_param for info in model.graph.input for dim in info.type.tensor_type.shape.dim)
    for text in (*texts, *symbols, *(name for node in model.graph.node for name in (*node.output, node.op_type))):
        if not isinstance(text, str):
            raise GraphkilnError(f"the name {text!r:.60} is not UTF-8, so the model is damaged")
    nodes = _needed_nodes(model, wanted)
    _refuse_unsupported(nodes)
    importer = _Importer(model, folder)
    for node in nodes:
        importer.convert(node)
    graph = importer.builder.build({name: importer.value(name) for name in wanted})
    return replace(graph, source_ops={_label(node): node.op_type for node in nodes})


def _needed_nodes(model: ModelProto, outputs: Sequence[str]) -> list[NodeProto]:
    graph, nodes = model.graph, list(model.graph.node)
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    names = {*producers, *(value.name for value in (*graph.input, *graph.initializer))}
    for name in outputs:
        if name not in names:
            raise GraphkilnError(f"the model has no value named {name!r}{suggest(name, names)}")

    def producing(values: Sequence[str]) -> list[int]:
        return [producers[name] for name in values if name in producers]

    return [nodes[number] for number in post_order(producing(outputs), lambda n: producing(nodes[n].input))]


def _label(node: NodeProto) -> str:
    return str(node.name or next(name for name in node.output if name))


def _op_name(node: NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _refuse_unsupported(nodes: Sequence[NodeProto]) -> None:
    if missing := Counter(name for name in map(_op_name, nodes) if name not in CONVERTERS):
        listed = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in sorted(missing.items()))
        raise GraphkilnError(f"the model uses ONNX ops that are not supported: {listed}")


class _Importer:
    def __init__(self, model: ModelProto, folder: Path | None) -> None:
        self.folder = folder
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)
        if self.opset < _OLDEST_OPSET:
            raise GraphkilnError(f"opset {self.opset} is too old; convert the model to opset {_OLDEST_OPSET} or later")
        self.builder = Builder(model.graph.name)
        self.known = KnownValues(self.builder)
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.symbols: dict[object, str] = {}
        self.values: dict[str, Tensor] = {}
        for info in model.graph.input:
            if info.name not in self.initializers:
                self.values[info.name] = self._input(info)

    def value(self, name: str) -> Tensor:
        if name not in self.values:
            if name not in self.initializers:
                raise GraphkilnError(f"{name!r} is never defined, or depends on itself")
            self._define(name, self.builder._adopt(read_tensor(self.initializers[name], self.folder)))
        return self.values[name]

    def convert(self, node: NodeProto) -> None:
        label = _label(node)
        try:
            inputs = [self.value(name) if name else None for name in node.input]
            with self.builder.scope(label):
                call = Call(node, inputs, self.opset, self.builder, self.known, self.folder)
                results = CONVERTERS[_op_name(node)](call)
                for name, tensor in zip(
                    node.output, [results] if isinstance(results, Tensor) else results, strict=False
                ):
                    self._define(name, self.known.fold(tensor))
        except GraphkilnError as error:
            raise GraphkilnError(f"node {label!r} ({node.op_type}): {error}") from None
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
            raise GraphkilnError(f"node {label!r} ({node.op_type}) is malformed: {error}") from error

    def _define(self, name: str, tensor: Tensor) -> None:
        if name:
            self.values[name] = self.builder.name(name, tensor)

    def _input(self, info: ValueInfoProto) -> Tensor:
        tensor = info.type.tensor_type
        try:
            if not tensor.HasField("shape"):
                raise GraphkilnError("only tensors of a declared rank are supported")
            shape = [
                dim.dim_value
                if dim.HasField("dim_value") and dim.dim_value >= 0
                else self._symbol(dim.dim_param, f"{info.name}_{axis}")
                for axis, dim in enumerate(tensor.shape.dim)
            ]
            return self.builder.input(info.name, element_type(tensor.elem_type), shape)
        except GraphkilnError as error:
            raise GraphkilnError(f"input {info.name!r}: {error}") from None

    def _symbol(self, declared: str, position: str) -> str:
        """Axes that are declared with one name share a symbol. Every other axis has its own."""
        anonymous = declared in ("", "?", "None", "-1")
        key = object() if anonymous else declared
        if key not in self.symbols:
            name = symbol_name(position if anonymous else declared)
            while name in self.symbols.values():
                name += "_"
            self.symbols[key] = name
        return self.symbols[key]
