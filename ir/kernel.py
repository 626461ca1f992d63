"""Kernels: what one fused step computes, free of any target and of any name from the model.

Equal kernels compare and hash equal, so repeated layers are compiled once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from graphkiln.base.digest import digest
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Poly, Shape, Symbol, Variable
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import Expr, Load, Reduce, walk
from graphkiln.ir.graph import post_order
from graphkiln.ir.memo import memo
from graphkiln.ir.ops import Op


@dataclass(frozen=True)
class Param:
    """A buffer that a kernel reads."""

    dtype: DType
    packable: bool = False  # A constant read by this kernel's product alone, so its layout is the schedule's.
    # Of packable int8; see `quantized.short_sums`. It only guides the schedule, so it is no part of a kernel's key.
    short_sums: int = field(default=1, repr=False)
    # Of a conv's packable int8; see `quantized.has_small_sums`. No part of the key.
    small_sums: bool = field(default=False, repr=False)
    # Of packable float32: the product's error may be relative to the norms. See `passes.dense`. No part of the key.
    dense: bool = field(default=False, repr=False)
    # Of packable float32 that few rows read: a type of 16 bits that holds it exactly. No part of the key.
    narrow: str = field(default="", repr=False)


@dataclass(frozen=True)
class _Kernel:
    """Every kernel writes `value` to `offset` of one output buffer."""

    params: tuple[Param, ...]
    axes: tuple[Axis, ...]  # Independent of each other, outermost first. For an anchor, the batch.
    offset: Dim
    value: Expr


@dataclass(frozen=True)
class MapReduce(_Kernel):
    """For each point of `axes`: any number of reductions over one row, then a store of one element or of the row."""

    row: tuple[Axis, ...]
    also: tuple[Expr, ...] = ()  # More results, with one element for each point,
    also_at: Shape = ()  # and their offsets in the output.

    @property
    def stages(self) -> list[list[Reduce]]:
        """The reductions, in groups that each need one pass over the row and only the results of earlier passes."""
        passes: dict[Expr, int] = {}
        stages: dict[int, list[Reduce]] = {}
        for expr in walk(self.value, *self.also):
            passes[expr] = max((passes[operand] for operand in expr.operands), default=0)
            if isinstance(expr, Reduce):
                passes[expr] += 1
                stages.setdefault(passes[expr], []).append(expr)
        return [stages[number] for number in sorted(stages)]

    @property
    def stores_row(self) -> bool:
        return any(axis in dims.variables(self.offset) for axis in self.row)


@dataclass(frozen=True)
class Scan(_Kernel):
    """Stores the running fold of `value` along one more axis."""

    along: Axis
    combine: Op

    @property
    def row(self) -> tuple[Axis, ...]:
        return (self.along,)


@dataclass(frozen=True)
class Sort(_Kernel):
    """Stores each `value` along one more axis in the order of `key`, stably and with NaN as the greatest.

    Of those it stores `count`, from the one at `start`. `value` is the position on that axis, or else the key itself.
    """

    along: Axis
    key: Expr
    start: Dim
    count: Dim
    descending: bool

    @property
    def stores_keys(self) -> bool:
        return self.value == self.key and not self.descending

    @property
    def row(self) -> tuple[Axis, ...]:
        return (self.along,)


@dataclass(frozen=True)
class Scatter(_Kernel):
    """For each point of `row`, in order: where `mask` holds, replaces or combines the element at `offset + indirect`.

    The output already holds the data that is scattered into.
    """

    row: tuple[Axis, ...]
    indirect: Expr
    mask: Expr
    combine: Op | None


@dataclass(frozen=True)
class Matmul(_Kernel):
    """`value` is the epilogue, in which `Product` is the sum over `k` of `a * b`. Both loads have fixed strides.

    If `a` is uint8 and `b` is int8, then `b` is packable, and the sums are int32. `b` may have an `indirect` that is
    the same for a whole matrix. With a `format`, that counts the matrices of a stack. On a GPU, either may be of a
    storage type.
    """

    m: Axis
    n: Axis
    k: Axis
    a: Load
    b: Load
    format: str = ""  # If given, `b` is the first byte of a packable row of such blocks, which holds one column.
    rounding: str = ""  # One of ops.ROUNDINGS or a storage type, if the operands may be rounded to that.
    prologue: Expr | None = (
        None  # If given, this is the left operand, and `a` is only one of its loads, at any strides.
    )


@dataclass(frozen=True)
class Conv(_Kernel):
    """`value` is the epilogue, in which `Product` is the sum over the taps and `k` of `source` times a weight.

    `axes` are the groups. The batch is the first of the `positions`, with one tap. Along each, a tap reads `source` at
    `position * stride + tap * dilation - pad` of the matching axis of `inputs`, or `fill` if that is outside the axis.
    If `source` is uint8 and the weights are int8, the sums are int32.
    """

    positions: tuple[Axis, ...]
    n: Axis
    inputs: tuple[Axis, ...]
    k: Axis
    source: Expr
    weights: int  # A param of the shape [*taps, k, groups * n]. Only a depthwise conv's may not be packable.
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape
    fill: Expr | None = None  # None is 0.
    depthwise: bool = False  # There is no sum over `k`: it is as long as `n`, and column `n` reads channel `n` alone.
    rounding: str = ""  # As in Matmul.


@dataclass(frozen=True)
class Attention(_Kernel):
    """`value` is the epilogue, in which `Product` is the sum over `key` of `softmax(score) * v`.

    In `score`, `Product` is the sum over `depth` of `q * k`. Those two are absent if the scores come from elsewhere.
    `q`, `k` and `v` may have an `indirect` that is the same for a whole matrix. With a `limit`, the last two may be
    of a storage type, and a query that sees no key gives zeros.
    """

    query: Axis
    key: Axis
    depth: Axis
    channel: Axis
    q: Load | None
    k: Load | None
    v: Load
    score: Expr
    zero_rows: str  # One of ops.ZERO_ROWS.
    limit: Expr | None = None  # How many of the leading keys a query sees. Those that none sees are not read.
    rounding: str = ""  # As in Matmul.
    window: int = 0  # If given, `score` masks all but this many keys before the limit, so the others may be skipped.
    sink: Expr | None = None  # The score of one more key, which each query sees and whose value is zero.


class Band(NamedTuple):
    """The symbols of a stage's kernel."""

    image: Symbol
    top: Symbol  # The first row that it computes,
    rows: Symbol  # and how many.
    first: Symbol  # The same, of the rows that the stage before it has computed.
    held: Symbol


BAND = Band(*(Symbol(f"band_{name}") for name in Band._fields))


@dataclass(frozen=True)
class Stage:
    """One kernel of a chain. A row of its result reads `span` rows of the one before, from `row * stride - pad`."""

    kernel: Matmul | Conv
    args: tuple[int | None, ...]  # For each of its params, one of the chain's, or None for the result before.
    height: int  # The rows of its result in one image,
    pitch: int  # and the elements in each.
    stride: int = 1
    pad: int = 0
    span: int = 1

    @property
    def is_pointwise(self) -> bool:
        return self.stride == self.span == 1

    def reach(self, stop: Dim) -> Dim:
        """Where the rows end that are read by those before `stop`."""
        return (stop - 1) * self.stride - self.pad + self.span


@dataclass(frozen=True)
class Chain(_Kernel):
    """Kernels that each read the result of the one before, and of which only the last writes to memory.

    Its one axis is the batch, and `value` only has the result's type. Past the first stage, at most one has a window.
    """

    stages: tuple[Stage, ...]

    def rows_held(self, rows: int) -> list[int]:
        """For each stage, how many rows of its result it takes to make this many of the chain's."""
        held = [rows]
        for stage in self.stages[:0:-1]:
            held.insert(0, (held[0] - 1) * stage.stride + stage.span)
        return held


Loops: TypeAlias = MapReduce | Scan | Sort | Scatter  # The kernels that are no anchor.
Kernel: TypeAlias = Loops | Matmul | Conv | Attention | Chain
K = TypeVar("K", bound=_Kernel)
T = TypeVar("T", bound=_Kernel | Expr)


def strided_accesses(kernel: Loops, axis: Axis) -> int:
    """How many loads and stores would not be contiguous if neighbouring lanes or threads went along `axis`."""
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Load)]
    strided = sum(dims.stride(offset, axis) not in (0, 1) for offset in (kernel.offset, *(x.offset for x in loads)))
    return strided + sum(axis in load.indirect.axes for load in loads if load.indirect)


def anchor_operands(kernel: Kernel) -> list[Expr]:
    """What an anchor reads before its epilogue, or a sort before it stores: not at the position that is written."""
    match kernel:
        case Matmul():
            return [kernel.prologue or kernel.a, kernel.b]
        case Conv():
            return [expr for expr in (kernel.source, kernel.fill) if expr]
        case Sort():
            return [kernel.key]
        case Attention():
            return [expr for expr in (kernel.q, kernel.k, kernel.v, kernel.score, kernel.limit, kernel.sink) if expr]
    return []


_COMPOSITE = (_Kernel, Stage, Expr, Axis)
_CONTENT = (Expr, Axis, Poly)


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind))


def map_fields(item: T, change: Callable[[Any], Any], **special: Callable[[Any], Any]) -> T:
    """A kernel or an expression with each field changed. `special` has other functions for some, by name."""
    kind: Any = type(item)
    changed: T = kind(*[special.get(name, change)(getattr(item, name)) for name in _field_names(kind)])
    return changed


def _children(item: Any) -> list[Any]:
    if not isinstance(item, _COMPOSITE):
        return []
    kind: Any = type(item)
    values = [getattr(item, name) for name in _field_names(kind)]
    return [part for v in values for part in (v if isinstance(v, tuple) else (v,)) if isinstance(part, _CONTENT)]


@memo
def contents(kernel: Kernel) -> tuple[Expr | Axis | Poly, ...]:
    """Every expression, axis and symbolic dim of a kernel, each after its own parts."""
    return tuple(post_order(_children(kernel), _children))


@memo
def key(kernel: Kernel) -> str:
    """A name for what a kernel computes, whatever its schedule. Tuning files use it.

    Fields at their default are left out, so that adding one renames no kernel.
    """
    texts: dict[Any, str] = {}

    def spell(item: Any) -> str:
        if isinstance(item, tuple):
            return f"({', '.join(map(spell, item))})"
        if not isinstance(item, _COMPOSITE):
            return repr(item)
        if item not in texts:
            parts = (value for each in fields(item) if (value := getattr(item, each.name)) != each.default)
            texts[item] = digest(type(item).__name__, *map(spell, parts))
        return texts[item]

    return f"{type(kernel).__name__.lower()}-{spell(kernel)[:16]}"


def expressions(kernel: Kernel) -> list[Expr]:
    return [item for item in contents(kernel) if isinstance(item, Expr)]


def symbols(kernel: Kernel) -> tuple[Symbol, ...]:
    """The run-time lengths that a kernel takes, in an order that depends only on its structure."""
    found = (v for item in contents(kernel) if isinstance(item, Poly) for v in item.variables)
    return tuple(dict.fromkeys(v for v in found if isinstance(v, Symbol)))


def substitute(
    kernel: K, values: Mapping[Variable, Dim], loops: Mapping[Axis, tuple[Axis, ...]], magnify: bool = True
) -> K:
    """Replaces variables in all index arithmetic, and each axis of `loops` by others wherever axes are listed.

    `magnify` is that of `dims.recombine`.
    """
    done: dict[Any, Any] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(new for part in item for new in (loops[part] if part in loops else (visit(part),)))
        if isinstance(item, Axis):
            return loops.get(item, (item,))[0]
        if isinstance(item, Poly):
            return dims.recombine(dims.substitute(item, values), magnify)
        if isinstance(item, (_Kernel, Expr)):
            if item not in done:
                done[item] = map_fields(item, visit)
            return done[item]
        return item

    result: K = visit(kernel)
    return result
