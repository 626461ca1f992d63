"""Turns a trace of ATen ops into a Graph."""

import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from graphkiln.base.errors import GraphkilnError, unsupported_ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import IMPLIED, AtenNode, Converter
from graphkiln.frontends.torch.converters import COMPLEX_CONVERTERS, CONVERTERS, op_name
from graphkiln.frontends.torch.scalars import SYMBOLIC, Formula, Scalars
from graphkiln.frontends.torch.spectra import Complex
from graphkiln.frontends.torch.tensors import as_array, check_tensor, dtype_of, inverse
from graphkiln.frontends.torch.tracing import AtenProgram
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64
from graphkiln.ir.graph import Graph, post_order
from graphkiln.ir.text.syntax import symbol_name

_NUMBER_TYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}
_COND = torch.ops.higher_order.cond


def needed_nodes(graph: torch.fx.Graph, results: list[Node]) -> list[Node]:
    """In the order of the graph. Assertions and side effects are always needed."""
    effects = [node for node in graph.nodes if op_name(node.target).startswith(("_assert", "with_effects"))]
    needed = set(post_order([*results, *effects], lambda node: node.all_input_nodes))
    return [node for node in graph.nodes if node in needed]


def _attribute(node: Node) -> Any:
    return getattr(node.graph.owning_module, node.target)


def _branch(node: Node) -> tuple[list[Node], list[Node], list[Node]]:
    """The inputs, needed nodes and results of the function that `node` names."""
    graph = _attribute(node).graph
    results = tree_leaves(graph.output_node().args)
    return graph.find_nodes(op="placeholder"), needed_nodes(graph, results), results


def _unsupported(nodes: list[Node]) -> Iterator[str]:
    for node in nodes:
        if node.target is _COND and not _is_complex(node):
            for function in node.args[1:3]:
                yield from _unsupported(_branch(function)[1])
        elif op_name(node.target) == "with_effects":
            yield op_name(node.args[1])
        elif _is_op(node) and _converter(node) is None:
            yield op_name(node.target) + (" of complex tensors" if _is_complex(node) else "")


def refuse_unsupported(nodes: list[Node]) -> None:
    if missing := Counter(_unsupported(nodes)):
        raise unsupported_ops("PyTorch", missing)


def _is_op(node: Node) -> bool:
    """Arithmetic on numbers is not: the formula of its result says it all."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
        return isinstance(node.target, torch._ops.OperatorBase) and not op_name(node.target).startswith("sym_")
    return True


def _is_complex(node: Node) -> bool:
    examples = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)


def _converter(node: Node) -> Converter | None:
    return (COMPLEX_CONVERTERS if _is_complex(node) else CONVERTERS).get(op_name(node.target))


class Importer:
    """The caller gives the trace's inputs their values, and then converts the nodes.

    Where a complex tensor enters or leaves the graph, it has a last axis of 2.
    """

    def __init__(self, trace: AtenProgram, builder: Builder) -> None:
        self.builder = builder
        self.scalars = Scalars(self.builder, trace.shape_env)
        self._values: dict[Node, Any] = {}
        self._source_ops: dict[str, str] = {}

    def name_symbols(self, inputs: Mapping[Node, str], names: Mapping[Formula, str]) -> None:
        """A symbol that is the length of an axis takes its given name, or else that of the first such axis."""
        for node, name in inputs.items():
            for axis, size in enumerate(getattr(node.meta["val"], "shape", ())):
                if self.scalars.unbound(size) and (symbol := size.node.expr).is_Symbol:
                    self.scalars.bound[symbol] = self._new_symbol(names.get(symbol, f"{name}_{axis}"))

    def input(self, node: Node, name: str, order: list[int] | None = None) -> None:
        """With `order`, the input comes with its axes in that order."""
        example = node.meta["val"]
        if isinstance(example, SYMBOLIC):
            self.scalars.bind(example, self.builder.input(name, _NUMBER_TYPES[type(example)], []))
            return
        check_tensor(f"input {name!r}", example)
        order = order or list(range(example.ndim))
        shape = [self._input_length(example.shape[axis], f"{name}_{axis}") for axis in order]
        pair = [2] if example.is_complex() else []
        value = self.builder.input(name, dtype_of(example.dtype), [*shape, *pair])
        if order != sorted(order):
            value = value.transpose(*inverse(order), *[-1] * len(pair))
        with self.builder.scope(name):
            self.define(node, value.reshape(*self.scalars.shape(example.shape), *pair))

    def constant(self, node: Node, value: torch.Tensor) -> None:
        check_tensor(f"the weight {node.meta.get('names', [node.name])[0]!r}", value)
        self.define(node, self.builder.constant(as_array(value)))

    def define(self, node: Node, value: Tensor) -> None:
        self._values[node] = Complex.of_pairs(value) if node.meta["val"].is_complex() else value

    def result(self, node: Node) -> Tensor:
        value = self._argument(node, "")
        return value.pairs() if isinstance(value, Complex) else value

    def convert(self, nodes: list[Node]) -> None:
        for node in nodes:
            label = node.meta.get("origin", node.name)
            try:
                with self.builder.scope(label):
                    self._convert(node)
            except GraphkilnError as error:
                raise GraphkilnError(f"node {label!r} ({op_name(node.target)}): {error}") from None
            if _is_op(node):
                self._source_ops[label] = op_name(node.target)
            if isinstance(value := self._values.get(node), Tensor):
                for name in node.meta.get("names", ()):
                    self.builder.name(name, value)

    def build(self, outputs: Mapping[str, Tensor]) -> Graph:
        return replace(self.builder.build(outputs), source_ops=self._source_ops)

    def _convert(self, node: Node) -> None:
        if node.op == "get_attr":
            if isinstance(value := _attribute(node), torch.Tensor):  # A literal, such as `torch.tensor([1, 2])`.
                self.constant(node, value if getattr(value, "constant", None) is None else value.constant)
        elif node.target is _COND:
            self._values[node] = self._choose(*node.args)
        elif node.target is operator.getitem:
            results, position = self._values[node.args[0]], node.args[1]
            if position >= len(results):
                raise GraphkilnError(f"result {position} of {op_name(node.args[0].target)} is only for training")
            self._values[node] = self._conform(results[position], node.meta["val"])
        elif _is_op(node) and (converter := _converter(node)):
            result = converter(AtenNode(node, self.builder, self.scalars, self._values), *self._arguments(node))
            many = result is None or isinstance(result, list | tuple)
            self._values[node] = result if many else self._conform(result, node.meta["val"])

    def _choose(self, test: Node, then: Node, otherwise: Node, operands: list[Any]) -> list[Any]:
        """`torch.cond`. Only the branch that is taken runs."""

        def side(function: Node) -> list[Any]:
            inputs, nodes, results = _branch(function)
            self._values.update((formal, self._values.get(x)) for formal, x in zip(inputs, operands, strict=True))
            for node in nodes:
                self._convert(node)
            return list(map(self.result, results))

        chosen = dims.minimum(self.builder.measure(self.builder.lift([self.result(test)])[0].astype(BOOL)), 1)
        return self.builder.either(chosen, lambda: side(then), lambda: side(otherwise))

    def _arguments(self, node: Node) -> list[Any]:
        formals = node.target._schema.arguments
        given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
        return [
            self._argument(given.get(formal.name, formal.default_value), str(formal.type))
            for formal in formals
            if formal.name not in IMPLIED
        ]

    def _argument(self, value: Any, type_name: str) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item, type_name) for item in value]
        if not isinstance(value, Node):
            return value
        if isinstance(example := value.meta["val"], SYMBOLIC):
            return self.scalars.dim(example) if "int" in type_name else self.scalars.value(example)
        return example if isinstance(example, int | float) else self._values[value]

    def _conform(self, result: Any, example: Any) -> Any:
        """Gives a result PyTorch's type. Any symbol that is new in that takes its value from the result."""
        if isinstance(result, Complex):
            return result.map(lambda part: self._conform(part, example))
        if not isinstance(example, torch.Tensor):
            return self.scalars.bind(example, result)
        check_tensor("its result", example)
        if result.ndim == example.ndim:
            for size, length in zip(example.shape, result.shape, strict=True):
                self.scalars.bind(size, length)
        return result.astype(dtype_of(example.dtype)).reshape(self.scalars.shape(example.shape))

    def _input_length(self, size: Any, name: str) -> Dim:
        """The axis may be `2 * n + 1` where no axis is `n`."""
        if not (unbound := self.scalars.unbound(size)):
            return self.scalars.dim(size)
        offset, term = size.node.expr.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if [symbol] != unbound:
            raise GraphkilnError(f"the length {size} of {name} does not determine its symbols")
        length = self._new_symbol(name)
        self.scalars.bound[symbol] = (length - int(offset)) // int(factor)
        return length

    def _new_symbol(self, name: str) -> Dim:
        taken = {v.name for dim in self.scalars.bound.values() if isinstance(dim, dims.Poly) for v in dim.variables}
        name = symbol_name(name)
        while name in taken:
            name += "_"
        return dims.symbol(name)
