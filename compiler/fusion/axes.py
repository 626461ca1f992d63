"""Puts a kernel's loops in a normal form: as few as its strides allow, free of division and of the model's names."""

from itertools import pairwise

from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Call, Dim, Poly, Shape, Variable
from graphkiln.ir.kernel import (
    Attention,
    Conv,
    Kernel,
    MapReduce,
    Matmul,
    Scan,
    Scatter,
    Sort,
    contents,
    substitute,
    symbols,
)
from graphkiln.ir.memo import memo


@memo  # Layers repeat.
def normalise(kernel: Kernel) -> tuple[Kernel, Shape]:
    """Also returns the model's lengths for which the new kernel's symbols stand."""
    kernel = substitute(kernel, {}, {axis: () for run in _runs(kernel) for axis in run if axis.extent == 1})
    while simpler := _split(kernel):
        kernel = simpler
    while simpler := _merge(kernel):
        kernel = simpler
    return _rename(kernel)


def _runs(kernel: Kernel) -> list[tuple[Axis, ...]]:
    """The lists of loops that may be split and merged."""
    return [kernel.axes, kernel.row] if isinstance(kernel, MapReduce | Scatter) else [kernel.axes]


def _formulas(kernel: Kernel) -> list[Poly]:
    return [item for item in contents(kernel) if isinstance(item, Poly)]


def _split(kernel: Kernel) -> Kernel | None:
    """Where `i // 32` or `i % 32` occurs and 32 divides the extent, `i` becomes two loops."""
    loops = {axis for run in _runs(kernel) for axis in run}
    for atom in (atom for formula in _formulas(kernel) for atom in dims.atoms(formula)):
        if isinstance(atom, Call) and atom.function in ("//", "%"):
            axis, size = dims.as_atom(atom.args[0]), atom.args[1]
            if isinstance(axis, Axis) and axis in loops and axis.extent % size == 0:
                outer, inner = Axis(f"{axis.name}a", axis.extent // size), Axis(f"{axis.name}b", size)
                joined = dims.of(outer) * size + dims.of(inner)
                if size != axis.extent and joined // size == dims.of(outer):  # Or the division would only move.
                    return substitute(kernel, {axis: joined}, {axis: (outer, inner)})
    return None


def _merge(kernel: Kernel) -> Kernel | None:
    """Two neighbouring loops become one if every formula steps through them as through one."""
    formulas = _formulas(kernel)

    def contiguous(formula: Poly, outer: Axis, inner: Axis) -> bool:
        slow, fast = dims.linear(formula, outer), dims.linear(formula, inner)
        return slow is not None and fast is not None and slow[0] == fast[0] * inner.extent

    for outer, inner in (pair for run in _runs(kernel) for pair in pairwise(run)):
        if all(contiguous(formula, outer, inner) for formula in formulas):
            joint = Axis(inner.name, outer.extent * inner.extent)
            return substitute(kernel, {outer: 0, inner: dims.of(joint)}, {outer: (), inner: (joint,)})
    return None


def _rename(kernel: Kernel) -> tuple[Kernel, Shape]:
    names = {axis: f"i{number}" for number, axis in enumerate(kernel.axes)}
    match kernel:
        case MapReduce() | Scan() | Sort() | Scatter():
            names |= {axis: f"r{number}" for number, axis in enumerate(kernel.row)}
        case Matmul():
            names |= {kernel.m: "row", kernel.n: "col", kernel.k: "k"}
        case Conv():
            names |= {axis: f"pos{number}" for number, axis in enumerate(kernel.positions)} | {kernel.n: "col"}
            names |= {axis: f"src{number}" for number, axis in enumerate(kernel.inputs)} | {kernel.k: "k"}
        case Attention():
            names |= {kernel.query: "query", kernel.key: "key", kernel.depth: "k", kernel.channel: "col"}
    originals = {dims.Symbol(f"n{number}"): symbol for number, symbol in enumerate(symbols(kernel))}
    values: dict[Variable, Dim] = {symbol: dims.of(new) for new, symbol in originals.items()}
    axes = {axis: Axis(name, dims.substitute(axis.extent, values)) for axis, name in names.items()}
    values |= {axis: dims.of(new) for axis, new in axes.items()}
    kernel = substitute(kernel, values, {axis: (new,) for axis, new in axes.items()})
    return kernel, tuple(dims.of(originals[symbol]) for symbol in symbols(kernel))
