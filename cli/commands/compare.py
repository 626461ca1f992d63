"""`graphkiln compare`."""

import time
from dataclasses import asdict
from typing import Annotated

from typer import Option

from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.terminal import format_bytes, print_json, print_table, status_line
from graphkiln.instruments.comparing import Comparison, compare_engines, onnx_path
from graphkiln.ir.plan.options import Options
from graphkiln.runtime.threads import resolve_threads


@options.with_session_flags
def compare(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    rounds: Annotated[int, Option(min=1, help="Turns that each engine is timed for.")] = 5,
    *,
    asked: Options,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Compare an ONNX model's speed, memory and outputs with onnxruntime's."""
    file, threads, start = onnx_path(path), resolve_threads(threads), time.perf_counter()
    model = options.compile_model(path, asked, threads, tuning=tuning)
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    ready_s = time.perf_counter() - start
    model.run(feeds)  # Bad inputs are refused here, and any further program gets into the cache.
    compiled = model.stats.kernels_compiled
    specs = model.inputs
    model.close()
    given = {name: value for name, value in vars(asked).items() if value is not None}
    with status_line("Comparing"):
        found = compare_engines(file, specs, feeds, threads, given | {"tuning": tuning}, rounds)
    if as_json:
        print_json(asdict(found) | {"threads": threads, "compile_s": ready_s, "kernels_compiled": compiled})
    else:
        _print(found)
        print(f"\nBoth had {threads} threads. The first result is from a warm cache.", end=" " if compiled else "\n")
        if compiled:
            print(f"To compile {compiled} kernels took {ready_s:.1f} s.")


def _print(found: Comparison) -> None:
    ours, theirs = found.graphkiln, found.onnxruntime
    first, memory = ours.first_result_s / theirs.first_result_s, ours.peak_bytes / theirs.peak_bytes
    rows = (
        ("time of a run", f"{ours.median_ms:.3f} ms", f"{theirs.median_ms:.3f} ms", f"{found.speedup:.2f}x the speed"),
        ("peak memory", format_bytes(ours.peak_bytes), format_bytes(theirs.peak_bytes), f"{memory:.2f}x the size"),
        ("first result", f"{ours.first_result_s:.2f} s", f"{theirs.first_result_s:.2f} s", f"{first:.2f}x the time"),
    )
    print_table(("", ">graphkiln", ">onnxruntime", "ratio"), rows)
    print("\nDifference from onnxruntime, as the relative L2 error and the largest:")
    print_table(
        ("output", "graphkiln", "onnxruntime with its optimiser off"),
        ((each.name, each.graphkiln, each.unoptimized or "does not run") for each in found.outputs),
    )
