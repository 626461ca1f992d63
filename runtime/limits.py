"""What the system lets this process use: its cores and its memory, within those of its container."""

import math
import os
from pathlib import Path

# In each version of cgroups: the controller, the files of the limit and the usage, and the lines of `memory.stat`
# that count the cached files: the inactive, the active, and those of either that are mapped.
_MEMORY_FILES = (
    ("", ("memory.max", "memory.current"), ("inactive_file", "active_file", "file_mapped")),
    (
        "memory",
        ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ("total_inactive_file", "total_active_file", "total_mapped_file"),
    ),
)


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, capped by the cgroup's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, int(min(len(cores), _quota(root))))


def free_bytes(root: Path = Path("/")) -> float:
    """Linux grants any allocation, and kills the process that then uses more than this. Elsewhere it is infinite."""
    free = [1024 * _figures(root / "proc/meminfo").get("MemAvailable:", math.inf)]
    for controller, names, lines in _MEMORY_FILES:
        for folder in _groups(root, controller):
            limit, usage = (_read(folder / name) for name in names)
            if limit.isdecimal() and usage.isdecimal():
                figures = _figures(folder / "memory.stat")
                inactive, active, mapped = (figures.get(line, 0) for line in lines)
                reclaimable = inactive + max(active - mapped, 0)  # Weights are mapped, and should stay in memory.
                free.append(int(limit) - int(usage) + reclaimable)
    return max(min(free), 0)


def _quota(root: Path) -> float:
    limits = [_read(folder / "cpu.max").split() for folder in _groups(root, "")]
    limits += [[_read(folder / f"cpu.cfs_{of}_us") for of in ("quota", "period")] for folder in _groups(root, "cpu")]
    shares = (int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and all(map(str.isdecimal, limit)))
    return min(shares, default=math.inf)


def _groups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's group and of all those above it. In version 2, the controller has no name."""
    lines = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    paths = {name: Path(line[-1].lstrip("/")) for line in lines if line[2:] for name in line[1].split(",")}
    own = paths.get(controller, Path())
    return [root / "sys/fs/cgroup" / controller / folder for folder in (own, *own.parents)]


def _figures(path: Path) -> dict[str, float]:
    lines = map(str.split, _read(path).splitlines())
    return {line[0]: int(line[1]) for line in lines if line[1:] and line[1].isdecimal()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
