"""`graphkiln compile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.terminal import print_json, printable, status_line
from graphkiln.engine.opening import open_source
from graphkiln.engine.sources import SUFFIX, Wishes
from graphkiln.ir.plan.options import Options


@options.with_flags
def compile(
    path: options.ModelPath,
    output: Annotated[Path, Option("--output", "-o", help="The .kiln file to write.")],
    values: options.Values = None,
    context: options.Context = None,
    sequences: options.Sequences = None,
    kv: options.Kv = None,
    *,
    asked: Options,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model into one file, which loads with no compiling."""
    if output.suffix.lower() != SUFFIX:
        raise GraphkilnError(f"the name {output} must end in {SUFFIX}, which is how other commands know the file")
    source = open_source(path, Wishes(context, sequences, kv, asked.quantize))
    for flag, value in (("context", context), ("sequences", sequences), ("kv", kv)):
        if value is not None and not source.language:
            raise GraphkilnError(f"--{flag} is for language models, and {path} is not one")
    model = options.compile_model(source, asked, None, values, tuning)
    with status_line("Saving"):
        model.save(output)
    stats, nbytes = model.stats, output.stat().st_size
    if as_json:
        return print_json({"path": str(output), "bytes": nbytes, "stats": asdict(stats)})
    return print(
        printable(f"wrote {output}: {stats.n_steps} steps of {stats.n_kernels} kernels, {nbytes / 1e6:.1f} MB")
    )
