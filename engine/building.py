"""From a graph to a program: runs the passes, and compiles the kernels that the cache does not have."""

from collections.abc import Mapping, Sequence

from graphkiln.backends import workers
from graphkiln.backends.cpu import backend as cpu
from graphkiln.backends.gpu import backend as gpu
from graphkiln.base.digest import digest
from graphkiln.base.log import log, phase
from graphkiln.base.versions import require_version
from graphkiln.compiler.pipeline import make_plan
from graphkiln.compiler.planning.buffers import Keep
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.engine.devices import Device
from graphkiln.engine.progress import Progress
from graphkiln.ir.graph import Graph
from graphkiln.ir.plan import Launch, Program, abi
from graphkiln.ir.plan.backend import Backend
from graphkiln.ir.plan.options import DEFAULTS, Options
from graphkiln.ir.plan.source import Source, with_routines
from graphkiln.ir.plan.target import GpuTarget, Target
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import kernel_fingerprint
from graphkiln.runtime.threads import usable_cores

_MAX_PROCESSES = 8
_WALKER = Source(abi.WALKER, "", ())  # The CPU back end has its text.


def plan_for(
    graph: Graph, device: Device, options: Options = DEFAULTS, tuning: Tuning | None = None, keep: Keep | None = None
) -> Scheduled:
    host = cpu.CpuBackend(device.cpu, _processes(), options)
    home = gpu.GpuBackend(device.gpu, _processes()) if device.gpu else host
    fallback = host if device.gpu and options.cpu_fallback else None
    return make_plan(graph, home, fallback, options, tuning or Tuning(), keep)


def warm_up(device: Device, cache: Cache) -> None:
    """A new cache means that kernels must be compiled, so the processes for that start while the model is read."""
    if device.gpu is None and cache.get("kernels", _key(_WALKER, device.cpu)) is None:
        workers.warm_up(cpu.CODEGEN, _processes())


def build_program(scheduled: Scheduled, cache: Cache, progress: Progress | None = None) -> tuple[Program, int]:
    """Also returns how many of the model's kernels had to be compiled."""
    binaries, compiled = build_kernels(scheduled.sources, cache, progress)
    causes = {s.kernel: s.about for s in scheduled.plan.steps[::-1] if isinstance(s, Launch) and s.kernel in compiled}
    for name, about in causes.items():
        log.debug("compiled %s, which the cache did not have, for %s", name, about.origins or about.op)
    return Program(scheduled.plan, scheduled.data, binaries), len(causes)


def build_kernels(
    sources: Mapping[Backend, Sequence[Source]], cache: Cache, progress: Progress | None = None
) -> tuple[dict[str, bytes], set[str]]:
    """The binaries by name, and the names of those that were not in the cache."""
    binaries: dict[str, bytes] = {}
    missing: dict[Backend, list[Source]] = {}
    for backend, own in sources.items():
        needed = with_routines(own) + [_WALKER] * isinstance(backend.target, Target)
        binaries |= {s.name: found for s in needed if (found := cache.get("kernels", _key(s, backend.target)))}
        missing[backend] = [source for source in needed if source.name not in binaries]
    cached, total = set(binaries), sum(map(len, missing.values()))
    log.debug("%d kernels are in the cache, and %d are not", len(cached), total)
    report = progress or (lambda done, total: None)
    with phase("compile"):
        report(0, total)
        for backend, own in missing.items():
            if own and isinstance(backend.target, Target):
                require_version("numba")
            for source, binary in backend.build(own):
                cache.put("kernels", _key(source, backend.target), binary)
                binaries[source.name] = binary
                report(len(binaries) - len(cached), total)
    return binaries, binaries.keys() - cached


def _processes() -> int:
    return min(usable_cores(), _MAX_PROCESSES)


def _key(source: Source, target: Target | GpuTarget) -> str:
    codegen = gpu.CODEGEN if isinstance(target, GpuTarget) else cpu.CODEGEN
    return digest(kernel_fingerprint(codegen, target), repr(source))
