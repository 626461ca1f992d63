"""Fusion's result: the nodes that each kernel computes, and where in the kernel's loops it computes them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from graphkiln.compiler.fusion.indexing import Index, Site, grouped_index, index_of, unbroadcast
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.plan.backend import Capabilities

MAX_NODES = 96  # In one kernel. Compile time grows faster than a kernel's size, and registers run out.


@dataclass(frozen=True)
class Pick:
    """A gather that chooses an operand's matrices: the element at `index` of its indices is a position on `axis`."""

    gather: Node
    index: Index
    axis: Axis
    stride: Dim = 1


@dataclass(frozen=True)
class Operand:
    """A tensor that a kernel reads straight from memory: the element at `axes` is at `offset` in `base`."""

    base: Node
    axes: tuple[Axis, ...]
    offset: Dim
    pick: Pick | None = None  # It adds to the offset.

    def at(self, index: Index, formula: Dim | None = None) -> Dim:
        """The offset, or another formula over `axes`."""
        formula = self.offset if formula is None else formula
        return dims.recombine(dims.substitute(formula, dict(zip(self.axes, index, strict=True))))


@dataclass(frozen=True)
class View:
    """Where a value lies in the buffer of `base`: from `start` on, in runs of `run` elements that are `pitch` apart."""

    base: Node
    start: Dim
    run: Dim
    pitch: Dim


Views = Mapping[Node, View]


@dataclass(eq=False)
class Group:
    """The nodes of one kernel. Only `root` is written to memory."""

    root: Node
    axes: tuple[Axis, ...]  # The loops. An attention's scores have another last axis: see `key`.
    row: tuple[Axis, ...] = ()  # What its reductions run over: some of `axes`, or loops of their own.
    matmul: Node | None = None
    conv: Node | None = None
    # The loops of a matmul's prologue, or of a conv over its input. A conv's end with group and channel, like `axes`.
    sources: tuple[Axis, ...] = ()
    attention: Node | None = None
    key: Axis | None = None
    parts: tuple[Node, ...] = ()  # If `root` is a bundle, the results in it. The loops are over the first.
    placed: dict[Node, Index] = field(default_factory=dict)  # The anchors and what follows them, each at its one index.
    members: set[Node] = field(default_factory=set)
    size: int = 0  # Members, counting one that is needed at several sites that many times.

    @property
    def site(self) -> Site:
        return Site(self.placed.get(self.root, index_of(self.axes)))

    def part_site(self, part: Node) -> Site:
        return Site(unbroadcast(index_of(self.axes), self.parts[0].shape, part.shape))

    @property
    def source_site(self) -> Site:
        return Site(grouped_index(self.sources))

    @property
    def nodes(self) -> list[Node]:
        """The members, operands first."""
        return post_order([self.root], lambda node: [arg for arg in node.args if arg in self.members])

    def add(self, node: Node) -> None:
        self.members.add(node)
        self.size += 1


@dataclass(frozen=True)
class Fused:
    graph: Graph
    groups: list[Group]  # In the order in which they run.
    operands: dict[tuple[Node, int], Operand]  # By reader and argument position.
    results: list[Node]  # For each of `graph.results`, the root of a group of its own, or one of `concats`.
    reasons: dict[Node, str]  # Why each root is written to memory instead of being fused into its readers.
    weighed: dict[Node, bool]  # The nodes that could be either stored or fused, and whether they are stored.
    capabilities: Capabilities  # Of the back end that the groups were made for.
    views: Views  # The roots and concats that lie in the buffer of a concat.
    concats: Collection[Node]  # Those that are in memory once their parts are, and so are in no group.
