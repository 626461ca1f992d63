import platform
import sys
from unittest import mock

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln.ir.plan.serialize import plan_from_json, to_json
from graphkiln.ir.text.printer import to_text
from graphkiln.runtime.cpu import elf
from graphkiln.runtime.storage.cache import SECTIONS, Cache
from tests.support import CPUS, assert_close, compile_for, dense_model, graph_of, plan_of, python, random

W, X = random(200, 100) / 10, random(3, 200)


@pytest.fixture
def path(tmp_path, empty_cache):
    onnx.save(dense_model(W), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def compiled(source, weight=W, **options):
    """How many kernels it took to get a model that is right."""
    model = gk.compile(source, **options)
    assert_close(model(X), np.maximum(X @ weight, 0))
    return model.stats.kernels_compiled


def test_a_warm_start_runs_no_pass_and_imports_neither_numba_nor_onnx(path):
    assert compiled(path) == 1
    script = """
        import sys, numpy, graphkiln
        model = graphkiln.compile(sys.argv[1], threads=3)
        print(model(numpy.ones((5, 200), "f")).shape[0], model.stats.kernels_compiled, *sys.modules)
    """
    rows, kernels, *modules = python(script, path).split()
    assert (rows, kernels) == ("5", "0")
    assert not {"numba", "onnx", "graphkiln.compiler.pipeline", "graphkiln.ir.graph"} & set(modules)


def test_one_changed_weight_is_a_new_model_with_the_same_kernels(path):
    changed = W.copy()
    changed[100, :] += 1
    assert compiled(path) == 1
    onnx.save(dense_model(changed), path)
    assert compiled(path, changed) == compiled(dense_model(changed), changed) == 0
    for weight in (W, changed):
        assert compiled(graph_of(lambda x, w=weight: gk.ops.relu(x @ w), x=["n", 200]), weight) == 0
    assert len(list(Cache().entries("weights"))) == 2


def test_the_key_covers_the_outputs_and_the_target(path):
    assert compiled(path) == 1
    assert_close(gk.compile(path, outputs=["h"])(X), X @ W)
    assert sum(compile_for(device, path).stats.kernels_compiled for device in CPUS) >= 2


def test_a_new_length_compiles_nothing(path):
    model = gk.compile(path)
    before = sorted(Cache().root.rglob("*"))
    for rows in (1, 0, 77, 2):
        assert_close(model(x := random(rows, 200)), np.maximum(x @ W, 0))
    assert sorted(Cache().root.rglob("*")) == before


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize(
    "damage",
    [lambda d: d[:-9], lambda d: d[:-9] + bytes(b ^ 1 for b in d[-9:]), lambda d: b""],
    ids=["cut", "flip", "empty"],
)
def test_a_damaged_entry_is_a_miss_and_is_mended(path, section, damage):
    compiled(path)
    if section == "kernels":
        for entry in Cache().entries("models"):
            entry.unlink()
    whole = {entry: entry.read_bytes() for entry in Cache().entries(section)}
    for entry, data in whole.items():
        entry.write_bytes(damage(data))
    assert compiled(path) == (section == "kernels")
    assert whole
    assert all(entry.read_bytes() != damage(data) for entry, data in whole.items())


def test_a_cache_that_cannot_be_written_is_no_obstacle(path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(path / "inside a file"))
    assert [compiled(path), compiled(path)] == [1, 1]


def test_a_model_outlives_its_cache_entries(path):
    model = gk.compile(path)
    for section in SECTIONS:
        for entry in Cache().entries(section):
            entry.unlink()
    assert_close(model(X), np.maximum(X @ W, 0))


def test_a_plan_is_plain_data():
    graph = graph_of(
        lambda x, i: (gk.ops.take(x @ W, i)[1::2] + i[:, None].astype("f")).astype("bfloat16"),
        x=["n", 200],
        i=("int32", ["m"]),
    )
    plan = plan_of(graph)
    assert plan.guards
    assert plan_from_json(to_json(plan)) == plan


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="elsewhere, LLVM links")
def test_a_warm_start_does_not_load_llvm(tmp_path):
    (path := tmp_path / "m.gkir").write_text(to_text(graph_of(lambda x: gk.ops.sin(x) ** x, x=["n"])))
    script = "import sys, graphkiln as gk; print(gk.compile(sys.argv[1])([1, 2])[1], 'llvmlite.binding' in sys.modules)"
    _, (y, loaded) = (python(script, path).split() for _ in range(2))
    assert (loaded, float(y)) == ("False", pytest.approx(np.sin(2) ** 2))


def test_llvm_links_what_we_cannot(monkeypatch):
    with pytest.raises(elf.NotSimpleError):
        elf.link([b"\xcf\xfa\xed\xfe" + bytes(60)])
    monkeypatch.setattr(elf, "link", mock.Mock(side_effect=elf.NotSimpleError))
    assert gk.compile(graph_of(lambda x: gk.ops.sin(x) ** x, x=["n"]))([1, 2])[1] == pytest.approx(np.sin(2) ** 2)
