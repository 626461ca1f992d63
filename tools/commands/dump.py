"""`graphkiln dump`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.devices import open_device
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


def dump(
    path: options.ModelPath,
    stage: Annotated[Stage, Option(help="How far to compile.")] = Stage.GRAPH,
    lengths: options.Lengths = None,
    values: options.Values = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write to a file. A graph then has its weights, and can be compiled."),
    ] = None,
    device: options.Device = "cpu",
    arch: Annotated[str, Option(help="The GPU to compile for. None has to be present.")] = "sm_90",
    precision: options.Precision = "float32",
    cpu_fallback: options.Fallback = True,
    as_json: options.Json = False,
) -> None:
    """Show a model at one stage of compiling."""
    from graphkiln.compiler.pipeline import optimize
    from graphkiln.tools import stages

    if output:
        options.refuse_overwriting(output, [path])
    target = open_device(device, precision, cpu_fallback, arch)
    graph = open_source(path).load(values or None).graph
    match stage:
        case Stage.GRAPH | Stage.OPTIMIZED:
            report = stages.graph_text(graph if stage is Stage.GRAPH else optimize(graph), with_weights=bool(output))
        case Stage.FUSED:
            report = stages.fusion(graph, target)
        case Stage.MEMORY:
            report = stages.memory(graph, target, lengths or ())
        case Stage.SOURCE | Stage.ASM:
            report = stages.code(graph, target, assembly=stage is Stage.ASM)
    text = json.dumps(report.data, indent=2) + "\n" if as_json else report.text
    if output:
        write_file(output, text.encode())
    else:
        print(text, end="")
