"""`graphkiln dump`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.compiling import device_for, tuning_for
from graphkiln.ir.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.sources import open_source
from graphkiln.tools import options
from graphkiln.tools.tensor_files import write_file


class Stage(StrEnum):
    GRAPH = "graph"
    OPTIMIZED = "optimized"
    FUSED = "fused"
    MEMORY = "memory"
    SOURCE = "source"
    ASM = "asm"


class Format(StrEnum):
    TEXT = "text"
    DOT = "dot"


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
    device: options.Device = None,
    arch: Annotated[str, Option(help="The GPU to compile for. None has to be present.")] = "sm_90",
    precision: options.Precision = None,
    cpu_fallback: options.Fallback = None,
    winograd: options.Winograd = None,
    quantize: options.Quantize = None,
    tuning: options.Tuning = None,
    as_json: options.Json = False,
) -> None:
    """Show a model at one stage of compiling."""
    from graphkiln.building import plan_for
    from graphkiln.compiler.pipeline import optimize
    from graphkiln.tools import stages

    if output:
        options.refuse_overwriting(output, [path])
    source = open_source(path)
    target = device_for(source, Options(device, precision, cpu_fallback, winograd, quantize), arch)
    graph, choices = source.load(values or None).graph, tuning_for(source, target, tuning)
    if stage in (Stage.GRAPH, Stage.OPTIMIZED):
        graph = graph if stage is Stage.GRAPH else optimize(graph, choices.plain_attention, bool(target.quantize))
        report = stages.drawing(graph) if form is Format.DOT else stages.graph_text(graph, with_weights=bool(output))
    elif form is Format.DOT and stage is not Stage.FUSED:
        raise GraphkilnError(f"the {stage} stage has no dot format; use graph, optimized or fused")
    else:
        scheduled = plan_for(graph, target, choices)
        if stage is Stage.FUSED:
            report = (
                stages.drawing(scheduled.fused.graph, scheduled) if form is Format.DOT else stages.fusion(scheduled)
            )
        elif stage is Stage.MEMORY:
            report = stages.memory(scheduled.plan, lengths or ())
        else:
            report = stages.code(scheduled, assembly=stage is Stage.ASM)
    text = json.dumps(report.data, indent=2) + "\n" if as_json else report.text
    if output:
        write_file(output, text.encode())
    else:
        print(text, end="")
