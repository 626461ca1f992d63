"""From a graph to a program: runs the passes, and compiles the kernels that the cache does not have."""

from collections.abc import Callable

from graphkiln.backends.cpu import workers
from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.compiler.pipeline import make_plan
from graphkiln.fingerprint import fingerprint
from graphkiln.ir import abi
from graphkiln.ir.backend import Backend, Source
from graphkiln.ir.digest import digest
from graphkiln.ir.graph import Graph
from graphkiln.ir.log import log, phase
from graphkiln.ir.plan import Program
from graphkiln.ir.target import Target
from graphkiln.runtime.cache import Cache
from graphkiln.runtime.threads import usable_cores

_MAX_PROCESSES = 8
_WALKER = Source(abi.WALKER, "", ())  # The back end has its text.


def make_backend(target: Target) -> CpuBackend:
    return CpuBackend(target, min(usable_cores(), _MAX_PROCESSES))


def start_backend(target: Target, cache: Cache) -> CpuBackend:
    """A new cache means that kernels must be compiled, so the processes for that start while the model is read."""
    backend = make_backend(target)
    if cache.get("kernels", _key(_WALKER, target)) is None:
        workers.warm_up(backend.processes)
    return backend


def build_program(
    graph: Graph, backend: Backend, cache: Cache, progress: Callable[[int, int], None] | None = None
) -> tuple[Program, int]:
    """Also returns how many of the model's kernels had to be compiled."""
    scheduled = make_plan(graph, backend)
    sources = [*scheduled.sources.values(), _WALKER]
    binaries = {
        s.name: binary for s in sources if (binary := cache.get("kernels", _key(s, backend.target))) is not None
    }
    missing = [source for source in sources if source.name not in binaries]
    log.debug("%d of %d kernels are in the cache", len(binaries), len(sources))
    report = progress or (lambda done, total: None)
    with phase("compile"):
        report(0, len(missing))
        for done, (source, binary) in enumerate(backend.build(missing), 1):
            cache.put("kernels", _key(source, backend.target), binary)
            binaries[source.name] = binary
            report(done, len(missing))
    return Program(scheduled.plan, scheduled.data, binaries), sum(source is not _WALKER for source in missing)


def _key(source: Source, target: Target) -> str:
    return digest(fingerprint(target), source.name, source.text, *source.params)
