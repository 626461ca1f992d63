"""What the system refuses is a GraphkilnError: memory, threads, and the right to execute memory."""

import errno
import pickle
import sys
import threading
from unittest import mock

import onnx
import pytest

import graphkiln as gk
from graphkiln.engine import building, kiln, saving
from graphkiln.runtime import memory
from graphkiln.runtime.cpu.executor import CpuExecutor
from tests.support import assert_close, dense_model, python, random

W, X = random(256, 128) / 10, random(3, 256)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sets limits as Linux does")


@pytest.fixture
def path(tmp_path):
    gk.compile(dense_model(W)).save(tmp_path / "m.kiln")
    return tmp_path / "m.kiln"


def test_every_entry_point_reports_refused_memory(path, subtests):
    model, feeds = gk.load(path), {"x": X}
    runner, pickled, expected = model.runner(seed=1), pickle.dumps(model), model(X)
    for name, (owner, method), call in [
        ("compile", (building, "plan_for"), lambda: gk.compile(dense_model(W + 1))),
        ("jit", (building, "plan_for"), lambda: gk.jit(lambda x: x * 1.2345)(X)),
        ("scope", (building, "plan_for"), model.scope),
        ("tune", (CpuExecutor, "__init__"), lambda: gk.tune(model, [feeds], path=path.with_name("t.json"))),
        ("load", (kiln, "read_program"), lambda: gk.load(path)),
        ("unpickle", (kiln, "read_program"), lambda: pickle.loads(pickled)),
        ("run", (CpuExecutor, "run"), lambda: model(X)),
        ("runner", (CpuExecutor, "__init__"), lambda: runner.run(feeds)),
        ("seed", (memory.HostMemory, "zeros"), lambda: model.runner(seed=1)),
        ("reset", (memory.HostMemory, "zeros"), runner.reset),
        ("fork", (memory.HostMemory, "zeros"), runner.fork),
        ("benchmark", (CpuExecutor, "time"), lambda: model.benchmark(feeds)),
        ("profile", (CpuExecutor, "trace"), lambda: model.profile(feeds)),
        ("save", (saving, "to_text"), lambda: model.save(path)),
        ("pickle", (saving, "to_text"), lambda: pickle.dumps(model)),
    ]:
        with (
            subtests.test(name),
            mock.patch.object(owner, method, side_effect=MemoryError),
            pytest.raises(gk.GraphkilnError, match="there is not enough memory to"),
        ):
            call()
    assert_close(model(X), expected)


def test_a_refused_mapping_or_thread(path):
    with (
        mock.patch("mmap.mmap", side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")),
        pytest.raises(gk.GraphkilnError, match="not enough memory to load"),
    ):
        gk.load(path)
    model = gk.load(path, threads=11)  # No other test has a pool of this size.
    with (
        mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")),
        pytest.raises(gk.GraphkilnError, match="not enough memory to start the model's threads"),
    ):
        model(random(500, 256))


def test_a_small_block_is_refused_as_a_large_one_is():
    with mock.patch("numpy.zeros", side_effect=MemoryError), pytest.raises(gk.GraphkilnError, match="cannot allocate"):
        memory.allocate(1000)


@on_linux
def test_a_sound_file_under_a_real_limit_is_not_called_damaged(tmp_path):
    """The limits stop the reading and then the parsing."""
    onnx.save(dense_model(random(2048, 2048)), tmp_path / "m.onnx")
    script = """
        import resource, sys
        import graphkiln as gk, graphkiln.engine.building, graphkiln.frontends.onnx.importer
        graphkiln.engine.building.warm_up = lambda *_: None
        graphkiln.engine.devices.open_device("cpu"), gk.compile
        for megabytes in (8, 24):
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + (megabytes << 20), -1))
            try:
                gk.compile(sys.argv[1])
            except gk.GraphkilnError as error:
                print(error)
    """
    said = python(script, tmp_path / "m.onnx").splitlines()
    assert [line.startswith("there is not enough memory to") for line in said] == [True] * 2, said


@on_linux
def test_a_system_that_forbids_executable_memory(path):
    script = """
        import ctypes, sys
        import graphkiln as gk
        from graphkiln.runtime.cpu import loader
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            sys.exit()
        for call in (lambda: gk.load(sys.argv[1]), lambda: loader.Library([]), lambda: loader.Library([b"not ELF"])):
            try:
                call()
            except gk.GraphkilnError as error:
                print(error)
    """
    if not (said := python(script, path)):
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    assert said.count("the system forbids this process to make memory executable") == 3, said


def test_a_fault_of_ours_is_not_called_damage(path):
    with mock.patch("graphkiln.runtime.storage.programs.plan_from_json", side_effect=KeyError), pytest.raises(KeyError):
        gk.load(path)
    model = gk.load(path)
    with mock.patch("graphkiln.ir.text.parser.verify_interface", side_effect=TypeError), pytest.raises(TypeError):
        model.scope()
