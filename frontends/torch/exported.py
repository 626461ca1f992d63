"""Turns a program from `torch.export` into a Graph."""

from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental import _config as symbolic_config

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.importer import Importer, needed_nodes, refuse_unsupported
from graphkiln.frontends.torch.scalars import Formula
from graphkiln.frontends.torch.tensors import as_array, check_tensor
from graphkiln.frontends.torch.tracing import AtenProgram, trace
from graphkiln.ir.graph import Graph

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def import_program(program: torch.export.ExportedProgram) -> Graph:
    """Parameters and buffers are copied. Those that the program writes become state."""
    signature = program.graph_signature
    for spec in signature.input_specs:
        if spec.kind not in (InputKind.USER_INPUT, *_WEIGHTS):
            raise GraphkilnError(f"the program takes {spec.arg.name!r}, a {spec.kind.name.lower()}, which is no tensor")
    examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    with symbolic_config.patch(backed_size_oblivious=True):  # As in the export: 0 and 1 are lengths like any other.
        _restore_guards(program, examples)
        traced = trace(program.graph_module, examples)
    specs = dict(zip(traced.inputs, signature.input_specs, strict=True))
    outputs, mutated = _results(traced, signature)
    results = [x for x in (*outputs.values(), *mutated.values()) if isinstance(x, Node)]
    nodes = needed_nodes(traced.module.graph, results)
    refuse_unsupported(nodes)

    importer = Importer(traced, Builder("exported program"))
    inputs = {
        node: spec.arg.name
        for node, spec in specs.items()
        if spec.kind is InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument)
    }
    importer.name_symbols(inputs, _symbol_names(traced.shape_env))
    for node, name in inputs.items():
        importer.input(node, name)
    _keep_constraints(importer, program, traced)

    weights, needed, states = {**program.state_dict, **program.constants}, set(nodes), {}
    for node, spec in specs.items():
        if node in mutated and spec.kind is InputKind.USER_INPUT:
            raise GraphkilnError(f"the program writes its input {spec.arg.name!r}; clone it first, or make it a buffer")
        if node in mutated:
            check_tensor(f"the buffer {spec.target!r}", weights[spec.target])
            states[node] = importer.builder.state(spec.target, as_array(weights[spec.target]))
            importer.define(node, states[node])
        elif node in needed and spec.kind in _WEIGHTS:
            importer.constant(node, weights[spec.target])
    importer.convert(nodes)
    for node, state in states.items():
        importer.builder.update(state, importer.result(mutated[node]))
    values = {name: importer.result(value) for name, value in outputs.items()}
    return importer.build({n: x if isinstance(x, Tensor) else importer.builder.constant(x) for n, x in values.items()})


def _restore_guards(program: torch.export.ExportedProgram, examples: list[Any]) -> None:
    """A saved program has its guards only as code. Running that on the examples records them beside their symbols."""
    if program._guards_code and (check := getattr(program.module(), "_guards_fn", None)):
        specs = zip(examples, program.graph_signature.input_specs, strict=True)
        check(*(example for example, spec in specs if spec.kind is InputKind.USER_INPUT))


def _results(traced: AtenProgram, signature: Any) -> tuple[dict[str, Any], dict[Node, Node]]:
    """A program that is already functional returns what it would write."""
    inputs = {s.target or s.arg.name: node for node, s in zip(traced.inputs, signature.input_specs, strict=True)}
    outputs, mutated = {}, dict(traced.mutated)
    for number, (spec, value) in enumerate(zip(signature.output_specs, traced.outputs, strict=True)):
        if spec.kind is not OutputKind.USER_OUTPUT:
            mutated[inputs[spec.target]] = value
        elif isinstance(value, Node | int | float):
            name = spec.arg.name or "output"
            outputs[f"{name}_{number}" if name in outputs else name] = value
    return outputs, mutated


def _symbol_names(shape_env: Any) -> dict[Formula, str]:
    """What each `torch.export.Dim` was called. A saved program does not keep that."""
    names = getattr(shape_env, "source_name_to_debug_name", {})
    sources = getattr(shape_env, "var_to_sources", {})
    return {s: names[each.name] for s in sources for each in sources[s] if names.get(each.name, "").isidentifier()}


def _keep_constraints(importer: Importer, program: torch.export.ExportedProgram, traced: AtenProgram) -> None:
    """The program is right only for the lengths that take the branches that tracing took."""
    scalars = importer.scalars
    with importer.builder.scope("torch.export"):
        for formula, limits in program.range_constraints.items():
            if formula.is_integer and formula.free_symbols <= scalars.bound.keys():
                if limits.lower > 2:  # Tracing assumes at least 2, but PyTorch lets 0 and 1 pass.
                    scalars.require(formula >= limits.lower)
                if limits.upper.is_Integer:
                    scalars.require(formula <= limits.upper)
        for guard in getattr(traced.shape_env, "guards", ()):
            if (condition := traced.shape_env.replace(guard.expr)).free_symbols <= scalars.bound.keys():
                scalars.require(condition, "lengths that take the branches that its tracing took")
