"""`python -m benchmarks.gpu_check`: settles in under ten minutes whether the GPU path works, and writes a report.

It runs from a bare checkout, with no network and without graphkiln installed. It opens the device, runs the GPU tests
with the most telling first, races PyTorch, and measures how the CPU back end scales over the machine's cores.
The status is 0 only if every test that could run has passed.
"""

import argparse
import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
FIRST = (  # Launches and memory, then each kind of kernel, then whole graphs. The other files follow.
    "tests/gpu/test_executor.py",
    "tests/backends/test_kernels.py",
    "tests/backends/test_conv.py",
    "tests/test_random_graphs.py",
    "tests/compiler/test_control.py",
    "tests/backends/test_pointwise.py",
    "tests/test_pitfalls.py",
)
PACKAGES = ("torch", "triton", "cuda-bindings", "numba", "numpy", "onnx", "pytest")
_TESTS_END, _RACES_END = 0.6, 0.85  # As shares of the time. The CPU's scaling has the rest.
_OPEN = """
import sys
from graphkiln.engine.devices import open_device
print(f"sm_{open_device(sys.argv[1]).gpu.arch}")
"""
SKIPPED = 5  # The status of a step that had nothing to run. It is pytest's.


class Outcome(NamedTuple):
    step: str
    verdict: str  # "passed", "FAILED", "skipped" or "unfinished"
    seconds: float
    output: str

    @property
    def summary(self) -> str:
        return (self.output.strip().splitlines() or [""])[-1].strip("= ")[:200]


@cache
def gpu_test_files() -> list[str]:
    """Found by their text, since importing the others may need packages that a GPU machine lacks."""
    marks = re.compile(r"@every_(gpu|target|backend)|needs_gpu")
    found = {str(p.relative_to(ROOT)) for p in ROOT.glob("tests/**/test_*.py") if marks.search(p.read_text())}
    return [*FIRST, *sorted(found.difference(FIRST))]


def link_package(folder: Path) -> None:
    """Makes this checkout importable from `folder`, as pyproject.toml lays it out. pip would need a network."""
    homes = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    links = {path.name: path for path in (ROOT / homes.pop("graphkiln")).iterdir() if path.name != "__pycache__"}
    links |= {package.removeprefix("graphkiln."): ROOT / home for package, home in homes.items()}
    (folder / "graphkiln").mkdir()
    for name, target in links.items():
        (folder / "graphkiln" / name).symlink_to(target)


class Check:
    """Each step has a process of its own, because a fault on a GPU fails every later call of that process."""

    def __init__(self, device: str, folder: Path, report: Path) -> None:
        self.device, self.folder, self.report = device, folder, report
        self.outcomes: list[Outcome] = []
        link_package(folder)
        self.env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "GRAPHKILN_CACHE_DIR": str(folder / "cache"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's are not ours, and some import a whole framework.
            "HF_HUB_OFFLINE": "1",
            "GPU_CHECK": device,  # For tests/support.py and tests/conftest.py.
        }

    def python(self, step: str, deadline: float, *args: str) -> Outcome:
        if (start := time.monotonic()) >= deadline:
            return Outcome(step, "unfinished", 0, "there was no time to start it")
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options = {"cwd": ROOT, "env": self.env, "stdout": log, "stderr": log, "start_new_session": True}
            process, status = subprocess.Popen([sys.executable, *args], **options), None
            try:
                status = process.wait(deadline - start)
            except subprocess.TimeoutExpired:
                pass
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read()
        verdict = {0: "passed", None: "unfinished", SKIPPED: "skipped"}.get(status, "FAILED")
        return Outcome(step, verdict, time.monotonic() - start, output)

    def test(self, file: str, deadline: float) -> Outcome:
        chosen = ["-m", "gpu and not models"] if self.device == "cuda" else ["-m", "not models", "-k", "cuda-sim"]
        scratch = self.folder / re.sub(r"\W", "_", file)
        options = "-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={scratch}"
        outcome = self.python(file, deadline, "-m", "pytest", file, *chosen, *options)
        idle = outcome.verdict == "passed" and "passed" not in outcome.summary
        return outcome._replace(verdict="skipped") if idle else outcome

    def race(self, workload: str, deadline: float) -> Outcome:
        args = "-m", "benchmarks.gpu", workload, "--device", self.device, "--rounds", "3"
        return self.python(f"race: {workload}", deadline, *args)

    def cores(self, workloads: list[str], deadline: float) -> Outcome:
        return self.python("the CPU's scaling", deadline, "-m", "benchmarks.cores", *workloads)

    def note(self, outcome: Outcome) -> Outcome:
        """The report is whole after each step, in case the machine is taken away."""
        self.outcomes.append(outcome)
        print(f"{outcome.verdict:10} {outcome.step} ({outcome.seconds:.0f} s): {outcome.summary}", flush=True)
        self.report.write_text(self.markdown())
        return outcome

    def conclusion(self) -> str:
        """A race that ran out of time says nothing against the results."""
        tests = [outcome.verdict for outcome in self.outcomes if outcome.step.startswith("tests")]
        if any(outcome.verdict == "FAILED" for outcome in self.outcomes):
            return "FAILED"
        return "passed" if "passed" in tests and "unfinished" not in tests else "unfinished"

    def markdown(self) -> str:
        versions = ", ".join([f"Python {platform.python_version()}", *map(_version, PACKAGES)])
        lines = [f"# GPU check on {self.device}: {self.conclusion()}", "", versions, ""]
        lines += ["| step | verdict | seconds | last line |", "|---|---|---|---|"]
        lines += [
            f"| {o.step} | {o.verdict} | {o.seconds:.0f} | {o.summary.replace('|', '/')} |" for o in self.outcomes
        ]
        for outcome in self.outcomes:
            if kept := [line for line in outcome.output.splitlines() if " PASSED " not in line]:
                lines += ["", f"## {outcome.step}", "", "```", *kept[-400:], "```"]
        return "\n".join(lines) + "\n"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def run(check: Check, tests: list[str], workloads: list[str] | None, on_cpu: list[str], seconds: float) -> None:
    start = time.monotonic()
    tests_end, races_end, end = (start + seconds * share for share in (_TESTS_END, _RACES_END, 1))
    if check.note(check.python("open the device", tests_end, "-c", _OPEN, check.device)).verdict != "passed":
        return
    with ThreadPoolExecutor(max((os.cpu_count() or 1) * 3 // 4, 1)) as pool:  # Compiling takes most of a test's time.
        for outcome in pool.map(lambda file: check.test(file, tests_end), tests):
            check.note(outcome)
    if workloads is None:
        listed = check.python("list the races", races_end, "-m", "benchmarks.gpu", "--list")
        if listed.verdict != "passed":
            check.note(listed)
        workloads = re.findall(r"^workload: (.*)$", listed.output, re.MULTILINE)
    for workload in workloads:  # One at a time, since they are timed.
        check.note(check.race(workload, races_end))
    check.note(check.cores(on_cpu, end))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cuda-sim"], default="cuda")
    parser.add_argument("--report", type=Path, default="gpu_check.md")
    parser.add_argument("--seconds", type=float, default=540, help="for all of it; default: %(default)s")
    parser.add_argument("--tests", nargs="+", help="files or pytest's ids; default: all that use a GPU")
    parser.add_argument("--races", nargs="*", help="workloads of benchmarks.gpu; default: all")
    parser.add_argument("--cores", nargs="+", default=[], help="those for the CPU's scaling; default: three")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        check = Check(args.device, Path(folder), args.report)
        run(check, args.tests or gpu_test_files(), args.races, args.cores, args.seconds)
    print(f"{check.conclusion()}; the report is in {args.report}")
    return 0 if check.conclusion() == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
