"""Instruments a plan: after a value is computed, it is kept and summarised where it lives.

This works on the plan, not on the graph, so that the kernels that it watches can be exactly those of an ordinary run.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache

from graphkiln.compiler.planning.memory import plan_memory
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Shape, Symbol, Variable
from graphkiln.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, kind
from graphkiln.ir.expr import Apply, Expr, Load, Reduce, const
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import Kernel, MapReduce, Param, symbols
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import SUMMARY, Buffer, Description, Launch, Place, Repeat, Step, Watched
from graphkiln.ir.plan.backend import Backend, Emitted
from graphkiln.ir.plan.tuning import Knobs

_LENGTH = Symbol("n0")
_SYMBOLS = _LENGTH, Symbol("start"), Symbol("run"), Symbol("pitch")  # The last three are a view's.


def watch(
    scheduled: Scheduled, roots: Collection[Node], added: Collection[str] = ()
) -> tuple[Scheduled, dict[Node, Watched]]:
    """`roots` are results of kernels, or concats that those write.

    The outputs in `added` are only there to be watched, and are not returned.
    """
    plan = scheduled.plan
    hidden = {number for number, buffer in plan.placed(Place.OUTPUT).items() if buffer.name in added}
    buffers = [replace(b, place=Place.KEPT) if number in hidden else b for number, b in enumerate(plan.buffers)]
    sources = {backend: dict.fromkeys(found) for backend, found in scheduled.sources.items()}
    steps: list[Step] = []
    emitted = cache(lambda backend, kernel: backend.emit(kernel, backend.schedule(kernel, Knobs({"unroll": 2}))))

    def append(backend: Backend, kernel: Kernel, source: int, lengths: Shape, target: Buffer) -> int:
        buffers.append(target)
        for launch in emitted(backend, kernel):
            sources[backend][launch.source] = None
            steps.append(_launch(kernel, launch, (source, len(buffers) - 1), lengths, target.on_gpu))
        return len(buffers) - 1

    def keep(node: Node, backend: Backend, value: int, computed: range) -> Watched:
        taken = dims.product(scheduled.fused.graph.needed_under.get(node, ()))
        size = node.size * taken
        like = replace(buffers[value], shape=tuple(length * taken for length in node.shape), place=Place.KEPT)
        if view := scheduled.fused.views.get(node):
            value = append(backend, _copy_of_view(node.dtype), value, (size, view.start, view.run, view.pitch), like)
        elif value not in hidden:
            value = append(backend, _copy(node.dtype), value, (size,), like)
        figures = replace(like, dtype=FLOAT64, shape=(len(SUMMARY),), place=Place.SUMMARY)
        return Watched(value, append(backend, _summary(node.dtype), value, (size,), figures), computed)

    joined: dict[int, list[Node]] = defaultdict(list)
    for concat, (number, _) in scheduled.joins.items():
        joined[number] += [concat] if concat in roots else []
    watched: dict[Node, Watched] = {}
    first: dict[Node, int] = {}
    moved: list[int] = []  # Where each of the plan's own steps is now.
    for number, step in enumerate(plan.steps):
        moved.append(len(steps))
        steps.append(replace(step, first=moved[step.first]) if isinstance(step, Repeat) else step)
        if (placed := scheduled.steps.get(number)) and (root := placed.call.group.root) in roots:
            first.setdefault(root, len(steps) - 1)
            if scheduled.steps.get(number + 1) is placed:  # A kernel may have several launches.
                continue
            watched[root] = keep(root, placed.backend, step.buffers[-1], range(first[root], len(steps)))
        for concat in joined[number]:
            (backend,) = sources  # Only a back end that runs every kernel writes views.
            watched[concat] = keep(concat, backend, scheduled.joins[concat][1], range(0))
    lengths = tuple(replace(length, step=[*moved, len(steps)][length.step]) for length in plan.lengths)
    rooms = tuple(replace(room, step=moved[room.step]) for room in plan.rooms)
    plan = plan_memory(replace(plan, buffers=tuple(buffers), steps=tuple(steps), lengths=lengths, rooms=rooms))
    listed = {backend: list(found) for backend, found in sources.items()}
    return replace(scheduled, plan=plan, sources=listed, steps={}, joins={}), watched


def _launch(kernel: Kernel, emitted: Emitted, buffers: tuple[int, int], lengths: Shape, on_gpu: bool) -> Launch:
    """`lengths` are the values of `_SYMBOLS`."""
    values: dict[Variable, Dim] = dict(zip(_SYMBOLS, lengths, strict=False))
    formulas = emitted.tasks, emitted.work, emitted.scratch_bytes, emitted.reach
    tasks, work, scratch, reach = (dims.substitute(formula, values) for formula in formulas)
    about = Description("", "watch", (), lengths[:1], 0, 0)
    passed = tuple(values[symbol] for symbol in symbols(kernel))
    return Launch(emitted.source.name, on_gpu, buffers, passed, tasks, work, scratch, (), about, reach=reach)


def _copy(dtype: DType) -> Kernel:
    axis = Axis("i0", dims.of(_LENGTH))
    return MapReduce((Param(dtype),), (axis,), dims.of(axis), Load(dtype, 0, dims.of(axis), None, None), ())


def _copy_of_view(dtype: DType) -> Kernel:
    size, start, run, pitch = map(dims.of, _SYMBOLS)
    outer, inner = Axis("i0", size // dims.maximum(run, 1)), Axis("i1", run)
    element = Load(dtype, 0, start + dims.of(outer) * pitch + dims.of(inner), None, None)
    return MapReduce((Param(dtype),), (outer, inner), dims.of(outer) * run + dims.of(inner), element, ())


def _summary(dtype: DType) -> Kernel:
    """The figures of `SUMMARY`, in one pass."""
    row = (Axis("r0", dims.of(_LENGTH)),)

    def apply(op: Op, *args: Expr | float) -> Expr:
        like = next(arg.dtype for arg in reversed(args) if isinstance(arg, Expr))
        operands = tuple(arg if isinstance(arg, Expr) else const(arg, like) for arg in args)
        return Apply(BOOL if op in (Op.EQ, Op.NE, Op.LT) else like, op, operands)

    def cast(value: Expr, to: DType) -> Expr:
        return value if value.dtype == to else Apply(to, Op.CAST, (value,))

    def fold(combine: Op, terms: Expr) -> Expr:
        return cast(Reduce(terms.dtype, combine, terms, row), FLOAT64)

    x = cast(
        Load(dtype, 0, dims.of(row[0]), None, None), FLOAT32 if kind(dtype) == "s" or dtype == FLOAT32 else FLOAT64
    )
    finite = apply(Op.LT, apply(Op.ABS, x), math.inf)
    term = cast(apply(Op.WHERE, finite, x, 0), FLOAT64)
    figures = {
        "n_finite": fold(Op.ADD, cast(finite, INT64)),
        "n_nan": fold(Op.ADD, cast(apply(Op.NE, x, x), INT64)),
        "n_zero": fold(Op.ADD, cast(apply(Op.EQ, x, 0), INT64)),
        "min": fold(Op.MIN, apply(Op.WHERE, finite, x, math.inf)),
        "max": fold(Op.MAX, apply(Op.WHERE, finite, x, -math.inf)),
        "sum": fold(Op.ADD, term),
        "squares": fold(Op.ADD, apply(Op.MUL, term, term)),
    }
    value, *also = (figures[name] for name in SUMMARY)
    return MapReduce((Param(dtype),), (), 0, value, row, tuple(also), tuple(range(1, len(SUMMARY))))
