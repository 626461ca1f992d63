"""Saving, loading and pickling."""

import copy
import errno
import os
import pickle
import platform
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.engine import building, devices, kiln, tuning_file
from graphkiln.ir.plan.tuning import Tuning
from tests.support import (
    CPUS,
    HOST,
    SIMULATOR,
    assert_close,
    compile_for,
    dense_model,
    every_backend,
    f32,
    graph_of,
    onnx_model,
    python,
    random,
)

W, X = random(256, 128) / 10, random(3, 256)
Y = np.maximum(X @ W, 0)


@pytest.fixture
def path(tmp_path):
    gk.compile(dense_model(W)).save(tmp_path / "dense é.kiln")
    return tmp_path / "dense é.kiln"


@pytest.fixture
def uncompiled(tmp_path):
    """Calls a function with an empty cache, and fails if it plans anything."""

    def call(function, *args, **kwargs):
        with (
            mock.patch.dict(os.environ, GRAPHKILN_CACHE_DIR=str(tmp_path / "unused")),
            mock.patch.object(building, "plan_for", side_effect=AssertionError("it compiled")),
        ):
            return function(*args, **kwargs)

    return call


def running_sum():
    builder = gk.Builder()
    total = builder.state("total", f32(10, 20))
    builder.update(total, following := total + builder.input("x", "float32", [2]))
    return builder.build({"y": following})


def test_loading_needs_no_compiler_and_no_cache(path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(cache := path.with_name("absent")))
    script = """
        import sys, numpy, graphkiln
        print(graphkiln.load(sys.argv[1])(numpy.ones((1, 256), "f")).sum(), *sys.modules)
    """
    total, *modules = python(script, path).split()
    assert float(total) == pytest.approx(np.maximum(W.sum(0), 0).sum(), rel=1e-5)
    assert not {"numba", "onnx", "graphkiln.compiler.pipeline", "graphkiln.ir.graph"} & set(modules)
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert ("llvmlite" in modules, cache.exists()) == (False, False)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_weights_are_stored_once_and_stay_in_the_file_until_they_are_used(tmp_path):
    def resident():
        entry = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return int(entry.split("Rss:")[1].split()[0]) * 1024 if entry else None

    table, path = random(1 << 15, 256), tmp_path / "table.kiln"
    gk.compile(graph_of(lambda i: ops.take(i.builder.constant(table), i), i=("int64", ["n"]))).save(path)
    assert table.nbytes < path.stat().st_size < 1.01 * table.nbytes
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    model = gk.load(path)
    np.testing.assert_array_equal(model([7]), table[[7]])
    assert 0 < resident() < table.nbytes / 4
    model.close()
    assert resident() is None
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


@every_backend
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_file_keeps_its_device_and_options(device, quantize, tmp_path, uncompiled):
    name = device.kind
    model = gk.compile(dense_model(W), name, precision="tf32", quantize=quantize, winograd=False)
    model.save(path := tmp_path / "m.kiln")
    for loaded in (uncompiled(gk.load, path), uncompiled(gk.compile, str(path), name)):
        assert loaded.session.recipe.device == model.session.recipe.device
        assert (loaded.inputs, loaded.outputs, loaded.stats.kernels_compiled) == (model.inputs, model.outputs, 0)
        np.testing.assert_array_equal(loaded(X), model(X))


def test_an_option_that_is_given_wins(tmp_path):
    gk.compile(dense_model(W), "cuda-sim", precision="float16").save(path := tmp_path / "m.kiln")
    assert abs(gk.load(path)(X) - Y).max() > 1e-4
    assert_close(gk.compile(path, "cuda-sim", precision="float32")(X), Y)
    assert_close(gk.compile(path, outputs=["h"])(X), X @ W)


def test_another_cpu_device_or_release_compiles_the_graph_once(tmp_path, monkeypatch):
    graph = graph_of(lambda unseen: ops.relu(unseen @ W), unseen=["rows", 256])  # No other test puts it in the cache.
    gk.compile(graph).save(path := tmp_path / "m.kiln")
    compile_for(next(device for device in CPUS if device.cpu != HOST.cpu), path).save(foreign := tmp_path / "f.kiln")
    with mock.patch.object(building, "plan_for", wraps=building.plan_for) as planned:
        assert_close(gk.load(foreign)(X), Y)
        assert_close(gk.load(path, "cuda-sim")(X), Y)
        monkeypatch.setattr(kiln, "own_fingerprint", lambda: "a later release")
        monkeypatch.setattr(kiln, "read_program", None)
        assert_close(gk.load(path)(X), Y)
    assert [call.args[1] for call in planned.call_args_list] == [HOST, SIMULATOR]


def test_the_same_cpu_under_another_name_compiles_nothing(path, monkeypatch, uncompiled):
    monkeypatch.setattr(kiln, "cpu_identity", lambda: ["stepping: 99"])
    assert_close(uncompiled(gk.load, path)(X), Y)


def test_a_missing_gpu_gives_way_to_the_cpu_unless_it_is_asked_for(tmp_path, monkeypatch, caplog):
    gk.compile(dense_model(W), "cuda-sim").save(path := tmp_path / "m.kiln")
    gk.compile(dense_model(W), "cuda-sim", cpu_fallback=False).save(strict := tmp_path / "strict.kiln")
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    assert_close(gk.load(path)(X), Y)
    assert "is run on the CPU" in caplog.text
    for arguments in ((path, "cuda-sim"), (strict,)):
        with pytest.raises(gk.GraphkilnError, match="gpu extra"):
            gk.load(*arguments)


def test_a_file_keeps_its_tuning(tmp_path, uncompiled):
    graph = graph_of(lambda x: ops.softmax(x @ x.transpose()) @ x, x=X)
    fused, choices = gk.compile(graph), tmp_path / "t.json"
    choices.write_bytes(tuning_file.updated(choices, HOST, fused.session.recipe.source.digest, Tuning({}, True)))
    key = gk.compile(graph, tuning=choices).session.executable.plan.steps[0].about.key
    tuning = Tuning({key: {"rows": 1}, "of another model": {"rows": 2}}, True)
    choices.write_bytes(tuning_file.updated(choices, HOST, fused.session.recipe.source.digest, tuning))
    gk.compile(graph, tuning=choices).save(path := tmp_path / "m.kiln")
    loaded = uncompiled(gk.load, path)
    assert (loaded.session.recipe.tuning, loaded.stats.n_steps) == (Tuning({key: {"rows": 1}}, True), 3)
    assert_close(loaded(X), fused(X))
    choices.write_bytes(tuning_file.updated(choices, HOST, loaded.session.recipe.source.digest, Tuning()))
    assert gk.compile(path, tuning=choices).stats.n_steps == 1


def test_the_instruments_work_on_a_loaded_model_whose_file_is_gone(path, tmp_path):
    model = gk.load(path)
    path.unlink()
    with model.scope() as scope:
        model(X)
        assert {"h": "MatMul", "y": "Relu"}.items() <= {n["name"]: n["op"] for n in scope.next_frame()["nodes"]}.items()
        assert_close(scope.tensor("h"), X @ W)
    assert [step.name for step in model.profile({"x": X}).steps] == ["dense"]
    assert gk.tune(model, {"x": X}, 0.1, path=tmp_path / "t.json").kernels[0].name == "dense"
    model.save(path)
    assert_close(gk.load(path)(X), Y)


def test_saving_a_loaded_model_gives_the_same_bytes(path):
    gk.load(path).save(again := path.with_name("again.kiln"))
    assert again.read_bytes() == path.read_bytes()


def test_saving_over_the_file_of_a_live_model(path):
    path.chmod(0o600)
    live = gk.load(path)
    gk.compile(dense_model(-W)).save(path)
    assert_close(live(X), Y)
    assert_close(gk.load(path)(X), np.maximum(X @ -W, 0))
    live.save(path)
    assert_close(gk.load(path)(X), Y)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=["full", "ctrl-c"])
def test_a_failed_save_leaves_the_older_file(path, fault):
    before, model = path.read_bytes(), gk.compile(dense_model(-W))
    with mock.patch.object(os, "fsync", side_effect=fault), pytest.raises((gk.GraphkilnError, KeyboardInterrupt)):
        model.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_needs_no_cache(tmp_path, monkeypatch):
    model = gk.compile(dense_model(W))
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", os.devnull)
    model.save(path := tmp_path / "m.kiln")
    assert_close(gk.load(path)(X), Y)


def test_external_data_is_taken_in_and_a_changed_source_is_refused(tmp_path):
    onnx.save(dense_model(W), source := tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    model = gk.compile(source)
    model.save(path := tmp_path / "m.kiln")
    with pytest.raises(gk.GraphkilnError, match=r"m\.onnx exists, and is not a \.kiln"):
        model.save(source)
    (tmp_path / "w.bin").write_bytes((-W).tobytes())
    with pytest.raises(gk.GraphkilnError, match=r"needs the source.* has changed"):
        model.save(path)
    source.unlink()
    with pytest.raises(gk.GraphkilnError, match=r"needs the source.* cannot read .*m\.onnx"):
        pickle.dumps(model)
    for survivor in (model, copy.deepcopy(model), gk.load(path)):
        assert_close(survivor(X), Y)


def test_a_source_is_found_after_the_working_folder_has_gone(tmp_path, monkeypatch):
    onnx.save(dense_model(W), source := tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    monkeypatch.chdir(tmp_path)
    model = gk.compile("m.onnx")
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    model.save(path := tmp_path / "m.kiln")
    for each in (gk.load(path), gk.compile(source)):
        assert_close(each(X), Y)


def test_bad_arguments(path):
    model = gk.load(path)
    os.mkfifo(pipe := path.with_name("pipe.kiln"))
    for call, argument, message in [
        (model.save, 3, "save takes a path"),
        (model.save, path.parent, "exists, and is not"),
        (model.save, pipe, "exists, and is not"),
        (model.save, path / "m.kiln", "cannot write"),
        (model.save, f"{path.parent}/new/", "not the name of a file"),
        (model.save, "m\0.kiln", "not the name of a file"),
        (lambda device: gk.load(path, device), 0, "device 0 is unknown"),
        (gk.load, b"m.kiln", "load takes the path"),
        (gk.load, path.with_name("absent"), "cannot read .*absent"),
        (gk.load, "\x89KILN\0", "is not a path"),
        (gk.compile, "gkir\0", "is not a path"),
        (gk.load, pipe, "not a regular file"),
        (gk.load, __file__, r"test_kiln.py: this is not a \.kiln file"),
    ]:
        with pytest.raises(gk.GraphkilnError, match=message):
            call(argument)
    for call in (pickle.dumps, copy.copy):
        with pytest.raises(gk.GraphkilnError, match="Runner cannot be pickled"):
            call(model.runner())
    model.close()
    for call in (lambda model: model.save(path), pickle.dumps, copy.deepcopy):
        with pytest.raises(gk.GraphkilnError, match="closed"):
            call(model)


def test_a_model_with_no_case_yet_is_refused(tmp_path):
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    model = gk.compile(onnx_model([node], {"x": X, "axes": np.array([0])}, ["y"]))
    for call in (lambda model: model.save(tmp_path / "m.kiln"), pickle.dumps):
        with pytest.raises(gk.GraphkilnError, match="has no one graph"):
            call(model)
    assert_close(copy.deepcopy(model)(X, [0]), X.sum(0))


def test_native_code_does_not_run_under_the_name_of_another_format(path):
    path = path.rename(path.with_suffix(".onnx"))
    with pytest.raises(gk.GraphkilnError, match="holds native code"):
        gk.compile(path)
    assert_close(gk.load(path)(X), Y)


@every_backend
def test_a_file_has_the_initial_state_and_a_copy_the_present_one(device, tmp_path):
    (model := compile_for(device, running_sum()))([1, 2])
    model.save(path := tmp_path / "m.kiln")
    assert gk.load(path)([0, 0]).tolist() == [10, 20]
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
        assert twin([1, 1]).tolist() == [12, 23]
        assert twin.runner().run({"x": [0, 0]})["y"].tolist() == [10, 20]
        twin.close()
    assert model([0, 0]).tolist() == [11, 22]


def test_a_copy_draws_the_numbers_that_the_model_would():
    model = gk.compile(graph_of(ops.random_uniform, x=[4]))
    first, twins = model(f32(0, 0, 0, 0)), (pickle.loads(pickle.dumps(model)), copy.deepcopy(model))
    assert len({each(first).tobytes() for each in (model, *twins)} - {first.tobytes()}) == 1


def test_a_pickle_runs_in_another_process_on_its_threads(tmp_path, monkeypatch):
    onnx.save(dense_model(W), source := tmp_path / "m.onnx")
    (path := tmp_path / "models").write_bytes(pickle.dumps([X, gk.compile(source), gk.compile(source, threads=3)], 2))
    source.unlink()
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", os.devnull)
    monkeypatch.setenv("GRAPHKILN_THREADS", "5")
    script = """
        import pickle, sys
        x, *models = pickle.load(open(sys.argv[1], "rb"))
        print(models[0](x).sum(), *(model.session.recipe.threads for model in models), "numba" in sys.modules)
    """
    total, *rest = python(script, path).split()
    assert (float(total), rest) == (pytest.approx(Y.sum(), rel=1e-5), ["5", "3", "False"])
