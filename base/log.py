"""The logger. `GRAPHKILN_LOG=debug` prints it, with the time of each phase of a compile."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("graphkiln")

if (_level := os.environ.get("GRAPHKILN_LOG", "").upper()) in logging.getLevelNamesMapping():
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("graphkiln: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(_level)


@contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    log.debug("%s took %.1f ms", name, (time.perf_counter() - start) * 1e3)
