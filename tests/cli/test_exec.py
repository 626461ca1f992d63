"""`graphkiln exec` and `graphkiln compare`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from graphkiln.cli.flags import FLAGS
from graphkiln.ir.plan.options import Options
from tests.ort_models import TABLE, refused, scaled, unranked, write
from tests.support import parsed

GRAPHKILN = [sys.executable, "-P", "-c", "from graphkiln.cli.main import main; main()"]
PRELUDE = """
import os, sys, time
import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import Session
from graphkiln.integrations.ort import background

if "--patient" not in sys.argv:
    background._NICENESS = 0  # Other tests keep the cores busy.

FEEDS = {"ids": np.array([1, 2]), "scale": np.float32([[2], [2]])}
theirs, real_run = [], Session.run
Session.run = lambda *args: theirs.append(1) or real_run(*args)

def answer(session, feeds=FEEDS):
    '''Who ran the call, and the sum of its first output.'''
    before, total = len(theirs), session.run(None, feeds)[0].sum()
    return f"{'onnxruntime' if len(theirs) > before else 'graphkiln'} {total}"

def until_ours(session, feeds=FEEDS):
    print(answer(session, feeds))
    while (last := answer(session, feeds)).startswith("onnxruntime"):
        time.sleep(0.05)
    print(last)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("m.onnx", scaled())


def run(*arguments, **options):
    return subprocess.run([*GRAPHKILN, *arguments], capture_output=True, text=True, timeout=280, **options)


def app(script):
    Path("app.py").write_text(PRELUDE + textwrap.dedent(script))
    return "app.py"


def lines(*arguments):
    done = run("exec", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"], ["-u", "./app.py"]], ids=" ".join)
def test_a_program_runs_as_under_python(program, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'their own'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    Path("app.py").write_text(
        "import signal, sitecustomize, sys\n"
        "print(__name__, sys.argv, sys.path, input(), sitecustomize.MARK, 'numpy' in sys.modules)\n"
        "print([signal.getsignal(number) for number in range(1, 16)])\n"
        "sys.exit(7)"
    )
    arguments = [*program, "--strict", "--help", "--", "-m", "two words", ""]
    expected = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, input="typed")
    done = run("exec", "--threads", "1", *arguments, input="typed")
    assert (done.returncode, done.stdout, done.stderr) == (7, expected.stdout, "")


@pytest.mark.parametrize(
    "program", [[sys.executable, "app.py"], ["./start"], ["./app"]], ids=["python", "sh", "script"]
)
def test_a_program_may_be_an_executable_file(program):
    script = "import sys; print('graphkiln.integrations.ort.hook' in sys.modules)"
    files = {"app.py": script, "app": f"#!/absent/python\n{script}", "start": f"#!/bin/sh\n'{sys.executable}' app.py"}
    for name, text in files.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    assert lines(*program) == ["True"]


def test_mistakes_are_refused_before_the_program_starts():
    assert "precision must be" in run("exec", "--precision", "half", "app.py").stderr
    assert "no option --stream" in run("exec", "--stream", "x=1", "app.py").stderr


def test_onnxruntime_answers_until_each_program_is_compiled():
    write("own.onnx", scaled(TABLE + 1))
    script = """
    model = open("own.onnx", "rb").read()
    until_ours(session := onnxruntime.InferenceSession(model))
    until_ours(session, FEEDS | {"scale": np.float32([[3]])})
    """
    ours = ["graphkiln 78.0", "graphkiln 117.0"]
    assert lines(app(script)) == ["onnxruntime 78.0", ours[0], "onnxruntime 117.0", ours[1]]
    assert lines("app.py") == [ours[0], ours[0], ours[1], ours[1]]


def test_a_model_with_cases_and_a_deleted_file_compiles_in_a_forked_child():
    write("ranks.onnx", unranked())
    script = """
    session = onnxruntime.InferenceSession("ranks.onnx")
    os.remove("ranks.onnx")
    if not (child := os.fork()):
        until_ours(session, {"a": np.float32([1]), "b": np.float32([2])})
        sys.stdout.flush()
        os._exit(0)
    os.waitpid(child, 0)
    """
    done = run("exec", app(script))
    assert done.stdout.splitlines() == ["onnxruntime 3.0", "graphkiln 3.0"], done.stderr


def test_a_refusal_is_one_line_or_with_strict_an_error():
    write("words.onnx", refused())
    script = """
    import threading
    session = onnxruntime.InferenceSession("words.onnx")
    while threading.active_count() > 1:
        time.sleep(0.05)
    print(session.run(None, {"x": np.array(["clay"])})[0])
    """
    done = run("exec", app(script))
    assert done.stdout == "['clay']\n"
    assert done.stderr == "graphkiln: onnxruntime runs words.onnx: input 'x': type STRING is not supported\n"
    done = run("exec", "--strict", "app.py")
    assert done.returncode == 1 and "GraphkilnError: words.onnx: input 'x'" in done.stderr


def test_flags_reach_the_sessions_of_worker_processes():
    script = """
    def work():
        session = onnxruntime.InferenceSession("m.onnx")
        recipe = session._InferenceSession__router.shared.session.recipe
        binding = onnxruntime.IOBinding(session)
        for name, x in FEEDS.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(x))
        binding.bind_output("rows")
        session.run_with_iobinding(binding)
        (rows,) = binding.get_outputs()
        is_real = type(rows) is onnxruntime.OrtValue
        print(answer(session), recipe.options.precision, recipe.threads, is_real, rows.numpy().sum())

    if __name__ == "__main__":
        import multiprocessing
        (worker := multiprocessing.get_context("spawn").Process(target=work)).start()
        worker.join()
    """
    assert lines("--strict", "--precision", "fast", "--threads", "1", app(script)) == [
        "graphkiln 66.0 fast 1 True 33.0"
    ]


def processes_of(cache):
    """Each process that has this cache in its environment, and its niceness."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"GRAPHKILN_CACHE_DIR={cache}\0".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = os.getpriority(os.PRIO_PROCESS, int(process.name))
    return found


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("killed", [False, True])
def test_no_process_outlives_the_application(killed, empty_cache):
    command = [
        *GRAPHKILN,
        "exec",
        app("session = onnxruntime.InferenceSession('m.onnx'); sys.stdin.read()"),
        "--patient",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as application:
        wait_until(lambda: len(processes_of(empty_cache)) > 2)
        others = processes_of(empty_cache)
        own = others.pop(application.pid)
        assert min(others.values()) >= min(own + 10, 19)
        if killed:
            application.send_signal(signal.SIGKILL)
        complaint = application.communicate()[1]
    wait_until(lambda: not processes_of(empty_cache))
    assert not any(empty_cache.glob("kernels/*"))
    assert killed or complaint.startswith("graphkiln: onnxruntime ran m.onnx, as the compile had not ended")


def test_every_option_of_a_compile_is_a_flag():
    assert FLAGS.keys() == vars(Options()).keys()
    assert "--cpu-fallback, --no-cpu-fallback" in run("exec", "--help").stdout


def test_the_launcher_imports_nothing_heavy(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imports = run("exec", "--strict", "--threads", "2", "-c", "pass").stderr
    assert "graphkiln.integrations.ort.hook" in imports and "typer" not in imports and "numpy" not in imports


def test_a_first_start_does_not_import_the_engine(empty_cache):
    script = "print(answer(onnxruntime.InferenceSession('m.onnx')), {'onnx', 'graphkiln.engine'} & sys.modules.keys())"
    assert run("exec", app(script)).stdout == "onnxruntime 66.0 set()\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can fill a cache for another user")
def test_another_user_reads_the_cache(empty_cache):
    script = """
    import shutil, subprocess, tempfile
    onnxruntime.InferenceSession("m.onnx")
    from graphkiln import ort
    with tempfile.TemporaryDirectory() as image:
        cache = shutil.copytree(os.environ["GRAPHKILN_CACHE_DIR"], f"{image}/cache")
        os.environ["GRAPHKILN_CACHE_DIR"] = cache
        shutil.copy("m.onnx", image)
        subprocess.run(["chmod", "-R", "a+rX", image], check=True)
        ort.install()
        os.seteuid(65534)
        print(answer(onnxruntime.InferenceSession(f"{image}/m.onnx")))
        os.seteuid(0)
    """
    assert lines("--strict", app(script)) == ["graphkiln 66.0"]


def test_a_model_with_cases_is_taken_from_a_cache_that_cannot_be_written(empty_cache):
    write("squeeze.onnx", parsed("g (float[n] x) => (float[] y) { y = Squeeze (x) }"))
    script = """
    import threading
    session = onnxruntime.InferenceSession("squeeze.onnx")
    while any(thread.name == "graphkiln compiler" for thread in threading.enumerate()):
        time.sleep(0.05)
    print(answer(session, {"x": np.float32([1, 2])}))
    """
    assert lines("--strict", app(script)) == ["graphkiln 3.0"]
    (empty_cache / ".graphkiln-compiling").mkdir()  # Not even root can open this for writing.
    assert lines("app.py") == ["graphkiln 3.0"]


def test_compare_reports_costs_and_differences():
    np.savez("feeds.npz", ids=[1, 2], scale=[[2], [np.inf]])
    report = json.loads(run("compare", "m.onnx", "--input", "feeds.npz", "--rounds", "1", "--json").stdout)
    assert all(value > 0 for engine in ("graphkiln", "onnxruntime") for value in report[engine].values())
    same = {"relative": 0, "largest": 0, "shape": [2, 3], "reference_shape": [2, 3]}
    assert report["outputs"] == [{"name": name, "graphkiln": same, "unoptimized": same} for name in ("scaled", "rows")]


def test_compare_prints_a_table(cli):
    write("scaled.onnx", scaled())
    text = cli("compare scaled.onnx --dim n=3 --rounds 1")
    assert all(part in text for part in ("time of a run", "peak memory", "first result", "0.0e+00, 0.0e+00"))
    Path("graph.gkir").write_text("gkir(")
    assert "not an ONNX file" in cli("compare graph.gkir", fails=True)
