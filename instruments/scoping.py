"""Builds what a scope runs: a plan that keeps the wanted values, and an entry for each in the model's own names."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.passes.rewrite import behind
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.compiler.planning.state import written_in_place
from graphkiln.engine.programs import Compiled, Programs
from graphkiln.engine.progress import Progress
from graphkiln.engine.recipe import Recipe
from graphkiln.instruments.attribution import with_steps
from graphkiln.instruments.scope import Entry, Instrumented, Scope
from graphkiln.instruments.watch import watch
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import UINT8, Array
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.interpreter import MOVEMENT, rearrange
from graphkiln.ir.ops import LEAVES, Op
from graphkiln.ir.plan import JOURNAL, Description, Plan, Watched
from graphkiln.ir.text.printer import node_ids

_LEAF_KINDS = {Op.INPUT: "input", Op.CONSTANT: "weight", Op.STATE: "kv"}
_KEPT_VIEWS = 4
Matcher = Callable[[str], object]


class Views:
    """The plans of the last few scopes of one model, so that to open one again compiles nothing."""

    def __init__(self) -> None:
        self._built: dict[tuple[str, str], WeakKeyDictionary[Compiled, Instrumented]] = {}

    def get(self, pattern: str | None, mode: str) -> WeakKeyDictionary[Compiled, Instrumented]:
        key = pattern or "", mode
        view = self._built.pop(key, WeakKeyDictionary())
        self._built = dict([*self._built.items(), (key, view)][-_KEPT_VIEWS:])
        return view

    def clear(self) -> None:
        self._built = {}


def open_scope(
    programs: Programs, pattern: str | None, mode: str, views: Views | None = None, progress: Progress | None = None
) -> Scope:
    """`progress` is told of the programs that there are now. It may raise, to give the build up."""
    matches = matcher(pattern, mode)
    built = (views or Views()).get(pattern, mode)

    def instrumented(program: Compiled) -> Instrumented:
        if program not in built:
            scheduled, entries = instrument(program.recipe, matches, mode, progress or (lambda *_: None))
            built[program] = Instrumented(program.recipe.load(scheduled, progress), entries)
        return built[program]

    scope = Scope(instrumented, on_close=programs.detach)
    programs.attach(scope)
    progress = None
    return scope


def matcher(pattern: str | None, mode: str) -> Matcher:
    if mode not in ("values", "kernels"):
        raise GraphkilnError(f"a scope's mode must be 'values' or 'kernels', not {mode!r}")
    try:
        search = re.compile(pattern or "").search
        search("")  # A pattern of bytes fails only here.
        return search
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise GraphkilnError(f"the filter {pattern!r} is not a regular expression: {error}") from None


def fully_named(graph: Graph) -> Graph:
    """Numbers the values that have no name as `dump` does, and makes an output that is a leaf a value of its own."""
    named = {*graph.names.values(), *graph.outputs.values()}
    numbered = {
        name: node
        for node, name in node_ids(graph).items()
        if node not in named and not node.origin and not (node.op is Op.CONSTANT and node.size == 1)
    }
    outputs = {name: make(Op.BROADCAST, y, shape=y.shape) if y.op in LEAVES else y for name, y in graph.outputs.items()}
    return replace(graph, names=numbered | dict(graph.names), outputs=outputs)


def value_names(graph: Graph) -> dict[Node, list[str]]:
    """The model's values, in order. A part of one of the model's own, of a loop or of a branch has no name."""
    outermost = (n for n in graph.nodes if not graph.loops[n] and n.op is not Op.LOOP and n not in graph.conditions)
    names: dict[Node, list[str]] = {node: [] for node in outermost}
    for name, node in {**graph.names, **graph.outputs}.items():
        if node in names:
            names[node].append(name)
    return {
        n: [n.attrs["name"]] if "name" in n.attrs else found for n, found in names.items() if found or "name" in n.attrs
    }


def named_sources(node: Node, names: Mapping[Node, object]) -> list[Node]:
    """The nearest named values that `node` is computed from."""
    return [found for found in post_order(node.args, lambda n: () if n in names else n.args) if found in names]


def root_names(scheduled: Scheduled) -> dict[Node, list[str]]:
    """Names for what a plan has in memory: its leaves and the results of its kernels."""
    graph = scheduled.fused.graph
    values = value_names(graph)
    for node in list(values):  # A result may only be named under another shape.
        if node.op is Op.RESHAPE and not values.get(node.args[0]):
            values[node.args[0]] = values[node]
    stored = {group.root for group in scheduled.fused.groups}
    names = {node: values.get(node) or [f"{node.label}:{n}"] for n, node in enumerate(graph.nodes) if node in stored}
    return {
        node: names.get(node) or values[node]
        for node in graph.nodes
        if node in names or (node.op in LEAVES and node in values)
    }


def instrument(recipe: Recipe, matches: Matcher, mode: str, progress: Progress) -> tuple[Scheduled, list[Entry]]:
    progress(0, 0)
    graph = fully_named(recipe.graph())
    progress(0, 0)
    if mode == "kernels":
        scheduled = recipe.plan(graph)
        planned, launches = scheduled.fused.graph, scheduled.plan.launches()
        names = {
            node: found
            for node, found in root_names(scheduled).items()
            if not _is_storage(node, planned) and not found[0].startswith(JOURNAL)
        }
        kernels = {placed.call.group.root: launches[step].about for step, placed in scheduled.steps.items()}
        computed = (node for node in names if node.op not in LEAVES and node not in planned.needed_under)
        bases = {node: node for node in computed if any(map(matches, names[node]))}
        scheduled, watched = watch(scheduled, set(bases))
        left_out = {about.origin for node, about in kernels.items() if node in names and node not in bases}
    else:
        names, kernels = value_names(graph), {}
        caches = _caches(graph)
        computed = (node for node in names if node.op not in LEAVES and node not in caches)
        bases = {node: _base(node) for node in computed if any(map(matches, names[node]))}
        left_out = {node.origin for node in names if node.op not in LEAVES and node not in bases}
        fed = {*graph.inputs, *graph.states} - caches
        bases |= {leaf: leaf for node in bases for leaf in named_sources(node, names) if leaf in fed}
        added = {f"\0{number}": base for number, base in enumerate(dict.fromkeys(bases.values()))}
        scheduled = recipe.plan(replace(graph, outputs={**graph.outputs, **added}))
        stored = dict(zip(scheduled.fused.graph.outputs, scheduled.fused.results, strict=False))
        roots = {base: stored[name] for name, base in added.items()}
        scheduled, by_root = watch(scheduled, set(roots.values()), added)
        watched = {base: by_root[root] for base, root in roots.items()}
    captured = {node: (base, watched[base]) for node, base in bases.items()}
    entries = _entries(graph, scheduled.plan, names, matches, captured, kernels)
    return scheduled, with_steps(entries, scheduled.plan, left_out - {""})


def _caches(graph: Graph) -> set[Node]:
    """The states that are written in place, before and after that, under any shape: too much to copy in each run."""
    found = {node for state, how in written_in_place(graph).items() for node in (state, *how.writes)}
    for node in graph.nodes:
        if node.op in (Op.RESHAPE, Op.PERMUTE, Op.BROADCAST) and node.args[0] in found:
            found.add(node)
    return found


def _is_storage(root: Node, graph: Graph) -> bool:
    """Whether a kernel's result is a whole cache, too much to copy in each run, or the bytes of quantized weights."""
    if root.op in LEAVES:
        return False
    if behind(root, lambda x: x.op is Op.SCATTER).attrs.get("in_place"):
        return True
    return root.dtype == UINT8 and any(user.op is Op.DEQUANTIZE for user in graph.users[root])


def _base(node: Node) -> Node:
    """A reshape or a transposition has the statistics of what it views, and needs no memory of its own."""
    return behind(node, lambda x: x.op in (Op.RESHAPE, Op.PERMUTE) and x.args[0].op not in LEAVES)


@np.errstate(all="ignore")
def _summary(weight: Array) -> list[float]:
    """The figures of `SUMMARY`. A weight never changes, so this is done once, and outside the runs."""
    figures = np.array([0, 0, 0, np.inf, -np.inf, 0, 0])
    for part in np.nditer(
        weight, ["external_loop", "buffered", "zerosize_ok"], op_dtypes="f8", casting="unsafe", buffersize=1 << 16
    ):
        values = np.asarray(part)
        finite = values[np.isfinite(values)]
        figures[:3] += len(finite), np.isnan(values).sum(), (values == 0).sum()
        figures[3:5] = finite.min(initial=figures[3]), finite.max(initial=figures[4])
        figures[5:] += finite.sum(), np.square(finite).sum()
    return figures.tolist()  # type: ignore[no-any-return]


def _view(node: Node, base: Node, flat: Array, sizes: Sizes) -> Array:
    value = flat.reshape(sizes.shape(base.shape))
    for view in post_order([node], lambda n: () if n is base else n.args)[1:]:
        value = rearrange(view, [value], sizes)
    return value


def _entries(
    graph: Graph,
    plan: Plan,
    names: Mapping[Node, Sequence[str]],
    matches: Matcher,
    captured: Mapping[Node, tuple[Node, Watched]],
    kernels: Mapping[Node, Description],
) -> list[Entry]:
    entries: list[Entry] = []
    positions: dict[Node, int] = {}

    def add(node: Node, name: str, **details: object) -> int:
        about = kernels.get(node)
        origin, op = (about.origin, about.op) if about else ("" if node.op in LEAVES else node.origin, node.op.value)
        entry = Entry(name, graph.source_ops.get(origin, op), node.dtype, node.shape, plan.on_gpu, origin=origin)
        if about:
            entry = replace(entry, fused=about.origins, maker=node.origin)
        entries.append(replace(entry, **details))  # type: ignore[arg-type]
        return positions.setdefault(node, len(entries) - 1)

    for node, (base, watched) in (item for item in captured.items() if item[0].op not in LEAVES):
        # A table of spans only says where a cache lies.
        sources = [source for source in named_sources(node, names) if "placed_by" not in source.attrs]
        for source in sources:
            if source not in positions:
                leaf, fed = (
                    _LEAF_KINDS.get(source.op, "uncaptured"),
                    captured[source][1] if source in captured else None,
                )
                is_weight = source.op is Op.CONSTANT and source.dtype != UINT8  # Those may be blocks of any format.
                weight = functools.cache(functools.partial(_summary, source.attrs["value"])) if is_weight else None
                add(source, names[source][0], leaf=leaf, watched=fed, weight=weight)
        parts = post_order([node], lambda n, node=node: n.args if n is node or n not in names else ())  # type: ignore[misc]
        moves = all(part.op in MOVEMENT or part.op in LEAVES or (part in names and part is not node) for part in parts)
        for name in filter(matches, names[node]):
            add(
                node,
                name,
                on_gpu=plan.buffers[watched.value].on_gpu,
                src=tuple(positions[source] for source in sources),
                plumbing=moves,
                watched=watched,
                view=None if base is node else functools.partial(_view, node, base),
            )
    return entries
