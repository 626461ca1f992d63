"""Has the back end schedule and lower each distinct kernel and pack its weights, and lays out the plan's steps."""

from dataclasses import dataclass

from graphkiln.compiler.count import count
from graphkiln.compiler.groups import Fused
from graphkiln.compiler.lower import Call
from graphkiln.ir import dims
from graphkiln.ir.backend import Backend, Lowered, Schedule, Source
from graphkiln.ir.dims import Dim, Variable
from graphkiln.ir.dtypes import Array
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.kernel import Kernel, anchor_operands, symbols
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Buffer, Launch, Place, Plan


@dataclass(frozen=True)
class Scheduled:
    """A plan whose kernels are not built yet."""

    plan: Plan
    data: dict[int, Array]
    sources: dict[str, Source]


def schedule(original: Graph, fused: Fused, calls: list[Call], backend: Backend) -> Scheduled:
    buffers = _Buffers(fused)
    last_read = {arg: step for step, call in enumerate(calls) for arg in call.args}
    kernels: dict[Kernel, tuple[Schedule, Lowered]] = {}
    steps = []
    for step, call in enumerate(calls):
        if call.kernel not in kernels:
            chosen = backend.schedule(call.kernel)
            kernels[call.kernel] = chosen, backend.lower(call.kernel, chosen)
        chosen, lowered = kernels[call.kernel]
        args = [
            buffers.packed(arg, backend.pack(call.kernel, chosen, arg.attrs["value"]))
            if param.packable
            else buffers.of(arg)
            for arg, param in zip(call.args, call.kernel.params, strict=True)
        ]
        spent = [arg for arg in _overwritable(call) if last_read[arg] == step]
        steps.append(_launch(call, lowered, (*args, buffers.for_result(call.group.root, spent))))
    plan = Plan(original.name, *count(original), fused.graph.guards, tuple(buffers.all), tuple(steps), slots=())
    return Scheduled(plan, buffers.data, {lowered.source.name: lowered.source for _, lowered in kernels.values()})


def _launch(call: Call, lowered: Lowered, buffers: tuple[int, ...]) -> Launch:
    lengths: dict[Variable, Dim] = dict(zip(symbols(call.kernel), call.lengths, strict=True))
    tasks, work, scratch = (
        dims.substitute(dim, lengths) for dim in (lowered.tasks, lowered.work, lowered.scratch_bytes)
    )
    tasks *= dims.minimum(call.group.root.size, 1)
    origins = tuple(dict.fromkeys(node.origin for node in call.group.nodes if node.origin))
    return Launch(lowered.source.name, buffers, call.lengths, tasks, work, scratch, call.checks, origins)


def _overwritable(call: Call) -> list[Node]:
    """The arguments that the result could replace, because every read of them is at the index of the write."""
    kernel, root = call.kernel, call.group.root
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Load)]
    elsewhere = {load.param for load in loads if load.offset != kernel.offset or load.indirect}
    elsewhere |= {expr.param for expr in walk(*anchor_operands(kernel)) if isinstance(expr, Load)}
    return [
        arg
        for number, arg in enumerate(call.args)
        if number not in elsewhere and arg.size == root.size and arg.dtype == root.dtype
    ]


class _Buffers:
    """The plan's buffers, and which of them holds each node."""

    def __init__(self, fused: Fused) -> None:
        graph = fused.graph
        self.all: list[Buffer] = []
        self.data: dict[int, Array] = {}
        self._holding: dict[Node, int] = {}
        self._names = {node: name for name, node in graph.names.items()}
        for node in graph.inputs:
            self._holding[node] = self._add(node.attrs["name"], node, Place.INPUT)
        for state in graph.updates:
            self.of(state)
        targets = [(name, Place.OUTPUT) for name in graph.outputs]
        targets += [(state.attrs["name"], Place.NEXT_STATE) for state in graph.updates]
        for (name, place), result, stored in zip(targets, graph.results, fused.results, strict=True):
            self._holding[stored] = self._add(name, result, place)

    def of(self, node: Node) -> int:
        if node not in self._holding:
            place = Place.STATE if node.op is Op.STATE else Place.WEIGHT
            self._holding[node] = self._add(node.attrs.get("name", self._name(node)), node, place)
            self.data[self._holding[node]] = node.attrs["value"]
        return self._holding[node]

    def packed(self, node: Node, array: Array) -> int:
        self.data[len(self.all)] = array
        return self._add(self._name(node), array, Place.WEIGHT)

    def for_result(self, root: Node, spent: list[Node]) -> int:
        """A result's own buffer, or else one in the arena: that of a spent argument if there is one."""
        if root not in self._holding:
            reusable = (number for number in map(self.of, spent) if self.all[number].place is Place.ARENA)
            reused = next(reusable, None)
            self._holding[root] = self._add(self._name(root), root, Place.ARENA) if reused is None else reused
        return self._holding[root]

    def _name(self, node: Node) -> str:
        return self._names.get(node, node.label)

    def _add(self, name: str, like: Node | Array, place: Place) -> int:
        self.all.append(Buffer(name, like.dtype, like.shape, place))
        return len(self.all) - 1
