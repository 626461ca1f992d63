"""The `graphkiln` command. It imports only the subcommand that is run."""

import os
import sys
from importlib import import_module

from graphkiln.base.errors import GraphkilnError, needs_memory

_COMMANDS = (  # Each is a module of `commands/`, and a function in it.
    "demo",
    "exec",
    "compare",
    "run",
    "compile",
    "generate",
    "serve",
    "bench",
    "dump",
    "check",
    "profile",
    "scope",
    "tune",
    "cache",
    "doctor",
)


def main() -> None:
    try:
        with needs_memory("finish the command"):
            _run(sys.argv[1:])
    except GraphkilnError as error:
        from graphkiln.cli.terminal import printable

        sys.exit(f"graphkiln: {printable(str(error))}")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["exec"]:
        import_module("graphkiln.cli.commands.exec").exec()  # It does not return. Typer only lists it.
    import typer

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Compile a tensor graph into fused native kernels, run it, and look inside.")(lambda: None)
    for name in arguments[:1] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        app.command()(getattr(import_module(f"graphkiln.cli.commands.{name}"), name))
    app(arguments, prog_name="graphkiln")
