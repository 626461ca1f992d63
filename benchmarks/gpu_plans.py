"""Suites that read plans for an H100, and need no GPU. They count and do not time, so they show no speed.

A launch is *wide* if it has a program for each of the 132 multiprocessors. It is *large* if it has the work for that:
if 132 programs could each move 4 KiB, or each do the arithmetic of one 64 x 32 x 32 product.
"""

from dataclasses import dataclass
from functools import partial
from itertools import groupby

from benchmarks.gguf_files import gguf_path
from benchmarks.models import model_path
from benchmarks.workloads import WORKLOADS, among
from graphkiln.backends.gpu.footprint import Footprint
from graphkiln.engine.opening import open_source
from graphkiln.engine.recipe import make_recipe
from graphkiln.engine.sources import Wishes
from graphkiln.ir import dims
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.interpreter import each_value
from graphkiln.ir.kernel import Attention, symbols
from graphkiln.ir.plan import Launch
from graphkiln.ir.plan.options import Options
from graphkiln.ir.signature import check_feeds

MULTIPROCESSORS = 132
LARGE_BYTES, LARGE_FLOPS = MULTIPROCESSORS * 4096, MULTIPROCESSORS * 2 * 64 * 32 * 32
CONTEXT, TOKENS = 2048, {"decode": 1, "prefill of 256": 256}  # The tokens are the last that fit in the cache.


@dataclass(frozen=True)
class Counted:
    """A launch at one shape."""

    kernel: str
    on_gpu: bool
    programs: int
    flops: int
    nbytes: int

    @property
    def wide(self) -> bool:
        return self.on_gpu and self.programs >= MULTIPROCESSORS

    @property
    def large(self) -> bool:
        return self.nbytes >= LARGE_BYTES or self.flops >= LARGE_FLOPS


def planned(source):
    recipe = make_recipe(source, Options("cuda"), arch="sm_90")
    return recipe.plan(recipe.source.load(None).graph)


def sizes_at(graph, feeds) -> Sizes:
    """The interpreter runs as far as the last length that is computed from data."""
    arrays, sizes = check_feeds(graph.input_specs, feeds)
    found, values = dict(sizes.symbols), each_value(graph, dict(zip(graph.inputs, arrays, strict=True)), sizes)
    while not found.keys() >= graph.lengths.keys():
        node, value = next(values)
        found |= {name: int(value) for name, source in graph.lengths.items() if source is node}
    return Sizes(found)


def launches(scheduled, sizes: Sizes):
    """Those that run. Of a kernel's several launches, the first has its arithmetic and its operands.

    Each later one, such as the join of a split sum, moves the scratch memory and the result.
    """
    plan = scheduled.plan
    steps = [n for n in plan.unrolled(range(len(plan.steps)), sizes) if isinstance(plan.steps[n], Launch)]
    for call, numbers in groupby(steps, lambda n: scheduled.steps[n].call):
        for place, step in enumerate(step for n in numbers if sizes((step := plan.steps[n]).tasks)):
            joined = 0, step.scratch_bytes + call.group.root.size * call.group.root.dtype.itemsize
            yield Counted(
                step.kernel, step.on_gpu, sizes(step.tasks), *sizes.shape(joined if place else _work(step, call))
            )


def _work(step, call):
    """The plan cannot know how much of a KV cache is filled. Here all of it is."""
    kernel = call.kernel
    if not (isinstance(kernel, Attention) and kernel.limit):
        return step.about.flops, step.about.nbytes
    lengths = dict(zip(symbols(kernel), call.lengths, strict=True))
    cached = dims.product(axis.extent for axis in (*kernel.axes, kernel.key))
    cached *= kernel.depth.extent + kernel.channel.extent
    flops, nbytes = 2 * cached * kernel.query.extent, cached * kernel.v.dtype.itemsize
    return dims.substitute(flops, lengths), dims.substitute(nbytes, lengths) + step.about.nbytes


def _models(workloads):
    """Each model's name and plan, and by the name of each of its workloads, what finds that one's sizes."""
    for model, own in groupby(among(workloads, *WORKLOADS), lambda workload: workload.model):
        scheduled = planned(model_path(model))
        yield model, scheduled, {str(each): partial(sizes_at, scheduled.fused.graph, each.feeds()) for each in own}
    if set(WORKLOADS) <= set(workloads):
        cases = {f"smollm2, {name}": partial(Sizes, {"n": n, "b": 1, "m": 1}) for name, n in TOKENS.items()}
        yield "smollm2", planned(open_source(gguf_path("Q4_K_M"), Wishes(CONTEXT))), cases


def wide_shares(counted: list[Counted]) -> str:
    def share(amount):
        total = sum(map(amount, counted))
        return f"{100 * sum(amount(each) for each in counted if each.wide) // total}%" if total else "all"

    return f"{share(lambda each: each.flops)} of the arithmetic, {share(lambda each: each.nbytes)} of the bytes"


def gpu_plans(threads, rounds, workloads):
    for _, scheduled, cases in _models(workloads):
        for name, find_sizes in cases.items():
            counted = list(launches(scheduled, find_sizes()))
            large, on_cpu = [each for each in counted if each.large], sum(not each.on_gpu for each in counted)
            yield f"{name}: in wide launches, of the {len(large)} large", wide_shares(large), "90% of each", ""
            yield f"{name}: in wide launches, of all {len(counted)}", wide_shares(counted), "", ""
            yield f"{name}: launches on the CPU", str(on_cpu), "0", ""


def gpu_spills(threads, rounds, workloads):
    """It compiles every kernel of each plan, at whatever sizes that runs."""
    for model, scheduled, _ in _models(workloads):
        backend = next(placed.backend for placed in scheduled.steps.values() if placed.on_gpu)
        spills = [Footprint.of(text).spilled_bytes for _, text in backend.disassemble(scheduled.sources[backend])]
        found = f"{sum(map(bool, spills))} of {len(spills)}" + f", by up to {max(spills)} bytes" * any(spills)
        yield f"{model}: kernels that spill on sm_90", found, "0", ""


SUITES = {"gpu_plans": gpu_plans, "gpu_spills": gpu_spills}
