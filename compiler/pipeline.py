"""The order of the passes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from graphkiln.base.log import phase
from graphkiln.compiler.demand.packing import compute_what_is_read
from graphkiln.compiler.fusion.chains import form_chains
from graphkiln.compiler.fusion.fuse import fuse
from graphkiln.compiler.fusion.lower import lower
from graphkiln.compiler.passes.affine import fold_batch_norm
from graphkiln.compiler.passes.attention import find_attention
from graphkiln.compiler.passes.codes import keep_codes
from graphkiln.compiler.passes.convs import rewrite_convs
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.dense import dense_weights
from graphkiln.compiler.passes.flag_orders import order_flags_by_counting
from graphkiln.compiler.passes.gathers import lighten_gathers
from graphkiln.compiler.passes.integer_products import multiply_codes
from graphkiln.compiler.passes.layouts import choose_layouts
from graphkiln.compiler.passes.long_reductions import split_long_reductions
from graphkiln.compiler.passes.narrow_weights import narrow_weights, runs_stepwise
from graphkiln.compiler.passes.packed_codes import pack_codes
from graphkiln.compiler.passes.quantized import quantize_weights
from graphkiln.compiler.passes.ranges import find_ranges_by_rows
from graphkiln.compiler.passes.ranks import sort_only_what_is_read
from graphkiln.compiler.passes.requantize import requantize
from graphkiln.compiler.passes.reshape_work import reshape_work
from graphkiln.compiler.passes.rounding import allow_rounding, round_cached_attention
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.planning.buffers import Keep
from graphkiln.compiler.planning.memory import plan_memory
from graphkiln.compiler.planning.place import place
from graphkiln.compiler.planning.schedule import Scheduled, schedule
from graphkiln.compiler.planning.state import plan_state
from graphkiln.ir.graph import Graph
from graphkiln.ir.plan.backend import PLAIN, Backend, Capabilities
from graphkiln.ir.plan.options import DEFAULTS, Options
from graphkiln.ir.plan.tuning import Tuning

_UNTUNED = Tuning()


def graph_passes(
    options: Options = DEFAULTS, tuning: Tuning = _UNTUNED, capabilities: Capabilities = PLAIN
) -> list[Callable[[Graph], Graph]]:
    return [
        simplify,
        merge_duplicates,
        keep_codes,
        multiply_codes,
        partial(find_attention, halves=capabilities.multiplies_halves, disabled=tuning.plain_attention),
        compute_what_is_read,
        choose_layouts,
        requantize,
        fold_batch_norm,
        partial(rewrite_convs, capabilities=capabilities),
        find_ranges_by_rows,
        lighten_gathers,
        reshape_work,
        partial(order_flags_by_counting, capabilities=capabilities),
        partial(split_long_reductions, capabilities=capabilities),
        sort_only_what_is_read,
        simplify,
        merge_duplicates,
        pack_codes,
        partial(quantize_weights, format=options.quantize),
        partial(allow_rounding, rounding=options.rounding, chosen=tuning.arithmetic),
        partial(round_cached_attention, capabilities=capabilities),
    ]


def optimize(
    graph: Graph, options: Options = DEFAULTS, tuning: Tuning = _UNTUNED, capabilities: Capabilities = PLAIN
) -> Graph:
    for graph_pass in graph_passes(options, tuning, capabilities):
        function = graph_pass.func if isinstance(graph_pass, partial) else graph_pass
        with phase(function.__name__):
            graph = graph_pass(graph)
    return graph


def make_plan(
    graph: Graph, backend: Backend, fallback: Backend | None, options: Options, tuning: Tuning, keep: Keep | None = None
) -> Scheduled:
    """`fallback` takes what `backend` cannot compute. Without one, that is an error."""
    with phase("plan_state"):
        planned, states = plan_state(graph)
    optimized = optimize(planned, options, tuning, backend.capabilities)
    with phase("fuse"):
        fused = fuse(optimized, tuning.stored, backend.capabilities)
    with phase("lower"):
        dense = dense_weights(fused.graph) if backend.capabilities.favours_dense_weights else frozenset()
        narrow = narrow_weights(fused.graph, runs_stepwise(graph)) if backend.capabilities.narrows_weights else {}
        lowered = lower(fused, dense, narrow)
        if backend.capabilities.runs_chains and not tuning.unchained:
            fused, lowered = form_chains(fused, lowered, tuning.stored)
        calls = place(lowered, backend, fallback)
    with phase("schedule"):
        scheduled = schedule(graph, states, fused, calls, backend, tuning, keep)
    with phase("plan_memory"):
        return replace(scheduled, plan=plan_memory(scheduled.plan))
