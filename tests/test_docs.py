"""The docs' examples run, and their lists are complete."""

import re
from operator import getitem, setitem
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.models import model_path
from graphkiln.frontends.numpy.functions import FUNCTIONS
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.ir.ops import Op
from graphkiln.ir.parser import from_text
from tests.support import f32

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return [code for tag, code in re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.S) if tag == language]


@pytest.mark.models
def test_the_readme_example(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").symlink_to(model_path("minilm"))
    monkeypatch.chdir(tmp_path)
    exec(blocks("README.md", "python")[0], scope := {})
    assert (scope["hidden"].shape, scope["y"].shape) == ((1, 4, 384), (4,))


def test_the_api_examples():
    exec("".join(blocks("docs/api.md", "python")[1:]), scope := {"gk": gk, "np": np})
    assert scope["rms_norm"](f32(3, 3), f32(2), eps=0).tolist() == [2, 2]
    np.testing.assert_allclose([scope["model"](np.full((1, 4), 5, "f"))[0, 0] for _ in range(2)], [20, 18])


def test_the_numpy_example():
    exec(blocks("docs/numpy.md", "python")[0], scope := {"gk": gk, "np": np})
    assert scope["features"](f32([0, 0], [6, 8]), np.array([2, 0])).tolist() == [[0, 0, 1, 5], [1, 0, 0, 5]]


def test_the_gkir_example():
    assert gk.compile(from_text(blocks("docs/ir.md", "")[0]))(f32([-1, -5], [-2, -3])).tolist() == [0, -3]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [*gk.__all__, *gk.ops.__all__]),
        ("numpy.md", [function.__name__ for function in FUNCTIONS if function not in (getitem, setitem)]),
        ("onnx_ops.md", [op.rpartition(".")[2] for op in CONVERTERS]),
        ("ir.md", [op.value for op in Op]),
    ],
)
def test_every_name_is_documented(page, names):
    assert set(names) <= set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))
