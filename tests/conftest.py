import os

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.gpu_check import ROOT, gpu_test_files
from graphkiln.base.versions import OldLibraryError
from graphkiln.engine.devices import Device
from tests.arm import tools

pytest.register_assert_rewrite("tests.support")

# Seeded, so that a run repeats. `--hypothesis-profile=explore` tries new cases instead.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("GRAPHKILN_THREADS", None)


def pytest_addoption(parser):
    parser.addoption("--arm", choices=tools.CORES, help="run the CPU's kernels on this emulated core")


def pytest_configure(config):
    if (core := config.option.arm) and not tools.ON_ARM:
        from tests.arm.emulator import emulate

        emulate(core, monkeypatch := pytest.MonkeyPatch())
        config.add_cleanup(monkeypatch.undo)


def pytest_collection_modifyitems(config, items):
    """Leaves out the cases that are for other machines, so that a skip shows something missing on this one."""
    from tests.support import GPU

    def unfit_for_arm(value):
        return isinstance(value, Device) and (value.gpu or value.cpu.vector_bytes != 16)

    def foreign(item):
        if GPU is None and not config.option.collectonly and item.get_closest_marker("gpu"):
            return True
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return config.option.arm and any(map(unfit_for_arm, values))

    config.hook.pytest_deselected(items=list(filter(foreign, items)))
    items[:] = [item for item in items if not foreign(item)]


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests. The others need packages that a GPU machine may lack."""
    if config.option.markexpr.split(" and ")[0] == "gpu" and collection_path.match("test_*.py"):
        return str(collection_path.relative_to(ROOT)) not in gpu_test_files() or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A GPU machine's Numba or PyTorch may be too old for the few tests that also need CPU kernels, or tracing."""
    try:
        return (yield)
    except (OldLibraryError, AssertionError) as error:  # The second is of a `pytest.raises` that met the first.
        old = next((each for each in (error, error.__context__) if isinstance(each, OldLibraryError)), None)
        if old and "GPU_CHECK" in os.environ:
            pytest.skip(str(old))
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One for all of xdist's workers, whose folders are side by side, so that no kernel is compiled twice."""
    own = tmp_path_factory.getbasetemp()
    os.environ["GRAPHKILN_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
