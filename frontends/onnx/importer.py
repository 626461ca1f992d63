"""Turns an ONNX model into a Graph. Functions and the graphs that nodes hold are expanded in place."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder
from graphkiln.frontends.known_values import KnownValues
from graphkiln.frontends.onnx.branches import on_both_sides, settled
from graphkiln.frontends.onnx.call import Forked, OnnxNode, Value
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.frontends.onnx.functions import (
    Functions,
    Opsets,
    domain_of,
    op_name,
    opsets_of,
    require_modern,
    warn_if_newer,
    with_attributes,
)
from graphkiln.frontends.onnx.inputs import Inputs
from graphkiln.frontends.onnx.narrow_types import NARROW_TYPES, constant_of, keep_type
from graphkiln.frontends.onnx.precision import UnroundedBuilder
from graphkiln.frontends.onnx.survey import MAX_DEPTH, needed_nodes, refuse_unsupported, require_text
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.graph import Graph
from graphkiln.ir.signature import TensorSpec, suggest
from graphkiln.ir.undecided import Answer, NoDefaultError, OfInput, Question, UndecidedError

_MAX_IMPORTS = 1024  # Of one graph, over all the loops around it.
_CASTS = "Cast", "CastLike"
_MAX_NAMED = 6  # Of the nodes around a fault, in its message.


def import_model(
    model: ModelProto,
    folder: Folder | None = None,
    outputs: Sequence[str] | None = None,
    answers: Mapping[Question, Answer] | None = None,
) -> Graph:
    """`folder` holds any external data. Only the nodes that `outputs` need are converted."""
    graph, opsets = model.graph, opsets_of(model.opset_import)
    wanted = [output.name for output in graph.output] if outputs is None else outputs
    names = {
        *(name for node in graph.node for name in node.output),
        *(v.name for v in (*graph.input, *graph.initializer)),
    }
    for name in (*wanted, graph.name, *names):
        require_text(name)
    for name in wanted:
        if name not in names or not name:
            raise GraphkilnError(f"the model has no value named {name!r}{suggest(name, names)}")
    for output in graph.output:
        if output.name in wanted and (code := output.type.tensor_type.elem_type) in NARROW_TYPES:
            raise GraphkilnError(f"type {TensorProto.DataType.Name(code)} is not supported for an output")
    defaults = {x.name for x in graph.input} & {x.name for x in graph.initializer}
    if unknown := _overridden(answers or {}) - defaults:
        raise NoDefaultError(min(unknown), suggest(min(unknown), defaults))
    nodes, functions = needed_nodes(graph.node, wanted), Functions(model.functions)
    resumed = any(not (isinstance(asked, OfInput) and asked.wanted in ("axes", "fed")) for asked in answers or ())
    if not answers:  # Once for a model, not for each of its cases.
        warn_if_newer(opsets)
    refuse_unsupported(nodes, opsets, functions)

    shared = _Import(UnroundedBuilder(graph.name), folder, functions, answers or {})
    try:
        results = shared.run(graph, nodes, opsets, wanted)
    except UndecidedError as error:
        kept, question = model if resumed else copy.deepcopy(model), error.question  # The caller may change theirs.
        error.outputs = list(wanted)
        error.inputs = [TensorSpec(x.attrs["name"], x.dtype, x.shape) for x in shared.builder.inputs]
        error.resume = lambda answer, known=shared.answers: import_model(
            kept, folder, outputs, {**known, question: answer}
        )  # type: ignore[misc]
        raise
    return replace(shared.builder.build(results), source_ops=shared.source_ops)


def _overridden(answers: Mapping[Question, Answer]) -> set[str]:
    return {asked.name for asked in answers if isinstance(asked, OfInput) and asked.wanted == "fed"}


@dataclass(frozen=True)
class _Import:
    """What all the scopes of one model share."""

    builder: UnroundedBuilder
    folder: Folder | None
    functions: Functions
    answers: Mapping[Question, Answer]
    source_ops: dict[str, str] = field(default_factory=dict)

    def run(
        self, graph: GraphProto, nodes: Sequence[NodeProto], opsets: Opsets, wanted: Sequence[str]
    ) -> dict[str, Tensor]:
        scope = _Scope(self, KnownValues(self.builder), opsets, ChainMap({t.name: t for t in graph.initializer}))
        inputs = Inputs(self.builder, self.answers)
        fed = _overridden(self.answers)
        scope.values |= {x.name: inputs.declare(x) for x in graph.input if x.name in fed or x.name not in scope.values}
        if inputs.unranked:
            raise UndecidedError(inputs.unranked[0])
        values = [settled(self.builder, value) for value in scope.evaluate(nodes, wanted)]
        results = dict(zip(wanted, values, strict=True))
        if others := [name for name, value in results.items() if not isinstance(value, Tensor)]:
            raise GraphkilnError(f"output {others[0]!r} is a sequence or is empty, but only tensors can be returned")
        return {name: value for name, value in results.items() if isinstance(value, Tensor)}


@dataclass
class _Scope:
    """One graph, or one call of a function."""

    shared: _Import
    known: KnownValues
    opsets: Opsets
    values: ChainMap[str, Value | TensorProto]  # An initializer is read when it is first used.
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # Those that a function was called with.
    caller: str = ""  # The node that a standard function's nodes are the parts of.
    prefix: str = ""  # Of the labels in one of the model's own functions.
    depth: int = 0
    copies: int = 1

    def evaluate(self, nodes: Iterable[NodeProto], outputs: Iterable[str]) -> list[Value]:
        for node in nodes:
            self._convert(with_attributes(node, self.attributes))
        return list(map(self._value, outputs))

    def _value(self, name: str) -> Value:
        if not name:
            return None
        if name not in self.values:
            raise GraphkilnError(f"{name!r} is never defined, or depends on itself")
        if isinstance(value := self.values[name], TensorProto):
            builder, home = self.shared.builder, next(each for each in self.values.maps if name in each)
            home[name] = value = constant_of(builder, value, self.shared.folder)
            return (
                builder.name(name, value) if home is self.values.maps[-1] and not self.caller + self.prefix else value
            )
        return value

    def _convert(self, node: NodeProto) -> None:
        own = str(node.name or next((name for name in node.output if name), node.op_type))
        label, builder = self.caller or self.prefix + own, self.shared.builder
        self.shared.source_ops.setdefault(label, node.op_type)
        try:
            inputs = list(map(self._value, node.input))
            with builder.scope(label):
                for name, value in zip(node.output, self.results(node, inputs, label), strict=False):
                    if isinstance(value, Tensor):
                        value = builder.rounded(value) if node.op_type in _CASTS and not self.caller else value
                        value = keep_type(self.known.fold(value), node.op_type, inputs[0] if inputs else None)
                    self.values[name] = value
                    if name and not self.depth and isinstance(value, Tensor):
                        builder.name(name, value)
        except GraphkilnError as error:
            # The error is kept, since a loop or the caller may act on its class.
            if self.depth < _MAX_NAMED and not self.caller:  # The parts of a standard op are not in the model.
                error.args = (f"node {own!r} ({node.op_type}): {error}",)
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise GraphkilnError(
                f"node {own!r} ({node.op_type}) could not be converted ({type(error).__name__}: {error}); either it"
                " breaks its op's definition, or this is a fault in graphkiln"
            ) from error

    def results(self, node: NodeProto, inputs: list[Value], label: str) -> Sequence[Value]:
        shared, opset = self.shared, self.opsets.get(domain_of(node), 0)
        if any(isinstance(value, Forked) for value in inputs):
            return on_both_sides(
                shared.builder, inputs, lambda side: replace(self, known=self.known.copy()).results(node, side, label)
            )
        local = shared.functions.local(node) is not None
        require_modern(node, opset)
        if not local and (convert := CONVERTERS.get(op_name(node))):
            call = OnnxNode(
                node, inputs, opset, shared.builder, self.known, shared.folder, shared.answers, self._subgraph
            )
            return results if isinstance(results := convert(call), Sequence) else [results]
        body = shared.functions.body(node, self.opsets, inputs)
        inner = self._nested(
            opsets={**self.opsets, **opsets_of(body.opset_import)},
            values=ChainMap(dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))),
            attributes={attribute.name: attribute for attribute in (*body.attribute_proto, *node.attribute)},
            **({"prefix": f"{label}/"} if local else {"caller": label}),
        )
        wanted = [formal if actual else "" for formal, actual in zip(body.output, node.output, strict=False)]
        return inner.evaluate(needed_nodes(body.node, wanted), wanted)

    def _subgraph(self, graph: GraphProto, inputs: Sequence[Value], copies: int) -> list[Value]:
        if len(inputs) != len(graph.input):
            raise GraphkilnError(f"its graph takes {len(graph.input)} inputs, not {len(inputs)}")
        if self.copies * copies > _MAX_IMPORTS:
            raise GraphkilnError(f"with the loops around it, its graph would be read more than {_MAX_IMPORTS} times")
        values = self.values.new_child({tensor.name: tensor for tensor in graph.initializer})
        values.update(zip((info.name for info in graph.input), inputs, strict=True))
        inner = self._nested(values=values, known=self.known.copy(), copies=self.copies * copies)
        wanted = [output.name for output in graph.output]
        return inner.evaluate(needed_nodes(graph.node, wanted), wanted)

    def _nested(self, **changes: object) -> _Scope:
        if self.depth > MAX_DEPTH:
            raise GraphkilnError(f"graphs and functions nest more than {MAX_DEPTH} deep")
        return replace(self, depth=self.depth + 1, **changes)  # type: ignore[arg-type]
