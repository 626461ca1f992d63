"""The folders depend on each other only as docs/architecture.md says."""

import ast
import tomllib
from pathlib import Path

import pytest

from tests.support import python

ROOT = Path(__file__).parents[1]
LOWER = {"ir", "frontends", "compiler", "backends", "runtime"}
UPPER = ["api", "llm", "tools"]  # Each may import those before it.
MAY_IMPORT = {folder: {folder, "ir"} for folder in LOWER} | {f: {*LOWER, *UPPER[: n + 1]} for n, f in enumerate(UPPER)}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, folder, *_ in ((*f"{prefix}{alias.name}".split("."), "") for alias in node.names):
                if package == "graphkiln":
                    yield folder if folder in MAY_IMPORT else "api"


@pytest.mark.parametrize("folder", sorted(MAY_IMPORT))
def test_a_folder_imports_only_those_it_may(folder):
    for path in (ROOT / folder).rglob("*.py"):
        if path != ROOT / "api/__init__.py":  # It re-exports from any folder, lazily.
            assert set(imported_folders(path)) <= MAY_IMPORT[folder], path


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {path.parent.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {".".join(("graphkiln", *path.parts)).removesuffix(".api") for path in found}


def test_importing_loads_nothing_heavy():
    script = "import sys, graphkiln; graphkiln.compile, graphkiln.jit, graphkiln.LanguageModel; print(*sys.modules)"
    assert not {"numba", "onnx", "torch", "triton", "rich", "gguf", "tokenizers", "jinja2"} & set(
        python(script).split()
    )
