"""From a graph to a program: runs the passes, and compiles the kernels that the cache does not have."""

from collections.abc import Callable

from graphkiln.backends import workers
from graphkiln.backends.cpu import backend as cpu
from graphkiln.backends.gpu.backend import GpuBackend
from graphkiln.compiler.pipeline import make_plan
from graphkiln.compiler.schedule import Scheduled
from graphkiln.devices import Device
from graphkiln.fingerprint import fingerprint
from graphkiln.ir import abi
from graphkiln.ir.backend import Backend, Source
from graphkiln.ir.digest import digest
from graphkiln.ir.graph import Graph
from graphkiln.ir.log import log, phase
from graphkiln.ir.plan import Program
from graphkiln.ir.target import GpuTarget, Target
from graphkiln.runtime.cache import Cache
from graphkiln.runtime.threads import usable_cores

_MAX_PROCESSES = 8
_WALKER = Source(abi.WALKER, "", ())  # The CPU back end has its text.


def plan_for(graph: Graph, device: Device) -> Scheduled:
    host = cpu.CpuBackend(device.cpu, _processes())
    if device.gpu is None:
        return make_plan(graph, host)
    return make_plan(graph, GpuBackend(device.gpu, _processes()), host if device.cpu_fallback else None)


def warm_up(device: Device, cache: Cache) -> None:
    """A new cache means that kernels must be compiled, so the processes for that start while the model is read."""
    if device.gpu is None and cache.get("kernels", _key(_WALKER, device.cpu)) is None:
        workers.warm_up(cpu.CODEGEN, _processes())


def build_program(
    graph: Graph, device: Device, cache: Cache, progress: Callable[[int, int], None]
) -> tuple[Program, int]:
    """Also returns how many of the model's kernels had to be compiled."""
    scheduled = plan_for(graph, device)
    binaries: dict[str, bytes] = {}
    missing: dict[Backend, list[Source]] = {}
    for backend, sources in scheduled.sources.items():
        needed = [*sources, _WALKER] if backend.target is device.cpu else sources
        binaries |= {s.name: found for s in needed if (found := cache.get("kernels", _key(s, backend.target)))}
        missing[backend] = [source for source in needed if source.name not in binaries]
    cached, total = set(binaries), sum(map(len, missing.values()))
    log.debug("%d kernels are in the cache, and %d are not", len(cached), total)
    with phase("compile"):
        progress(0, total)
        for backend, sources in missing.items():
            for source, binary in backend.build(sources):
                cache.put("kernels", _key(source, backend.target), binary)
                binaries[source.name] = binary
                progress(len(binaries) - len(cached), total)
    return Program(scheduled.plan, scheduled.data, binaries), len(set(scheduled.plan.kernels) - cached)


def _processes() -> int:
    return min(usable_cores(), _MAX_PROCESSES)


def _key(source: Source, target: Target | GpuTarget) -> str:
    return digest(fingerprint(target), repr(source))
