"""The compile processes, and what the binaries that they make depend on."""

import os
import signal

import pytest

import graphkiln as gk
from graphkiln.backends import workers
from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.runtime.storage import fingerprint
from tests.support import assert_close, graph_of, python, random, sources_of


def killing(monkeypatch, times):
    send, left = workers._Worker.send, iter(range(times))

    def send_to_the_dead(worker, product, source, target):
        if source.name.startswith("map") and next(left, None) is not None:
            os.kill(worker.process.pid, signal.SIGKILL)
        send(worker, product, source, target)

    monkeypatch.setattr(workers._Worker, "send", send_to_the_dead)


def test_a_killed_process_is_replaced(empty_cache, monkeypatch):
    killing(monkeypatch, times=1)
    assert_close(gk.compile(graph_of(lambda x: x + 1, x=[4]))(random(4)), random(4) + 1)


def test_a_process_that_is_killed_twice_is_an_error_that_opens_with_the_cause(empty_cache, monkeypatch):
    killing(monkeypatch, times=2)
    with pytest.raises(gk.GraphkilnError, match=r"^a compile process was ended by signal 9 .* out of memory"):
        gk.compile(graph_of(lambda x: x + 1, x=[4]))


def test_a_kernels_key_covers_the_code_generator_and_no_pass():
    script = f"import sys, {CpuBackend.codegen}; print(*sys.modules)"
    loaded = {name for name in python(script).split() if name.startswith("graphkiln.backends.cpu.")}
    covered = set(fingerprint.imported_by(CpuBackend.codegen))
    assert loaded - covered == {"graphkiln.backends.cpu.native", "graphkiln.backends.cpu.tile"}  # Only docstrings.
    assert not any(word in name for name in covered for word in ("compiler", "frontends", "emit", "runtime"))


def test_kernels_outlive_a_change_to_the_rest_of_the_source(empty_cache, monkeypatch):
    graph = graph_of(lambda x: x @ random(8, 8), x=["n", 8])
    assert gk.compile(graph).stats.kernels_compiled == 1
    monkeypatch.setattr("graphkiln.engine.recipe.fingerprint", lambda _: "another release")
    assert gk.compile(graph).stats.kernels_compiled == 0
    assert len(list((empty_cache / "models").iterdir())) >= 2


def test_products_of_different_sizes_share_a_micro_kernel():
    _, sources = sources_of(graph_of(lambda x: (x @ random(40, 64)) @ random(64, 128) @ random(128, 64), x=["n", 40]))
    assert (len(sources), len({called for source in sources for called in source.calls})) == (3, 1)
