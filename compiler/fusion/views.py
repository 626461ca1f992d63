"""Views: a concat whose parts are written where they belong in its buffer needs no kernel.

A part's kernel stores with the concat's strides, and the part's other readers load with them. A part that has no
kernel of its own, such as an input, gets one that copies it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from graphkiln.compiler.fusion.epilogues import Epilogues
from graphkiln.compiler.fusion.groups import View, Views
from graphkiln.compiler.fusion.indexing import Index, flatten
from graphkiln.compiler.passes.rewrite import behind, copied, rewrite_knowing
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import ANCHORS, POINTWISE, Op

_SHORTEST_RUN = 8  # Elements. Shorter runs would have masked stores, and share their cache lines.


def address(views: Views, node: Node, index: Index) -> Dim:
    """The offset of an element in the buffer that holds a node."""
    if (view := views.get(node)) is None:
        return flatten(index, node.shape)
    cut = _cut(node, view.run)
    assert cut is not None
    return view.start + flatten(index[:cut], node.shape[:cut]) * view.pitch + flatten(index[cut:], node.shape[cut:])


def base_of(views: Views, node: Node) -> Node:
    return views[node].base if node in views else node


def unreshaped(node: Node) -> Node:
    """The node whose buffer already holds `node`'s elements in order."""
    return behind(node, lambda x: x.op is Op.RESHAPE)


def _cut(node: Node, run: Dim) -> int | None:
    """The first of the axes that make up a run."""
    return next((axis for axis in range(len(node.shape) + 1) if dims.product(node.shape[axis:]) == run), None)


@dataclass(frozen=True)
class Joined:
    graph: Graph
    bundles: set[Node]
    views: dict[Node, View]
    concats: set[Node]  # Those that have no kernel.


def join_in_place(graph: Graph, bundles: set[Node]) -> Joined:
    """Also returns the bundles, as they are in the new graph."""
    concats = [node for node in graph.nodes if node.op is Op.CONCAT and node not in bundles]
    if not concats or not any(node.op in ANCHORS for node in graph.nodes):
        return Joined(graph, bundles, {}, set())
    chooser = _Chooser(graph, bundles)
    # The last of a dense block's concats holds all the others. Those wait until every part has its place.
    waiting = []
    for concat in reversed(concats):
        if any(unreshaped(part) in chooser.views for part in concat.args):
            waiting.append(concat)
        else:
            chooser.consider(concat)
    for concat in reversed(waiting):
        chooser.consider(concat)
    if not any(chooser.copies.values()):
        return Joined(graph, bundles, chooser.views, set(chooser.copies))
    new: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if copies := chooser.copies.get(original):
            parts = (copied(x, node.origin) if number in copies else x for number, x in enumerate(node.args))
            node = node.with_args(tuple(parts))
        return new.setdefault(original, node)

    graph = rewrite_knowing(graph, rule)
    views = {new[node]: view for node, view in chooser.views.items()}
    views |= {new[node].args[n]: view for node, copies in chooser.copies.items() for n, view in copies.items()}
    views = {node: replace(view, base=new[view.base]) for node, view in views.items()}
    return Joined(graph, {new[node] for node in bundles}, views, {new[node] for node in chooser.copies})


class _Chooser:
    def __init__(self, graph: Graph, bundles: Collection[Node]) -> None:
        self.graph, self.bundles, self.results = graph, bundles, set(map(unreshaped, graph.results))
        self.epilogues = Epilogues(graph, self.results)
        for node in graph.nodes:
            if node.op in ANCHORS and node not in self.epilogues.owner:
                self.epilogues.claim(node)
        self.views: dict[Node, View] = {}
        self.copies: dict[Node, dict[int, View]] = {}  # For each concat without a kernel: the parts to copy, by number.

    def consider(self, concat: Node) -> None:
        if not all(self._runs_with(part, concat) for part in concat.args):
            return
        parts = list(map(unreshaped, concat.args))
        if self._lies_in_another(concat, parts):
            self.copies[concat] = {}
            return
        whole = self.views.get(concat, View(concat, 0, _run(concat, concat), _run(concat, concat)))
        if whole.run != _run(concat, concat):
            return
        in_place: dict[Node, View] = {}
        copies: dict[int, View] = {}
        for number, (part, view) in enumerate(zip(parts, _places(concat, whole), strict=True)):
            if view.run != concat.args[number].size and not _is_long(view.run):
                return
            if part not in in_place and self._is_stored(part) and self._may_move(part, view):
                in_place[part] = view
            else:
                copies[number] = view
        # Copies would be a loss for a concat that its readers can compute on the spot.
        if not copies or (len(copies) <= len(in_place) and self._needs_memory(concat)):
            self.views |= in_place
            self.copies[concat] = copies

    def _runs_with(self, part: Node, concat: Node) -> bool:
        """Whether a part is computed just when its concat is, and the lengths of all the parts are known by then."""
        graph, axis = self.graph, concat.attrs["axis"]
        if part.size == 0 or (*part.shape[:axis], concat.shape[axis], *part.shape[axis + 1 :]) != concat.shape:
            return False
        root = unreshaped(part)
        if not graph.awaited_by(*concat.args) <= graph.awaited_by(root):
            return False
        return all(graph.run_together(node, concat) for node in (part, root))

    def _lies_in_another(self, concat: Node, parts: list[Node]) -> bool:
        """If its parts are already side by side in some buffer, it becomes a view of that."""
        if (first := self.views.get(parts[0])) is None:
            return False
        whole = replace(first, run=_run(concat, concat))
        side_by_side = [self.views.get(part) for part in parts] == list(_places(concat, whole))
        if not side_by_side or not self._may_move(concat, whole):
            return False
        self.views[concat] = whole
        return True

    def _is_stored(self, part: Node) -> bool:
        """Whether it would have a kernel of its own anyway."""
        if group := self.epilogues.owner.get(part):
            return group.root is part
        if part.op is Op.CONCAT:
            return part not in self.bundles and any(unreshaped(x) in self.epilogues.owner for x in part.args)
        return part.op is Op.REDUCE or (part.op in POINTWISE and len(self._readers(part)) > 1)

    def _may_move(self, node: Node, view: View) -> bool:
        if node in self.views or node in self.copies or node in self.results or _cut(node, view.run) is None:
            return False
        if any(user.op is Op.CONV and user.args[1] is node for user in self.graph.users[node]):
            return False  # Weights are dense.
        if (group := self.epilogues.owner.get(node)) is None:
            return True
        offsets = (address(views, node, group.placed[node]) for views in ({node: view}, {}))
        divisions, before = (dims.count_calls(offset, over=Axis) for offset in offsets)
        return divisions <= before

    def _needs_memory(self, concat: Node) -> bool:
        is_multiplied = any(reader.op is Op.MATMUL for reader in self._readers(concat))
        return is_multiplied or concat in self.results or concat in self.views

    def _readers(self, node: Node) -> list[Node]:
        """Through any reshapes."""
        users = self.graph.users[node]
        return [reader for user in users for reader in (self._readers(user) if user.op is Op.RESHAPE else [user])]


def _run(part: Node, concat: Node) -> Dim:
    return dims.product(part.shape[concat.attrs["axis"] :])


def _is_long(run: Dim) -> bool:
    return not dims.at_most(run + 1, _SHORTEST_RUN)


def _places(concat: Node, whole: View) -> Iterator[View]:
    runs = [_run(part, concat) for part in concat.args]
    for start, run in zip(accumulate(runs, initial=whole.start), runs, strict=False):
        yield replace(whole, start=start, run=run)
