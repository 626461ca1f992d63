"""The docs' examples run, and their lists are complete."""

import re
import shlex
import sys
from operator import getitem, setitem
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.cli.main import main
from graphkiln.frontends.numpy.functions import FUNCTIONS
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.ir.ops import Op
from graphkiln.ir.text.parser import from_text
from graphkiln.llm.server.chats import ChatRequest
from graphkiln.llm.server.requests import TextRequest
from graphkiln.llm.server.retrieval_requests import EmbeddingRequest, RerankRequest
from tests.support import f32

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return [code for tag, code in re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.S) if tag == language]


@pytest.mark.models
def test_the_readme_from_top_to_bottom(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,), (*_, commands) = blocks("README.md", "python"), blocks("README.md", "sh")
    exec(example, scope := {})
    assert (scope["hidden"].shape, scope["y"].shape) == ((1, 4, 384), (4,))

    monkeypatch.setattr("graphkiln.cli.commands.scope.time", Mock(sleep=Mock(side_effect=KeyboardInterrupt)))
    for line in commands.splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
        with pytest.raises(SystemExit) as stopped:
            main()
        assert not stopped.value.code, line
        assert capsys.readouterr().out.strip(), line


def test_every_make_target_that_the_docs_name_exists():
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.M)}
    assert {"demo", "test"} <= named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!\w+://)([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.models
def test_the_example_of_a_checkpoint():
    ids = np.array([[101, 7592, 102]])
    exec(blocks("docs/api.md", "python")[1], scope := {"gk": gk, "ids": ids, "mask": np.ones_like(ids)})
    assert scope["hidden"].shape == (1, 3, 384)


def test_the_api_examples():
    exec("".join(blocks("docs/api.md", "python")[2:]), scope := {"gk": gk, "np": np})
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
        ("onnxruntime.md", gk.ort.__all__),
        ("numpy.md", [function.__name__ for function in FUNCTIONS if function not in (getitem, setitem)]),
        ("onnx_ops.md", [op.rpartition(".")[2] for op in CONVERTERS]),
        ("ir.md", [op.value for op in Op]),
        ("embeddings.md", [*EmbeddingRequest.model_fields, *RerankRequest.model_fields]),
        ("serving.md", [*ChatRequest.model_fields, *TextRequest.model_fields]),
    ],
)
def test_every_name_is_documented(page, names):
    assert set(names) <= set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))
