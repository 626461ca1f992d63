"""The `graphkiln` command."""

import os
import sys

import typer

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.cli.commands import (
    bench,
    cache,
    check,
    compile,
    demo,
    doctor,
    dump,
    generate,
    profile,
    run,
    scope,
    serve,
    tune,
)
from graphkiln.cli.terminal import printable

app = typer.Typer(
    help="Compile a tensor graph into fused native kernels, run it, and look inside.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    run.run,
    compile.compile,
    generate.generate,
    serve.serve,
    bench.bench,
    dump.dump,
    check.check,
    profile.profile,
    scope.scope,
    tune.tune,
    cache.cache,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    try:
        with needs_memory("finish the command"):
            app(prog_name="graphkiln")
    except GraphkilnError as error:
        sys.exit(f"graphkiln: {printable(str(error))}")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
