"""`graphkiln profile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.ir.syntax import format_shape
from graphkiln.options import Options
from graphkiln.tools import options
from graphkiln.tools.feeds import gather_feeds, input_path
from graphkiln.tools.terminal import print_json, print_table


def profile(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    top: Annotated[int, Option(min=0, help="How many of the slowest steps to list.")] = 15,
    trace: Annotated[Path | None, Option(help="Write a Chrome trace, for Perfetto.")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    cpu_fallback: options.Fallback = None,
    winograd: options.Winograd = None,
    quantize: options.Quantize = None,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Show where a run's time goes."""
    if trace:
        options.refuse_overwriting(trace, [path, *map(input_path, inputs or ())])
    asked = Options(device, precision, cpu_fallback, winograd, quantize)
    model = options.compile_with_progress(path, asked, threads, tuning=tuning)
    result = model.profile(gather_feeds(model.inputs, inputs or (), lengths or (), seed))
    if trace:
        result.export_chrome_trace(trace)
    if as_json:
        tables = {name: [asdict(row) for row in getattr(result, name)] for name in ("steps", "by_op", "by_shape")}
        return print_json({"total_ms": result.total_ms, **tables})
    print(result)
    rows = (
        (
            s.index,
            f"{s.ms:.3f}",
            f"{s.gflops:.1f}",
            f"{s.gbps:.1f}",
            "" if s.roofline is None else f"{s.roofline:.0%}",
            f"{s.op} {format_shape(s.shape)}",
            s.name,
        )
        for s in sorted(result.steps, key=lambda step: -step.ms)[:top]
    )
    return print_table((">step", ">ms", ">GFLOP/s", ">GB/s", ">of roofline", "op", "first node"), rows)
