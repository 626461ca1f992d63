"""`graphkiln check`."""

import math
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Exit, Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.terminal import print_json, print_table, printable
from graphkiln.compiling import model_of
from graphkiln.ir.plan.options import Options
from graphkiln.model import Model

_TOLERANCES = {"float32": 1e-4, "int8": 1e-1}  # Those of 16 bits have 1e-2.


@options.with_flags
def check(
    path: options.ModelPath,
    inputs: options.Inputs = None,
    lengths: options.Lengths = None,
    seed: options.Seed = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="Of a kernel's relative L2 error. Default: 1e-4 in float32.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="OTHER", help="Compare each value with another file's, or with `float32`.")
    ] = None,
    *,
    asked: Options,
    threads: options.Threads = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Compare each kernel with the interpreter, and find where a NaN or an infinity starts. A finding exits with 1."""
    from graphkiln.instruments.calls import call_of
    from graphkiln.instruments.capture import capture
    from graphkiln.instruments.checking import behind_failure, divergences, first_non_finite

    model = options.compile_model(path, asked, threads, tuning=tuning)
    feeds = gather_feeds(model.inputs, inputs or (), lengths or (), seed)
    if against:
        return _compare(model, against, feeds, tolerance, as_json)
    call = call_of(model.session, feeds)
    try:
        captured = capture(call)
    except GraphkilnError as error:
        if cause := behind_failure(call):
            raise GraphkilnError(f"{error}. Before that, {cause}") from None
        raise
    recipe = model.session.programs.recipe
    precision = (recipe.options if recipe.device.gpu else recipe.options.on_cpu()).precision
    precision = "int8" if recipe.tuning.arithmetic else precision
    tolerance = _TOLERANCES.get(str(precision), 1e-2) if tolerance is None else tolerance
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
    return None


def _compare(model: Model, against: str, feeds: dict[str, Any], tolerance: float | None, as_json: bool) -> None:
    from graphkiln.instruments.twins import differences

    recipe = model.session.programs.recipe
    exact = replace(recipe.options, precision="float32", quantize=None)
    if against == "float32":
        twin = model_of(replace(recipe, options=exact, tuning=replace(recipe.tuning, arithmetic={})))
    else:
        twin = options.compile_model(against, exact, recipe.asked_threads)
    found = differences(model.session, twin.session, feeds)
    if as_json:
        print_json({"values": [{k: None if v == math.inf else v for k, v in asdict(x).items()} for x in found]})
    else:
        rows = ((x.value, x.op, f"{x.inherited:.1e}", f"{x.error:.1e}") for x in found)
        print_table(("value", "op", ">error of its sources", ">error"), rows)
        worst = max(found, key=lambda each: each.error - each.inherited)
        print(printable(f"the error grows most at {worst.value!r} ({worst.op}), to {worst.error:.1e}"))
    if tolerance is not None and any(each.error > tolerance for each in found):
        raise Exit(1)
