"""`graphkiln tune`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.terminal import print_json, print_table, printable, status_line
from graphkiln.ir.plan.options import Options


@options.with_flags
def tune(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    budget: Annotated[float, Option(help="Seconds.")] = 60,
    tuning: Annotated[Path | None, Option(help="The file to start from and to update. Default: your own.")] = None,
    *,
    asked: Options,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Search for faster schedules on these inputs, and save them for later compiles. Ctrl-C keeps what was found."""
    from graphkiln.instruments.tuner import Tuner

    start = tuning if tuning and tuning.is_file() else None
    model = options.compile_model(path, asked, threads, tuning=start)
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    with status_line("Tuning") as report:
        result = Tuner(model, feeds, budget, tuning, report).run()
    if as_json:
        print_json({**asdict(result), "path": str(result.path) if result.path else None})
    else:
        rows = [
            (k.name, f"{k.before_ms:.3f}", f"{k.after_ms:.3f}", " ".join(f"{n}={v}" for n, v in k.choices.items()))
            for k in result.kernels
        ]
        attention = "attention unfused" * result.plain_attention
        rows.append(("the whole model", f"{result.before_ms:.3f}", f"{result.after_ms:.3f}", attention))
        print_table(("kernel, by its first node", ">before, ms", ">after, ms", "schedule"), rows)
        simulated = (gpu := model._session.recipe.device.gpu) and gpu.simulated
        why_not = "the simulator's times are never saved" if simulated else "none was faster, so nothing was saved"
        print(f"{result.candidates} candidates; {printable(f'saved to {result.path}') if result.path else why_not}")
    if result.interrupted:
        raise Exit(130)
