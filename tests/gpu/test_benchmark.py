import os
import re
import subprocess
import sys
import time

import pytest

from benchmarks import cores, gpu, gpu_check


def test_the_gpu_benchmark_checks_its_workloads_on_the_simulator(capsys):
    names = [name for name in gpu.WORKLOADS if name not in ("encoder 1x128", "encoder 64x128")]
    gpu.main([*names, "--device", "cuda-sim"])
    assert capsys.readouterr().out.count("not timed") == len(names)


def test_the_cpus_scaling_has_a_row_for_each_number_of_threads(capsys):
    assert [cores.thread_counts(count) for count in (1, 2, 16, 24)] == [[1], [1, 2], [1, 4, 16], [1, 4, 16, 24]]
    assert cores.main(["encoder 1x16", "--threads", "1", "3", "--rounds", "1"]) == 0
    assert re.findall(r"^\| encoder 1x16 \| (\d+) \|", capsys.readouterr().out, re.MULTILINE) == ["1", "3"]


@pytest.fixture
def bare(tmp_path):
    """Runs Python as on a GPU machine, where some packages are missing and others are older."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['gguf', 'platformdirs', 'playwright', 'ray']))"
    )
    (numba := tmp_path / "numba").mkdir()
    (numba / "__init__.py").write_text("raise ImportError")
    (numba / "_version.py").touch()
    for package, version in {"numba": "0.61.0", "torch": "2.11.0"}.items():
        (info := tmp_path / f"{package}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    options = {"cwd": gpu_check.ROOT, "capture_output": True, "text": True, "timeout": 280}
    return lambda *args, **more: subprocess.run([sys.executable, "-m", *map(str, args)], env=env | more, **options)


def test_the_gpu_check_goes_on_after_a_failure_and_reports_each_step(bare, tmp_path):
    tests = [
        "tests/gpu/absent.py",
        "tests/compiler/test_control.py::test_a_recurrence_at_any_length",
        "tests/gpu/test_executor.py::TestPlacement::test_a_model_may_be_all_on_the_cpu",
    ]
    options = "--device", "cuda-sim", "--report", tmp_path / "report.md", "--races", "softmax", "--tests", *tests
    assert bare("benchmarks.gpu_check", *options).returncode == 1
    report = (tmp_path / "report.md").read_text()
    verdicts = re.findall(r"^\| .*? \| (\w+) \| \d+ \|", report, re.MULTILINE)
    assert verdicts == ["passed", "FAILED", "passed", "skipped", "passed", "skipped"], report
    assert "needs numba" in report


def test_the_gpu_check_fails_without_a_device(bare, tmp_path):
    done = bare("benchmarks.gpu_check", "--report", tmp_path / "report.md", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert re.search(r"open the device \| FAILED .*no NVIDIA", (tmp_path / "report.md").read_text())


def test_the_gpu_tests_are_collected_without_the_other_packages(bare):
    done = bare(
        "pytest", "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert done.returncode == 0, done.stdout
    assert all(f"{file}::" in done.stdout for file in gpu_check.FIRST)


@pytest.mark.parametrize(
    ("verdicts", "conclusion"),
    [
        ({"tests/a": "passed", "tests/b": "skipped", "race: a": "unfinished"}, "passed"),
        ({"tests/a": "passed", "tests/b": "unfinished"}, "unfinished"),
        ({"tests/a": "skipped", "race: a": "passed"}, "unfinished"),
        ({"tests/a": "passed", "race: a": "FAILED"}, "FAILED"),
    ],
)
def test_the_gpu_check_passes_only_if_its_tests_did(verdicts, conclusion, tmp_path):
    check = gpu_check.Check("cuda", tmp_path, tmp_path / "report.md")
    check.outcomes = [gpu_check.Outcome(step, verdict, 0, "") for step, verdict in verdicts.items()]
    assert check.conclusion() == conclusion


def test_the_gpu_check_stops_a_step_that_hangs(tmp_path):
    check = gpu_check.Check("cuda", tmp_path, tmp_path / "report.md")
    assert check.python("hang", time.monotonic() + 0.1, "-c", "import signal; signal.pause()").verdict == "unfinished"
