"""`graphkiln run`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from graphkiln.cli import options
from graphkiln.cli.audio import SAMPLE_RATE
from graphkiln.cli.feeds import gather_feeds, input_path
from graphkiln.cli.streaming import run_in_pieces
from graphkiln.cli.tensor_files import check_output, write_arrays
from graphkiln.cli.terminal import print_json, print_table
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options
from graphkiln.ir.text.syntax import format_type

_FIGURES = ("min", "mean", "max", "n_not_finite")


@options.with_flags
def run(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: Annotated[
        int | None, Option(min=0, help="Seed the model's random ops, and the inputs that no file gives.")
    ] = None,
    values: options.Values = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .npy, .npz, .safetensors, .json or .wav file.")
    ] = None,
    sample_rate: Annotated[
        int | None,
        Option(min=1, max=768_000, help=f"Of a .wav output, in Hz. Default: a .wav input's, or {SAMPLE_RATE}."),
    ] = None,
    chunk: Annotated[int | None, Option(min=1, help="With --stream: the positions in each chunk or piece.")] = None,
    *,
    asked: Options,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once, and summarise its outputs."""
    model = options.compile_model(path, asked, threads, values, tuning=tuning)
    if output:
        options.refuse_overwriting(output, [path, *map(input_path, inputs or ())])
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    program, rate = model.session.programs.select(feeds), sample_rate or feeds.sample_rate or SAMPLE_RATE
    if output:
        check_output(output, [spec.name for spec in program.executable.outputs])
    if program.recipe.options.stream:
        results = run_in_pieces(model, feeds, chunk, seed or 0, output, rate)
    else:
        results = model.runner(seed=seed or 0).run(feeds)
        if output:
            write_arrays(output, results, rate)

    summaries = {name: _summarise(array) for name, array in results.items()}
    if as_json:
        return print_json({"outputs": summaries, "stats": asdict(model.stats)})
    rows = (
        (name, format_type(s["dtype"], s["shape"]), *("" if s[key] is None else f"{s[key]:.6g}" for key in _FIGURES))
        for name, s in summaries.items()
    )
    return print_table(("output", "type", ">min", ">mean", ">max", ">NaN or inf"), rows)


def _summarise(array: Array) -> dict[str, Any]:
    finite = array[np.isfinite(array)].astype(np.float64)
    figures = [float(f(finite)) if finite.size else None for f in (np.min, np.mean, np.max)]
    figures.append(array.size - finite.size)
    return {"dtype": str(array.dtype), "shape": array.shape, **dict(zip(_FIGURES, figures, strict=True))}
