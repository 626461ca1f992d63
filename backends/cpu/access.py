"""Which loads suit which axis for the lanes."""

from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Expr, Load, walk

MAX_STEP = 4  # Elements from lane to lane, for which it is quicker to load all and shuffle than to gather.


def is_dense(step: Dim | None) -> bool:
    """Whether lanes that are so far apart read a run or one element, though only a run may tell which."""
    return step is not None and all(0 <= end <= 1 for end in dims.bounds(step))


def is_near(offset: Dim, axis: Axis) -> bool:
    """Whether a step along an axis usually moves only a few elements. A remainder mostly steps as its dividend does."""
    wrapped = (atom for atom in dims.atoms(offset) if isinstance(atom, dims.Call) and atom.function == "%")
    long: dict[dims.Atom, Dim] = {call: call.args[0] for call in wrapped if not dims.at_most(call.args[1], MAX_STEP)}
    slope, rest = dims.factor_out(dims.map_atoms(offset, lambda atom: long.get(atom, dims.of(atom))), axis)
    return all(abs(end) <= MAX_STEP for end in dims.bounds(slope)) and (slope != 0 or axis not in dims.variables(rest))


def crossing_loads(root: Expr, along: Axis, across: Axis) -> list[Load]:
    """Those that lanes `along` one axis would have to gather, but which are runs in another."""
    loads = (expr for expr in walk(root) if isinstance(expr, Load) and not expr.indirect)
    runs = (load for load in loads if across in dims.variables(load.offset) and is_near(load.offset, across))
    return [load for load in runs if not is_near(load.offset, along)]
