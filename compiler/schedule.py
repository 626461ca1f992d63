"""Has the back ends schedule and lower each distinct kernel and pack its weights, and lays out the plan's steps."""

from collections import defaultdict
from dataclasses import dataclass

from graphkiln.compiler.buffers import Buffers
from graphkiln.compiler.count import count
from graphkiln.compiler.describe import describe
from graphkiln.compiler.groups import Fused
from graphkiln.compiler.lower import Call
from graphkiln.compiler.place import Placed
from graphkiln.ir import dims
from graphkiln.ir.backend import Backend, Lowered, Schedule, Source
from graphkiln.ir.dims import Dim, Variable
from graphkiln.ir.dtypes import Array
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.kernel import Kernel, anchor_operands, key, symbols
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Launch, Plan, Transfer
from graphkiln.ir.target import GpuTarget
from graphkiln.ir.tuning import Knobs, Tuning


@dataclass(frozen=True)
class Scheduled:
    """A plan whose kernels are not built yet."""

    plan: Plan
    data: dict[int, Array]
    sources: dict[Backend, list[Source]]
    fused: Fused
    steps: dict[int, Placed]  # What each launch computes.


def schedule(original: Graph, fused: Fused, calls: list[Placed], home: Backend, tuning: Tuning) -> Scheduled:
    steps: list[Launch | Transfer] = []
    buffers = Buffers(fused, isinstance(home.target, GpuTarget), steps)
    last_reader = {arg: placed for placed in calls for arg in placed.call.args}
    kernels: dict[tuple[Backend, Kernel], tuple[Schedule, list[Lowered]]] = {}
    computed: dict[int, Placed] = {}
    for placed in calls:
        call, backend, on_gpu, root = placed.call, placed.backend, placed.on_gpu, placed.call.group.root
        if (backend, call.kernel) not in kernels:
            chosen = backend.schedule(call.kernel, Knobs(tuning.kernels.get(key(call.kernel))))
            kernels[backend, call.kernel] = chosen, backend.lower(call.kernel, chosen)
        chosen, launches = kernels[backend, call.kernel]
        args = [
            buffers.weight(arg, backend.pack(call.kernel, chosen, arg.attrs["value"]), on_gpu)
            if param.packable
            else buffers.to_read(arg, on_gpu)
            for arg, param in zip(call.args, call.kernel.params, strict=True)
        ]
        spent = root.args[:1] if root.op is Op.SCATTER else [a for a in _overwritable(call) if last_reader[a] is placed]
        out = buffers.to_write(root, on_gpu, [buffers.to_read(arg, on_gpu) for arg in spent])
        for lowered in launches:
            computed[len(steps)] = placed
            steps.append(launch_of(placed, lowered, (*args, out)))
        buffers.deliver(root)

    sources: dict[Backend, dict[Source, None]] = defaultdict(dict)
    for (backend, _), (_, launches) in kernels.items():
        sources[backend] |= dict.fromkeys(lowered.source for lowered in launches)
    plan = Plan(original.name, *count(original), fused.graph.guards, tuple(buffers.all), tuple(steps), slots=())
    return Scheduled(plan, buffers.data, {backend: list(found) for backend, found in sources.items()}, fused, computed)


def launch_of(placed: Placed, lowered: Lowered, buffers: tuple[int, ...]) -> Launch:
    call = placed.call
    lengths: dict[Variable, Dim] = dict(zip(symbols(call.kernel), call.lengths, strict=True))
    tasks, work, scratch = (dims.substitute(d, lengths) for d in (lowered.tasks, lowered.work, lowered.scratch_bytes))
    tasks *= dims.minimum(dims.product(axis.extent for axis in call.group.axes), 1)
    about = describe(call, lengths)
    return Launch(lowered.source.name, placed.on_gpu, buffers, call.lengths, tasks, work, scratch, call.checks, about)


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
