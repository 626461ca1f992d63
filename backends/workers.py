"""The pool of compile processes.

Numba and Triton are slow to import and compile one kernel at a time, so they run in other processes. Those are
plain subprocesses: `multiprocessing` would need a `__main__` guard in the user's script.
"""

import atexit
import contextlib
import os
import pickle
import selectors
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO, Literal, cast

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import GpuTarget, Target

Product = Literal["object_code", "assembly", "verdict"]

_IDLE_SECONDS = 20  # Each process holds about 150 MB, so it does not stay long.
_MAX_JOBS = 1000  # Numba's type tables only grow.
_DEBUG_SETTINGS = ("NUMBA_", "TRITON_INTERPRET")  # They would change the code behind the cache's back.
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from graphkiln.backends.worker import main; main(sys.argv[1])"

# Popen waits for a pipe of its own to close, which a child that was forked meanwhile would hold open.
_starting = threading.RLock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


class _Worker:
    def __init__(self, module: str) -> None:
        self.module = module
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_DEBUG_SETTINGS)}
        environment["OPENBLAS_NUM_THREADS"] = "1"
        command = [sys.executable, "-P", "-c", _MAIN, module, *map(str, sys.path)]
        with _starting:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=_pool.group
            )
        self.requests, self.replies = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        self.jobs = 0

    def send(self, product: Product, source: Source, target: Target | GpuTarget) -> None:
        self.jobs += 1
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it.
            pickle.dump((product, source, target), self.requests)
            self.requests.flush()

    def receive(self, source: Source) -> bytes | None:
        """None if the process has ended."""
        try:
            reply = pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            return None
        if isinstance(reply, bytes):
            return reply
        raise GraphkilnError(f"kernel {source.name} did not compile:\n{source.text}\n{reply}")

    def cause_of_end(self) -> str:
        if (status := self.process.wait()) >= 0:
            return f"ended with status {status}"
        advice = ", as the system does when it runs out of memory" if status == -signal.SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){advice}"

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:  # Closes the pipes, and waits.
            pass


class _ProcessPool:
    def __init__(self) -> None:
        self.group = 0  # Each in a group of its own, which a terminal's Ctrl-C does not reach: that is ours to handle.
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[_Worker] = []
        self.timer: threading.Timer | None = None

    def take(self, module: str, count: int) -> list[_Worker]:
        with self.lock:
            taken = [worker for worker in self.idle if worker.module == module][:count]
            self.idle = [worker for worker in self.idle if worker not in taken]
        taken = [worker for worker in taken if worker.process.poll() is None]
        return taken + [_Worker(module) for _ in range(count - len(taken))]

    def give_back(self, workers: Sequence[_Worker]) -> None:
        for worker in workers:
            if worker.jobs >= _MAX_JOBS:
                worker.stop()
        with self.lock:
            self.idle += [worker for worker in workers if worker.jobs < _MAX_JOBS]
            if self.timer:
                self.timer.cancel()
            self.timer = threading.Timer(_IDLE_SECONDS, self.stop_idle)
            self.timer.daemon = True
            self.timer.start()

    def stop_idle(self) -> None:
        with self.lock:
            stopping, self.idle = self.idle, []
        for worker in stopping:
            worker.stop()


_pool = _ProcessPool()
atexit.register(_pool.stop_idle)
os.register_at_fork(after_in_child=_pool.reset)


def share_group() -> None:
    """Later processes join this one's group, so that one signal ends them all."""
    _pool.group = os.getpgrp()


def warm_up(module: str, processes: int) -> None:
    """Starts processes now, so that they have imported their compiler by the time there is something to compile."""
    _pool.give_back(_pool.take(module, processes))


def build(
    module: str, product: Product, sources: Sequence[Source], target: Target | GpuTarget, processes: int
) -> Iterator[tuple[Source, bytes]]:
    """Calls the function `product` of `module` on each source. If a process ends, a new one tries once more."""
    waiting = deque(sorted(sources, key=lambda source: -len(source.text)))
    free = _pool.take(module, min(processes, len(waiting)))
    busy: dict[_Worker, Source] = {}
    retried: set[Source] = set()
    try:
        with selectors.DefaultSelector() as selector:
            while waiting or busy:
                while waiting and free:
                    worker = free.pop()
                    busy[worker] = waiting.popleft()
                    selector.register(worker.replies, selectors.EVENT_READ, worker)
                    worker.send(product, busy[worker], target)
                for key, _ in selector.select():
                    selector.unregister(key.fileobj)
                    worker = key.data
                    source = busy[worker]
                    if (binary := worker.receive(source)) is not None:
                        free.append(worker)
                        yield busy.pop(worker), binary
                    elif source in retried:
                        raise GraphkilnError(
                            f"a compile process {worker.cause_of_end()}; that happened twice, on kernel {source.name}"
                        )
                    else:
                        retried.add(source)
                        waiting.appendleft(busy.pop(worker))
                        worker.stop()
                        free.append(_Worker(module))
    finally:
        for worker in busy:
            worker.stop()
        _pool.give_back(free)
