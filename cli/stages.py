"""The reports of `graphkiln dump`: each stage of compiling, as text for people and as data for scripts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphkiln.backends.gpu.footprint import Footprint
from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.dot import to_dot
from graphkiln.cli.feeds import choose_sizes
from graphkiln.cli.terminal import format_bytes, printable
from graphkiln.compiler.planning.count import count
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.ir.dims import symbol
from graphkiln.ir.dims.guards import check_guards
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Graph
from graphkiln.ir.plan import Launch, Place, Plan, Repeat, Transfer, arena_layout, peak_live_bytes
from graphkiln.ir.plan.source import with_micro_kernels
from graphkiln.ir.plan.target import GpuTarget
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.text.printer import node_ids, to_text
from graphkiln.ir.text.syntax import format_type

_SIDES = {False: "cpu", True: "gpu"}
_CHART_WIDTH = 56
_LAUNCH_COLUMNS = {  # A heading and a format for each figure.
    "step": ("step", "d"),
    "programs": ("programs", "d"),
    "warps": ("warps", "d"),
    "registers": ("registers", "d"),
    "spilled_bytes": ("spilled", "d"),
    "shared_bytes": ("shared", "d"),
    "resident": ("on an SM", "d"),
    "occupancy": ("occupancy", ".0%"),
}


@dataclass(frozen=True)
class Report:
    text: str
    data: Any


def graph_text(graph: Graph, with_weights: bool) -> Report:
    text = to_text(graph, None if with_weights else lambda _: "...")
    n_nodes, n_leafs = count(graph)
    return Report(f"{text}# {n_nodes} nodes, {n_leafs} leafs\n", {"n_nodes": n_nodes, "n_leafs": n_leafs, "gkir": text})


def drawing(graph: Graph, scheduled: Scheduled | None = None) -> Report:
    """With a plan, each kernel is a box. A view that several kernels compute is drawn in the first."""
    steps = {placed.call.group: number for number, placed in reversed(scheduled.steps.items())} if scheduled else {}
    text = to_dot(graph, {f"step {number}": group.nodes for group, number in reversed(steps.items())})
    return Report(text, {"dot": text})


def fusion(scheduled: Scheduled) -> Report:
    plan, ids = scheduled.plan, node_ids(scheduled.fused.graph)
    steps: list[dict[str, Any]] = []
    lines = [f"skipped: {each}" for each in plan.skipped]
    for number, step in enumerate(plan.steps):
        lines += [f"the segment ends, and {n.symbol} is read" for n in plan.lengths if n.step == number]
        if isinstance(step, Repeat):
            steps.append({"repeat_from": step.first, "count": str(step.count)})
            limit = " at most" if step.buffers else ""
            lines.append(f"step {number}: the steps from {step.first} on run {step.count} times{limit}")
            continue
        if isinstance(step, Transfer):
            target = plan.buffers[step.buffers[1]]
            steps.append({"transfer": target.name, "to": _SIDES[target.on_gpu]})
            lines.append(f"step {number}: copy {target.name!r} to the {_SIDES[target.on_gpu].upper()}")
            continue
        placed = scheduled.steps[number]
        root, ops = placed.call.group.root, [node.op.value for node in placed.call.group.nodes]
        reads, described = [ids[arg] for arg in placed.call.args], format_type(root.dtype, root.shape)
        facts = {"ops": ops, "origins": step.about.origins, "stored_because": scheduled.fused.reasons[root]}
        facts |= {"on_cpu_because": placed.refusal} if placed.refusal else {}
        facts |= {"programs": str(step.tasks)} if step.on_gpu else {}
        written = ids[root]
        steps.append(
            {
                "kernel": step.kernel,
                "on": _SIDES[step.on_gpu],
                "reads": reads,
                "writes": written,
                "type": described,
                **facts,
            }
        )
        lines.append(f"step {number}: {written}: {described} = {step.kernel}({', '.join(reads)})")
        lines += [
            f"    {key.replace('_', ' ')}: {v if isinstance(v, str) else ' '.join(v)}" for key, v in facts.items() if v
        ]
    return Report(_join(lines), {"steps": steps, "skipped": list(map(str, plan.skipped))})


def _sizes(plan: Plan, lengths: Sequence[str]) -> Sizes:
    computed = TensorSpec("", INT64, tuple(map(symbol, plan.computed_symbols)))
    held = (TensorSpec(state.name, state.dtype, state.shape) for state in plan.states)
    sizes = choose_sizes((*plan.specs(Place.INPUT), *held, *plan.specs(Place.STATE), computed), lengths, {})
    try:
        check_guards(plan.guards, sizes)
    except GraphkilnError as error:
        asked = "".join(f"; --dim gives {n.symbol} too, which node {n.origin!r} computes" for n in plan.lengths)
        raise GraphkilnError(f"{error}{asked}") from None
    return sizes


def _at(sizes: Sizes) -> str:
    at = ", ".join(f"{name} = {length}" for name, length in sizes.symbols.items())
    return f", at {at}" if at else ""


def memory(plan: Plan, lengths: Sequence[str]) -> Report:
    sizes = _sizes(plan, lengths)
    (offsets, arena), peak = arena_layout(plan, sizes, plan.on_gpu), peak_live_bytes(plan, sizes, plan.on_gpu)
    weights = sum(sizes(buffer.nbytes) for buffer in plan.placed(Place.WEIGHT).values())
    width = min(len(plan.steps), _CHART_WIDTH)
    lines = [
        f"arena {format_bytes(arena)}, peak of live bytes {format_bytes(peak)}, weights {format_bytes(weights)}"
        + _at(sizes),
        f"{'offset':>12} {'bytes':>12} {'steps':>9}  {'lifetime':{width}}  buffer",
    ]
    buffers = []
    for slot in sorted(plan.arena(plan.on_gpu), key=lambda slot: slot.first_step):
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


def launches(scheduled: Scheduled, lengths: Sequence[str]) -> Report:
    """Those that have programs at these lengths. Their kernels are compiled, to learn how many fit on the GPU."""
    plan = scheduled.plan
    if not plan.on_gpu:
        raise GraphkilnError("the launches stage is for a GPU; add --device cuda")
    sizes = _sizes(plan, lengths)
    running = {number: step for number, step in plan.launches(on_gpu=True).items() if sizes(step.tasks) > 0}
    kernels: dict[str, dict[str, Any]] = {}
    for backend, sources in scheduled.sources.items():
        if isinstance(target := backend.target, GpuTarget):
            used = {step.kernel for step in running.values()}
            for source, listing in backend.disassemble([source for source in sources if source.name in used]):
                taken = Footprint.of(listing)
                bounds = {"resident": taken.resident(target.arch), "occupancy": taken.occupancy(target.arch)}
                kernels[source.name] = asdict(taken) | bounds
    rows = [
        {"step": number, "kernel": step.kernel, "programs": sizes(step.tasks), **kernels[step.kernel]}
        for number, step in running.items()
    ]
    lines = [
        f"{len(rows)} launches{_at(sizes)}",
        "  ".join([*(heading for heading, _ in _LAUNCH_COLUMNS.values()), "kernel"]),
    ]
    for row in rows:
        cells = (f"{row[key]:{len(heading)}{form}}" for key, (heading, form) in _LAUNCH_COLUMNS.items())
        lines.append("  ".join([*cells, row["kernel"]]))
    return Report(_join(lines), {"lengths": dict(sizes.symbols), "launches": rows})


def code(scheduled: Scheduled, assembly: bool) -> Report:
    texts: dict[str, str] = {}
    for backend, kernels in scheduled.sources.items():
        sources = with_micro_kernels(kernels)
        texts |= {source.name: source.text for source in sources}
        if assembly:
            texts |= {source.name: text.decode() for source, text in backend.disassemble(sources)}
    calls = {s.name: [called.name for called in s.calls] for kernels in scheduled.sources.values() for s in kernels}
    steps: dict[str, list[int]] = {name: [] for name in texts}
    for number, step in enumerate(scheduled.plan.steps):
        if isinstance(step, Launch):
            for name in (step.kernel, *calls[step.kernel]):
                steps[name].append(number)
    return Report(
        "\n\n".join(f"# {name}: steps {', '.join(map(str, steps[name]))}\n{text}" for name, text in texts.items()),
        {"kernels": [{"name": name, "steps": steps[name], "text": text} for name, text in texts.items()]},
    )


def _join(lines: Sequence[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)
