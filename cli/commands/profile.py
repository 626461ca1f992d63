"""`graphkiln profile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds, input_path
from graphkiln.cli.terminal import print_json, print_table
from graphkiln.ir.plan.options import Options
from graphkiln.ir.text.syntax import format_shape


@options.with_flags
def profile(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    top: Annotated[int, Option(min=0, help="How many of the slowest steps to list.")] = 15,
    trace: Annotated[Path | None, Option(help="Write a Chrome trace, for Perfetto.")] = None,
    *,
    asked: Options,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Show where a run's time goes."""
    if trace:
        options.refuse_overwriting(trace, [path, *map(input_path, inputs or ())])
    model = options.compile_model(path, asked, threads, tuning=tuning)
    result = model.profile(gather_feeds(model.inputs, inputs or (), lengths or (), seed))
    if trace:
        result.export_chrome_trace(trace)
    if as_json:
        names = "steps", "by_op", "by_shape", "skipped"
        tables = {name: [asdict(row) for row in getattr(result, name)] for name in names}
        return print_json({"total_ms": result.total_ms, **tables})
    print(result)
    rows = (
        (
            s.index,
            f"{s.ms:.3f}",
            f"{s.gflops:.1f}",
            f"{s.gbps:.1f}",
            "" if s.roofline is None else f"{s.roofline:.0%}",
            s.limit or "",
            f"{s.op} {format_shape(s.shape)}",
            s.name,
        )
        for s in sorted(result.steps, key=lambda step: -step.ms)[:top]
    )
    return print_table((">step", ">ms", ">GFLOP/s", ">GB/s", ">of roofline", "limited by", "op", "node"), rows)
