"""How many threads to use."""

import math
import os
from pathlib import Path

from graphkiln.base.errors import GraphkilnError

MAX_THREADS = 1024


def resolve_threads(threads: int | None) -> int:
    """The argument, else `GRAPHKILN_THREADS`, else one for each core that this process may really use."""
    setting = os.environ.get("GRAPHKILN_THREADS", "").strip()
    if threads is None and not setting:
        return usable_cores()
    name, value = ("GRAPHKILN_THREADS", setting) if threads is None else ("threads", threads)
    if not str(value).isdecimal() or not 1 <= int(value) <= MAX_THREADS:
        raise GraphkilnError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {value!r}")
    return int(value)


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, capped by the cgroup's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, int(min(len(cores), _quota(root))))


def _quota(root: Path) -> float:
    """The least of this process's group and all those above it, in either version of cgroups."""
    top, lines = root / "sys/fs/cgroup", (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    paths = {controller: Path(line[-1].lstrip("/")) for line in lines if line[2:] for controller in line[1].split(",")}
    unified, older = ((own := paths.get(controller, Path()), *own.parents) for controller in ("", "cpu"))
    limits = [_read(top / folder / "cpu.max").split() for folder in unified]
    limits += [[_read(top / "cpu" / folder / f"cpu.cfs_{of}_us") for of in ("quota", "period")] for folder in older]
    shares = (int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and all(map(str.isdecimal, limit)))
    return min(shares, default=math.inf)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
