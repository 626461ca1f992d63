"""`torch.compile(module, backend="graphkiln")`. PyTorch finds `backend` through the package's entry point."""

import copy
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.base.log import log
from graphkiln.compiling import compile
from graphkiln.frontends.torch.captured import SEED, Captured
from graphkiln.frontends.torch.tensors import as_array, as_real, extent, is_dense
from graphkiln.integrations.torch_weights import FrozenModels, HostWeights
from graphkiln.runtime.limits import usable_cores
from graphkiln.runtime.threads import resolve_threads

_OPTIONS = "freeze", "threads", "precision", "winograd", "quantize", "skip_padding", "cpu_fallback", "tuning"


@needs_memory("trace the module")
def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `freeze`, and those of `gk.compile`. The tensors decide the device, and `mode` is ignored."""
    settings = _settings(options or {})
    freeze = settings.pop("freeze", False)
    if _needs_gradients(module, example_inputs):
        return _refuse_gradients
    module, attributes = _lift_attributes(module)
    captured = Captured(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = [p for p in captured.read if p not in captured.written and _is_weight(placeholders[p])]
    in_place = [p for p in weights if _is_plain(placeholders[p].meta["example_value"])]
    models = FrozenModels(weights if freeze else [], lambda fixed: _Compiled(captured, fixed, in_place, settings))
    grad_modes = [node.args[0] for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]

    def call(*args: Any) -> Any:
        args += attributes
        if captured.written:
            _refuse_overlap(captured, args)
        results = captured.finish(args, models.model_for(args).run(args) if captured.computes else {})
        if grad_modes:
            torch._C._set_grad_enabled(grad_modes[-1])
        return results

    return call


class _Compiled:
    """With frozen weights it keeps a runner, and not the Model, whose graph would hold one more copy of them."""

    @needs_memory("compile the module")
    def __init__(
        self, captured: Captured, constants: Mapping[int, torch.Tensor], in_place: list[int], settings: dict[str, Any]
    ) -> None:
        graph, feeds = captured.graph(constants)
        model = compile(graph, str(captured.gpu or "cpu"), **settings)
        self._gpu, self._runner = captured.gpu, model.runner() if constants else model
        self._random = any(spec.name == SEED for spec in model.inputs)
        on_host = set() if self._gpu else set(in_place)
        self._weights = HostWeights([feed for feed in feeds if feed.position in on_host])
        self._feeds = [feed for feed in feeds if feed.position not in on_host]

    def run(self, args: Sequence[Any]) -> dict[str, Any]:
        feeds = {feed.name: self._feed(feed.tensor(args)) for feed in self._feeds} | self._weights.arrays(args)
        if self._random:  # So that `torch.manual_seed` decides the numbers, and no two graphs draw the same.
            feeds[SEED] = as_array(torch.randint(1 << 62, [])).view("uint64")
        if self._gpu is None:
            return self._runner.run(feeds)
        with torch.accelerator.device_index(self._gpu.index):  # PyTorch lends only the current GPU's tensors.
            return self._runner.run(feeds)

    def _feed(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return as_real(x).contiguous() if x.device == self._gpu else as_array(x)


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in _OPTIONS:
            raise GraphkilnError(f"the graphkiln back end has no option {name!r}; it takes {', '.join(_OPTIONS)}")
    if not isinstance(options.get("freeze", False), bool):
        raise GraphkilnError(f"freeze must be True or False, not {options['freeze']!r:.60}")
    if options.get("quantize") and not options.get("freeze"):
        log.warning('quantize applies only to weights that are packed ahead; add "freeze": True to the options')
    default = None if os.environ.get("GRAPHKILN_THREADS") else min(torch.get_num_threads(), usable_cores())
    return {**options, "threads": resolve_threads(options.get("threads", default))}


def _needs_gradients(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether autograd would record how an output, or an input that is written, came about."""
    outputs = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    examples = (node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder"))
    # An example has been through the graph's in-place ops, and the real input has not.
    return any(getattr(x, "requires_grad", False) for x in outputs) or any(
        example.grad_fn is not None and (x.is_leaf or (example._version > x._version and torch.is_grad_enabled()))
        for x, example in zip(inputs, examples, strict=True)
        if isinstance(x, torch.Tensor)
    )


def _refuse_gradients(*args: Any) -> NoReturn:
    raise GraphkilnError(
        "this call needs gradients, but graphkiln is for inference only; make it inside `with torch.no_grad():` or"
        " `with torch.inference_mode():`, or call requires_grad_(False) on the module and its inputs"
    )


def _lift_attributes(module: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, tuple[torch.Tensor, ...]]:
    """Makes arguments of the tensors that Dynamo has left on the module, as it does after `mark_static_address`."""
    if not module.graph.find_nodes(op="get_attr"):
        return module, ()
    graph, values = copy.deepcopy(module.graph), []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(module), torch.Tensor):
            with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
                node.replace_all_uses_with(graph.placeholder(node.name), propagate_meta=True)
            graph.erase_node(node)
            values.append(value)
    return torch.fx.GraphModule(module, graph), tuple(values)


def _is_weight(node: torch.fx.Node) -> bool:
    """Dynamo marks the parameters, and the other tensors that it finds on modules."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) and not has_free_symbols(node.meta["example_value"])


def _is_plain(x: torch.Tensor) -> bool:
    """Whether kernels can read its memory as it is."""
    return is_dense(x) and not x.is_conj() and not x.is_neg()


def _refuse_overlap(captured: Captured, args: Sequence[Any]) -> None:
    """The trace reads each argument as it was before the call."""
    storages = {p: x.untyped_storage().data_ptr() for p, x in enumerate(args) if isinstance(x, torch.Tensor)}
    for written in captured.written:
        for other in [p for p, storage in storages.items() if storage == storages[written] and p != written]:
            a, b = extent(args[written]), extent(args[other])
            if max(a.start, b.start) < min(a.stop, b.stop):
                raise GraphkilnError(
                    f"the call writes {captured.names[written]!r}, which shares memory with"
                    f" {captured.names[other]!r}; clone one of them"
                )
