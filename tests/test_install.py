"""The wheel works alone, with no C compiler, at the newest versions of its dependencies.

`make test-lowest` runs the same at the lowest. The tests' own environment shows neither end, since other packages
there hold versions back.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper
from packaging.requirements import Requirement
from packaging.version import Version

import graphkiln as gk
from benchmarks.gguf_files import prefixed
from benchmarks.models import PUBLISHED, model_path
from benchmarks.workloads import MINILM
from graphkiln.base import versions
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from graphkiln.llm.tokenizer import Tokenizer
from graphkiln.llm.tokenizing.conventions import PRE_TOKENIZERS
from tests.llm import tiny
from tests.support import assert_close, dense_model, onnx_model, python, random

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LOWEST = bool(os.environ.get("LOWEST_VERSIONS"))


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder, env):
    """From a commit of a copy, so that a file that git ignores is missed. A build in place would write to build/."""
    source = folder / "source"
    for name in PROJECT["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "--message", "All"]):
        call("git", *identity, *command, cwd=source, env=env)
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    call(sys.executable, "-m", "pip", "wheel", *offline, f"git+{source.as_uri()}", cwd=folder, env=env)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(folder):
    """Returns a function that runs a command of the new environment, in the current folder."""
    from uv import find_uv_bin

    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    wheel, home = build_wheel(folder, env), folder / "venv"
    call(find_uv_bin(), "venv", "--python", sys.executable, home, env=env)
    lowest = ["--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml"] * LOWEST
    call(find_uv_bin(), "pip", "install", "--python", home, "--only-binary", ":all:", *lowest, wheel, env=env)
    env |= {"PATH": str(home / "bin"), "GRAPHKILN_CACHE_DIR": str(folder / "cache")}
    return lambda *command: call(*command, env=env)


def has_all_its_files(installed):
    script = "import graphkiln, shutil; print(graphkiln.__path__[0]); assert not shutil.which('cc')"
    package = Path(installed("python", "-c", script).strip())
    assert package.parent.name == "site-packages"
    viewers = ({path.name for path in (root / "instruments/viewer").iterdir()} for root in (package, ROOT))
    assert next(viewers) == next(viewers)


def has_the_declared_lower_ends(installed):
    """A bound that cannot be installed beside the others would never be tested."""
    wanted = {
        r.name: Version(min(r.specifier, key=lambda each: each.operator != ">=").version)
        for r in map(Requirement, PROJECT["project"]["dependencies"])
    }
    script = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    assert dict(zip(wanted, map(Version, installed("python", "-c", script, *wanted).split()), strict=True)) == wanted


def runs_the_demo(installed):
    demo = json.loads(installed("graphkiln", "demo", "--json"))
    assert (demo["relative_error"] < 1e-4, demo["stats"]["kernels_compiled"] > 0) == (True, True)


def runs_minilm(installed):
    safetensors.numpy.save_file(feeds := MINILM[0].feeds(), "feeds.safetensors")
    expected = gk.compile(model_path("minilm"))(**feeds)
    installed("graphkiln", "run", "hf://" + "/".join(PUBLISHED["minilm"]), "-i", "feeds.safetensors", "-o", "y.npy")
    assert_close(np.load("y.npy"), expected)


def generates_text(installed):
    llm = gk.LanguageModel(tiny.write(Path("tiny.gguf"), layers=1))
    expected = "".join(llm.generate(tiny.TEXT, max_tokens=12, chat=True))
    assert expected.strip()
    text = installed("graphkiln", "generate", "tiny.gguf", tiny.TEXT, "--chat", "--max-tokens", 12)
    assert text.split() == expected.split()


def tokenizes_alike(installed):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *"▁aeflnrt", "▁t", "re", "af", "▁f"]
    keys = {"tokens": tokens, "token_type": [2, 3, 3, 6, 6] + [1] * 12, "scores": list(range(17))}
    cases = [tiny.vocabulary(pre=pre) for pre in {row: name for name, row in PRE_TOKENIZERS.items()}.values()]
    cases.append(prefixed("ggml", {"model": "llama", **keys}))
    Path("cases.json").write_text(json.dumps(cases))
    text = f"{tiny.TEXT}</s>a<|im_end|> the end"
    script = """if True:
        import json, sys
        from graphkiln.llm.tokenizer import Tokenizer
        print([Tokenizer(case).encode(sys.argv[2]) for case in json.load(open(sys.argv[1]))])
    """
    found = json.loads(installed("python", "-c", script, "cases.json", text))
    assert found == [Tokenizer(case).encode(text) for case in cases]


def reads_narrow_weights(installed):
    """Earlier releases of onnx give other values for bfloat16, without a word."""
    types = {"BFLOAT16": b"\x80\x3f\x00\x40", "FLOAT16": b"\x00\x3c\x00\x40"}
    model = onnx_model([helper.make_node("Cast", [n], [f"y{n}"], to=1) for n in types], {}, [f"y{n}" for n in types])
    for name, data in types.items():
        model.graph.initializer.append(
            TensorProto(name=name, data_type=TensorProto.DataType.Value(name), dims=[2], raw_data=data)
        )
    onnx.save(model, "narrow.onnx")
    installed("graphkiln", "run", "narrow.onnx", "-o", "narrow.json")
    assert list(json.loads(Path("narrow.json").read_text()).values()) == [[1, 2]] * len(types)


@pytest.mark.models
def test_the_wheel_alone(tmp_path, monkeypatch, subtests):
    installed = install(tmp_path)
    (elsewhere := tmp_path / "another folder").mkdir()
    monkeypatch.chdir(elsewhere)
    checks = [has_all_its_files, runs_minilm, generates_text, tokenizes_alike, reads_narrow_weights, runs_the_demo]
    for check in checks + [has_the_declared_lower_ends] * LOWEST:
        with subtests.test(check.__name__):
            check(installed)


def test_the_checked_ranges_are_the_declared_ones():
    declared = set(PROJECT["project"]["dependencies"]).union(*PROJECT["project"]["optional-dependencies"].values())
    assert {f"{name}>={first},<{untried}" for name, (first, untried) in versions.RANGES.items()} <= declared


@pytest.mark.parametrize(("package", "old"), [("gguf", "0.9.1"), ("numba", "0.62.1"), ("torch", "2.11.0+cu130")])
def test_an_old_library_is_named_by_what_needs_it(package, old, tmp_path, empty_cache):
    (info := tmp_path / f"{package}-{old}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {old}\n")
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    onnx.save(dense_model(random(4, 4)), tmp_path / "m.onnx")
    use = {
        "gguf": "gk.LanguageModel('m.gguf')",
        "numba": "gk.compile('m.onnx', 'cuda-sim'); print('the GPU does without'); gk.compile('m.onnx')",
        "torch": "gk.compile(type('ExportedProgram', (), {})())",
    }[package]
    script = f"""
        import os, sys, graphkiln as gk
        os.chdir(sys.argv[1])
        sys.path.insert(0, sys.argv[1])
        try:
            {use}
        except gk.GraphkilnError as error:
            print(error)
    """
    said = python(script, tmp_path)
    assert re.search(f"needs {package} [0-9.]+ or later, but {re.escape(old)} is installed; run `pip install", said)
    assert ("the GPU does without" in said) == (package == "numba")


@pytest.mark.parametrize(("found", "warned"), [("3.6.0", False), ("3.9.1+git1f2e", False), ("3.10.0rc1", True)])
def test_a_newer_library_gets_a_warning(found, warned, monkeypatch, caplog):
    monkeypatch.setattr(versions.metadata, "version", lambda package: found)
    versions.require_version.__wrapped__("triton")
    assert (f"triton {found} is newer than any that graphkiln was tested with" in caplog.text) == warned


@pytest.mark.parametrize(("opset", "warned"), [(21, False), (99, True)])
def test_a_newer_opset_gets_a_warning(opset, warned, caplog):
    model = dense_model(weight := random(4, 4))
    model.opset_import[0].version = opset
    assert_close(interpret(import_model(model), {"x": weight})["y"], np.maximum(weight @ weight, 0))
    assert (f"the model has ONNX opset {opset}" in caplog.text) == warned
