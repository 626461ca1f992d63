"""The first phase of fusion: an anchor takes the pointwise nodes that follow it."""

import heapq
from collections.abc import Collection, Mapping

from graphkiln.compiler.fusion.groups import MAX_NODES, Group
from graphkiln.compiler.fusion.indexing import (
    Index,
    flatten,
    grouped_axes,
    grouped_index,
    index_of,
    new_axes,
    too_intricate,
    unflatten,
)
from graphkiln.compiler.passes.convs import is_depthwise, suits_planes, to_channels_first
from graphkiln.compiler.passes.halves import widens
from graphkiln.compiler.passes.quantized import has_integer_weights
from graphkiln.ir.dims import Axis
from graphkiln.ir.dtypes import kind
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import POINTWISE, Op
from graphkiln.ir.plan.backend import PLAIN, Capabilities


class Epilogues:
    def __init__(self, graph: Graph, results: Collection[Node], capabilities: Capabilities = PLAIN) -> None:
        self.capabilities = capabilities
        self.nodes, self.users, self.loops, self.results = graph.nodes, graph.users, graph.loops, results
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.owner: dict[Node, Group] = {}

    def claim(self, anchor: Node) -> Group:
        """Starts a group at a matmul, a conv, or at an attention whose scores no matmul brought along."""
        group = Group(anchor, new_axes("i", anchor.shape))
        if anchor.op is Op.MATMUL:
            group.matmul = anchor
            self._extend(group, anchor, index_of(group.axes))
        if anchor.op is Op.CONV:
            x, groups = anchor.args[0], Axis("group", 1 if is_depthwise(anchor) else anchor.attrs["groups"])
            channels = anchor.args[1].shape[-2] * anchor.attrs["groups"]
            group.conv, group.sources = anchor, grouped_axes("s", x.shape, channels // groups.extent, groups)
            group.axes = grouped_axes("i", anchor.shape, anchor.shape[-1] // groups.extent, groups)
            self._extend(group, anchor, grouped_index(group.axes))
        elif attention := anchor if anchor.op is Op.ATTENTION else self._attention_after(group):
            *batch, query, _ = group.placed.get(attention.args[0], index_of(group.axes))
            group.attention, group.key = attention, Axis("key", attention.args[0].shape[-1])
            if group.matmul:  # The product's columns turn out to be the keys.
                group.key = group.axes[-1]
            group.axes = (*group.axes[:-1], Axis("channel", attention.shape[-1]))
            self._extend(group, attention, (*batch, query, *index_of(group.axes[-1:])))
        self._trim(group)
        for node in group.placed:
            self.owner[node] = group
            group.add(node)
        return group

    def _extend(self, group: Group, anchor: Node, index: Index) -> None:
        """Adds the longest run of followers in which only the last is read from outside."""
        placed, unread, queue = {anchor: index}, {anchor: len(self.users[anchor])}, self._positions(anchor)
        run, quantized = 1, False
        while queue and len(group.placed) + len(placed) < MAX_NODES // 2 and not any(n in self.results for n in unread):
            node = self.nodes[heapq.heappop(queue)]
            if node in placed:
                continue
            if (at := self._follow(group, node, placed)) is None or too_intricate(at):
                break
            for arg in set(node.args) & placed.keys():
                unread[arg] -= 1
                if not unread[arg]:
                    del unread[arg]
            placed[node], unread[node] = at, len(self.users[node])
            for position in self._positions(node):
                heapq.heappush(queue, position)
            if len(unread) == 1 and not (quantized and self._widens_codes(node)):
                run, quantized = len(placed), quantized or node.op is Op.QUANTIZE
        group.placed.update(list(placed.items())[:run])
        group.root = next(reversed(group.placed))

    def _widens_codes(self, node: Node) -> bool:
        """Whether a run that could end on codes would store floats if it ended here. Scores are never stored."""
        scores = any(user.op is Op.ATTENTION and user.args[0] is node for user in self.users[node])
        return kind(node.dtype) in "fs" and node not in self.results and not scores

    def _positions(self, node: Node) -> list[int]:
        return sorted(self.position[user] for user in self.users[node])

    def _follow(self, group: Group, node: Node, placed: Mapping[Node, Index]) -> Index | None:
        """Where `node` is when the placed nodes are at their indices, if it maps their elements one to one."""
        inside = [arg for arg in node.args if arg in placed]
        if node in self.owner or len({placed[arg] for arg in inside}) > 1 or self.loops[node] != self.loops[inside[0]]:
            return None
        index = placed[inside[0]]
        if node.op in POINTWISE and all(arg.shape == node.shape for arg in inside):
            return index
        if node.op is Op.RESHAPE:
            return unflatten(flatten(index, inside[0].shape), node.shape)
        if node.op is Op.PERMUTE and group.attention and node.attrs["axes"][-1] == len(index) - 1:
            return tuple(index[axis] for axis in node.attrs["axes"])  # Joining the heads costs nothing in the store.
        if to_channels_first(node) and self.capabilities.convolves_planes and group.conv and suits_planes(group.conv):
            unmoved = index == placed[group.conv]
            return tuple(index[axis] for axis in node.attrs["axes"]) if unmoved else None
        return None

    def _attention_after(self, group: Group) -> Node | None:
        """The attention that alone reads the group's root, as scores whose rows and columns are the product's."""
        scores = group.root
        on_integers = group.matmul and has_integer_weights(group.matmul)
        if scores in self.results or len(self.users[scores]) > 1 or on_integers:
            return None
        (user,) = self.users[scores]
        aligned = group.placed[scores][-2:] == index_of(group.axes[-2:])
        aligned = aligned and self.loops[user] == self.loops[scores]
        aligned = aligned and scores.shape[-2:] == tuple(axis.extent for axis in group.axes[-2:])
        return user if user.op is Op.ATTENTION and user.args[1] is not scores and aligned else None

    def _trim(self, group: Group) -> None:
        while self._is_free_for_readers(group.root) and group.root not in self.results:
            del group.placed[group.root]
            (group.root,) = group.root.args

    def _is_free_for_readers(self, node: Node) -> bool:
        return node.op is Op.RESHAPE or (self.capabilities.multiplies_halves and widens(node))
