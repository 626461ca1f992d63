"""`graphkiln dump`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from graphkiln.compiling import target_of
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
    as_json: options.Json = False,
) -> None:
    """Show a model at one stage of compiling."""
    from graphkiln.building import make_backend
    from graphkiln.compiler.pipeline import optimize
    from graphkiln.tools import stages

    if output:
        options.refuse_overwriting(output, [path])
    backend = make_backend(target_of(device))
    graph = open_source(path).load(values or None).graph
    match stage:
        case Stage.GRAPH | Stage.OPTIMIZED:
            report = stages.graph_text(graph if stage is Stage.GRAPH else optimize(graph), with_weights=bool(output))
        case Stage.FUSED:
            report = stages.fusion(graph, backend)
        case Stage.MEMORY:
            report = stages.memory(graph, backend, lengths or ())
        case Stage.SOURCE | Stage.ASM:
            report = stages.code(graph, backend, assembly=stage is Stage.ASM)
    text = json.dumps(report.data, indent=2) + "\n" if as_json else report.text
    if output:
        write_file(output, text.encode())
    else:
        print(text, end="")
