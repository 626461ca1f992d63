"""What pip installs, from a wheel or from git, works by itself with no C compiler."""

import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import MINILM

ROOT = Path(__file__).parents[1]
OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    (built,) = (source / "dist").glob("*.whl")
    return built


def repository(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "--message", "All"]):
        call("git", *identity, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.models
@pytest.mark.parametrize("package", [wheel, repository])
def test_an_installation_runs_the_demo_and_minilm(package, tmp_path, monkeypatch):
    source, home, elsewhere = tmp_path / "source", tmp_path / "venv", tmp_path / "another folder"
    # A copy, because a build writes to build/, where the editable install lives.
    for folder in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for name in [name for name in os.environ if name.startswith(("PYTHONPATH", "GIT_"))]:
        monkeypatch.delenv(name)

    # The dependencies are ours. A folder that a .pth file names has its own unread, and so hides the editable install.
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    call(home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(source), cwd=tmp_path)
    shutil.rmtree(source)
    viewer = {path.name for path in (packages / "graphkiln/instruments/viewer").iterdir()}
    assert viewer == {path.name for path in (ROOT / "instruments/viewer").iterdir()}

    def installed(*command):
        return call(*command, cwd=elsewhere, env={"PATH": str(home / "bin"), "GRAPHKILN_CACHE_DIR": "cache"})

    elsewhere.mkdir()
    where = installed("python", "-c", "import graphkiln.ir as ir, shutil; print(ir.__file__, shutil.which('cc'))")
    assert where == f"{packages / 'graphkiln/ir/__init__.py'} None\n"
    demo = json.loads(installed("graphkiln", "demo", "--json"))
    assert (demo["relative_error"] < 1e-4, demo["stats"]["kernels_compiled"] > 0) == (True, True)
    np.savez(elsewhere / "feeds.npz", **(feeds := MINILM[0].feeds()))
    installed("graphkiln", "run", model_path("minilm"), "--input", "feeds.npz", "--output", "y.npy")
    np.testing.assert_array_equal(np.load(elsewhere / "y.npy"), gk.compile(model_path("minilm"))(**feeds))
