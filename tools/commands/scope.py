"""`graphkiln scope`."""

import time
from contextlib import suppress
from typing import Annotated

from typer import Option, echo

from graphkiln.ir.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.tools import options
from graphkiln.tools.feeds import gather_feeds
from graphkiln.tools.server import serve_scope
from graphkiln.tools.terminal import note

_DAY_S = 86_400


def scope(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any free one.")] = 0,
    interval: Annotated[float, Option(metavar="SECONDS", help="The pause between runs.")] = 0.5,
    device: options.Device = None,
    precision: options.Precision = None,
    cpu_fallback: options.Fallback = None,
    winograd: options.Winograd = None,
    quantize: options.Quantize = None,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
) -> None:
    """Run a model in a loop, and show every tensor's statistics in a browser."""
    if not 0 <= interval <= _DAY_S:
        raise GraphkilnError(f"--interval must be from 0 to {_DAY_S} seconds, not {interval}")
    asked = Options(device, precision, cpu_fallback, winograd, quantize)
    model = options.compile_with_progress(path, asked, threads, tuning=tuning)
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    model.run(feeds)  # Bad inputs should fail before a URL is offered.
    with suppress(KeyboardInterrupt), serve_scope(model, port) as server:
        echo(server.url)
        note("open it in a browser; Ctrl-C stops")
        while True:
            time.sleep(interval)
            model.run(feeds)
