"""The folders depend on each other only as docs/architecture.md says, and no files import each other in a circle."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tests.support import python

ROOT = Path(__file__).parents[1]
# A folder may import those of the layers before its own.
LAYERS = "base", "ir", "frontends compiler backends runtime", "engine", "instruments", "api", "llm", "cli"
MAY_IMPORT = {f: {f, *" ".join(LAYERS[:n]).split()} for n, layer in enumerate(LAYERS) for f in layer.split()}


def module_of(path):
    parts = "graphkiln", *path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("api", "__init__"))


FILES = {module_of(path): path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")}
# An operator of each of the first needs the second, which is written over it.
CIRCLES = {
    ("graphkiln.ir.dims.poly", "graphkiln.ir.dims"),
    ("graphkiln.frontends.tensor", "graphkiln.frontends.builder"),
}


def imports_of(module):
    """Lazy ones too, and those that are only for types. The package itself re-exports from any folder, on demand."""
    for node in ast.walk(ast.parse(FILES[module].read_text())) if module != "graphkiln" else ():
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            if node.module in FILES:
                yield from (name if (name := f"{node.module}.{a.name}") in FILES else node.module for a in node.names)


def folder_of(module):
    return FILES[module].relative_to(ROOT).parts[0]


@pytest.mark.parametrize("folder", sorted(MAY_IMPORT))
def test_a_folder_imports_only_those_it_may(folder):
    for module in (module for module in FILES if folder_of(module) == folder):
        assert set(map(folder_of, imports_of(module))) <= MAY_IMPORT[folder], module


def test_no_files_import_each_other_in_a_circle():
    imports = {module: {other for other in imports_of(module) if (module, other) not in CIRCLES} for module in FILES}
    assert len(list(TopologicalSorter(imports).static_order())) == len(FILES)


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_of(path.with_name("__init__.py")) for path in FILES.values()}


def test_importing_loads_nothing_heavy():
    script = "import sys, graphkiln; graphkiln.compile, graphkiln.jit, graphkiln.LanguageModel; print(*sys.modules)"
    assert not {"numba", "onnx", "torch", "triton", "rich", "gguf", "tokenizers", "jinja2"} & set(
        python(script).split()
    )


def test_a_compile_process_does_not_load_bfloat16_unasked():
    assert "ml_dtypes" not in python("import sys, graphkiln.backends.cpu.native.codegen; print(*sys.modules)").split()


def test_the_other_commands_do_not_load_the_server():
    loaded = python("import sys, graphkiln.cli.main; print(*sys.modules)").split()
    assert not {"pydantic", "starlette", "uvicorn", "graphkiln.llm.server"} & set(loaded)
