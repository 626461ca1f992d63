"""What `install` and `graphkiln exec` were asked for, and how other processes inherit that."""

import json
import os
from typing import Any, NamedTuple

from graphkiln.base.errors import GraphkilnError

VARIABLE = "GRAPHKILN_EXEC"
NOT_FOR_SESSIONS = ("state", "stream")  # These options change a model's inputs and outputs.


class Settings(NamedTuple):
    installed: bool = False
    strict: bool = False
    threads: int | None = None
    tuning: str | None = None
    options: tuple[tuple[str, Any], ...] = ()  # The fields of `Options` that were given.

    def export(self) -> None:
        """Every Python that is started from now on installs the drop-in so."""
        startup = os.path.join(os.path.dirname(__file__), "startup")  # noqa: PTH118, PTH120 (pathlib is slow to import)
        inherited = os.environ.get("PYTHONPATH")
        others = [folder for folder in inherited.split(os.pathsep) if folder != startup] if inherited else []
        os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])
        os.environ[VARIABLE] = json.dumps(self)


current = Settings()


def inherited() -> Settings | None:
    if VARIABLE not in os.environ:
        return None
    found = Settings(*json.loads(os.environ[VARIABLE]))
    return found._replace(options=tuple((name, value) for name, value in found.options))


def checked(
    strict: bool, threads: int | None, tuning: str | os.PathLike[str] | None, options: dict[str, Any]
) -> Settings:
    """A mistake is refused now. Later, it would only send every model to onnxruntime."""
    given = {name: value for name, value in options.items() if value is not None}
    if threads is not None:
        from graphkiln.runtime.threads import resolve_threads

        threads = resolve_threads(threads)
    if given or tuning:
        _check_options(given, tuning)
    path = os.path.abspath(tuning) if tuning else None  # noqa: PTH100
    return Settings(True, bool(strict), threads, path, tuple(sorted(given.items())))


def _check_options(given: dict[str, Any], tuning: str | os.PathLike[str] | None) -> None:
    from graphkiln.ir.plan.options import Options

    known = [name for name in vars(Options()) if name not in NOT_FOR_SESSIONS]
    for name in given:
        if name not in known:
            raise GraphkilnError(f"sessions have no option {name!r}; they have threads, tuning, {', '.join(known)}")
    options = Options(**given).settled()
    if tuning or options.device != "cpu":
        from graphkiln.engine.devices import open_device
        from graphkiln.engine.tuning_file import load_tuning

        # With an architecture, no GPU is opened. The application may yet fork.
        load_tuning(tuning, open_device(str(options.device), arch="sm_90"), "")
