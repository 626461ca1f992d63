"""`graphkiln bench`."""

import time
from dataclasses import asdict
from typing import Annotated

from typer import Option

from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.terminal import print_json
from graphkiln.ir.plan.options import Options
from graphkiln.runtime.threads import resolve_threads


@options.with_flags
def bench(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    warmup: Annotated[int, Option(min=0, help="Runs before timing starts.")] = 3,
    iterations: Annotated[int, Option(min=1, help="Timed runs.")] = 20,
    *,
    asked: Options,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Time a model."""
    threads, start = resolve_threads(threads), time.perf_counter()
    model = options.compile_model(path, asked, threads, tuning=tuning)
    compile_ms = (time.perf_counter() - start) * 1e3
    timing = model.benchmark(gather_feeds(model.inputs, inputs or (), lengths or (), seed), warmup, iterations)
    stats = model.stats
    if as_json:
        print_json({**asdict(timing), "compile_ms": compile_ms, "threads": threads, "stats": asdict(stats)})
        return
    print(f"{stats.n_nodes} nodes in {stats.n_steps} steps of {stats.n_kernels} kernels")
    print(f"ready in {compile_ms:.0f} ms, with {stats.kernels_compiled} kernels compiled")
    print(
        f"median {timing.median_ms:.3f} ms, average {timing.average_ms:.3f} ms, best {timing.min_ms:.3f} ms "
        f"({iterations} runs on {threads} threads)"
    )
