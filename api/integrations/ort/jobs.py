"""What to compile for a session, and its traces in the cache. `main` does a job in a process of its own."""

import fcntl
import os
import pickle
import signal
import sys
import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.release import VERSION
from graphkiln.integrations.ort import description
from graphkiln.integrations.ort.content import Content
from graphkiln.integrations.ort.description import Description
from graphkiln.integrations.ort.settings import Settings
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.privacy import open_private

if TYPE_CHECKING:
    from graphkiln.engine.recipe import Recipe


class Job(NamedTuple):
    content: Content
    settings: Settings
    threads: int | None

    def recipe(self) -> "Recipe":
        from graphkiln.engine.opening import onnx_source
        from graphkiln.engine.recipe import make_recipe
        from graphkiln.ir.plan.options import Options

        source = onnx_source(self.content.digest, self.content.read, self.content.path)
        return make_recipe(source, Options(**dict(self.settings.options)), self.threads, tuning=self.settings.tuning)

    def stored_description(self) -> Description | None:
        """There is one once the model has been compiled. So a first start sees a miss without the engine."""
        entry = Cache().get("models", self._key())
        return description.from_json(entry) if entry else None

    def describe(self) -> Description:
        """Of a model that has been compiled, which the cache is told."""
        cache = Cache()
        if (found := self.stored_description()) is None:
            from graphkiln.frontends.onnx.files import parse_model
            from graphkiln.integrations.ort.differences import refuse_differences

            refuse_differences(model := parse_model(self.content.read()))
            found = description.of_model(model)
            cache.put("models", self._key(), found.to_json())
        if not cache.get("models", receipt := self.receipt_key()):
            cache.put("models", receipt, b"compiled")
        return found

    def receipt_key(self) -> str:
        """Of the entry which says that the model has been compiled for this kind of machine."""
        return digest("receipt", self._key(), self.recipe().identity)

    def _key(self) -> str:
        return digest("session", VERSION, self.content.digest, repr(self.settings.options))


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, GraphkilnError) else f"graphkiln failed with {error!r}"


def main() -> None:
    """Compiles a case into the cache, and prints why it could not, or an empty line. It leads its process group."""
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)
    job, case = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_application, daemon=True).start()
    try:
        _take_turn(Cache(), job)
        _compile(job, case)
        print(file=replies, flush=True)
    except Exception as error:
        print(reason_for(error).strip().partition("\n")[0], file=replies, flush=True)


def _end_with_application() -> None:
    """However the application ends, its end of the pipe closes."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _take_turn(cache: Cache, job: Job) -> None:
    """Worker processes all ask for the same model. One compiles it, and the others then find it in the cache."""
    if not cache.trusted:
        raise GraphkilnError(f"another user could change the cache folder {cache.root}, so it is not used")
    try:
        cache.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = open_private(cache.root / ".graphkiln-compiling", os.O_WRONLY | os.O_CREAT)
    except OSError as error:
        if cache.get("models", job.receipt_key()):  # It may all be there, though only an import can tell a case's key.
            return
        raise GraphkilnError(f"it is not in the cache, and {cache.root} cannot be written: {error.strerror}") from None
    fcntl.flock(lock, fcntl.LOCK_EX)


def _compile(job: Job, case: Hashable) -> None:
    from graphkiln.backends import workers
    from graphkiln.engine.programs import Compiled, Programs

    workers.share_group()
    programs = Programs(job.recipe())
    entry = programs.entry(cast(Any, case) or programs.usual_case())
    job.describe()
    if job.stored_description() is None or (isinstance(entry, Compiled) and entry.recipe.look_up() is None):
        raise GraphkilnError(f"its program could not be written to the cache in {Cache().root}")
