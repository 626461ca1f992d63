"""The cache's folder: faults of the disk, other processes, other users, and the size cap."""

import errno
import grp
import os
import pwd
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.base.digest import digest
from graphkiln.ir.text.printer import to_text
from graphkiln.runtime.storage.cache import SECTIONS, Cache
from graphkiln.runtime.storage.eviction import Evictor
from graphkiln.runtime.storage.privacy import exposure
from tests.support import assert_close, graph_of, python, random

X, KEYS, DAY = random(3, 200), [digest(str(number)) for number in range(300)], 24 * 3600


def dense(seed):
    weight = random(200, 100, seed=seed) / 10
    return graph_of(lambda x: gk.ops.relu(x @ weight), x=["n", 200]), np.maximum(X @ weight, 0)


def compiled(seed=0):
    graph, expected = dense(seed)
    assert_close((model := gk.compile(graph))(X), expected)
    return model


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    with mock.patch.dict(os.environ, GRAPHKILN_CACHE_DIR=str(folder := tmp_path_factory.mktemp("kernels"))):
        compiled()
    return folder / "kernels"


@pytest.fixture
def root(kernels, empty_cache):
    """A cache that has the kernels already, to save compiling them."""
    empty_cache.mkdir(0o700)
    shutil.copytree(kernels, empty_cache / "kernels")
    return empty_cache


def size_of(root):
    return sum(entry.stat().st_size for section in SECTIONS for entry in Cache(root).entries(section))


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_a_kill_in_mid_write(root, tmp_path):
    """Past the limit on a file's size, the system kills the process."""
    (path := tmp_path / "m.gkir").write_text(to_text(dense(0)[0]))
    script = (
        "import resource, signal, sys, graphkiln; signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000));"
        "graphkiln.compile(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-BP", "-c", script, path]).returncode == -signal.SIGXFSZ
    (partial,) = (root / "weights").iterdir()
    assert (partial.suffix, partial.stat().st_size) == (".part", 50_000)
    assert_close(gk.compile(path)(X), dense(0)[1])
    assert partial.exists()  # It could be the work in progress of another process.
    with mock.patch("time.time", return_value=time.time() + 2 * DAY):
        compiled(1)
    assert not partial.exists()


def test_several_processes_on_one_cold_cache(empty_cache, tmp_path):
    (path := tmp_path / "m.gkir").write_text(to_text(dense(0)[0]))
    np.savez(tmp_path / "case.npz", x=X, y=dense(0)[1])
    script = """
        import os, sys, numpy as np, graphkiln as gk
        if hasattr(os, "sched_setaffinity"):  # One compile process is enough.
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        case = np.load(sys.argv[2])
        print(abs(gk.compile(sys.argv[1])(case["x"]) - case["y"]).max() < 1e-4)
    """
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(lambda _: python(script, path, tmp_path / "case.npz"), range(3))) == ["True"] * 3
    assert gk.compile(path).stats.kernels_compiled == 0
    assert not list(empty_cache.rglob("*.part"))


def test_writers_readers_and_sweeps_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", "60kB")

    def churn(seed):
        for key in np.random.default_rng(seed).choice(KEYS[:20], 60).tolist():
            assert Cache(tmp_path).get("models", key) in (None, key.encode() * 200)
            Cache(tmp_path).put("models", key, key.encode() * 200)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(churn, range(4)))
    assert size_of(tmp_path) < 120_000


def test_a_full_disk(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    before = size_of(root)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        compiled()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert size_of(root) == before


def test_a_read_only_disk_serves_what_it_has(root, monkeypatch):
    """Modes would not stop the superuser."""
    compiled()
    before = sorted(root.rglob("*"))
    for call in ("open", "utime", "mkdir", "unlink"):
        monkeypatch.setattr(os, call, mock.Mock(side_effect=OSError(errno.EROFS, "read-only")))
    assert [compiled(seed).stats.kernels_compiled for seed in (0, 1)] == [0, 0]
    assert sorted(root.rglob("*")) == before


def test_a_folder_that_vanishes_is_made_again(tmp_path):
    cache = Cache(tmp_path / "not" / "there")
    for key in KEYS[:2]:
        cache.put("models", key, b"plan")
        assert cache.get("models", key) == b"plan"
        shutil.rmtree(tmp_path / "not")
        assert cache.get("models", key) is None


class TestCap:
    def test_a_model_in_use_outlives_its_eviction(self, root, monkeypatch):
        monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", "300kB")
        first = compiled()
        (weight,) = Cache().entries("weights")
        for seed in range(1, 6):
            compiled(seed)
            assert size_of(root) <= 300_000
        assert not weight.exists()
        assert_close(first(X), dense(0)[1])

    def test_a_model_larger_than_the_cap_still_starts_warm(self, root, monkeypatch):
        monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", "0")
        for seed in range(2):
            compiled(seed)
        assert len(list(Cache().entries("weights"))) == 1
        with mock.patch("graphkiln.engine.building.plan_for", side_effect=AssertionError):
            compiled(1)

    @pytest.mark.parametrize("nbytes", [100_000, 2_000_000])
    def test_the_least_recently_used_go_first_and_only_our_own(self, tmp_path, monkeypatch, nbytes):
        monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", str(4.5 * nbytes))
        for number, key in enumerate(KEYS[:4]):
            Cache(tmp_path).put("weights", key, bytes(nbytes))
            age(tmp_path / "weights" / key, 100 - number)
        foreign = [tmp_path / name for name in ("tuning.json", KEYS[9], "weights/notes.part", f"weights/{KEYS[9]}.txt")]
        for path in foreign:
            path.write_bytes(bytes(nbytes))
            age(path, 9 * DAY)
        assert Cache(tmp_path).get("weights", KEYS[0])
        Cache(tmp_path).put("weights", KEYS[4], bytes(nbytes))
        assert {entry.name for entry in Cache(tmp_path).entries("weights")} == {KEYS[0], KEYS[3], KEYS[4]}
        assert all(path.exists() for path in foreign)

    def test_reads_never_list_the_folder_and_writes_seldom_do(self, tmp_path, monkeypatch):
        monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", "800KiB")
        with mock.patch.object(Evictor, "_survey", autospec=True, side_effect=Evictor._survey) as survey:
            for key in KEYS:
                Cache(tmp_path).put("kernels", key, bytes(4000))
            assert 2 <= (sweeps := survey.call_count) <= 5
            assert 160 <= sum(bool(Cache(tmp_path).get("kernels", key)) for key in KEYS) <= 200
            assert survey.call_count == sweeps

    @pytest.mark.parametrize("tally", [b"", b"\xff" * 3, b"\xff" * 9999])
    def test_a_damaged_tally_is_counted_again(self, tmp_path, monkeypatch, tally):
        for key in KEYS[:10]:
            Cache(tmp_path).put("kernels", key, bytes(4000))
        Cache(tmp_path).evictor.tally.write_bytes(tally)
        monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", "20KiB")
        Cache(tmp_path).put("kernels", KEYS[10], bytes(4000))
        assert len(list(Cache(tmp_path).entries("kernels"))) == 4

    def test_the_setting(self, monkeypatch):
        for text, cap in [("", 20 << 30), ("123", 123), (" 1.5 gb", 1_500_000_000), ("2MiB", 2 << 20), ("3K", 3000)]:
            monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", text)
            assert Cache().evictor.cap == cap
        for text in ("-1", "lots", "1,5GB"):
            monkeypatch.setenv("GRAPHKILN_CACHE_SIZE", text)
            with pytest.raises(gk.GraphkilnError, match=f"GRAPHKILN_CACHE_SIZE must be a size .* not '{text}'"):
                Cache()


class TestPrivacy:
    def test_what_we_make_is_private_whatever_the_umask(self, tmp_path):
        umask = os.umask(0)
        try:
            (cache := Cache(tmp_path / "cache")).put("models", KEYS[0], b"plan")
            cache.put_weight(np.zeros(1 << 20, "f"))
        finally:
            os.umask(umask)
        assert {stat.filemode(path.stat().st_mode) for path in tmp_path.rglob("*")} == {"drwx------", "-rw-------"}

    def test_an_ordinary_folder_is_used_as_it_is(self, tmp_path, caplog):
        tmp_path.chmod(0o755)
        Cache(tmp_path).put("models", KEYS[0], b"plan")
        assert Cache(tmp_path).get("models", KEYS[0]) == b"plan"
        assert (stat.S_IMODE(tmp_path.stat().st_mode), caplog.text) == (0o755, "")

    @pytest.mark.parametrize("name", [".", "kernels", f"kernels/{KEYS[0]}"], ids=["root", "section", "entry"])
    def test_what_others_can_write_is_not_read(self, tmp_path, name):
        Cache(tmp_path).put("kernels", KEYS[0], b"code")
        (tmp_path / name).chmod(0o777)
        assert Cache(tmp_path).get("kernels", KEYS[0]) is None

    def test_a_shared_folder_is_left_alone_with_one_warning(self, root, caplog):
        root.chmod(0o1777)
        before = sorted(root.rglob("*"))
        assert compiled().stats.kernels_compiled == 1
        assert sorted(root.rglob("*")) == before
        (warning,) = caplog.messages
        assert warning.startswith(f"the cache folder {root} can be written by other users, so it is not used")

    @pytest.mark.parametrize(
        ("mode", "owner", "group", "expected"),
        [
            (0o755, 1000, ("staff", 50, []), None),
            (0o755, 0, ("root", 0, []), None),
            (0o700, 1001, ("ann", 1000, []), "belongs to user 1001"),
            (0o775, 1000, ("ann", 1000, []), None),
            (0o775, 1000, ("ann", 1000, ["bob"]), "can be written by other users"),
            (0o775, 1000, ("users", 1000, []), "can be written by other users"),
            (0o757, 1000, ("ann", 1000, []), "can be written by other users"),
        ],
    )
    def test_who_counts_as_another_user(self, monkeypatch, mode, owner, group, expected):
        name, gid, members = group
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
        monkeypatch.setattr(pwd, "getpwuid", lambda _: mock.Mock(pw_name="ann", pw_gid=1000))
        monkeypatch.setattr(grp, "getgrgid", lambda _: mock.Mock(gr_name=name, gr_mem=members))
        assert exposure(mock.Mock(st_mode=mode, st_uid=owner, st_gid=gid)) == expected
