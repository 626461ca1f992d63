"""The commands that choose a model's arithmetic, and that show what it costs."""

import json

import onnx

from tests.instruments.test_tolerance import branches


def test_tune_to_a_tolerance(cli):
    onnx.save(branches(), "b.onnx")
    assert "name a file" in cli("tune b.onnx --tolerance 1e-2", fails=True)
    printed = cli("tune b.onnx --tolerance 1e-2 --tuning t.json --dim rows=64 --plot")
    assert all(word in printed for word in ("main", "slight", "x as fast", "###", "saved to t.json"))


def test_check_shows_where_a_model_leaves_its_twin(cli):
    onnx.save(model := branches(), "b.onnx")
    model.graph.initializer[2].raw_data = b"\0\0\x80\x3f"
    onnx.save(model, "other.onnx")
    assert "grows most at 't' (Mul)" in cli("check b.onnx --against other.onnx --dim rows=8")
    found = json.loads(cli("check b.onnx --against float32 --quantize q8_0 --dim rows=8 --json"))["values"]
    assert [each["value"] for each in found] == ["m", "s", "t", "y"]
    assert all(1e-4 < each["error"] < 5e-2 for each in found)
