"""Fusion: splits a graph into groups that each become one kernel.

First, going forward, anchors take their epilogues. Then, going backward, each other node joins the kernel that reads
it, unless there is a reason to write it to memory. Every group has one root, so groups can never form a cycle.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from graphkiln.compiler.fusion.bundles import bundle_results
from graphkiln.compiler.fusion.costs import is_read_across, reason_to_store
from graphkiln.compiler.fusion.epilogues import Epilogues
from graphkiln.compiler.fusion.groups import MAX_NODES, Fused, Group, Operand
from graphkiln.compiler.fusion.indexing import (
    Site,
    folded_lengths,
    index_of,
    new_axes,
    reads,
    through_view,
    too_intricate,
    unbroadcast,
)
from graphkiln.compiler.fusion.loops import add_copies, cells, pairs
from graphkiln.compiler.fusion.operands import in_memory
from graphkiln.compiler.fusion.prologues import has_prologue
from graphkiln.compiler.fusion.views import Joined, join_in_place, unreshaped
from graphkiln.compiler.passes.halves import widens
from graphkiln.compiler.passes.quantized import block_weights
from graphkiln.compiler.passes.rewrite import behind, copied
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Shape
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import ANCHORS, GENERATORS, LEAVES, POINTWISE, SORTS, VIEWS, Op
from graphkiln.ir.plan.backend import PLAIN, Capabilities

_MAX_REMATERIALIZED, _MAX_COPIES = 3, 4
_MAX_JOINED_LENGTHS = 16  # Each part of a concat is tested against the sum of the lengths before it.


def fuse(graph: Graph, stored: Mapping[str, bool] | None = None, capabilities: Capabilities = PLAIN) -> Fused:
    """`stored` overrules the cost model, by the origins of nodes."""
    graph, bundles = bundle_results(_separate_results(add_copies(graph)))
    joined = join_in_place(graph, bundles) if capabilities.writes_views else Joined(graph, bundles, {}, set())
    graph, results = joined.graph, list(map(unreshaped, joined.graph.results))
    fuser = _Fuser(joined, results, stored or {}, capabilities)
    for node in graph.nodes:
        fuser.look_ahead(node)
    groups = [group for node in reversed(graph.nodes) if (group := fuser.assign(node))]
    found = fuser.operands, results, fuser.reasons, fuser.weighed
    return Fused(graph, groups[::-1], *found, capabilities, joined.views, joined.concats)


def _separate_results(graph: Graph) -> Graph:
    """Each result needs a buffer of its own, so one that is a leaf, or repeats another, gets a copy.

    So does one whose elements may be computed before its shape is known, since its buffer does not exist till then.
    """
    stored: set[Node] = set()

    def separate(node: Node) -> Node:
        base = unreshaped(node)
        if base.op in LEAVES or base in stored or not graph.awaited_by(node) <= graph.awaited_by(base):
            node = base = copied(node, node.origin)
        stored.add(base)
        return node

    # A scatter in place must stay the update itself, so those go first.
    in_place = {state: separate(node) for state, node in graph.updates.items() if state.attrs.get("in_place")}
    outputs = {name: separate(node) for name, node in graph.outputs.items()}
    updates = {state: in_place.get(state) or separate(node) for state, node in graph.updates.items()}
    lengths = {name: separate(node) for name, node in graph.lengths.items()}
    return replace(graph, outputs=outputs, updates=updates, lengths=lengths)


class _Fuser:
    def __init__(
        self,
        joined: Joined,
        results: list[Node],
        stored: Mapping[str, bool],
        capabilities: Capabilities,
    ) -> None:
        graph, bundles = joined.graph, joined.bundles
        self.stored, self.capabilities = stored, capabilities
        self.views, self.concats = joined.views, joined.concats
        self.weighed: dict[Node, bool] = {}
        self.epilogues = Epilogues(graph, set(results), capabilities)
        self.graph, self.bundles, self.cells = graph, bundles, cells(graph)
        self.reasons = dict.fromkeys(results, "it is a result") | dict.fromkeys(bundles, "it holds several results")
        self.reasons |= dict.fromkeys(self.concats, "its parts are written in place")
        self.reasons |= {node: f"it is written into concat {view.base.label!r}" for node, view in self.views.items()}
        self.operands: dict[tuple[Node, int], Operand] = {}
        # For a reduction, and what is derived from it alone: the folded lengths.
        self.from_reduction: dict[Node, Shape] = {}
        # The stored node that each follows from, and by how many ops.
        self.rematerializable: dict[Node, tuple[Node, int]] = {}
        self.uses: dict[Node, dict[tuple[Group, Site], None]] = defaultdict(dict)

    # Forward

    def look_ahead(self, node: Node) -> None:
        owner = self.epilogues.owner
        if node.op in ANCHORS:
            if node not in owner:
                self.reasons.setdefault(self.epilogues.claim(node).root, "it ends an epilogue")
            if node.op is not Op.CONV:
                self._read_matrices(node)
            elif node.args[1].op is not Op.CONSTANT:
                self.reasons.setdefault(node.args[1], f"conv {node.label!r} reads it as its weights")
        elif node.op is Op.GATHER:
            picked = slice(node.attrs["axis"], node.attrs["axis"] + len(node.args) - 1)
            self._read_in_place(node, 0, picked, in_runs=picked.stop < len(node.args[0].shape) and self._rereads(node))
        elif node.op is Op.DEQUANTIZE and not self._only_multiplied(node):
            self._read_in_place(node, 0, strided=slice(0))
        elif node.op is Op.SCATTER:
            self.reasons[node.args[0]] = f"scatter {node.label!r} writes into it"
            self.reasons.setdefault(node, "a scatter is a kernel of its own")
        elif node.op in (Op.SCAN, *SORTS):
            self.reasons.setdefault(node, f"{node.op.value} is a kernel of its own")
        elif node.op is Op.LOOP:
            for carried, following in pairs(node):
                copies = [carried.args[0], following]
                if following.op is not Op.SCATTER and "lengths" not in carried.attrs:
                    copies.append(carried)
                self.reasons |= dict.fromkeys(copies, f"loop {node.label!r} carries it")
        elif node.op is Op.FINAL:
            self.reasons.setdefault(node, "it is the result of a loop")
        elif node.op is Op.REDUCE:
            self.from_reduction[node] = folded_lengths(node)
        elif node.op in POINTWISE or node.op is Op.RESHAPE:
            for arg in node.args:
                if arg in self.from_reduction and arg.size == node.size:
                    self.from_reduction[node] = self.from_reduction[arg]
        self._note_if_rematerializable(node)

    def _note_if_rematerializable(self, node: Node) -> None:
        """A few cheap ops on an anchor's result: each reader does them in less time than a store would take."""
        group = self.epilogues.owner.get(node)
        if group and node is group.root:
            self.rematerializable[node] = node, 0
        elif node.op is Op.CONCAT:  # Of whole rows that are in memory anyway, such as a stream's past and its chunk.
            computed = (arg for arg in node.args if behind(arg, lambda x: x.op in VIEWS).op not in LEAVES)
            stored = all(arg in self.rematerializable for arg in computed)
            if stored and len(node.args) == 2 and dims.product(node.shape[node.attrs["axis"] + 1 :]) != 1:
                self.rematerializable[node] = node, 1
        elif node.op in VIEWS or (node.op in POINTWISE and not POINTWISE[node.op].costly):
            large = [arg for arg in node.args if arg.size == node.size or node.op in VIEWS]
            if all(arg in self.rematerializable for arg in large):
                bases = {self.rematerializable[arg][0] for arg in large}
                cost = sum(self.rematerializable[arg][1] for arg in large) + (1 if node.op in POINTWISE else 0)
                if len(bases) == 1 and cost <= _MAX_REMATERIALIZED:
                    self.rematerializable[node] = bases.pop(), cost

    def _rereads(self, gather: Node) -> bool:
        """Whether it and its like read their data more than once over, as far as can be told before a run."""
        data = gather.args[0]
        gathers = [user for user in self.graph.users[data] if user.op is Op.GATHER]
        interpolates = len(gathers) > 1 and len(gather.args) > 2 and not isinstance(data.size, int)
        return interpolates or sum(typical(each.size) for each in gathers) >= typical(data.size)

    def _only_multiplied(self, rows: Node) -> bool:
        """Whether all that reads a `dequantize` is products that absorb it, so that its blocks are never gathered."""
        transposed = self.graph.users[rows]
        products = [(each, user) for each in transposed for user in self.graph.users[each]]
        returned = any(node in self.reasons for node in (rows, *transposed))
        return not returned and all(block_weights(user) is rows and user.args[0] is not each for each, user in products)

    def _read_matrices(self, anchor: Node) -> None:
        """Right operands and queries may be picked from a stack.

        A cache's keys and values may also be of a storage type.
        """
        matrix, attention = slice(-2, None), self.epilogues.owner[anchor].attention
        if anchor.op is Op.MATMUL and not attention and self._has_prologue(anchor):
            self.epilogues.owner[anchor].sources = new_axes("s", anchor.args[0].shape)
        elif anchor.op is Op.MATMUL:
            halves = self.capabilities.multiplies_halves
            self._read_in_place(anchor, 0, matrix, may_pick=bool(attention), may_widen=halves)
        if rows := block_weights(anchor):
            for indices in rows.args[0].args[1:]:
                self._keep_in_memory(indices, anchor)
        else:
            is_cache = bool(attention and attention.args[2:])
            may_widen = self.capabilities.multiplies_halves or is_cache
            self._read_in_place(anchor, 1, matrix, may_pick=True, may_widen=may_widen)

    def _has_prologue(self, matmul: Node) -> bool:
        def is_stored(node: Node) -> bool:
            return node.op in LEAVES or node in self.reasons or node in self.epilogues.owner

        return self.capabilities.stages_rows and has_prologue(self.graph, matmul, is_stored)

    def _read_in_place(self, reader: Node, position: int, strided: slice, **options: bool) -> None:
        operand = in_memory(reader.args[position], self.reasons, self.views, strided, **options)
        self.operands[reader, position] = operand
        for node in (operand.base, *(operand.pick.gather.args[1:] if operand.pick else ())):
            self._keep_in_memory(node, reader)

    def _keep_in_memory(self, node: Node, reader: Node) -> None:
        if node.op not in LEAVES:
            self.reasons.setdefault(node, f"{reader.op.value} {reader.label!r} reads it from memory")

    # Backward

    def assign(self, node: Node) -> Group | None:
        """Puts a node in the groups that read it, or returns the new group that it is the root of."""
        uses = list(self.uses.pop(node, ()))
        if group := self.epilogues.owner.get(node):
            self._read_beside_anchor(group, node)
            return group if node is group.root else None
        if node.op in LEAVES or node in self.concats or not (uses or node in self.reasons):
            return None
        if node not in self.reasons and (reason := self._refusal(node, uses)):
            self.reasons[node] = reason
        if node not in self.reasons:
            for group, site in uses:
                self._join(group, node, site)
            return None
        if node in self.bundles:
            return self._start_bundle(node)
        walked = node.args[1] if node.op is Op.SCATTER else node.args[0] if node.op in SORTS else node
        group = Group(node, new_axes("i", walked.shape))
        if node.op is Op.REDUCE:
            group.row = new_axes("r", folded_lengths(node))
        self._join(group, node, group.site)
        return group

    def _start_bundle(self, node: Node) -> Group:
        parts = tuple(flat.args[0] for flat in node.args)
        group = Group(node, new_axes("i", parts[0].shape), parts=parts)
        if parts[0].shape != parts[-1].shape:
            group.row = group.axes[-1:]
        for member in (node, *node.args):
            group.add(member)
        for part in parts:
            self.uses[part][group, group.part_site(part)] = None
        return group

    def _join(self, group: Group, node: Node, site: Site) -> None:
        group.add(node)
        for arg, at in reads(node, site, group.row):
            self.uses[arg][group, at] = None

    def _read_beside_anchor(self, group: Group, node: Node) -> None:
        index = group.placed[node]
        if node is group.attention and group.key:
            if not group.matmul:
                self.uses[node.args[0]][group, Site((*index[:-1], *index_of([group.key])))] = None
            for lengths in node.args[2:]:
                self.uses[lengths][group, Site(index[:-1])] = None
        elif node is group.matmul and group.sources:
            self.uses[node.args[0]][group, Site(index_of(group.sources))] = None
        elif node is group.conv:
            self.uses[node.args[0]][group, group.source_site] = None
            for fill in node.args[2:]:
                self.uses[fill][group, Site(())] = None
        elif node.op in POINTWISE:
            for arg in node.args:
                if arg not in group.placed:
                    self.uses[arg][group, Site(unbroadcast(index, node.shape, arg.shape))] = None

    def _refusal(self, node: Node, uses: list[tuple[Group, Site]]) -> str | None:
        """Why `node` cannot be computed where it is read, if it cannot."""
        if node.op is Op.CARRIED and any(group.root in self.cells for group, _ in uses):
            return "its cell may be overwritten before it is read"
        if node.op in GENERATORS or (self.capabilities.multiplies_halves and widens(node)):
            return None
        if any(group.size >= MAX_NODES for group, _ in uses):
            return "the kernel that reads it is full"
        if node.op is Op.CONCAT and len(node.args) > 2 and any(map(_joins_many_lengths, self.graph.users[node])):
            return "it is a part of a concat of too many lengths for one kernel"
        if node.op in VIEWS:
            if any(too_intricate(through_view(node, site.index)) for _, site in uses):
                return "its index arithmetic has grown too long"
            return self._too_dear(node, *uses[0]) if node.op is Op.PERMUTE and len(uses) == 1 else None
        if node.op is Op.DEQUANTIZE_LINEAR:
            return None  # Its codes take a quarter of the memory.
        if node.op is Op.CAST and node.size == 1 and node not in self.from_reduction:
            return None  # Each reader does it before its loops.
        if any(self.graph.loops[group.root] - self.graph.loops[node] for group, _ in uses):
            return "it is the same in every iteration of the loop that reads it"
        if len(uses) > 1:
            if node in self.rematerializable and len(uses) <= _MAX_COPIES:
                return None
            kernels = len({group for group, _ in uses})
            return f"it is read by {kernels} kernels" if kernels > 1 else "it is read at several positions"
        ((group, site),) = uses
        if node.op is Op.REDUCE:
            if is_read_across(node, site, group.axes):
                return "its loads would be scattered"
            return _fit_row(group, node, site, folded_lengths(node))
        if node.size == 1 and node not in self.from_reduction:
            return None  # It is computed before the loops.
        if node in self.from_reduction and not dims.at_most(_evaluations(group, site), node.size):
            return _fit_row(group, node, site, self.from_reduction[node])
        return self._too_dear(node, group, site) if node.op in POINTWISE else None

    def _too_dear(self, node: Node, group: Group, site: Site) -> str | None:
        def would_join(arg: Node) -> bool:
            computed = arg.op in VIEWS or (node.op in POINTWISE and (arg.op in POINTWISE or arg.op is Op.CONCAT))
            stored = arg in self.reasons or arg in self.epilogues.owner
            return computed and not stored and (arg.op in VIEWS or len(self.graph.users[arg]) == 1)

        loops = [axis for axis in _loops(group, site) if axis.extent != 1]
        lanes = [*loops[-1:], *[axis for axis in loops if axis not in group.row][-1:]]
        reason = reason_to_store(node, site, _evaluations(group, site), lanes, would_join)
        if not node.origin or (reason is None and any(user.origin == node.origin for user in self.graph.users[node])):
            return reason  # The tuner cuts only between the model's own nodes.
        if node.origin in self.stored:
            reason = "the tuner found that faster" if self.stored[node.origin] else None
        self.weighed[node] = reason is not None
        return reason


def _joins_many_lengths(node: Node) -> bool:
    return node.op is Op.CONCAT and len(dims.variables(node.shape[node.attrs["axis"]])) > _MAX_JOINED_LENGTHS


def _loops(group: Group, site: Site) -> list[Axis]:
    """The loops around a site. One that does not vary along the row is computed outside the row's loops."""
    if not site.axes.isdisjoint(group.sources):  # A conv computes each element of its input once.
        return list(group.sources)
    if group.key in site.axes:
        return [axis for axis in (*group.axes[:-1], group.key) if axis]
    outer = [axis for axis in group.axes if axis not in group.row]
    return outer if site.axes.isdisjoint(group.row) else [*outer, *group.row]


def _evaluations(group: Group, site: Site) -> dims.Dim:
    return dims.product(axis.extent for axis in _loops(group, site))


def _fit_row(group: Group, node: Node, site: Site, lengths: Shape) -> str | None:
    """Makes the group's row the one that `node` was folded over, or says why not.

    Each of the node's elements must be needed exactly once outside the row's loops.
    """
    if group.placed or group.root.op in (Op.SCAN, *SORTS, Op.SCATTER):
        return "the kernel that reads it has no row to reduce over"
    used = site.axes
    if site.conditions or dims.product(axis.extent for axis in used) != node.size:
        return "it is read in part, or repeatedly"
    free = tuple(axis for axis in dict.fromkeys((*group.axes, *group.row)) if axis not in used and axis.extent != 1)
    if not free and not group.row:
        group.row = new_axes("r", lengths)
    elif tuple(axis.extent for axis in free) == lengths and group.row in ((), free):
        group.row = free
    else:
        return "its row is not the row of the kernel that reads it"
    return None
