"""`graphkiln exec`. It parses its own arguments: Typer takes as long to import as a small application takes to run."""

import argparse
import os
import shutil
import sys

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.flags import SESSION_FLAGS, TUNING_HELP
from graphkiln.integrations.ort import settings


def exec() -> None:
    """Run a Python application with graphkiln in the place of onnxruntime."""
    parser = _parser()
    given, for_python = parser.parse_known_args(sys.argv[2:])
    program = [*for_python, *given.program]
    if program[:1] == ["--"]:
        del program[0]
    if not program or program[0].startswith("--"):
        parser.error(f"there is no option {program[0]}" if program else "name a program to run")
    asked = {name: getattr(given, name) for name in SESSION_FLAGS}
    settings.checked(given.strict, given.threads, given.tuning, asked).export()
    command = program if _is_command(program[0]) else [sys.executable, *program]
    try:  # The application becomes this process, so its signals, streams and exit status need no forwarding.
        os.execvp(command[0], command)
    except OSError as error:
        raise GraphkilnError(f"cannot run {command[0]}: {error.strerror}") from None


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [OPTIONS] PROGRAM [ARGS]..."
    parser = argparse.ArgumentParser("graphkiln exec", usage, exec.__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="A script, -m MODULE, or a command in Python.")
    add("--strict", action="store_true", help="Wait for each compile, and make a refusal an error.")
    for name, flag in SESSION_FLAGS.items():
        spelled = f"--{name.replace('_', '-')}"
        if flag.kind is bool:
            add(spelled, action=argparse.BooleanOptionalAction, help=flag.help)
        else:
            add(spelled, type=flag.kind, metavar=flag.metavar, help=flag.help)
    add("--threads", type=int, help="For every session. Default: what each asks for.")
    add("--tuning", metavar="PATH", help=TUNING_HELP)
    return parser


def _is_command(name: str) -> bool:
    """Such as `uvicorn` or `./start.sh`. Python gets the rest, and says so if there is no such file."""
    if name.startswith("-") or name.endswith(".py") or shutil.which(name) is None:
        return False
    if os.path.isdir(name):  # noqa: PTH112 (pathlib is slow to import)
        return not os.path.exists(f"{name}/__main__.py")  # noqa: PTH110
    try:
        with open(name, "rb") as file:  # noqa: PTH123
            first_line = file.readline(256)
    except OSError:
        return True
    return first_line.startswith(b"\x7fELF") or (first_line.startswith(b"#!") and b"python" not in first_line)
