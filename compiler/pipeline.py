"""The order of the passes."""

from dataclasses import replace

from graphkiln.compiler.affine import fold_batch_norm
from graphkiln.compiler.attention import find_attention
from graphkiln.compiler.convs import rewrite_convs
from graphkiln.compiler.cse import merge_duplicates
from graphkiln.compiler.fold import fold_constants
from graphkiln.compiler.fuse import fuse
from graphkiln.compiler.layouts import choose_layouts
from graphkiln.compiler.lower import lower
from graphkiln.compiler.memory import plan_memory
from graphkiln.compiler.place import place
from graphkiln.compiler.quantized import quantize_weights
from graphkiln.compiler.reshape_work import reshape_work
from graphkiln.compiler.schedule import Scheduled, schedule
from graphkiln.compiler.simplify import simplify
from graphkiln.ir.backend import Backend
from graphkiln.ir.graph import Graph
from graphkiln.ir.log import phase
from graphkiln.ir.tuning import Tuning

GRAPH_PASSES = (
    fold_constants,
    simplify,
    merge_duplicates,
    find_attention,
    choose_layouts,
    fold_batch_norm,
    rewrite_convs,
    reshape_work,
    simplify,
    merge_duplicates,
)


def optimize(graph: Graph, plain_attention: bool = False, quantize: bool = False) -> Graph:
    for graph_pass in (*GRAPH_PASSES, *[quantize_weights] * quantize):
        if not (plain_attention and graph_pass is find_attention):
            with phase(graph_pass.__name__):
                graph = graph_pass(graph)
    return graph


def make_plan(graph: Graph, backend: Backend, fallback: Backend | None, tuning: Tuning, quantize: bool) -> Scheduled:
    """`fallback` takes what `backend` cannot compute. Without one, that is an error."""
    optimized = optimize(graph, tuning.plain_attention, quantize)
    with phase("fuse"):
        fused = fuse(optimized)
    with phase("lower"):
        calls = place(lower(fused), backend, fallback)
    with phase("schedule"):
        scheduled = schedule(graph, fused, calls, backend, tuning)
    with phase("plan_memory"):
        return replace(scheduled, plan=plan_memory(scheduled.plan))
