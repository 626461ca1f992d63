"""Lets products round their operands, under `precision="fast"` and `"int8"`. The back end decides where that pays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from graphkiln.compiler.passes.quantized import block_weights, depth_of
from graphkiln.compiler.passes.rewrite import behind, rewrite_knowing
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, kind
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import ANCHORS, ROUNDINGS, VIEWS, Op
from graphkiln.ir.plan.backend import Capabilities
from graphkiln.ir.quantized import FORMATS

_NEGLIGIBLE = 0.025
_LENGTHS = 1, 64, 4096  # They span what a run may bring.
_READ = 32  # Multiply-adds in the time that a weight takes to arrive.


def allow_rounding(graph: Graph, rounding: str | None, chosen: Mapping[str, str]) -> Graph:
    """`chosen` has, for some of the `layers`, a rounding or "float32" in place of the one for all."""
    if not rounding and not chosen:
        return graph
    exact = behind_decisions(graph)
    named = layers(graph)
    negligible = _negligible(graph, list(named), exact)
    wanted = {node: chosen.get(name, None if node in negligible else rounding) for node, name in named.items()}

    def rule(node: Node, original: Node) -> Node | None:
        if original in exact or wanted.get(original) not in ROUNDINGS:
            return None
        return replace(node, attrs={**node.attrs, "rounding": wanted[original]})

    return rewrite_knowing(graph, rule)


def round_cached_attention(graph: Graph, capabilities: Capabilities) -> Graph:
    """Attention over float16 may round to int16 at any precision, if all that reads its result rounds that to bytes."""
    cached = (node for node in graph.nodes if node.op is Op.ATTENTION and node.args[2:] and _widens_half(node.args[1]))
    marked = {node for node in cached if capabilities.rounds_activations and _is_rounded_anyway(graph, node)}

    def rule(node: Node, original: Node) -> Node | None:
        return replace(node, attrs={"rounding": "int16", **node.attrs}) if original in marked else None

    return rewrite_knowing(graph, rule) if marked else graph


def _widens_half(values: Node) -> bool:
    source = behind(values, lambda node: node.op in VIEWS or node.op is Op.CAST)
    return values.dtype == FLOAT32 and source.dtype == FLOAT16


def _is_rounded_anyway(graph: Graph, attention: Node) -> bool:
    """Whether every way from it leads first to a product with integer weights."""

    def onward(node: Node) -> Sequence[Node]:
        return graph.users[node] if node is attention or node.op not in ANCHORS else ()

    def rounds(anchor: Node) -> bool:
        rows = block_weights(anchor)
        return rows is not None and bool(FORMATS[rows.attrs["format"]].fields)

    reached = (node for node in post_order([attention], onward) if node is not attention)
    ends_well = all(rounds(node) if node.op in ANCHORS else node not in graph.results for node in reached)
    return ends_well and attention not in graph.results


def layers(graph: Graph) -> dict[Node, str]:
    """The products of float32, each with a name of its own: its label, and a number if an earlier one has that too."""
    found: dict[Node, str] = {}
    counts: Counter[str] = Counter()
    for node in (n for n in graph.nodes if n.op in ANCHORS and n.dtype == FLOAT32 and not block_weights(n)):
        counts[node.label] += 1
        found[node] = node.label if counts[node.label] == 1 else f"{node.label}#{counts[node.label]}"
    return found


def _negligible(graph: Graph, anchors: list[Node], exact: set[Node]) -> set[Node]:
    """The smallest, while together they are a sliver of the work at any length. Each would add as much error as any."""
    work = {node: np.array([typical(work_of(node), length) for length in _LENGTHS], float) for node in anchors}
    total = sum(work.values(), np.ones(len(_LENGTHS)))
    free = (node for node in anchors if not graph.loops[node] and node not in exact)
    order = sorted(free, key=lambda node: max(work[node] / total))
    shares = accumulate(work[node] / total for node in order)
    return {node for node, share in zip(order, shares, strict=True) if max(share) < _NEGLIGIBLE}


def work_of(anchor: Node) -> Dim:
    """In multiply-adds."""
    return anchor.size * depth_of(anchor) + anchor.args[1].size * _READ


def behind_decisions(graph: Graph) -> set[Node]:
    """The nodes that lead to a length or an index."""
    loops = (node.args for node in graph.nodes if node.op is Op.LOOP)
    successors = {carried: (then,) for args in loops for carried, then in zip(args[::2], args[1::2], strict=True)}
    return set(post_order(_decisions(graph), lambda node: node.args + successors.get(node, ())))


def _decisions(graph: Graph) -> list[Node]:
    """The lengths and the indices, in which a small error would become a different shape or element."""
    found = list(graph.lengths.values())
    found += [node for node in graph.results if kind(node.dtype) in "iu" and node.dtype.itemsize >= 4]
    for node in graph.nodes:
        if node.op in (Op.GATHER, Op.SCATTER):
            found += node.args[1 if node.op is Op.GATHER else 2 :]
        elif node.op is Op.LOOP and "flag" in node.attrs:
            found.append(node.args[2 * node.attrs["flag"] + 1])
    return found
