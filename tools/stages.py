"""The reports of `graphkiln dump`: each stage of compiling, as text for people and as data for scripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.compiler.count import count
from graphkiln.compiler.fuse import fuse
from graphkiln.compiler.lower import lower
from graphkiln.compiler.pipeline import make_plan, optimize
from graphkiln.ir.backend import Backend
from graphkiln.ir.graph import Graph
from graphkiln.ir.guards import check_guards
from graphkiln.ir.plan import Place, arena_layout, peak_live_bytes
from graphkiln.ir.printer import node_ids, to_text
from graphkiln.ir.syntax import format_type
from graphkiln.tools.feeds import choose_sizes
from graphkiln.tools.terminal import format_bytes, printable

_CHART_WIDTH = 56


@dataclass(frozen=True)
class Report:
    text: str
    data: Any


def graph_text(graph: Graph, with_weights: bool) -> Report:
    text = to_text(graph, None if with_weights else lambda _: "...")
    n_nodes, n_leafs = count(graph)
    return Report(f"{text}# {n_nodes} nodes, {n_leafs} leafs\n", {"n_nodes": n_nodes, "n_leafs": n_leafs, "gkir": text})


def fusion(graph: Graph, backend: Backend) -> Report:
    """Values have the numbers that the optimized stage gives them."""
    optimized = optimize(graph)
    fused, ids = fuse(optimized), node_ids(optimized)
    steps, lines = [], []
    for number, call in enumerate(lower(fused)):
        root, nodes = call.group.root, call.group.nodes
        step: dict[str, Any] = {
            "kernel": backend.lower(call.kernel, backend.schedule(call.kernel)).source.name,
            "reads": [ids.get(arg, "copy") for arg in call.args],
            "writes": ids.get(root, "copy"),
            "type": format_type(root.dtype, root.shape),
            "ops": [node.op.value for node in nodes],
            "origins": list(dict.fromkeys(node.origin for node in nodes if node.origin)),
            "stored_because": fused.reasons[root],
        }
        steps.append(step)
        lines.append(f"step {number}: {step['writes']}: {step['type']} = {step['kernel']}({', '.join(step['reads'])})")
        lines.append(f"    ops:   {' '.join(step['ops'])}")
        lines += [f"    from:  {' '.join(step['origins'])}"] * bool(step["origins"])
        lines.append(f"    stored because {step['stored_because']}")
    return Report(_join(lines), {"steps": steps})


def memory(graph: Graph, backend: Backend, lengths: Sequence[str]) -> Report:
    plan = make_plan(graph, backend).plan
    sizes = choose_sizes(graph.input_specs, lengths, {})
    check_guards(plan.guards, sizes)
    (offsets, arena), peak = arena_layout(plan, sizes), peak_live_bytes(plan, sizes)
    weights = sum(sizes(buffer.nbytes) for buffer in plan.placed(Place.WEIGHT).values())
    at = ", ".join(f"{name} = {length}" for name, length in sizes.symbols.items())
    width = min(len(plan.steps), _CHART_WIDTH)
    lines = [
        f"arena {format_bytes(arena)}, peak of live bytes {format_bytes(peak)}, weights {format_bytes(weights)}"
        + f", at {at}" * bool(at),
        f"{'offset':>12} {'bytes':>12} {'steps':>9}  {'lifetime':{width}}  buffer",
    ]
    buffers = []
    for slot in sorted(plan.slots, key=lambda slot: slot.first_step):
        buffer, first, last = plan.buffers[slot.buffer], slot.first_step, slot.last_step
        offset, nbytes, described = offsets[slot.buffer], sizes(buffer.nbytes), format_type(buffer.dtype, buffer.shape)
        buffers.append(
            {"name": buffer.name, "type": described, "offset": offset, "bytes": nbytes, "steps": [first, last]}
        )
        live = range(first * width // len(plan.steps), last * width // len(plan.steps) + 1)
        chart = "".join("#" if column in live else "." for column in range(width))
        lines.append(f"{offset:12} {nbytes:12} {f'{first}-{last}':>9}  {chart:8}  {buffer.name}: {described}")
    totals = {"arena_bytes": arena, "peak_live_bytes": peak, "weight_bytes": weights}
    return Report(_join(lines), {"lengths": dict(sizes.symbols), **totals, "buffers": buffers})


def code(graph: Graph, backend: CpuBackend, assembly: bool) -> Report:
    scheduled = make_plan(graph, backend)
    texts = {name: source.text for name, source in scheduled.sources.items()}
    if assembly:
        texts |= {source.name: text.decode() for source, text in backend.disassemble(list(scheduled.sources.values()))}
    steps: dict[str, list[int]] = {name: [] for name in texts}
    for number, step in enumerate(scheduled.plan.steps):
        steps[step.kernel].append(number)
    return Report(
        "\n\n".join(f"# {name}: steps {', '.join(map(str, steps[name]))}\n{text}" for name, text in texts.items()),
        {"kernels": [{"name": name, "steps": steps[name], "text": text} for name, text in texts.items()]},
    )


def _join(lines: Sequence[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)
