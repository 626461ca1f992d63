"""`graphkiln exec`."""

import os
import sys
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.integrations.ort import settings

PARSING = {"allow_interspersed_args": False, "ignore_unknown_options": True}  # What follows the program is its own.


@options.with_session_flags
def exec(
    program: Annotated[
        list[str],
        Argument(metavar="PROGRAM [ARGS]...", help="A script, `-m MODULE`, or a command that is written in Python."),
    ],
    strict: Annotated[
        bool, Option("--strict", help="Never use onnxruntime: wait for each compile, and make a refusal an error.")
    ] = False,
    *,
    asked: dict[str, Any],
    threads: Annotated[int | None, Option(help="For every session. Default: what each asks for.")] = None,
    tuning: options.Tuning = None,
) -> None:
    """Run a Python application with graphkiln in the place of onnxruntime."""
    if program[0].startswith("--"):
        raise BadParameter(f"there is no option {program[0]}")
    settings.checked(strict, threads, tuning, asked).export()
    command = program if _is_command(program[0]) else [sys.executable, *program]
    try:  # The application becomes this process, so its signals, streams and exit status need no forwarding.
        os.execvp(command[0], command)
    except OSError as error:
        raise GraphkilnError(f"cannot run {command[0]}: {error.strerror}") from None


def _is_command(name: str) -> bool:
    """Such as `uvicorn`. Python gets the rest, and says so if there is no such file."""
    if name.startswith("-") or name.endswith(".py") or os.path.exists(name):  # noqa: PTH110 (Path.exists can raise)
        return False
    import shutil

    return shutil.which(name) is not None
