"""A file that is overwritten under a model gives an error or the old values, and never other weights or a signal."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import graphkiln as gk
from graphkiln.base import mapping
from graphkiln.engine import building
from graphkiln.engine.opening import open_saved
from graphkiln.runtime.cpu.frame import Frame
from graphkiln.runtime.storage import archive
from graphkiln.runtime.storage.cache import Cache
from tests.support import assert_close, dense_model, graph_of, onnx_model, python, random

W, X = random(512, 2112) / 10, random(3, 512)  # Smaller weights would be copied.
Y = np.maximum(X @ W, 0)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there is a truncation survived in mid-run")


def in_place(path, data):
    with path.open("r+b") as file:
        file.write(data)


def keeping_its_times(path, data):
    before = path.stat()
    in_place(path, data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def one_weight(path, data):
    """The header stays. The plan's weights come first, so they hold this place in a `.kiln` too."""
    with path.open("r+b") as file:
        file.seek(len(data) // 4)
        file.write(b"\x01\x02\x03\x04")


OVERWRITES = {
    "cp": lambda path, data: path.write_bytes(data),
    "longer": lambda path, data: path.write_bytes(data + bytes(9000)),
    "shorter": lambda path, data: path.write_bytes(data[:5000]),
    "truncated": lambda path, data: os.truncate(path, 0),
    "in place": in_place,
    "same times": keeping_its_times,
    "one weight": one_weight,
}
every_overwrite = pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)


def overwritten():
    return pytest.raises(gk.GraphkilnError, match="was overwritten while it was in use")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The bytes of a model's file, and those of one with other weights."""
    path, contents = tmp_path_factory.mktemp("saved") / "m.kiln", []
    for weight in (W, -W):
        gk.compile(dense_model(weight)).save(path)
        contents.append(path.read_bytes())
    return contents


@pytest.fixture
def path(tmp_path, saved):
    (tmp_path / "m.kiln").write_bytes(saved[0])
    return tmp_path / "m.kiln"


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A model that has run, and the file in its cache that has its weights."""
    gk.compile(dense_model(-W))
    shutil.copytree(Cache().root / "kernels", tmp_path / "cache/kernels")
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / "cache"))
    model = gk.compile(dense_model(W))
    assert_close(model(X), Y)
    (entry,) = Cache().entries("weights")
    return model, entry


@every_overwrite
def test_a_loaded_file(path, saved, overwrite):
    model = gk.load(path)
    assert_close(model(X), Y)
    overwrite(path, saved[1])
    for _ in range(2):
        with overwritten():
            model(X)


@every_overwrite
def test_what_is_read_from_a_loaded_file_later(path, saved, overwrite):
    model, copy = gk.load(path), path.with_name("copy.kiln")
    overwrite(path, saved[1])
    for use in (lambda: model.save(copy), lambda: pickle.dumps(model), lambda: model.scope() and model(X)):
        with overwritten():
            use()
    assert not copy.exists()


def test_a_tokenizer_that_is_read_later(tmp_path, saved, monkeypatch):
    monkeypatch.setattr(archive, "_MAX_COPIED", 0)
    path = shutil.copyfile(Path(__file__).parents[1] / "fixtures/v2.language.kiln", tmp_path / "m.kiln")
    language = open_saved(path).language
    path.write_bytes(saved[0])
    with overwritten():
        language.tokenizer()


@every_overwrite
def test_a_small_file_keeps_its_values(tmp_path, overwrite):
    gk.compile(dense_model(W[:, :32])).save(path := tmp_path / "m.kiln")
    model, original = gk.load(path), path.read_bytes()
    overwrite(path, original[::-1])
    assert_close(model(X), Y[:, :32])
    model.save(again := tmp_path / "again.kiln")
    assert again.read_bytes() == original


def test_a_small_model_has_its_own_copy_of_the_cached_weights(cached):
    model = gk.compile(dense_model(W[:, :128]))
    for entry in Cache().entries("weights"):
        entry.write_bytes(b"")
    assert_close(model(X), Y[:, :128])


def test_what_leaves_the_bytes_alone_does_no_harm(path, saved):
    model, moved = gk.load(path), path.with_name("moved.kiln")
    for action in (
        path.touch,
        lambda: path.chmod(0o600),
        lambda: path.write_bytes(saved[0]),
        lambda: path.rename(moved),
        lambda: path.write_bytes(saved[1]),
        lambda: path.replace(moved),
    ):
        action()
        assert_close(model(X), Y)


def test_a_file_is_followed_to_its_new_name(path, saved):
    model = gk.load(path)
    path.rename(path.with_name("moved.kiln")).write_bytes(saved[1])
    with overwritten():
        model(X)


@every_overwrite
@pytest.mark.parametrize("notified", [True, False])
def test_the_weights_in_the_cache(cached, overwrite, notified, monkeypatch):
    model, entry = cached
    if not notified:
        monkeypatch.setattr(mapping._writes(), "_events", -1)
        monkeypatch.setattr(mapping._writes(), "moment", object())
        assert_close(model(X), Y)
    overwrite(entry, entry.read_bytes()[::-1])
    with overwritten():
        model(X)
    assert_close(gk.compile(dense_model(W))(X), Y)


@on_linux
def test_a_run_looks_at_the_files_of_the_cache_only_after_a_write(cached, monkeypatch):
    model, entry = cached
    entry.write_bytes(entry.read_bytes())  # As when a backup is restored.
    assert_close(model(X), Y)
    entry.unlink()
    assert_close(model(X), Y)
    monkeypatch.setattr(mapping, "stamp_of", None)
    assert_close(model(X), Y)


def test_a_forked_child_and_its_parent_both_notice(cached):
    script = """
        import os, sys, numpy, graphkiln
        model, x = graphkiln.compile(sys.argv[1], threads=1), numpy.ones((1, 512), "f")
        model(x)
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            open(sys.argv[2], "wb", buffering=0).write(bytes(1 << 20))
        try:
            model(x)
        except graphkiln.GraphkilnError:
            print("noticed", flush=True)
    """
    onnx.save(dense_model(W), source := Cache().root.with_name("m.onnx"))
    assert python(script, source, cached[1]).split() == ["noticed"] * 2


@on_linux
@every_overwrite
@pytest.mark.parametrize("where", ["file", "cache"])
def test_in_the_middle_of_a_run(path, saved, where, overwrite, monkeypatch, request):
    """With two threads, a helper may be the one that reads past the end."""
    model, file = (gk.load(path, threads=2), path) if where == "file" else request.getfixturevalue("cached")
    walk = Frame._walk

    def overwrite_and_walk(*args):
        overwrite(file, saved[1])
        walk(*args)

    monkeypatch.setattr(Frame, "_walk", overwrite_and_walk)
    with overwritten():
        model(random(64, 512))


@on_linux
def test_a_bus_error_in_other_memory_still_ends_the_process(path):
    script = """if True:
        import os, resource, sys, numpy, graphkiln
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model, own = graphkiln.load(sys.argv[1]), numpy.memmap(sys.argv[1], mode="r")
        os.truncate(sys.argv[1], 0)
        own.sum()
    """
    assert subprocess.run([sys.executable, "-P", "-c", script, path], timeout=100).returncode == -signal.SIGBUS


@on_linux
@pytest.mark.parametrize("how", ["cp", "truncated", "same times"])
def test_nothing_is_cached_from_a_file_that_changes_during_the_compile(path, saved, how, monkeypatch, empty_cache):
    make_plan = building.make_plan

    def overwrite_and_plan(*args):
        OVERWRITES[how](path, saved[1])
        return make_plan(*args)

    before = set(Cache().entries("models"))
    monkeypatch.setattr(building, "make_plan", overwrite_and_plan)
    with overwritten():
        gk.compile(path, outputs=["h"])
    assert set(Cache().entries("models")) == before


def test_a_graph_has_its_own_copy_of_a_mapped_array(tmp_path):
    W.tofile(weights := tmp_path / "w.bin")
    graph = graph_of(lambda x: gk.ops.relu(x @ np.memmap(weights, "f", "r", shape=W.shape)), x=["n", 512])
    os.truncate(weights, 0)
    gk.compile(graph).save(path := tmp_path / "m.kiln")
    assert_close(gk.load(path)(X), Y)


def save_apart(proto, path):
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


@pytest.mark.parametrize("start", ["cold", "warm"])
@pytest.mark.parametrize("changed", ["m.onnx", "w.bin"])
def test_a_variant_is_not_compiled_from_a_source_that_has_changed(tmp_path, changed, start):
    def model_of(op):
        nodes = [helper.make_node(op, ["x", "w"], ["y"], start), helper.make_node("Neg", ["z"], ["other"])]
        return onnx_model(nodes, {"x": ("float32", ["n"]), "z": ("float32", ["n"])}, ["y", "other"], {"w": W[0, :1]})

    source = save_apart(model_of("Add"), tmp_path / "m.onnx")
    if start == "warm":
        gk.compile(source)
    model = gk.compile(source)
    (tmp_path / changed).write_bytes(model_of("Sub").SerializeToString() if changed == "m.onnx" else bytes(4))
    with pytest.raises(gk.GraphkilnError, match="has changed since the model was opened"):
        model(X[0], X[0, :2])


def test_a_case_is_not_compiled_from_external_data_that_has_changed(tmp_path):
    nodes = [helper.make_node("Add", ["x", "w"], ["h"]), helper.make_node("ReduceSum", ["h", "axes"], ["y"])]
    proto = onnx_model(nodes, {"x": X, "axes": np.array([0])}, ["y"], {"w": X[0]})
    model = gk.compile(save_apart(proto, tmp_path / "m.onnx"))
    (tmp_path / "w.bin").touch()
    assert_close(model(X, [0]), (X + X[0]).sum(0, keepdims=True))
    keeping_its_times(tmp_path / "w.bin", X[1].tobytes())
    with pytest.raises(gk.GraphkilnError, match=r"'w\.bin' has changed"):
        model(X, [1])
