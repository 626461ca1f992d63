"""Finds the first kernel that disagrees with the interpreter, and the first node that makes a NaN or an infinity."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.backends.cpu.blocks import largest_activation
from graphkiln.backends.cpu.schedules import micro_kernels_of
from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.fusion.loops import cells
from graphkiln.compiler.passes.quantized import block_weights
from graphkiln.compiler.planning.place import Placed
from graphkiln.instruments.calls import Call
from graphkiln.instruments.capture import Capture
from graphkiln.instruments.scoping import fully_named, named_sources, root_names, value_names
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.interpreter import each_value, evaluate, leaves_of, operands_read
from graphkiln.ir.kernel import Attention, Matmul
from graphkiln.ir.ops import CONTROL, LEAVES, Op
from graphkiln.ir.plan.tuning import Knobs
from graphkiln.ir.quantized import FORMATS, round_activations
from graphkiln.ir.signature import bind_symbols

_STORAGE_TOLERANCE = 1e-2  # A kernel and the interpreter may round a float16 or a bfloat16 to different neighbours.
_INT16_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Divergence:
    step: int
    kernel: str
    value: str
    nodes: tuple[str, ...]
    problem: str


@dataclass(frozen=True)
class NonFinite:
    node: str
    op: str
    value: str
    n_nan: int
    n_inf: int
    inherited_from: str | None  # The input, weight or state that brought it in, unless the node made it.

    def __str__(self) -> str:
        cause = f"it reads them from {self.inherited_from!r}" if self.inherited_from else "it makes them"
        counts = f"{self.n_nan} NaN and {self.n_inf} infinite values"
        return f"node {self.node!r} ({self.op}) is the first with {counts}: {cause}"


def divergences(captured: Capture, tolerance: float) -> Iterator[Divergence]:
    """Each kernel is judged on the inputs that it really had, so an error does not spread to those after it."""
    scheduled, names = captured.scheduled, root_names(captured.scheduled)
    launches = scheduled.plan.launches()
    ran = {placed.call.group: n for n, placed in reversed(scheduled.steps.items()) if captured.sizes(launches[n].tasks)}
    carried = cells(scheduled.fused.graph)
    for group, step in reversed(ran.items()):
        if any(node.op in CONTROL for node in group.members) or (group.root.op is Op.SCATTER and group.root in carried):
            continue  # It holds what earlier iterations left. Other kernels in a loop are judged on the last one.
        spread = group.conv.args[:1] if group.conv else ()
        spread += group.attention.args[1:2] if group.attention and group.attention.args[2:] else ()
        if not all(np.isfinite(_interpret(x, captured)).all() for x in spread):
            continue  # A kernel may spread that across a tile. `first_non_finite` names its source.
        expected = _interpret(group.root, captured, anew=True, largest_code=_largest_code(scheduled.steps[step]))
        if problem := disagreement(captured[group.root], expected, _allowed(scheduled.steps[step], tolerance)):
            yield Divergence(step, launches[step].kernel, names[group.root][0], launches[step].about.origins, problem)


def _allowed(placed: Placed, tolerance: float) -> float:
    """A quantized model's attention may round to int16 unasked, which the interpreter does not."""
    kernel = placed.call.kernel
    rounds = isinstance(kernel, Attention) and kernel.limit and kernel.rounding == "int16"
    return max(tolerance, _INT16_TOLERANCE) if rounds else tolerance


def _largest_code(placed: Placed) -> int:
    """Of the activations of a product with integer weights, or 0 if they are not rounded."""
    kernel = placed.call.kernel
    if placed.on_gpu or not (isinstance(kernel, Matmul) and kernel.format and FORMATS[kernel.format].fields):
        return 0
    micro, *_ = micro_kernels_of(placed.backend.schedule(kernel, Knobs()))
    return largest_activation(micro)


def _interpret(root: Node, captured: Capture, anew: bool = False, largest_code: int = 0) -> Array:
    """A node's value, from those that were in memory. With `anew`, what its kernel should have made of the others."""

    def stored(node: Node) -> bool:
        return not (anew and node is root) and (node.op in LEAVES or node in captured.watched)

    def operands(node: Node) -> Sequence[Node]:
        return () if stored(node) else operands_read(node, captured.sizes)

    values: dict[Node, Array] = {}
    for node in post_order([root], operands):
        args = [values[arg] for arg in operands(node)]
        if args and largest_code and block_weights(node):
            args[0] = round_activations(args[0], largest_code)
        values[node] = captured[node] if stored(node) else evaluate(node, args, captured.sizes)
    return values[root]


def disagreement(actual: Array, expected: Array, tolerance: float) -> str | None:
    """Floats are compared by their relative L2 error. NaN and infinity must be in the same places."""
    if kind(actual.dtype) not in "fs":
        return f"{wrong} of {actual.size} values differ" if (wrong := int((actual != expected).sum())) else None
    tolerance = max(tolerance, _STORAGE_TOLERANCE) if kind(actual.dtype) == "s" else tolerance
    if wrong := _unlike_in_kind(actual, expected):
        return f"{wrong} of {actual.size} values differ in being NaN or infinite"
    return None if (error := relative_error(actual, expected)) <= tolerance else f"the relative error is {error:.1e}"


@np.errstate(all="ignore")
def _unlike_in_kind(actual: Array, expected: Array) -> int:
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    return int((~(np.isfinite(a) & np.isfinite(b)) & (a != b) & ~(np.isnan(a) & np.isnan(b))).sum())


@np.errstate(all="ignore")
def relative_error(actual: Array, expected: Array) -> float:
    """In the L2 norm. It is infinite if the shapes differ, or the places of NaN and infinity."""
    if actual.shape != expected.shape or _unlike_in_kind(actual, expected):
        return math.inf
    a, b = (x[np.isfinite(expected)].astype(np.float64) for x in (actual, expected))
    scale = max(float(abs(b).max(initial=0)), 1e-30)  # Denormals count as zero in products.
    return math.sqrt(np.square((a - b) / scale).sum() / max(np.square(b / scale).sum(), 1))


def first_non_finite(graph: Graph, leaves: Mapping[Node, Array]) -> NonFinite | None:
    """The node behind the first NaN or plus infinity, or else behind a minus infinity that reaches an output.

    Minus infinity from a constant or an input is a mask, and is never blamed. The graph is interpreted as it was
    imported, so that fusion hides no node.
    """
    fed = [*graph.inputs, *graph.states]
    names, sizes = value_names(graph), bind_symbols([node.spec for node in fed], [leaves[node].shape for node in fed])
    masks: set[Node] = set()
    tainted: set[Node] = set()  # Leaves with a NaN or a plus infinity.
    causes: dict[Node, NonFinite] = {}
    for node, value in each_value(graph, leaves, sizes):
        if kind(node.dtype) not in "fs" or np.isfinite(value).all():
            continue
        nan, inf = int(np.isnan(value).sum()), int(np.isinf(value).sum())
        serious = nan or bool((value == np.inf).any())
        if not serious and (
            node.op in LEAVES or (masks.intersection(node.args) and causes.keys().isdisjoint(node.args))
        ):
            masks.add(node)
        elif node.op in LEAVES:
            tainted.add(node)
        elif node in names:
            sources, name = named_sources(node, names), names[node][0]
            carrier = next((names[source][0] for source in sources if source in tainted), None)
            own = NonFinite(
                node.origin or name, graph.source_ops.get(node.origin, node.op.value), name, nan, inf, carrier
            )
            causes[node] = own if carrier else next((causes[source] for source in sources if source in causes), own)
            if serious:
                return causes[node]
    return next((causes[output] for output in graph.outputs.values() if output in causes), None)


def behind_failure(call: Call) -> NonFinite | None:
    """A NaN or an infinity that comes before a run's failure. As a length or an index, it may well be the cause."""
    try:
        graph = fully_named(call.program.recipe.graph())
        return first_non_finite(graph, leaves_of(graph, call.feeds, call.state)[0])
    except (GraphkilnError, MemoryError, ValueError):  # The interpreter has reached the failure too.
        return None
