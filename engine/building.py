"""From a graph to a program: runs the passes, and compiles the kernels that the cache does not have."""

from functools import partial

from graphkiln.backends import workers
from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.backends.gpu.backend import GpuBackend
from graphkiln.base.log import log
from graphkiln.base.mapping import check_files
from graphkiln.compiler.pipeline import make_plan
from graphkiln.compiler.planning.buffers import Keep
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.engine.devices import Device
from graphkiln.engine.kernels import build_kernels, has_runtime, processes
from graphkiln.engine.progress import Progress
from graphkiln.engine.verdicts import passes
from graphkiln.ir.graph import Graph
from graphkiln.ir.plan import Launch, Program
from graphkiln.ir.plan.backend import Backend
from graphkiln.ir.plan.options import DEFAULTS, Options
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.storage.cache import Cache


def backend_for(device: Device, options: Options = DEFAULTS) -> Backend:
    return GpuBackend(device.gpu, processes()) if device.gpu else _cpu_backend(device, options)


def _cpu_backend(device: Device, options: Options) -> CpuBackend:
    return CpuBackend(device.cpu, processes(), options, partial(passes, device.cpu))


def plan_for(
    graph: Graph, device: Device, options: Options = DEFAULTS, tuning: Tuning | None = None, keep: Keep | None = None
) -> Scheduled:
    fallback = _cpu_backend(device, options) if options.cpu_fallback else None
    scheduled = make_plan(graph, backend_for(device, options), fallback, options, tuning or Tuning(), keep)
    check_files(node.attrs.get("value") for node in graph.nodes)
    return scheduled


def warm_up(device: Device, cache: Cache) -> None:
    """A new cache means that kernels must be compiled, so the processes for that start while the model is read."""
    backend = backend_for(device)
    if not has_runtime(backend, cache):
        workers.warm_up(backend.codegen, processes())


def build_program(scheduled: Scheduled, cache: Cache, progress: Progress | None = None) -> tuple[Program, int]:
    """Also returns how many of the model's kernels had to be compiled."""
    binaries, compiled = build_kernels(scheduled.sources, cache, progress)
    causes = {s.kernel: s.about for s in scheduled.plan.steps[::-1] if isinstance(s, Launch) and s.kernel in compiled}
    for name, about in causes.items():
        log.debug("compiled %s, which the cache did not have, for %s", name, about.origins or about.op)
    return Program(scheduled.plan, scheduled.data, binaries), len(causes)
