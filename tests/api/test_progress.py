"""The bar that a slow compile draws on a terminal."""

import io
import os
import pty
import select
import sys
import threading

import pytest

import graphkiln as gk
from graphkiln.engine import building, progress
from tests.support import dense_model, random

SHOW_CURSOR = "\x1b[?25h"


class Terminal:
    def __init__(self):
        self._screen, device = pty.openpty()
        self.file, self._seen = open(device, "w", encoding="utf-8"), b""  # noqa: PTH123, SIM115

    def text(self, until=""):
        """All that has been drawn, once that includes `until`."""
        while select.select([self._screen], [], [], 0 if until.encode() in self._seen else 60)[0]:
            self._seen += os.read(self._screen, 1 << 16)
        return self._seen.decode(errors="replace")

    def close(self):
        self.file.close()
        os.close(self._screen)


@pytest.fixture
def terminal(monkeypatch):
    """A test makes it `sys.stderr` itself, because pytest sets that again after the fixtures."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    yield (opened := Terminal())
    opened.close()
    assert "graphkiln progress" not in [thread.name for thread in threading.enumerate()]


def test_a_slow_compile_shows_its_stage_and_its_count(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    with progress.shown_if_slow() as report:
        assert "Reading the model" in terminal.text(until="Reading the model")
        report(3, 7)
        assert "Compiling kernels" in terminal.text(until="3/7")
        assert sys.stderr is terminal.file
    assert SHOW_CURSOR in terminal.text(until=SHOW_CURSOR).rpartition("3/7")[2]


def test_compile_draws_it_and_takes_it_down_after_an_error(terminal, monkeypatch, empty_cache):
    def stall(scheduled, cache, report):
        report(1, 2)
        terminal.text(until="1/2")
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stderr", terminal.file)
    monkeypatch.setattr(building, "warm_up", lambda *_: None)
    monkeypatch.setattr(building, "build_program", stall)
    with pytest.raises(KeyboardInterrupt):
        gk.compile(dense_model(random(4, 4)))
    assert SHOW_CURSOR in terminal.text(until=SHOW_CURSOR).partition("1/2")[2]


def test_a_quick_compile_draws_nothing(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with progress.shown_if_slow() as report:
        report(1, 1)
    assert terminal.text() == ""


@pytest.mark.parametrize("stream", [io.StringIO(), None])
def test_nothing_is_started_without_a_terminal(terminal, stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    threads = set(threading.enumerate())
    with progress.shown_if_slow() as report:
        report(1, 2)
        assert set(threading.enumerate()) <= threads
    assert stream is None or stream.getvalue() == ""
