import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

# Seeded, so that a run repeats. `--hypothesis-profile=explore` tries new cases instead.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("GRAPHKILN_THREADS", None)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One for all of xdist's workers, whose folders are side by side, so that no kernel is compiled twice."""
    own = tmp_path_factory.getbasetemp()
    os.environ["GRAPHKILN_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
