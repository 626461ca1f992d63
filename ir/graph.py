"""Graphs of immutable SSA nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly, Shape
from graphkiln.ir.dims.carried import CarriedLength
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dims.wording import brief_type
from graphkiln.ir.dtypes import DType
from graphkiln.ir.infer import infer
from graphkiln.ir.ops import Op
from graphkiln.ir.signature import Default, TensorSpec, suggest
from graphkiln.ir.skipping import Skipped
from graphkiln.ir.streaming import NO_STREAM, Streaming
from graphkiln.ir.text.syntax import format_type

T = TypeVar("T")
_NO_LOOPS: frozenset[int] = frozenset()

# What messages call the ops whose names mean nothing outside the IR.
_WORDS = {Op.IOTA: "a range", Op.PERMUTE: "transpose", Op.WHEN: "a branch", Op.EITHER: "a choice of branches"}


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """One value. Build it with `make`, which works out its type."""

    op: Op
    args: tuple[Node, ...]
    attrs: Mapping[str, Any]
    dtype: DType
    shape: Shape
    guards: tuple[Guard, ...]
    origin: str  # The node of the source model that this is, or is a part of.

    def with_args(self, args: tuple[Node, ...]) -> Node:
        """The same op on other operands of the same types."""
        return Node(self.op, args, self.attrs, self.dtype, self.shape, self.guards, self.origin)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def symbolic(self) -> list[Poly]:
        """The dims in its shape and attributes that are not fixed."""
        attrs = (part for value in self.attrs.values() for part in (value if isinstance(value, tuple) else (value,)))
        return [dim for dim in (*self.shape, *attrs) if isinstance(dim, Poly)]

    @property
    def spec(self) -> TensorSpec:
        """Of an input or a state."""
        return TensorSpec(self.attrs["name"], self.dtype, self.shape)

    @property
    def label(self) -> str:
        """What messages call this node."""
        return self.origin or self.op.value

    def __repr__(self) -> str:
        return f"<{self.op.value}: {format_type(self.dtype, self.shape)}>"


def make(op: Op, *args: Node, origin: str = "", **attrs: Any) -> Node:
    try:
        result = infer(op, args, attrs)
    except GraphkilnError as error:
        operands = " and ".join(brief_type(arg.dtype, arg.shape) for arg in args)
        raise GraphkilnError(f"{_WORDS.get(op, op.value)}{' of ' if args else ''}{operands} {error}") from None
    guards = tuple(replace(guard, origin=origin or op.value) for guard in result.guards)
    return Node(op, args, attrs, result.dtype, result.shape, guards, origin)


def post_order(roots: Iterable[T], operands: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable in a DAG, once each and after its operands. Iterative, so depth is no limit."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(operands(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def loop_number(node: Node) -> int:
    """Of a carried value, or of the node that closes its loop. An inner loop's is greater than an outer one's."""
    return int((node.args[0] if node.op is Op.LOOP else node).attrs.get("loop", -1))


def carried_lengths(loop: Node) -> list[CarriedLength]:
    """A symbol is listed more than once only if the axes that have it disagree, which the verifier refuses."""
    finals = dict(zip(loop.attrs.get("lengths", ()), loop.attrs.get("finals", ()), strict=True))
    found = (
        CarriedLength(str(length), initial, following, str(finals[length]))
        for now, then in zip(loop.args[::2], loop.args[1::2], strict=True)
        for length, initial, following in zip(now.shape, now.args[0].shape, then.shape, strict=True)
        if length in finals
    )
    return list(dict.fromkeys(found))


class Nesting:
    """The loops in whose iterations nodes and symbols vary. A node varies with its operands and with its lengths."""

    def __init__(self) -> None:
        self.nodes: dict[Node, frozenset[int]] = {}
        self.symbols: dict[str, frozenset[int]] = {}  # Only those that vary.
        self._bodies: dict[int, frozenset[int]] = {}  # For each loop, all that anything in it varies in.

    def add(self, node: Node) -> None:
        """Its operands and its symbols come first."""
        operands = node.args[:1] if node.op is Op.FINAL else node.args
        loops = _NO_LOOPS.union(*(self.nodes.get(arg, ()) for arg in operands))
        if self.symbols:
            loops |= self.of_dims(node.symbolic)
        if node.op is Op.CARRIED:
            loops |= {loop_number(node)}
        elif node.op is Op.LOOP:
            loops = loops.union(self._bodies.get(loop_number(node), ())) - {loop_number(node)}
            for final in node.attrs.get("finals", ()):
                self.define(str(final), loops)
        if loops:
            self._bodies[max(loops)] = loops.union(self._bodies.get(max(loops), ()))
        self.nodes[node] = loops or _NO_LOOPS

    def define(self, symbol: str, loops: frozenset[int]) -> None:
        if loops:
            self.symbols[symbol] = loops

    def of_dims(self, lengths: Iterable[Dim]) -> frozenset[int]:
        return _NO_LOOPS.union(*(self.symbols.get(v.name, ()) for dim in lengths for v in dims.variables(dim)))


def _nesting(nodes: Sequence[Node], lengths: Mapping[str, Node]) -> Nesting:
    nesting, loops = Nesting(), [node for node in nodes if node.op in (Op.CARRIED, Op.LOOP)]
    if not loops:
        nesting.nodes = dict.fromkeys(nodes, _NO_LOOPS)
        return nesting
    for node in loops:
        for length in node.attrs.get("lengths", ()) if node.op is Op.LOOP else ():
            nesting.define(str(length), frozenset({loop_number(node)}))
    measured = defaultdict(list)
    for name, node in lengths.items():
        measured[node].append(name)
    for node in nodes:
        nesting.add(node)
        for name in measured.get(node, ()):
            nesting.define(name, nesting.nodes[node])
    return nesting


def conditions_of(node: Node, known: Mapping[Node, frozenset[Dim]]) -> frozenset[Dim]:
    """What must all be 1 for a node to be computed. `known` has that for the operands of which it is not empty."""
    inherited = [known.get(arg, frozenset()) for arg in node.args]
    if node.op is Op.EITHER:
        return inherited[0] - {node.attrs["condition"]} | inherited[1] - {1 - node.attrs["condition"]}
    return frozenset([node.attrs["condition"]] if node.op is Op.WHEN else ()).union(*inherited)


def _gather_bodies(nodes: list[Node], lengths: Mapping[str, Node]) -> list[Node]:
    """Moves each loop's body up to the node that closes it, with the carried values first."""
    if not any(node.op in (Op.CARRIED, Op.LOOP) for node in nodes):
        return nodes
    bodies: dict[int | None, list[Node]] = defaultdict(list)
    for node, loops in _nesting(nodes, lengths).nodes.items():
        body = bodies.pop(loop_number(node), []) if node.op is Op.LOOP else []
        body.sort(key=lambda part: part.op is not Op.CARRIED or loop_number(part) != loop_number(node))
        bodies[max(loops, default=None)] += [*body, node]
    if len(bodies) > 1:
        raise GraphkilnError("a value from inside a loop is read outside it, other than through `final`")
    return bodies[None]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model: named inputs and outputs, and state that lasts between runs. Make one with `Builder`."""

    name: str
    inputs: tuple[Node, ...]
    outputs: Mapping[str, Node]
    updates: Mapping[Node, Node] = field(default_factory=dict)  # Each state's value in the next run.
    names: Mapping[str, Node] = field(default_factory=dict)  # The source model's names for values.
    assumed: tuple[Guard, ...] = ()  # Guards beyond the nodes' own: those of nodes that a pass removed.
    source_ops: Mapping[str, str] = field(default_factory=dict)  # The source model's op for each origin.
    lengths: Mapping[str, Node] = field(default_factory=dict)  # Symbols that are computed from data, in order.
    streaming: Streaming = NO_STREAM  # The option `stream` makes it, so no file holds it.
    skipped: tuple[Skipped, ...] = ()  # What the passes have found that nothing reads.
    padding_is_read: str = ""  # Why they have packed no batch, if they have not.

    @property
    def results(self) -> tuple[Node, ...]:
        return (*self.outputs.values(), *self.updates.values(), *self.lengths.values())

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The inputs and all that the results depend on, in an order in which they can run.

        Operands come first, a length comes before any node that uses it, and a loop's body is all in one piece.
        """
        roots = (*self.inputs, *self.updates, *self.lengths.values(), *self.results)
        return tuple(_gather_bodies(post_order(roots, lambda node: node.args), self.lengths))

    @cached_property
    def nesting(self) -> Nesting:
        return _nesting(self.nodes, self.lengths)

    @cached_property
    def computed_symbols(self) -> frozenset[str]:
        """Those whose values a run finds on its way: the measured lengths, and those that loops carry."""
        carried = (length for node in self.nodes if node.op is Op.LOOP for length in carried_lengths(node))
        return frozenset(self.lengths).union(*((length.symbol, length.final) for length in carried))

    def awaited_by(self, *nodes: Node) -> frozenset[str]:
        """The computed symbols in their shapes."""
        return self.computed_symbols & {v.name for node in nodes for dim in node.shape for v in dims.variables(dim)}

    @property
    def loops(self) -> Mapping[Node, frozenset[int]]:
        """The loops in whose iterations each node varies."""
        return self.nesting.nodes

    @cached_property
    def conditions(self) -> Mapping[Node, frozenset[Dim]]:
        """For the nodes in branches only: what must all be 1 for each to be computed."""
        found: dict[Node, frozenset[Dim]] = {}
        for node in self.nodes:
            if (found or node.op is Op.WHEN) and (own := conditions_of(node, found)):
                found[node] = own
        return found

    @cached_property
    def needed_under(self) -> Mapping[Node, frozenset[Dim]]:
        """`conditions`, and also for a node outside a branch that only nodes within it read."""
        found, results = dict(self.conditions), set(self.results)
        for node in reversed(self.nodes if found else ()):
            if node not in found and node not in results and (users := self.users[node]):
                shared = frozenset.intersection(*(found.get(user, frozenset()) for user in users))
                # A node that runs before a loop cannot wait for a condition that is decided inside it.
                found[node] = frozenset(c for c in shared if self.nesting.of_dims([c]) <= self.loops[node])
        return {node: conditions for node, conditions in found.items() if conditions}

    def run_together(self, a: Node, b: Node) -> bool:
        """Whether two nodes are in the same loops and branches."""
        return self.loops[a] == self.loops[b] and self.needed_under.get(a) == self.needed_under.get(b)

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """The distinct nodes that read each node."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for arg in dict.fromkeys(node.args):
                users[arg].append(node)
        return users

    @cached_property
    def read_once(self) -> frozenset[Node]:
        """The nodes that have one reader and are no result, so that a pass may merge them into that reader."""
        return frozenset(node for node, users in self.users.items() if len(users) == 1).difference(self.results)

    @cached_property
    def guards(self) -> tuple[Guard, ...]:
        own = (guard.under(self.conditions.get(node, ())) for node in self.nodes for guard in node.guards)
        return tuple(dict.fromkeys((*self.assumed, *own)))

    @property
    def states(self) -> list[Node]:
        return [node for node in self.nodes if node.op is Op.STATE]

    def overwrites(self, state: Node) -> bool:
        """Whether a state is read only by a scatter into it, which is its update."""
        update = self.updates.get(state, state)
        private = self.users[state] == [update] and state not in (*self.results, *update.args[1:])
        return update.op is Op.SCATTER and private

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(node.spec for node in self.inputs)

    @property
    def defaults(self) -> tuple[Default, ...]:
        return tuple(Default(n.attrs["name"], n.attrs["default"]) for n in self.inputs if "default" in n.attrs)

    def with_outputs(self, names: Sequence[str]) -> Graph:
        """The graph that returns the named values instead."""
        known = {**{node.attrs["name"]: node for node in self.inputs}, **self.names, **self.outputs}
        for name in names:
            if name not in known:
                raise GraphkilnError(f"the model has no value named {name!r}{suggest(name, known)}")
        return replace(self, outputs={name: known[name] for name in names})

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes>"
