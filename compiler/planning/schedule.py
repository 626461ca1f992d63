"""Lays out the plan's steps, and has the back ends pack their weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graphkiln.compiler.fusion.groups import Fused
from graphkiln.compiler.fusion.loops import in_step_order
from graphkiln.compiler.fusion.lower import KernelCall
from graphkiln.compiler.fusion.views import base_of
from graphkiln.compiler.planning.buffers import Buffers, Keep
from graphkiln.compiler.planning.count import count
from graphkiln.compiler.planning.describe import describe, in_source_terms
from graphkiln.compiler.planning.place import Placed
from graphkiln.compiler.planning.sharing import Implementation, implement
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol, Variable
from graphkiln.ir.dtypes import Array
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.graph import Graph, Node, carried_lengths, loop_number
from graphkiln.ir.kernel import Chain, Kernel, anchor_operands, key, symbols
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Launch, Length, Place, Plan, Repeat, State, Step
from graphkiln.ir.plan.backend import Backend, Emitted
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.tuning import Tuning, size_class


@dataclass(frozen=True)
class Scheduled:
    """A plan whose kernels are not built yet."""

    plan: Plan
    data: dict[int, Array]
    sources: dict[Backend, list[Source]]
    fused: Fused
    steps: dict[int, Placed]  # What each launch computes.
    joins: dict[Node, tuple[int, int]]  # Each concat without a kernel: the step that completes it, and its buffer.


def schedule(
    original: Graph,
    states: Sequence[State],
    fused: Fused,
    calls: list[Placed],
    home: Backend,
    tuning: Tuning,
    keep: Keep | None,
) -> Scheduled:
    scheduler = _Scheduler(fused, calls, home.capabilities.has_device_memory, tuning, keep)
    for node in scheduler.order:
        scheduler.add(node)
    sources: dict[Backend, dict[Source, None]] = defaultdict(dict)
    for placed in scheduler.computed.values():
        for code, _ in scheduler.implementations(placed):
            sources[placed.backend] |= dict.fromkeys(emitted.source for emitted in code.launches)
    buffers, steps, lengths = scheduler.buffers, tuple(scheduler.steps), tuple(scheduler.lengths)
    used = {buffer.name for buffer in buffers.all if buffer.place is Place.STATE}
    held = tuple(state for state in states if state.bound or state.name in used)
    plan = Plan(original.name, *count(original), fused.graph.guards, tuple(buffers.all), steps, (), lengths, held)
    plan = replace(plan, streaming=original.streaming, defaults=original.defaults, rooms=tuple(buffers.rooms))
    plan = replace(plan, skipped=fused.graph.skipped, padding_is_read=fused.graph.padding_is_read)
    listed = {backend: list(found) for backend, found in sources.items()}
    return Scheduled(plan, buffers.data, listed, fused, scheduler.computed, scheduler.joins)


class _Scheduler:
    def __init__(self, fused: Fused, calls: list[Placed], home_is_gpu: bool, tuning: Tuning, keep: Keep | None) -> None:
        graph = fused.graph
        self.home_is_gpu, self.conditions = home_is_gpu, graph.needed_under
        self.calls = {placed.call.group.root: placed for placed in calls}
        self.views, self.concats = fused.views, fused.concats
        stored = {*self.calls, *self.concats}
        self.order = [node for node in in_step_order(graph) if node in stored or node.op is Op.LOOP]
        self.joins: dict[Node, tuple[int, int]] = {}
        self.steps: list[Step] = []
        self.lengths: list[Length] = []
        self.buffers = Buffers(fused, home_is_gpu, self.steps, keep)
        kernels: dict[Backend, dict[Kernel, None]] = defaultdict(dict)
        for placed in calls:
            kernels[placed.backend][placed.call.kernel] = None
        general, self.source_ops = tuning.outside_size_classes(), graph.source_ops
        self.code = {backend: implement(list(own), backend, general) for backend, own in kernels.items()}
        classed = (k for own in kernels.values() for k in own) if general != tuning else ()
        self.classes = {k: found for k in classed if (found := size_class(tuning.kernels.get(key(k), {})))}
        self.classed = {b: implement([k for k in own if k in self.classes], b, tuning) for b, own in kernels.items()}
        self.computed: dict[int, Placed] = {}
        self.symbols = dict(zip(fused.results[::-1], [*graph.lengths][::-1], strict=False))
        self.last_reader = {
            base_of(self.views, arg): node
            for node in self.order
            if node in self.calls
            for arg in self.calls[node].call.args
        }
        self.loops = {loop_number(node): node for node in graph.nodes if node.op is Op.LOOP}
        self.open: dict[Node, int] = {}  # The loops around the present step, and their first steps.
        self.born_in: dict[Node, set[Node]] = {}

    def add(self, node: Node) -> None:
        if node.op is Op.LOOP:
            flags = [node.args[2 * node.attrs["flag"] + 1]] if "flag" in node.attrs else []
            cells = tuple(self.buffers.to_read(flag, self.calls[flag].on_gpu) for flag in flags)
            count = node.attrs["size"] * self._taken(node)
            self.steps.append(Repeat(self.open.pop(node), count, cells, tuple(carried_lengths(node))))
            return
        if node.op is Op.CARRIED and (loop := self.loops[loop_number(node)]) not in self.open:
            self._enter(loop)
        if node in self.concats:
            self.joins[node] = len(self.steps) - 1, self.buffers.to_read(node, self.home_is_gpu)
        else:
            self._launch(self.calls[node])
        self.buffers.deliver(node)
        self.born_in[node] = set(self.open)
        if node in self.symbols:
            buffer = self.buffers.to_read(node, self.home_is_gpu)
            self.lengths.append(Length(self.symbols[node], buffer, len(self.steps), node.label))

    def _enter(self, loop: Node) -> None:
        """Whatever the body reads from before it goes to the reader's device now, while it is sure to be current."""
        body = self.order[: self.order.index(loop)]
        for placed in (self.calls[node] for node in body if node in self.calls and node not in self.born_in):
            root = placed.call.group.root
            overwritten = root.args[:1] if root.op is Op.SCATTER else ()
            for arg in (*placed.call.args, *overwritten):
                if arg in self.born_in or arg.op in (Op.INPUT, Op.STATE):
                    self.buffers.to_read(arg, placed.on_gpu)
        self.open[loop] = len(self.steps)

    def implementations(self, placed: Placed) -> list[tuple[Implementation, Dim]]:
        """Each with 1 at the sizes at which it runs. A tuned one gives way to the default outside its size class."""
        kernel, size = placed.call.kernel, placed.call.group.root.size
        if kernel not in self.classes:
            return [(self.code[placed.backend][kernel], 1)]
        least, most = self.classes[kernel]
        inside = dims.maximum(dims.minimum(size - least + 1, most - size + 1, 1), 0)
        both = (self.classed[placed.backend][kernel], inside), (self.code[placed.backend][kernel], 1 - inside)
        return [(code, applies) for code, applies in both if applies != 0]

    def _launch(self, placed: Placed) -> None:
        on_gpu, root, buffers = placed.on_gpu, placed.call.group.root, self.buffers
        ways = [(code, applies, self._arguments(placed, code)) for code, applies in self.implementations(placed)]
        reusable = (arg for arg in _overwritable(placed.call) if self._dies_in(arg, root))
        spent = root.args[:1] if root.op is Op.SCATTER else reusable
        out = buffers.to_write(root, on_gpu, [buffers.to_read(arg, on_gpu) for arg in spent])
        runs = dims.product(dims.minimum(loop.attrs["size"], 1) for loop in self.open) * self._taken(root)
        for code, applies, args in ways:
            if (shared := shared_bytes(placed, code.launches, code.lengths)) != 0:
                args.append(buffers.workspace(root, shared, on_gpu))
            for emitted in code.launches:
                self.computed[len(self.steps)] = placed
                launch = launch_of(placed, emitted, (*args, out), code.lengths)
                about = in_source_terms(launch.about, self.source_ops)
                self.steps.append(replace(launch, tasks=launch.tasks * runs * applies, about=about))

    def _arguments(self, placed: Placed, code: Implementation) -> list[int]:
        call, on_gpu, buffers = placed.call, placed.on_gpu, self.buffers
        args = [
            buffers.weight(arg, placed.backend.pack(call.kernel, code.schedule, number, arg.attrs["value"]), on_gpu)
            if param.packable
            else buffers.to_read(arg, on_gpu)
            for number, (arg, param) in enumerate(zip(call.args, call.kernel.params, strict=True))
        ]
        return args + [buffers.weight(call.group.root, scalars, on_gpu) for scalars in code.scalars]

    def _taken(self, node: Node) -> Dim:
        return dims.product(self.conditions.get(node, ()))

    def _dies_in(self, node: Node, reader: Node) -> bool:
        """A value from before a loop is read again in the next iteration."""
        return self.last_reader[node] is reader and self.born_in.get(node) == set(self.open)


def launch_of(
    placed: Placed, emitted: Emitted, buffers: tuple[int, ...], passed: Mapping[Symbol, Dim] | None = None
) -> Launch:
    """If the code is that of a more general kernel, `passed` has its lengths, over the symbols of the call's own."""
    call = placed.call
    own, lengths = _lengths(call, None), _lengths(call, passed)
    formulas = emitted.tasks, emitted.work, emitted.scratch_bytes, emitted.finest_cut, emitted.reach
    tasks, work, scratch, cut, reach = (dims.substitute(formula, lengths) for formula in formulas)
    tasks *= dims.minimum(dims.product(axis.extent for axis in call.group.axes), 1)
    name, about = emitted.source.name, describe(call, emitted, own)
    integers = (*lengths.values(), *(dims.substitute(formula, lengths) for formula in emitted.arguments))
    return Launch(name, placed.on_gpu, buffers, integers, tasks, work, scratch, call.checks, about, cut, reach)


def shared_bytes(placed: Placed, launches: Sequence[Emitted], passed: Mapping[Symbol, Dim] | None = None) -> Dim:
    return dims.substitute(launches[0].shared_bytes, _lengths(placed.call, passed)) if launches else 0


def _lengths(call: KernelCall, passed: Mapping[Symbol, Dim] | None) -> dict[Variable, Dim]:
    own: dict[Variable, Dim] = dict(zip(symbols(call.kernel), call.lengths, strict=True))
    return own if passed is None else {symbol: dims.substitute(dim, own) for symbol, dim in passed.items()}


def _overwritable(call: KernelCall) -> list[Node]:
    """The arguments that the result could replace, because every read of them is at the index of the write."""
    kernel, root = call.kernel, call.group.root
    if call.group.parts or isinstance(kernel, Chain):
        return []
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Load)]
    elsewhere = {load.param for load in loads if load.offset != kernel.offset or load.indirect}
    elsewhere |= {expr.param for expr in walk(*anchor_operands(kernel)) if isinstance(expr, Load)}
    shared = {*call.views, *(view.base for view in call.views.values())}
    return [
        arg
        for number, arg in enumerate(call.args)
        if number not in elsewhere and arg not in shared and arg.size == root.size and arg.dtype == root.dtype
    ]
