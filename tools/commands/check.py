"""`graphkiln check`."""

from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from graphkiln.ir.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.tools import options
from graphkiln.tools.feeds import gather_feeds
from graphkiln.tools.terminal import print_json, printable


def check(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="Of a kernel's relative L2 error. Default: 1e-4 in float32.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    cpu_fallback: options.Fallback = None,
    winograd: options.Winograd = None,
    quantize: options.Quantize = None,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Compare each kernel with the interpreter, and find where a NaN or an infinity starts. A finding exits with 1."""
    from graphkiln.scoping import fully_named
    from graphkiln.tools.capture import capture
    from graphkiln.tools.checking import behind_failure, divergences, first_non_finite

    asked = Options(device, precision, cpu_fallback, winograd, quantize)
    model = options.compile_with_progress(path, asked, threads, tuning=tuning)
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    try:
        captured = capture(model, feeds)
    except GraphkilnError as error:
        if cause := behind_failure(fully_named(model._open_recipe().graph()), feeds):
            raise GraphkilnError(f"{error}. Before that, {cause}") from None
        raise
    gpu = model._open_recipe().device.gpu
    tolerance = (1e-2 if gpu and gpu.precision != "float32" else 1e-4) if tolerance is None else tolerance
    wrong, origin = next(divergences(captured, tolerance), None), first_non_finite(captured.graph, captured.leaves)
    if as_json:
        print_json({"diverges": asdict(wrong) if wrong else None, "non_finite": asdict(origin) if origin else None})
    else:
        agreement = f"all {len(captured.watched)} kernel results agree with the interpreter"
        if wrong:
            agreement = (
                f"step {wrong.step}, {wrong.kernel}, is the first to diverge, at {wrong.value!r}: {wrong.problem}"
            )
        finiteness = str(origin or "no node makes a NaN or an infinity, other than a mask")
        print(printable(agreement), printable(finiteness), sep="\n")
    if wrong or origin:
        raise Exit(1)
