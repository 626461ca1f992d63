"""`graphkiln compile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.ir.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.sources import SUFFIX, open_source
from graphkiln.tools import options
from graphkiln.tools.terminal import print_json, printable, status_line


def compile(
    path: options.ModelPath,
    output: Annotated[Path, Option("--output", "-o", help="The .kiln file to write.")],
    values: options.Values = None,
    context: options.Context = None,
    device: options.Device = None,
    precision: options.Precision = None,
    cpu_fallback: options.Fallback = None,
    winograd: options.Winograd = None,
    quantize: options.Quantize = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model into one file, which loads with no compiling."""
    if output.suffix.lower() != SUFFIX:
        raise GraphkilnError(f"the name {output} must end in {SUFFIX}, which is how other commands know the file")
    source = open_source(path, context)
    if context and not source.language:
        raise GraphkilnError(f"--context is for language models, and {path} is not one")
    asked = Options(device, precision, cpu_fallback, winograd, quantize)
    model = options.compile_with_progress(source, asked, None, values, tuning)
    with status_line("Saving"):
        model.save(output)
    stats, nbytes = model.stats, output.stat().st_size
    if as_json:
        return print_json({"path": str(output), "bytes": nbytes, "stats": asdict(stats)})
    return print(
        printable(f"wrote {output}: {stats.n_steps} steps of {stats.n_kernels} kernels, {nbytes / 1e6:.1f} MB")
    )
