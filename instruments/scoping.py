"""Builds what a scope runs: a plan that keeps the wanted values, and an entry for each in the model's own names."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.session import Session
from graphkiln.instruments.scope import Entry, Scope
from graphkiln.instruments.watch import watch
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.interpreter import MOVEMENT, rearrange
from graphkiln.ir.ops import LEAVES, Op
from graphkiln.ir.plan import Plan, Watched
from graphkiln.ir.text.printer import node_ids
from graphkiln.runtime.runner import Executable

_LEAF_KINDS = {Op.INPUT: "input", Op.CONSTANT: "weight", Op.STATE: "kv"}
Matcher = Callable[[str], object]


def open_scope(session: Session, pattern: str | None, mode: str) -> Scope:
    def build(recipe: Recipe) -> tuple[Executable, Scope]:
        scheduled, entries = instrument(recipe, matches, mode)
        return recipe.load(scheduled), Scope(scheduled.plan, entries, on_close=session.detach)

    matches = matcher(pattern, mode)
    return session.attach(build)


def matcher(pattern: str | None, mode: str) -> Matcher:
    if mode not in ("values", "kernels"):
        raise GraphkilnError(f"a scope's mode must be 'values' or 'kernels', not {mode!r}")
    try:
        (search := re.compile(pattern or "").search)("")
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


def instrument(recipe: Recipe, matches: Matcher, mode: str) -> tuple[Scheduled, list[Entry]]:
    graph = fully_named(recipe.graph())
    if mode == "kernels":
        scheduled = recipe.plan(graph)
        names = root_names(scheduled)
        computed = (node for node in names if node.op not in LEAVES and node not in scheduled.fused.graph.needed_under)
        wanted = [node for node in computed if any(map(matches, names[node]))]
        scheduled, watched = watch(scheduled, set(wanted))
        bases = {node: node for node in wanted}
    else:
        names = value_names(graph)
        bases = {node: _base(node) for node in names if node.op not in LEAVES and any(map(matches, names[node]))}
        added = {f"\0{number}": base for number, base in enumerate(dict.fromkeys(bases.values()))}
        scheduled = recipe.plan(replace(graph, outputs={**graph.outputs, **added}))
        roots = dict(zip(added.values(), scheduled.fused.results[len(graph.outputs) :], strict=False))
        scheduled, by_root = watch(scheduled, set(roots.values()), added)
        watched = {base: by_root[root] for base, root in roots.items()}
    return scheduled, _entries(graph, scheduled.plan, names, matches, {n: (b, watched[b]) for n, b in bases.items()})


def _base(node: Node) -> Node:
    """A reshape or a transposition has the statistics of what it views, and needs no memory of its own."""
    while node.op in (Op.RESHAPE, Op.PERMUTE) and node.args[0].op not in LEAVES:
        (node,) = node.args
    return node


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
) -> list[Entry]:
    entries: list[Entry] = []
    positions: dict[Node, int] = {}

    def add(node: Node, name: str, **details: object) -> int:
        op = node.op.value if node.op in LEAVES else graph.source_ops.get(node.origin, node.op.value)
        entries.append(replace(Entry(name, op, node.dtype, node.shape, plan.on_gpu), **details))  # type: ignore[arg-type]
        return positions.setdefault(node, len(entries) - 1)

    for node, (base, watched) in captured.items():
        sources = named_sources(node, names)
        for source in sources:
            if source not in positions:
                add(source, names[source][0], leaf=_LEAF_KINDS.get(source.op, "uncaptured"))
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
