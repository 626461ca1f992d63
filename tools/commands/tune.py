"""`graphkiln tune`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from graphkiln.options import Options
from graphkiln.tools import options
from graphkiln.tools.feeds import gather_feeds
from graphkiln.tools.terminal import print_json, print_table, printable, status_line


def tune(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    budget: Annotated[float, Option(help="Seconds.")] = 60,
    tuning: Annotated[Path | None, Option(help="The file to start from and to update. Default: your own.")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    cpu_fallback: options.Fallback = None,
    winograd: options.Winograd = None,
    quantize: options.Quantize = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Search for faster schedules on these inputs, and save them for later compiles. Ctrl-C keeps what was found."""
    from graphkiln.tools.tuner import Tuner

    start = tuning if tuning and tuning.is_file() else None
    asked = Options(device, precision, cpu_fallback, winograd, quantize)
    model = options.compile_with_progress(path, asked, threads, tuning=start)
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
        simulated = (gpu := model._open_recipe().device.gpu) and gpu.simulated
        why_not = "the simulator's times are never saved" if simulated else "none was faster, so nothing was saved"
        print(f"{result.candidates} candidates; {printable(f'saved to {result.path}') if result.path else why_not}")
    if result.interrupted:
        raise Exit(130)
