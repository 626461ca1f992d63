"""`graphkiln doctor`."""

import os
import platform
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.terminal import print_json, printable, status_line
from graphkiln.engine.devices import open_device
from graphkiln.runtime.limits import usable_cores
from graphkiln.runtime.storage.cache import SECTIONS, Cache
from graphkiln.runtime.threads import resolve_threads

_PACKAGES = ("graphkiln", "numpy", "numba", "llvmlite", "onnx", "triton", "cuda-bindings")
_NOTABLE = ("avx", "fma", "f16c", "amx", "neon", "sve", "dotprod", "i8mm", "bf16")


def doctor(threads: options.Threads = None, as_json: options.Json = False) -> None:
    """Describe this machine as graphkiln sees it, and measure its limits."""
    from graphkiln.engine.verdicts import rows_by_verdict
    from graphkiln.instruments.roofline import roofline_of

    threads, host, store = resolve_threads(threads), open_device("cpu"), Cache()
    features = [name[1:] for name in host.cpu.features.split(",") if name.startswith(tuple(f"+{n}" for n in _NOTABLE))]
    report: dict[str, dict[str, Any]] = {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "cpu": {"name": host.cpu.cpu, "tiles": host.cpu.name, "features": " ".join(features)},
        "threads": {"used": threads, "usable_cores": usable_cores(), "logical_cpus": os.cpu_count()},
    }
    with status_line("Measuring"):
        report["micro_kernels"] = {key: " ".join(names) or "none" for key, names in rows_by_verdict(host.cpu).items()}
        devices = {"cpu": host}
        try:
            gpu = devices["gpu"] = open_device("cuda")
            assert gpu.driver
            with gpu.driver.active():
                report["gpu"] = {"arch": f"sm_{gpu.driver.arch}", "free_bytes": gpu.driver.free_bytes()}
        except GraphkilnError as error:
            report["gpu"] = {"unavailable": str(error)}
        for name, device in devices.items():
            if roofline := roofline_of(device, threads, again=True):
                report[f"{name}_roofline"] = {key: round(value, 1) for key, value in asdict(roofline).items()}
    entries = {section: sum(1 for _ in store.entries(section)) for section in SECTIONS}
    report["cache"] = {"path": str(store.root), "writable": os.access(store.root, os.W_OK), **entries}
    if as_json:
        print_json(report)
        return
    for title, facts in report.items():
        print(title.replace("_", " "))
        for key, value in facts.items():
            print(printable(f"  {key.replace('_', ' '):14} {value}"))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
