"""Kernels' binaries: from the cache, or else compiled."""

from collections.abc import Mapping, Sequence

from graphkiln.backends.gpu.backend import GpuBackend
from graphkiln.base.digest import digest
from graphkiln.base.log import log, phase
from graphkiln.engine.progress import Progress
from graphkiln.ir.plan.backend import Backend
from graphkiln.ir.plan.source import Source, with_micro_kernels
from graphkiln.ir.plan.target import GpuTarget
from graphkiln.runtime.limits import usable_cores
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import kernel_fingerprint

_MAX_PROCESSES = 8


def build_kernels(
    sources: Mapping[Backend, Sequence[Source]], cache: Cache, progress: Progress | None = None
) -> tuple[dict[str, bytes], set[str]]:
    """The binaries by name, and the names of those that were not in the cache."""
    binaries: dict[str, bytes] = {}
    missing: dict[Backend, list[Source]] = {}
    for backend, own in sources.items():
        missing[backend] = []
        for source in (*with_micro_kernels(own), *backend.runtime_sources):
            if binary := cache.get("kernels", _key(source, backend)):
                binaries[source.name] = binary
            else:
                missing[backend].append(source)
    cached, total = set(binaries), sum(map(len, missing.values()))
    log.debug("%d kernels are in the cache, and %d are not", len(cached), total)
    report = progress or (lambda done, total: None)
    with phase("compile"):
        report(0, total)
        for backend, own in missing.items():
            for source, binary in backend.build(own):
                cache.put("kernels", _key(source, backend), binary)
                binaries[source.name] = binary
                report(len(binaries) - len(cached), total)
    return binaries, binaries.keys() - cached


def build_for_gpu(target: GpuTarget, sources: Sequence[Source]) -> dict[str, bytes]:
    return build_kernels({GpuBackend(target, processes()): sources}, Cache())[0]


def has_runtime(backend: Backend, cache: Cache) -> bool:
    return all(cache.get("kernels", _key(source, backend)) for source in backend.runtime_sources)


def processes() -> int:
    return min(usable_cores(), _MAX_PROCESSES)


def _key(source: Source, backend: Backend) -> str:
    return digest(kernel_fingerprint(backend.codegen, backend.target), repr(source))
