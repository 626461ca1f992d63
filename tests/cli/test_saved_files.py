"""Files as people save them give what clean ones give."""

import json

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.tensor_files import read_arrays, write_arrays
from graphkiln.engine.opening import open_source
from graphkiln.engine.sources import Wishes
from graphkiln.engine.tuning_file import hardware_of, load_tuning
from graphkiln.runtime.storage.cache import Cache
from tests.llm import tiny
from tests.support import HOST, assert_close, dense_model, f32, random

W, X = random(200, 100) / 10, np.tile(f32([0, -1], [0.5, 0]), 100)
saved_as = pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Mes modèles (1) 模型").mkdir()
    return folder


def result(model, *arguments):
    return model.run(gather_feeds(model.inputs, list(map(str, arguments)), (), None))["y"]


@pytest.mark.parametrize("suffix", [".NPY", ".Npz", ".SAFETENSORS", ".JSON", ".WAV"])
def test_odd_paths_and_upper_case(folder, suffix):
    path = folder / "réseau 2.ONNX"
    onnx.save(dense_model(W), path, "protobuf", save_as_external_data=True, location="poids é.BIN")
    write_arrays(inputs := folder / f"entrée a=b{suffix}", {"x": X})
    model = gk.compile(path)
    for argument in (inputs, f"x={inputs}"):
        assert_close(result(model, argument), np.maximum(X @ W, 0))


def test_a_gguf_file_and_the_cache_at_odd_paths(folder, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(folder))
    source = open_source(tiny.write(folder / "petit modèle.GGUF", layers=1), Wishes(context=8))
    assert list(source.load(None).graph.outputs) == ["logits"]
    assert json.loads(source.language.tokenizer())["chat_template"] == tiny.TEMPLATE
    assert len(list(Cache().entries("models"))) == 2  # Its tokenizer, and the facts that the defaults follow.


@saved_as
def test_json_inputs_with_integers_for_floats(folder, encoding, newline):
    text = json.dumps({"x": X.tolist()}, indent="\t").replace(".0", "")
    (path := folder / "x.json").write_text(f"\n{text}\n\n", encoding, newline=newline)
    assert read_arrays(path)["x"][0][:2] == [0, -1]
    assert_close(result(gk.compile(dense_model(W)), path), np.maximum(X @ W, 0))


@saved_as
def test_a_tuning_file_with_points_after_whole_numbers(folder, encoding, newline):
    machines = {hardware_of(HOST): {"kernels": {"matmul-1": {"rows": 6.0}}}}
    text = json.dumps({"format": "graphkiln tuning", "version": 1.0, "hardware": machines}, indent=2)
    (path := folder / "réglage.JSON").write_text(text, encoding, newline=newline)
    assert repr(load_tuning(path, HOST, "").kernels) == "{'matmul-1': {'rows': 6}}"
