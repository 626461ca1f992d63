"""`graphkiln tune`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.terminal import print_json, print_table, printable, status_line
from graphkiln.ir.plan.options import Options

if TYPE_CHECKING:
    from graphkiln.instruments.tuner import TuningResult

_SEEDED_CASES = 3
_BAR = 40  # Columns.


@options.with_flags
def tune(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    budget: Annotated[float, Option(help="Seconds.")] = 60,
    tuning: Annotated[Path | None, Option(help="The file to start from and to update. Default: your own.")] = None,
    tolerance: Annotated[
        float | None, Option(help="Choose each layer's arithmetic, within this relative L2 error. It needs --tuning.")
    ] = None,
    cases: Annotated[list[str] | None, Option("--case", metavar="FILE", help="A further set of inputs.")] = None,
    plot: Annotated[bool, Option("--plot", help="With --tolerance: plot time against error.")] = False,
    *,
    asked: Options,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Search for a faster plan on these inputs, and save it for later compiles. Ctrl-C keeps the schedules found."""
    from graphkiln.instruments.tuner import run_tuner

    if tolerance is not None and not tuning:
        raise GraphkilnError("--tolerance changes the model's results, so name a file for its choices with --tuning")
    start = tuning if tuning and tuning.is_file() else None
    model = options.compile_model(path, asked, threads, tuning=start)
    given = [*([inputs] if inputs else []), *([case] for case in cases or ())]
    seeds = range(seed or 0, (seed or 0) + (1 if tolerance is None else _SEEDED_CASES))
    feeds = [gather_feeds(model.inputs, files, lengths or (), seed) for files in given]
    feeds = feeds or [gather_feeds(model.inputs, (), lengths or (), each) for each in seeds]
    with status_line("Tuning") as report:
        result = run_tuner(model, feeds, budget, tuning, tolerance, None, report)
    if as_json:
        print_json({**asdict(result), "path": str(result.path) if result.path else None})
    else:
        (_print_kernels if tolerance is None else _print_layers)(result)
        if plot:
            _plot(result)
        simulated = (gpu := model.session.programs.recipe.device.gpu) and gpu.simulated
        why_not = "the simulator's times are never saved" if simulated else "none was faster, so nothing was saved"
        print(f"{result.candidates} candidates; {printable(f'saved to {result.path}') if result.path else why_not}")
    if result.interrupted:
        raise Exit(130)


def _print_kernels(result: "TuningResult") -> None:
    rows = [
        (k.name, f"{k.before_ms:.3f}", f"{k.after_ms:.3f}", " ".join(f"{n}={v}" for n, v in k.choices.items()))
        for k in result.kernels
    ]
    attention = "attention unfused" * result.plain_attention
    rows.append(("the whole model", f"{result.before_ms:.3f}", f"{result.after_ms:.3f}", attention))
    print_table(("kernel, by its first node", ">before, ms", ">after, ms", "schedule"), rows)


def _print_layers(result: "TuningResult") -> None:
    rows = [(x.name, x.arithmetic, f"{x.before_ms:.3f}", f"{x.after_ms:.3f}", f"{x.error:.1e}") for x in result.layers]
    gain = f"{result.before_ms / result.after_ms:.2f}x as fast"
    rows.append(("the whole model", gain, f"{result.before_ms:.3f}", f"{result.after_ms:.3f}", f"{result.error:.1e}"))
    print_table(("layer", "arithmetic", ">float32, ms", ">now, ms", ">error"), rows)


def _plot(result: "TuningResult") -> None:
    points = [(0.0, result.before_ms), *sorted((p.error, p.ms) for p in result.tried if math.isfinite(p.error))]
    rows = ((f"{error:.1e}", f"{ms:.3f}", "#" * round(_BAR * ms / result.before_ms)) for error, ms in points)
    print_table((">error", ">ms", ""), rows)
