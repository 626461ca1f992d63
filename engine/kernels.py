"""Kernels' binaries: from the cache, or else compiled."""

from collections.abc import Mapping, Sequence

from graphkiln.backends.cpu import backend as cpu
from graphkiln.backends.gpu import backend as gpu
from graphkiln.base.digest import digest
from graphkiln.base.log import log, phase
from graphkiln.base.versions import require_version
from graphkiln.engine.progress import Progress
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.backend import Backend
from graphkiln.ir.plan.source import Source, with_micro_kernels
from graphkiln.ir.plan.target import GpuTarget, Target
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import kernel_fingerprint
from graphkiln.runtime.threads import usable_cores

_MAX_PROCESSES = 8
_DISPATCHER = Source(abi.DISPATCHER, "", ())  # The CPU back end has its text.


def build_kernels(
    sources: Mapping[Backend, Sequence[Source]], cache: Cache, progress: Progress | None = None
) -> tuple[dict[str, bytes], set[str]]:
    """The binaries by name, and the names of those that were not in the cache."""
    binaries: dict[str, bytes] = {}
    missing: dict[Backend, list[Source]] = {}
    for backend, own in sources.items():
        needed = with_micro_kernels(own) + [_DISPATCHER] * isinstance(backend.target, Target)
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


def build_for_gpu(target: GpuTarget, sources: Sequence[Source]) -> dict[str, bytes]:
    return build_kernels({gpu.GpuBackend(target, processes()): sources}, Cache())[0]


def has_dispatcher(target: Target, cache: Cache) -> bool:
    return cache.get("kernels", _key(_DISPATCHER, target)) is not None


def processes() -> int:
    return min(usable_cores(), _MAX_PROCESSES)


def _key(source: Source, target: Target | GpuTarget) -> str:
    codegen = gpu.CODEGEN if isinstance(target, GpuTarget) else cpu.CODEGEN
    return digest(kernel_fingerprint(codegen, target), repr(source))
