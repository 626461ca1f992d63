"""`graphkiln scope`."""

import time
from contextlib import suppress
from typing import Annotated

from typer import Option, echo

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.terminal import note
from graphkiln.instruments.server import serve_scope
from graphkiln.ir.plan.options import Options

_DAY_S = 86_400


@options.with_flags
def scope(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any free one.")] = 0,
    interval: Annotated[float, Option(metavar="SECONDS", help="The pause between runs.")] = 0.5,
    *,
    asked: Options,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
) -> None:
    """Run a model in a loop, and show every tensor's statistics in a browser."""
    if not 0 <= interval <= _DAY_S:
        raise GraphkilnError(f"--interval must be from 0 to {_DAY_S} seconds, not {interval}")
    model = options.compile_model(path, asked, threads, tuning=tuning)
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    model.run(feeds)  # Bad inputs should fail before a URL is offered.
    with suppress(KeyboardInterrupt), serve_scope(model, port) as server:
        echo(server.url)
        note("open it in a browser; Ctrl-C stops")
        while True:
            time.sleep(interval)
            model.run(feeds)
