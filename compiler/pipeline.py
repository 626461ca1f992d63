"""The order of the passes."""

from dataclasses import replace

from graphkiln.base.log import phase
from graphkiln.compiler.fusion.fuse import fuse
from graphkiln.compiler.fusion.lower import lower
from graphkiln.compiler.passes.affine import fold_batch_norm
from graphkiln.compiler.passes.attention import find_attention
from graphkiln.compiler.passes.codes import keep_codes
from graphkiln.compiler.passes.convs import rewrite_convs
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.fold import fold_constants
from graphkiln.compiler.passes.integer_products import multiply_codes
from graphkiln.compiler.passes.layouts import choose_layouts
from graphkiln.compiler.passes.long_reductions import split_long_reductions
from graphkiln.compiler.passes.packed_codes import pack_codes
from graphkiln.compiler.passes.quantized import quantize_weights
from graphkiln.compiler.passes.ranges import find_ranges_by_rows
from graphkiln.compiler.passes.ranks import sort_only_what_is_read
from graphkiln.compiler.passes.requantize import requantize
from graphkiln.compiler.passes.reshape_work import reshape_work
from graphkiln.compiler.passes.rounding import allow_rounding
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.planning.buffers import Keep
from graphkiln.compiler.planning.memory import plan_memory
from graphkiln.compiler.planning.place import place
from graphkiln.compiler.planning.schedule import Scheduled, schedule
from graphkiln.ir.graph import Graph
from graphkiln.ir.plan.backend import Backend
from graphkiln.ir.plan.options import DEFAULTS, Options
from graphkiln.ir.plan.target import GpuTarget
from graphkiln.ir.plan.tuning import Tuning

_UNTUNED = Tuning()
GRAPH_PASSES = (
    fold_constants,
    simplify,
    merge_duplicates,
    keep_codes,
    multiply_codes,
    find_attention,
    choose_layouts,
    requantize,
    fold_batch_norm,
    rewrite_convs,
    find_ranges_by_rows,
    reshape_work,
    split_long_reductions,
    sort_only_what_is_read,
    simplify,
    merge_duplicates,
    pack_codes,
)


def optimize(graph: Graph, options: Options = DEFAULTS, tuning: Tuning = _UNTUNED, on_gpu: bool = False) -> Graph:
    skipped = {find_attention: tuning.plain_attention, split_long_reductions: on_gpu}  # A GPU's kernels split rows.
    for graph_pass in (*GRAPH_PASSES, *[quantize_weights] * bool(options.quantize)):
        if not skipped.get(graph_pass):
            with phase(graph_pass.__name__):
                graph = find_attention(graph, halves=on_gpu) if graph_pass is find_attention else graph_pass(graph)
    return (
        allow_rounding(graph, options.rounding, tuning.arithmetic) if options.rounding or tuning.arithmetic else graph
    )


def make_plan(
    graph: Graph, backend: Backend, fallback: Backend | None, options: Options, tuning: Tuning, keep: Keep | None = None
) -> Scheduled:
    """`fallback` takes what `backend` cannot compute. Without one, that is an error."""
    on_gpu = isinstance(backend.target, GpuTarget)
    optimized = optimize(graph, options, tuning, on_gpu)
    with phase("fuse"):
        fused = fuse(optimized, tuning.stored, halves=on_gpu)
    with phase("lower"):
        calls = place(lower(fused), backend, fallback)
    with phase("schedule"):
        scheduled = schedule(graph, fused, calls, backend, tuning, keep)
    with phase("plan_memory"):
        return replace(scheduled, plan=plan_memory(scheduled.plan))
