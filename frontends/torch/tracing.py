"""Traces an FX graph of any PyTorch calls down to functional ATen ops, in one pass over fake tensors.

AOTAutograd would take two, and would decompose the ops that we convert whole.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _special_op_to_preserve_cia
from torch._higher_order_ops.effects import with_effects
from torch._subclasses.fake_impls import register_op_impl
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.torch import recurrent
from graphkiln.frontends.torch.compositions import compositions
from graphkiln.frontends.torch.converters import COMPLEX_CONVERTERS, CONVERTERS, op_name, overload


@dataclass(frozen=True)
class AtenProgram:
    """Each node's `meta` has its example `val`, its `origin` in the source, and the `names` of the source for it."""

    module: torch.fx.GraphModule
    inputs: list[torch.fx.Node]
    outputs: list[Any]  # Nodes, or values that are fixed.
    mutated: dict[torch.fx.Node, torch.fx.Node]  # The inputs that the program writes, and what it leaves in them.
    shape_env: Any


def trace(source: torch.fx.GraphModule, examples: Sequence[Any]) -> AtenProgram:
    """`source` takes and returns flat lists. The examples are fake tensors and symbolic numbers."""
    modes = (x.fake_mode for x in examples if isinstance(x, FakeTensor))
    fake_mode = next(modes, None) or torch._guards.detect_fake_mode() or FakeTensorMode(shape_env=ShapeEnv())
    written: list[int] = []

    def functional(*args: Any) -> list[Any]:
        with FunctionalTensorMode(_allow_token_discovery=True):  # Or an op with side effects would crash.
            inputs = tree_map_only(torch.Tensor, FunctionalTensor.to_functional, args)
            outputs = _Replay(source).run(*inputs)
            written.extend(position for position, x in enumerate(inputs) if _was_written(x))
            results = [*outputs, *(inputs[position] for position in written)]
            return tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, results)  # type: ignore[no-any-return]

    no_functionalize = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize))
    with torch.inference_mode(False), torch.no_grad(), _kept_whole(), fake_mode, enable_python_dispatcher():
        examples = tree_map_only(torch.Tensor, lambda x: x.detach() if x.requires_grad else x, examples)
        with no_functionalize:
            module = make_fx(functional, _decompositions(), _allow_fake_constant=True)(*examples)
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is with_effects)
    inputs = module.graph.find_nodes(op="placeholder")[: len(examples)]  # Tokens for side effects come after them.
    results = list(module.graph.output_node().args[0])
    count = len(results) - len(written)
    mutated = {inputs[position]: value for position, value in zip(written, results[count:], strict=True)}
    return AtenProgram(module, inputs, results[:count], mutated, fake_mode.shape_env)


class _Replay(torch.fx.Interpreter):  # type: ignore[misc]
    """Marks the new nodes with the names of the old."""

    def run_node(self, node: torch.fx.Node) -> Any:
        result, tracer = super().run_node(node), get_proxy_mode().tracer
        for new in itertools.takewhile(lambda new: "origin" not in new.meta, reversed(tracer.graph.nodes)):
            new.meta["origin"] = node.name
        traced = torch._from_functional_tensor(result.elem) if isinstance(result, FunctionalTensor) else None
        if traced is not None and (slot := tracer.tensor_tracker.get(traced)):
            slot.proxy.node.meta.setdefault("names", []).append(node.name)
        return result


def _was_written(x: object) -> bool:
    if not isinstance(x, FunctionalTensor):
        return False
    if torch._functionalize_has_metadata_mutation(x.elem) or torch._functionalize_was_storage_changed(x.elem):
        raise GraphkilnError("the program changes the shape or the storage of an input in place; use a view instead")
    return bool(torch._functionalize_has_data_mutation(x.elem))


@contextmanager
def _kept_whole() -> Iterator[None]:
    """The dispatcher expands ops such as `linear` before any tracer sees them. This is how `torch.export` stops it."""
    for name in recurrent.CONVERTERS:  # Leaving the block below removes these again.
        register_op_impl(overload(name))(lambda mode, op, *args: recurrent.result_examples(*args))
    aten = [overload(name) for name in CONVERTERS if "::" not in name]  # Another library may not be loaded.
    composites = [op for op in aten if op._can_decompose() and not op.is_view]
    with _override_composite_implicit_decomp(dict.fromkeys(composites, _special_op_to_preserve_cia)):
        yield


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for every op that has no converter."""
    converted = CONVERTERS.keys() | COMPLEX_CONVERTERS.keys()
    return {
        op: decompose if op.is_view else _never_a_view(decompose)
        for op, decompose in (decomposition_table | compositions()).items()
        if isinstance(op, torch._ops.OpOverload) and op_name(op) not in converted
    } | {torch.ops.aten.convolution.default: _fix_filters}


def _fix_filters(x: torch.Tensor, weight: torch.Tensor, bias: object, *options: Any) -> Any:
    """A conv's kernel is made for one shape of filter. Asking for a symbol's value makes PyTorch guard on it."""
    for number in (*weight.shape, *tree_leaves(options)):
        int(number)
    return NotImplemented  # The op stays as it is.


def _never_a_view(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """What shares memory in the trace must also do so in PyTorch, but a decomposition may return its operand."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]

        def fresh(y: torch.Tensor) -> torch.Tensor:
            return y.clone() if any(torch._C._is_alias_of(x, y) for x in operands) else y

        return tree_map_only(torch.Tensor, fresh, decompose(*args, **kwargs))

    return wrapper
