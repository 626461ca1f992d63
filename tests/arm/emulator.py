"""Makes this process's CPU an Arm one. Models are still compiled here, and only run in an emulated aarch64 Python.

That process has the whole of runtime/cpu/, and links the kernels against its own libc, as an Arm machine would.
"""

import atexit
import pickle
import subprocess
import threading
import weakref
from dataclasses import replace
from functools import cache, partial
from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace

import graphkiln
from graphkiln.engine.devices import Device
from graphkiln.runtime.cpu.executor import CpuExecutable
from graphkiln.runtime.executor import Executable, Executor
from graphkiln.runtime.memory import HOST_MEMORY
from tests import guard_pages
from tests.arm import guest, tools


class Guest:
    """The emulated process. It starts when it is first needed, and again after a test has crashed it."""

    def __init__(self, core):
        self._core, self._process, self._released, self._lock = core, None, [], threading.Lock()

    def call(self, function, *args):
        with self._lock:
            process = self._process = self._process or self._start()
            released = [self._released.pop() for _ in range(len(self._released))]
            request = pickle.dumps(([handle for owner, handle in released if owner is process], function, args))
            try:
                process.stdin.write(request)
                process.stdin.flush()
                result, failure = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                self._process = None
                raise AssertionError(f"the emulated process ended with status {process.wait()}") from None
        if failure:
            result.add_note(f"In the emulated process:\n{failure}")
            raise result
        return result

    def keep(self, owner, function, *args):
        """A handle to the function's result, which stays in the guest for as long as `owner` lives."""
        handle = self.call(guest.keep, function, *args)
        weakref.finalize(owner, self._released.append, (self._process, handle))
        return handle

    def _start(self):
        path = tools.wheels(), Path(graphkiln.__path__[0]).parent, Path(__file__).parents[2]
        script = "import sys; sys.path[:0] = sys.argv[1:]; from tests.arm.guest import serve; serve()"
        command = [*tools.emulated_python(self._core), "-I", "-S", "-c", script, *path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, env={"OPENBLAS_NUM_THREADS": "1"}, **pipes)
        atexit.register(process.kill)
        return process


class EmulatedExecutable(Executable):
    def __init__(self, guest, program, threads):
        super().__init__(program, HOST_MEMORY)
        self.guest, self.code = guest, SimpleNamespace(data=program.data)  # Some tests weigh it.
        self.handle = guest.keep(self, CpuExecutable, program, threads)

    def executor(self):
        return EmulatedExecutor(self, CpuExecutable.executor)


def _forwarded(method):
    return lambda self, *args: self._guest.call(methodcaller(method, *args), self._handle)


class EmulatedExecutor(Executor):
    def __init__(self, executable, make, *args):
        self.executable, self.plan, self._guest = executable, executable.plan, executable.guest
        self._handle = self._guest.keep(self, make, executable.handle, *args)

    run, trace, read, commit, roll_back = map(_forwarded, ("run", "trace", "read", "commit", "roll_back"))
    _sizes, _steps_begun = map(_forwarded, ("_sizes", "_steps_begun"))

    @property
    def state(self):
        return self._guest.call(getattr, self._handle, "state") if self.plan.states else {}

    @state.setter
    def state(self, values):
        self._guest.call(setattr, self._handle, "state", values)

    def time(self, run):
        raise AssertionError("an emulator's times say nothing about Arm")


@guard_pages.guarded_executor.register
def _(executable: EmulatedExecutable, at_end):
    return EmulatedExecutor(executable, guard_pages.guarded_executor, at_end)


def emulate(core, monkeypatch):
    """Call it before any test is imported, since those open their devices."""
    model, features = tools.CORES[core]
    emulated = Guest(model)
    by_name = partial(emulated.call, guest.call_by_name)

    @cache
    def host_target():
        found = by_name("graphkiln.backends.cpu.targets:host_target")
        return replace(found, cpu=core, features=",".join([found.features, *features]))

    monkeypatch.setattr("graphkiln.backends.cpu.targets.host_target", host_target)
    monkeypatch.setattr("graphkiln.engine.host.cpu_identity", list)  # Or the Target would come from the cache.
    monkeypatch.setattr(Device, "_load", lambda _, program, threads: EmulatedExecutable(emulated, program, threads))
    monkeypatch.setattr("tests.native_calls.call_native", partial(by_name, "tests.native_calls:call_native"))
