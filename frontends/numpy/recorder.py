"""The builder of a trace. It knows this call's lengths, and notes what the graph assumes about later ones."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np

from graphkiln.base.digest import digest_array
from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.numpy.tape import Tape
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim, Poly, Symbol, Variable
from graphkiln.ir.dims.guards import RELATIONS, Guard
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.interpreter import each_value
from graphkiln.ir.ops import Op

ACTIVE: ContextVar[Recorder | None] = ContextVar("recorder", default=None)

# Carries out a call of a NumPy function, given its arguments and its keywords.
Dispatch = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class MismatchError(GraphkilnError, ValueError, IndexError):
    """What NumPy refuses too, so it is also caught as NumPy's error would be."""


class UnknownValueError(GraphkilnError):
    def __init__(self, message: str = "this needs an array's value, which is not known while tracing") -> None:
        super().__init__(message)


def recorder() -> Recorder:
    if (active := ACTIVE.get()) is None:
        raise GraphkilnError("a traced array is used after its function has returned")
    return active


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("graphkiln", "numpy")


def leading_lengths(arrays: Iterable[Any]) -> dict[str, int]:
    """The values that a call's arrays give the symbols."""
    return {f"rows{number}": array.shape[0] for number, array in enumerate(arrays) if array.shape}


def is_met(condition: Guard, sizes: Sizes) -> bool:
    return RELATIONS[condition.relation].proved(sizes(condition.left), sizes(condition.right))


def _converted(dtype: DType, value: float) -> Array:
    if abs(value) < 6e4:  # No float type overflows, and `errstate` is slow.
        return np.asarray(value, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


class Recorder(Builder):
    """Each argument's leading axis starts as a symbol of its own.

    Whatever is decided from a symbol's present value becomes a *condition*, and a call that fails one is traced anew.
    Where two lengths have to be equal, one symbol is solved for, so a weight's leading axis ends up as a number.
    """

    def __init__(self, name: str, lengths: dict[str, int], tape: Tape, dispatch: Dispatch, *, fixed: bool) -> None:
        super().__init__(name)
        self.dispatch = dispatch  # The rules are written with traced values, so those can reach them only through here.
        self.sizes, self.tape = Sizes(lengths), tape
        self.is_volatile: Callable[[Array], bool] = lambda array: False
        self.finished = False
        self.conditions: dict[Guard, None] = {}
        self.relies_on_layout = False  # A write went through a reshape, which is a view only of an array in C order.
        self._solved: dict[Variable, Dim] = {}
        self._from_tape: dict[Node, tuple[int, Callable[[], object]]] = {}  # Each such input's slot, and what pins it.
        self._snapshots: dict[Hashable, Tensor] = {}
        self._floats: dict[tuple[int, DType], Tensor] = {}
        for name in lengths if fixed else ():
            self.pin(dims.symbol(name))

    def argument(self, array: Any) -> Tensor:
        number = len(self.inputs)
        leading = [self.resolve(dims.symbol(f"rows{number}"))] if array.shape else []
        return self.input(f"arg{number}", array.dtype, [*leading, *array.shape[1:]])

    def outside_array(self, array: Array, pin: Callable[[], object]) -> Tensor:
        """An input that reads an array where it lies, in any order of axes. `pin` guards its elements."""
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        order = list(range(array.ndim)) if array.flags.c_contiguous else order
        tensor = self._tape_input(self.tape.fixed(np.asarray(array).transpose(order)), pin)
        return tensor if order == sorted(order) else tensor.transpose(*map(order.index, range(array.ndim)))

    def array(self, array: Array) -> Tensor:
        """A real array. If it may come from one that can change, it is an input, so a new trace has the same graph."""
        if not (array.ndim and array.dtype.kind == "f" and array.dtype.isnative and self.is_volatile(array)):
            return self.constant(array)
        key = array.shape, array.dtype, digest_array(array)
        if key not in self._snapshots:
            self._snapshots[key] = self.outside_array(array.copy("K"), pin=lambda: None)
        return self._snapshots[key]

    def float_input(self, slot: int, dtype: DType) -> Tensor:
        """An input for a float on the tape. NumPy rounds it to `dtype`, as it does a Python float beside an array."""
        if self.finished:  # The function has stored the float, and a later trace reads it.
            return recorder().constant(_converted(dtype, self.tape.values[slot]))
        if (slot, dtype) not in self._floats:
            converted = self.tape.computed(partial(_converted, dtype), slot)
            self._floats[slot, dtype] = self._tape_input(converted, partial(self.tape.pin, slot))
        return self._floats[slot, dtype]

    def _tape_input(self, slot: int, pin: Callable[[], object]) -> Tensor:
        name, value = f"outside{len(self.tape.inputs)}", self.tape.values[slot]
        self.tape.inputs[name] = slot
        tensor = self.input(name, value.dtype, value.shape)
        self._from_tape[tensor.node] = slot, pin
        return tensor

    def resolve(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._solved)

    def is_known(self, *lengths: Dim) -> bool:
        """Whether they follow from the arguments' shapes, and not from data."""
        return all(v.name in self.sizes.symbols for length in lengths for v in dims.variables(length))

    def pin(self, dim: Dim) -> int:
        """Its value, which later calls then have to share."""
        if not self.is_known(dim):
            raise UnknownValueError("this needs a length that depends on an array's values")
        for variable in dims.variables(self.resolve(dim)):
            self._solve(variable, self.sizes.symbols[variable.name])
        return self.sizes(dim)

    def holds(self, left: Dim, relation: str, right: Dim) -> bool:
        """Decides "==" or "<=". Later calls have to share only the outcome."""
        left, right = self.resolve(left), self.resolve(right)
        if (guard := Guard(left, relation, right)).proved or guard.refuted:
            return guard.proved
        if not self.is_known(left, right):
            raise UnknownValueError("this compares a length that depends on an array's values")
        if outcome := is_met(guard, self.sizes):
            self._note(guard)
        else:
            self._note(Guard(left, "!=", right) if relation == "==" else Guard(right + 1, "<=", left))
        return outcome

    def require(self, left: Dim, relation: str, right: Dim, complaint: str) -> None:
        """For what NumPy checks. With a length from data, it is the run that fails."""
        guard = Guard(self.resolve(left), relation, self.resolve(right))
        if guard.refuted or (self.is_known(left, right) and not is_met(guard, self.sizes)):
            raise MismatchError(complaint)
        if self.is_known(left, right):
            self._note(guard)
        elif not guard.proved:
            self._assumed.append(replace(guard, origin=f"{self._user_line()} ({complaint})"))

    def evaluate(self, tensor: Tensor) -> Array:
        """The value of what does not depend on the arguments' elements. What it does depend on is pinned."""
        graph = Graph(self._name, (), {"value": tensor.node})
        lengths = [dim for node in graph.nodes for dim in node.symbolic]
        inputs = [node for node in graph.nodes if node.op is Op.INPUT]
        if any(node not in self._from_tape for node in inputs) or not self.is_known(*lengths):
            raise UnknownValueError
        for length in lengths:
            self.pin(length)
        feeds = {}
        for node in inputs:
            slot, pin = self._from_tape[node]
            feeds[node] = self.tape.values[slot]
            pin()
        value = next(value for node, value in each_value(graph, feeds, self.sizes) if node is tensor.node).copy()
        value.flags.writeable = False  # A write to it would be lost.
        return value

    def with_values(self, message: str) -> str:
        return re.sub(r"\brows\d+\b", lambda name: str(self.sizes.symbols.get(name[0], name[0])), message)

    def finish(self, outputs: dict[str, Tensor]) -> Graph:
        """The graph, without the symbols that were solved for."""
        self.finished = True
        graph, nodes = self.build(outputs), dict[Node, Node]()
        for node in graph.nodes:
            attrs = {name: self._resolved(value) for name, value in node.attrs.items()}
            nodes[node] = make(node.op, *(nodes[arg] for arg in node.args), origin=node.origin, **attrs)
        return Graph(
            graph.name,
            tuple(nodes[node] for node in graph.inputs),
            {name: nodes[node] for name, node in graph.outputs.items()},
            assumed=tuple(replace(g, left=self.resolve(g.left), right=self.resolve(g.right)) for g in graph.assumed),
            lengths={name: nodes[node] for name, node in graph.lengths.items()},
        )

    def node_of(self, tensor: Tensor) -> Node:
        if tensor.builder is not self:
            raise GraphkilnError(
                "this reads a traced array that an earlier call stored; return it, and pass it back in"
            )
        return tensor.node

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._resolved, value))
        return self.resolve(value) if isinstance(value, Poly) else value

    def make(self, op: Op, *args: Tensor, **attrs: Any) -> Tensor:
        self.origin = self._user_line()
        try:
            tensor = super().make(op, *args, **attrs)
        except GraphkilnError as error:
            raise MismatchError(str(error)) from None
        for guard in tensor.node.guards:
            if self.is_known(guard.left, guard.right):
                if not is_met(guard, self.sizes):
                    shapes = " and ".join(f"{arg.dtype}{list(map(self._shown, arg.shape))}" for arg in args)
                    values = replace(guard, left=self.sizes(guard.left), right=self.sizes(guard.right))
                    raise MismatchError(f"{op.value} of {shapes} needs {values}")
                self._note(guard)
        return tensor

    def _shown(self, dim: Dim) -> Dim:
        return self.sizes(dim) if self.is_known(dim) else dim

    def assume(self, left: Dim, relation: str, right: Dim, need: str = "") -> None:
        shown = Guard(self._shown(left), relation, self._shown(right), need=need)
        self.require(left, relation, right, f"it needs {shown}")

    def _note(self, guard: Guard) -> None:
        """Takes a guard that is met now."""
        if not guard.proved:
            self.conditions[guard] = None
        if guard.relation == "==":
            self._equate(guard.left, guard.right)
        elif guard.relation == "->":
            # A length that stretches stays 1, and those that do not stay equal: kernels then have fixed strides.
            value, joint = self.sizes(guard.left), dims.as_atom(guard.right)
            others = joint.args if isinstance(joint, Call) and joint.function == "broadcast" else (guard.right,)
            for other in others if value == self.sizes(guard.right) else (1,):
                if self.sizes(other) == value:
                    self._equate(guard.left, other)

    def _equate(self, left: Dim, right: Dim) -> None:
        left, right = self.resolve(left), self.resolve(right)
        for one, other in ((right, left), (left, right)):
            if isinstance(atom := dims.as_atom(one), Symbol) and atom not in dims.variables(other):
                return self._solve(atom, other)
        match dims.variables(left - right):
            case [variable] if dims.linear(left - right, variable):
                self.pin(left - right)
        return None

    def _solve(self, symbol: Variable, value: Dim) -> None:
        self.conditions[Guard(dims.of(symbol), "==", value)] = None
        self._solved = {each: dims.substitute(dim, {symbol: value}) for each, dim in self._solved.items()}
        self._solved[symbol] = value

    def _user_line(self) -> str:
        """Nodes are named after it, for the errors of a run and for profiles."""
        frame: FrameType | None = sys._getframe()
        while frame and not is_users(frame):
            frame = frame.f_back
        return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else self._name
