"""Checks each micro-kernel against its twin before its first use on a kind of CPU, and remembers the verdict."""

from functools import cache

from graphkiln.backends import workers
from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.backends.cpu.micro_kernels import MicroKernel, usable
from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.engine.host import host
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import Target
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import kernel_fingerprint

_PASSED = b"passed"


@cache
def passes(target: Target, row: MicroKernel) -> bool:
    """A target that is only compiled for cannot be checked here."""
    if (target.triple, target.cpu) != (host().triple, host().cpu) or not _has_features_of(target):
        return True
    store, key = Cache(), digest("verdict", kernel_fingerprint(CpuBackend.codegen, target), row.name)
    verdict = store.get("models", key)
    if not verdict:
        try:
            ((_, verdict),) = workers.build(CpuBackend.codegen, "verdict", [Source(row.name, "", ())], target, 1)
        except GraphkilnError as error:  # The cause may pass, as a lack of memory does, so this is not kept.
            log.warning("the micro-kernel %s could not be checked on this CPU, and is left out: %s", row.name, error)
            return False
        store.put("models", key, verdict)
    if verdict != _PASSED:
        log.warning("the micro-kernel %s gives wrong sums on this CPU (%s), and is left out", row.name, target.cpu)
    return verdict == _PASSED


def _has_features_of(target: Target) -> bool:
    return {name for name in target.features.split(",") if name.startswith("+")} <= set(host().features.split(","))


def rows_by_verdict(target: Target) -> dict[str, list[str]]:
    """The names of the rows that this CPU has instructions for."""
    rows = [row for row in usable(target) if row.twin]
    return {
        "in_use": ["FMA", *(row.name for row in rows if passes(target, row))],
        "left_out": [row.name for row in rows if not passes(target, row)],
    }
