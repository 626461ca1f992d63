"""Compiles in another process, at low priority, one job at a time. No such process outlives the application."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import IO, Protocol, cast

from graphkiln.integrations.ort.jobs import Job
from graphkiln.integrations.ort.reports import say

_NICENESS = 10  # A tenth of a busy core. With less, an application that is never idle would never see the result.
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from graphkiln.integrations.ort.jobs import main; main()"


class Client(Protocol):
    job: Job
    name: str

    def finish(self, case: Hashable, refusal: str | None) -> None:
        """Called on the background thread, once the case is in the cache or has been refused."""


# Held while a process starts and while a result is loaded. A fork or an exit waits for it, so that neither meets a
# pipe that it does not know of, or a module that is half imported.
_busy = threading.RLock()


class _Compiler:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # Over the queue.
        self._queue: deque[tuple[weakref.ref[Client], Hashable]] = deque()  # The first is in progress.
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def submit(self, client: Client, case: Hashable) -> None:
        """A model that has been dropped by its turn is skipped."""
        with self._lock:
            self._queue.append((weakref.ref(client), case))
            if len(self._queue) == 1:
                with suppress(RuntimeError):  # Python is shutting down, or has no thread to spare.
                    threading.Thread(target=self._serve, name="graphkiln compiler", daemon=True).start()

    def _serve(self) -> None:
        while not self._stopped:
            reference, case = self._queue[0]
            if client := reference():
                try:
                    refusal = self._compile(client.job, case)
                except OSError as error:
                    refusal = f"the compile process failed: {error.strerror}"
                with _busy:
                    if not self._stopped:
                        client.finish(case, refusal)
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return

    def _compile(self, job: Job, case: Hashable) -> str | None:
        """Returns why it could not."""
        with _busy:
            if self._stopped:
                return None
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, *map(str, sys.path)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=job.content.descriptors,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # A terminal's Ctrl-C is the application's to handle.
            )
        try:
            os.setpriority(os.PRIO_PGRP, process.pid, os.nice(0) + _NICENESS)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # The application may not be ignoring it.
            unsent = memoryview(pickle.dumps((job, case)))
            while unsent:
                unsent = unsent[cast(IO[bytes], process.stdin).write(unsent) :]
            reply = cast(IO[bytes], process.stdout).readline()
        finally:
            self._end_process()
        return reply.decode().strip() or None if reply else "the compile process was ended"

    def _end_process(self) -> None:
        with _busy:
            process, self._process = self._process, None
            if process:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with process:  # Closes the pipes, and waits.
                    pass

    def stop(self) -> None:
        """The kernels that are finished are in the cache."""
        with _busy:
            with self._lock:
                self._stopped = True
                clients = [reference() for reference, _ in self._queue]
            if process := self._process:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if names := ", ".join(dict.fromkeys(client.name for client in clients if client)):
            say(f"onnxruntime ran {names}, as the compile had not ended. The next start carries on; --strict waits.")

    def leave_to_parent(self) -> None:
        """In a forked child. If it held the pipe open, the process would not see its own application end."""
        if process := self._process:
            process.returncode = 0  # It is not this one's child.
            cast(IO[bytes], process.stdin).close()
            cast(IO[bytes], process.stdout).close()
        self._reset()
        _busy.release()


_compiler = _Compiler()
submit = _compiler.submit
atexit.register(_compiler.stop)
os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_compiler.leave_to_parent)
