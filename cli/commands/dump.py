"""`graphkiln dump`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.engine.recipe import make_recipe
from graphkiln.ir.plan.options import Options
from graphkiln.runtime.storage.atomic import write_file


class Stage(StrEnum):
    GRAPH = "graph"
    OPTIMIZED = "optimized"
    FUSED = "fused"
    MEMORY = "memory"
    LAUNCHES = "launches"
    SOURCE = "source"
    ASM = "asm"


class Format(StrEnum):
    TEXT = "text"
    DOT = "dot"


@options.with_flags
def dump(
    path: options.ModelPath,
    stage: Annotated[Stage, Option(help="How far to compile.")] = Stage.GRAPH,
    form: Annotated[Format, Option("--format", help="dot is for Graphviz, up to the fused stage.")] = Format.TEXT,
    lengths: options.Lengths = None,
    values: options.Values = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write to a file. A graph then has its weights, and can be compiled."),
    ] = None,
    *,
    asked: Options,
    arch: Annotated[str, Option(help="The GPU to compile for. None has to be present.")] = "sm_90",
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Show a model at one stage of compiling."""
    from graphkiln.cli import stages
    from graphkiln.compiler.pipeline import optimize
    from graphkiln.engine.building import backend_for

    if output:
        options.refuse_overwriting(output, [path])
    recipe = make_recipe(path, asked, outputs=values or None, tuning=tuning, arch=arch)
    graph = recipe.source.load(recipe.outputs).graph
    graph = graph if stage is Stage.GRAPH else recipe.applied_to(graph)
    if stage in (Stage.GRAPH, Stage.OPTIMIZED):
        if stage is Stage.OPTIMIZED:
            graph = optimize(graph, recipe.options, recipe.tuning, backend_for(recipe.device).capabilities)
        report = stages.drawing(graph) if form is Format.DOT else stages.graph_text(graph, with_weights=bool(output))
    elif form is Format.DOT and stage is not Stage.FUSED:
        raise GraphkilnError(f"the {stage} stage has no dot format; use graph, optimized or fused")
    else:
        scheduled = recipe.plan(graph)
        if stage is Stage.FUSED:
            report = (
                stages.drawing(scheduled.fused.graph, scheduled) if form is Format.DOT else stages.fusion(scheduled)
            )
        elif stage is Stage.MEMORY:
            report = stages.memory(scheduled.plan, lengths or ())
        elif stage is Stage.LAUNCHES:
            report = stages.launches(scheduled, lengths or ())
        else:
            report = stages.code(scheduled, assembly=stage is Stage.ASM)
    text = json.dumps(report.data, indent=2) + "\n" if as_json else report.text
    if output:
        write_file(output, text.encode())
    else:
        print(text, end="")
