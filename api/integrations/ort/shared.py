"""The compiled model that all the sessions of one file share. Some applications make a session for every call."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from graphkiln.base.errors import GraphkilnError, NotCompiledError
from graphkiln.base.forks import after_fork, fork_safe
from graphkiln.base.log import log
from graphkiln.integrations.ort import background
from graphkiln.integrations.ort.description import Description
from graphkiln.integrations.ort.jobs import Job, reason_for
from graphkiln.integrations.ort.reports import report

if TYPE_CHECKING:
    from graphkiln.engine.programs import Programs
    from graphkiln.engine.session import Session

_KEPT = 4  # The models that stay loaded after their last session has gone.
_MAX_CASES = 16  # That are compiled in the background. A model whose axes are data could ask for one at every call.
_MAX_REFUSED_CALLS = 8  # In a row. Each has cost a part of a run.


class SharedModel:
    """Unless it `waits`, nothing is compiled on a caller's thread, and `session` is None until there is a program."""

    def __init__(self, job: Job, name: str, waits: bool) -> None:
        self.job, self.name, self.waits = job, name, waits
        self.session: Session | None = None
        self.description: Description | None = None
        self.refusal: str | None = None  # Why onnxruntime runs it from now on.
        self.refused_calls = 0
        self._asked: set[Hashable] = set()
        self._ended: set[Hashable] = set()
        self._opened = False
        self._made_at = time.time()
        self._lock = fork_safe(threading.RLock())
        after_fork(self, SharedModel._forget_jobs)

    def open(self) -> None:
        """If it does not wait, it takes only what the cache has."""
        with self._lock:
            if not self._opened and (self.waits or self.job.stored_description()):
                with suppress(NotCompiledError):
                    self._start(self._programs(self.waits))
            self._opened = True

    def _programs(self, waits: bool) -> "Programs":
        from graphkiln.engine.programs import Programs
        from graphkiln.instruments.profile import standing_observers

        return Programs(self.job.recipe(), standing_observers(), waits=waits)

    def _start(self, programs: "Programs") -> None:
        from graphkiln.engine.session import Session

        programs.waits = self.waits
        self.description = self.job.describe()
        self.session = Session(programs)
        log.info("graphkiln runs %s", self.name)

    def ask_for(self, case: Hashable = None) -> None:
        """Has a case compiled in the background, once. The default is the model's first program."""
        if case in self._asked or self.refusal:
            return
        if len(self._asked) >= _MAX_CASES:
            report(self.name, f"it needs more than {_MAX_CASES} programs", "some calls of ")
            return
        self._asked.add(case)
        log.info("onnxruntime answers while %s compiles", self.name)
        background.submit(self, case)

    def finish(self, case: Hashable, refusal: str | None) -> None:
        try:
            if not refusal and case is None:
                programs = self._programs(waits=True)
                programs.usual_case()
                self._start(self._unchanged(programs))
            elif not refusal and self.session:
                self.session.programs.prepare(cast(Any, case))
        except Exception as error:
            refusal = reason_for(error)
        self._ended.add(case)
        if refusal and case is None:
            self.refuse(refusal)
        elif refusal:
            report(self.name, refusal, "some calls of ")

    def _unchanged(self, programs: "Programs") -> "Programs":
        """onnxruntime has been answering with the external data as it was when the session was made."""
        for recipe in (each.recipe for each in programs.compiled):
            for name in recipe.dependencies or ():
                if recipe.source.folder and (recipe.source.folder.path / name).stat().st_ctime > self._made_at:
                    raise GraphkilnError(f"{name} has changed since the session was made")
        return programs

    def refuse(self, reason: str) -> None:
        self.refusal, self.session = reason, None
        report(self.name, reason)

    def note_refused_call(self, reason: str) -> None:
        """Of one that onnxruntime has then run."""
        report(self.name, reason, "some calls of ")
        self.refused_calls += 1
        if self.refused_calls >= _MAX_REFUSED_CALLS:
            self.refuse(reason)

    def is_current(self) -> bool:
        """Whether the external data is still what was compiled."""
        recipes = [each.recipe for each in self.session.programs.compiled] if self.session else []
        return all(
            recipe.source.digest_of(name) == expected
            for recipe in recipes
            for name, expected in (recipe.dependencies or {}).items()
        )

    def _forget_jobs(self) -> None:
        """A forked child asks again for those that its parent was waiting for."""
        self._asked = self._ended.copy()


_models: WeakValueDictionary[Hashable, SharedModel] = WeakValueDictionary()
_recent: deque[SharedModel] = deque(maxlen=_KEPT)
_lock = fork_safe(threading.RLock())


def shared_model(job: Job, name: str, waits: bool) -> SharedModel:
    key = job.content.digest, job.content.path, job.settings, job.threads, waits
    with _lock:
        model = _models.get(key)
        if model is None or not model.is_current():
            model = _models[key] = SharedModel(job, name, waits)
        if model in _recent:
            _recent.remove(model)
        _recent.append(model)
    return model
