"""This machine's Target. LLVM's answer is kept in the cache, so that a warm start need not load LLVM."""

import json
import platform
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from graphkiln.base.digest import digest
from graphkiln.base.tiles import may_use_tiles
from graphkiln.ir.plan.target import Target
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import code_fingerprint

_IDENTITY = ("vendor_id", "cpu family", "model", "stepping", "flags")


@cache
def host() -> Target:
    identity = cpu_identity()
    key = digest("host", code_fingerprint(), platform.machine(), *identity)
    if identity and (entry := Cache().get("models", key)):
        return Target(**json.loads(entry))
    from graphkiln.backends.cpu.targets import host_target

    if identity:
        Cache().put("models", key, json.dumps(asdict(host_target())).encode())
    return host_target()


def permitted(target: Target) -> Target:
    """Asks for the tile registers, if the CPU has them. If the system refuses, the result lacks them."""
    if "+amx-tile" not in target.features or may_use_tiles():
        return target
    return replace(target, features=target.features.replace("+amx-", "-amx-"))


def cpu_identity() -> list[str]:
    """What Linux says of the first x86 CPU, or nothing. One cache may serve several machines."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            lines = [line for line in iter(lambda: file.readline().strip(), "") if line.startswith(_IDENTITY)]
    except OSError:
        return []
    return lines if any(line.startswith("flags") for line in lines) else []
