"""The graph builder. Every front end makes its nodes through it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.mapping import MappedFile, owner_of
from graphkiln.frontends.facts import Facts
from graphkiln.frontends.tensor import Operand, Tensor, as_dim
from graphkiln.ir.dims import Dim, Poly, Shape, symbol
from graphkiln.ir.dims.guards import NOT_NEGATIVE, Guard
from graphkiln.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    KINDS,
    Array,
    DType,
    as_dtype,
    compute_type,
    from_python,
    kind,
)
from graphkiln.ir.graph import Graph, Nesting, Node, conditions_of, make
from graphkiln.ir.numbering import ValueNumbers
from graphkiln.ir.ops import Op
from graphkiln.ir.text.syntax import parse_dim
from graphkiln.ir.verify import verify_interface


class Builder:
    """Declares a graph's inputs, weights and state. Operators on the tensors it returns, and `gk.ops`, do the rest."""

    def __init__(self, name: str = "graph") -> None:
        self._name = name
        self.origin = ""
        self.inputs: list[Node] = []
        self.updates: dict[Node, Node] = {}
        self._names: dict[str, Node] = {}
        self._assumed: list[Guard] = []
        self.lengths: dict[str, Node] = {}
        self.computed: set[str] = set()  # The symbols of those, and of the lengths that loops carry.
        self._symbols = itertools.count()
        self._measured = ValueNumbers[Dim]()
        self._facts = Facts(lambda dim: self.assume(0, "<=", dim, NOT_NEGATIVE))
        self.branch: tuple[Dim, ...] = ()  # The conditions of the branches around what is being built.
        self._conditions: dict[Node, frozenset[Dim]] = {}
        self._loop_numbers = itertools.count()
        self.loops: tuple[OpenLoop, ...] = ()  # Those around what is being built.
        self.nesting = Nesting()  # Of what has been built in them.
        self.may_ask = True  # Whether a front end may stop to ask about the call. See `ir/undecided.py`.
        self.draws = 0  # The random ops so far.

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dim | str]) -> Tensor:
        """A string in `shape` is a length that is known only at run time: a name, or a formula such as "2 * n"."""
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise GraphkilnError(f"the shape of input {name!r} must be a list, such as [{shape!r}]")
        lengths = tuple(parse_dim(dim) if isinstance(dim, str) else as_dim(dim) for dim in shape)
        tensor = self.make_as_is(Op.INPUT, name=name, dtype=as_dtype(dtype), shape=lengths)
        self.inputs.append(tensor.node)
        return tensor

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A weight. The graph keeps its own copy, except of an array over `bytes`, which cannot change."""
        return self.adopt(_copy(value, dtype))

    def state(self, name: str, initial: ArrayLike, *, in_place: bool = False) -> Tensor:
        """A tensor that lasts between runs. It reads as `initial` until a run replaces it through `update`.

        A state that only an `ops.scatter` into it reads is not copied. `in_place` makes any other use an error.
        """
        value, required = _copy(initial, None), {"in_place": True} if in_place else {}
        return self.make(Op.STATE, name=name, dtype=as_dtype(value.dtype), shape=value.shape, value=value, **required)

    def update(self, state: Tensor, value: Tensor) -> None:
        """Makes `value` the state's value in the next run."""
        self.updates[self.node_of(state)] = self.node_of(value)

    def arange(self, size: Dim) -> Tensor:
        """0, 1, ..., `size - 1`, as int64."""
        return self.make(Op.IOTA, size=as_dim(size))

    def name(self, name: str, tensor: Tensor) -> Tensor:
        """Names a value, so that `compile(graph, outputs=[name])` can ask for it."""
        self._names[name] = self.node_of(tensor)
        return tensor

    @contextmanager
    def scope(self, name: str) -> Iterator[str]:
        """Errors and dumps call the nodes that are made in this block `name`."""
        outer, self.origin = self.origin, name
        try:
            yield name
        finally:
            self.origin = outer

    def build(self, outputs: Mapping[str, Tensor]) -> Graph:
        if not isinstance(outputs, Mapping):
            raise GraphkilnError('build takes a dict that names the outputs, such as {"y": y}')
        nodes = {name: self.node_of(tensor) for name, tensor in outputs.items()}
        graph = Graph(
            self._name,
            tuple(self.inputs),
            nodes,
            dict(self.updates),
            dict(self._names),
            tuple(self._assumed),
            lengths=dict(self.lengths),
        )
        verify_interface(graph)
        return graph

    # The rest serves Tensor, ops and the other front ends.

    def optional_input(self, name: str, length: str, default: tuple[int, ...]) -> Tensor:
        """A list of int64 that a caller may leave out. A compiled model does not list it among its inputs."""
        tensor = self.make_as_is(Op.INPUT, name=name, dtype=INT64, shape=(symbol(length),), default=default)
        self.inputs.append(tensor.node)
        return tensor

    def node_of(self, tensor: Tensor) -> Node:
        if not isinstance(tensor, Tensor) or tensor.builder is not self:
            raise GraphkilnError(f"{tensor!r:.60} is not a tensor of this builder")
        return tensor.node

    def make(self, op: Op, *args: Tensor, **attrs: Any) -> Tensor:
        attrs = {name: self.simplified(value) for name, value in attrs.items()}
        if self.branch:  # A constant need not wait for the branch, unless the node has lengths to guard.
            sized = any(isinstance(part, Poly) for part in attrs.get("shape", ()))
            args = tuple(x if x.node.op is Op.CONSTANT and not sized else self.inside(x) for x in args)
        return self.make_as_is(op, *args, **attrs)

    def make_as_is(self, op: Op, *args: Tensor, **attrs: Any) -> Tensor:
        node = make(op, *map(self.node_of, args), origin=self.origin, **attrs)
        if (self._conditions or op is Op.WHEN) and (conditions := conditions_of(node, self._conditions)):
            self._conditions[node] = conditions
        if self.loops or op is Op.CARRIED:
            self.nesting.add(node)
        self._facts.learn(node.shape)
        return Tensor(self, node)

    def inside(self, x: Tensor) -> Tensor:
        for condition in self.branch:
            if condition not in self._conditions.get(x.node, ()):
                x = self.make_as_is(Op.WHEN, x, condition=condition)
        return x

    def simplified(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.simplified, value))
        return self._facts.simplify(value) if isinstance(value, Poly) else value

    def assume(self, left: Dim, relation: str, right: Dim, need: str = "") -> None:
        """`need` completes "the node needs" in the error. In it, {0} and {1} stand for the two sides."""
        guard = Guard(left, relation, right, self.origin, need).under(self.branch)
        if guard.refuted:
            raise GraphkilnError(f"it needs {guard}")
        if not guard.proved:
            self._assumed.append(guard)

    def measure(self, value: Tensor) -> Dim:
        """A dim that takes an integer's value at run time, and fails the run if that is negative.

        In a loop, it has a value of its own in each iteration.
        """
        value = value.astype(INT64).reshape(())
        for condition in self._conditions.get(value.node, ()):  # It is 0 if its branch is not taken.
            value = self.make_as_is(Op.EITHER, value, self.constant(0), condition=condition)
        node = self.node_of(value)
        length = self._measured.memo(node, self.new_symbol)
        if (name := str(length)) not in self.lengths:  # An attempt that has failed may have measured it first.
            self.lengths[name] = node
            self.computed.add(name)
            self.nesting.define(name, self.nesting.nodes.get(node, frozenset()))
        return length

    def new_symbol(self, varies_in: frozenset[int] = frozenset()) -> Dim:
        """For a length that a run computes."""
        taken = {str(dim) for each in self.inputs for dim in each.shape}
        name = next(f"length{n}" for n in self._symbols if f"length{n}" not in taken)
        self.computed.add(name)
        self.nesting.define(name, varies_in)
        return symbol(name)

    def loop(
        self,
        count: Dim,
        initial: Sequence[Tensor],
        body: Callable[[Tensor, list[Tensor]], Sequence[Tensor]],
        flag: int | None = None,
    ) -> list[Tensor]:
        """`for i in range(count): values = body(i, values)`, in native code. The values keep their types.

        To collect a result from each iteration, carry a tensor that only `ops.scatter` reads: that happens in place.
        With a `flag`, the loop also ends after an iteration that leaves 0 in that one of the values, an int64 scalar.
        """
        with self.open_loop(count) as loop:
            carried = list(map(loop.carry, initial))
            for value, successor in zip(carried, body(loop.counter, carried.copy()), strict=True):
                loop.update(value, successor)
            loop.close(None if flag is None else carried[flag])
            return list(map(loop.final, carried))

    @contextmanager
    def open_loop(self, count: Dim) -> Iterator[OpenLoop]:
        """The general form of `loop`, in which carried values may change their lengths."""
        outer = self.loops
        self.loops = (*outer, OpenLoop(self, next(self._loop_numbers), count))
        try:
            yield self.loops[-1]
        finally:
            self.loops = outer
            if not outer:
                self.nesting = Nesting()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If this block raises, the graph keeps none of its lengths and guards."""
        before = self.lengths.copy(), self.computed.copy(), self._assumed.copy(), self._facts.copy(), self.draws
        try:
            yield
        except Exception:
            self.lengths, self.computed, self._assumed, self._facts, self.draws = before
            raise

    def either(self, condition: Dim, *sides: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """The results of the first of two sides if a condition is 1, or else of the second. Only that one runs."""
        results = []
        for side, holds in zip(sides, (condition, 1 - condition), strict=True):
            with self.within((*self.branch, holds)):
                results.append(side())
        return [self.make_as_is(Op.EITHER, a, b, condition=condition) for a, b in zip(*results, strict=True)]

    def varies(self, x: Tensor) -> bool:
        """Whether a value differs between the iterations of a loop that is being built."""
        return bool(self.nesting.nodes.get(x.node))

    @contextmanager
    def within(self, branch: tuple[Dim, ...]) -> Iterator[None]:
        """The nodes of this block are computed, and their guards checked, only if all these conditions are 1."""
        outer = self.branch, self._facts
        self.branch, self._facts = branch, self._facts.copy()
        try:
            yield
        finally:
            self.branch, self._facts = outer

    def adopt(self, array: Array) -> Tensor:
        """A constant from an array that nobody else will write."""
        return self.make(Op.CONSTANT, value=array)

    def lift(self, operands: Sequence[Operand]) -> list[Tensor]:
        """Arrays become constants. Python numbers and lengths take the dtype of the tensors beside them."""
        typed = (as_dtype(x.dtype) for x in operands if isinstance(x, Tensor | np.ndarray | np.generic))
        plain = [item for x in operands if not hasattr(x, "dtype") for item in np.array(x, object).flat]
        whole = BOOL if set(map(type, plain)) == {bool} else INT64
        dtype = next(typed, FLOAT32 if any(isinstance(x, float) for x in plain) else whole)
        return [x if isinstance(x, Tensor) else self.literal(x, dtype) for x in operands]

    def literal(self, value: Any, dtype: DType) -> Tensor:
        if isinstance(value, Poly):
            return self.make(Op.DIM, size=value).astype(dtype)
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(value)
        # A mask of -1e9 beside float16 means minus infinity, as it does in NumPy.
        return self.constant(from_python(value, FLOAT64 if kind(dtype) in "fs" else dtype), dtype)

    def compute(self, op: Op, *operands: Operand, **attrs: Any) -> Tensor:
        """An arithmetic node. On a storage type it works in float32, and rounds its result back."""
        args = self.lift(operands)
        dtype = args[0].dtype
        if kind(dtype) != "s" or any(arg.dtype != dtype for arg in args):
            return self.make(op, *args, **attrs)
        result = self.make(op, *(arg.astype(compute_type(dtype)) for arg in args), **attrs)
        return result if result.dtype == BOOL else result.astype(dtype)


class OpenLoop:
    """`Builder.open_loop` makes one. It may be given more values to carry at any time before it is closed."""

    def __init__(self, builder: Builder, number: int, count: Dim) -> None:
        self.builder, self.number, self.count = builder, number, count
        self._carried: list[Tensor] = []
        self._finals: dict[Dim, Dim] = {}  # For each carried length, its symbol after the loop.
        self.counter = self.carry(builder.constant(0))
        self._successors: dict[Node, Tensor] = {}

    @property
    def resizes(self) -> bool:
        """Whether some length differs between its iterations."""
        symbols = self.builder.nesting.symbols
        return any(self.number in loops and name in self.builder.computed for name, loops in symbols.items())

    def new_length(self) -> Dim:
        """A symbol for axes of carried values that change from one iteration to the next, and all alike."""
        length = self.builder.new_symbol(varies_in=frozenset({self.number}))
        self._finals[length] = self.builder.new_symbol()
        return length

    def carry(self, initial: Tensor, shape: Shape | None = None) -> Tensor:
        """The value in the present iteration. `shape` has a `new_length` for each axis that changes."""
        changes = {} if shape in (None, initial.shape) else {"lengths": shape}
        place = {"loop": self.number, "slot": len(self._carried)}
        self._carried.append(self.builder.make_as_is(Op.CARRIED, self.builder.inside(initial), **place, **changes))
        return self._carried[-1]

    def update(self, carried: Tensor, successor: Tensor) -> None:
        self._successors[carried.node] = successor

    def close(self, flag: Tensor | None = None) -> None:
        """With a `flag`, a carried int64 scalar, the loop also ends after an iteration that leaves 0 in that."""
        builder = self.builder
        self.update(self.counter, self.counter + 1)
        attrs: dict[str, Any] = {}
        if flag is not None:
            attrs["flag"] = flag.node.attrs["slot"]
        if self._finals:
            attrs |= {"lengths": tuple(self._finals), "finals": tuple(self._finals.values())}
        pairs = (x for carried in self._carried for x in (carried, self._successors[carried.node]))
        self._closing = builder.make(Op.LOOP, *pairs, size=self.count, **attrs)
        if self.resizes:
            # A graph keeps all its lengths, so this keeps the loop that gives those in the body their values.
            self.iterations()

    def iterations(self) -> Dim:
        """Once it is closed: how many there were."""
        return self.builder.measure(self.final(self.counter))

    def final(self, carried: Tensor) -> Tensor:
        """Once it is closed: the value after the last iteration."""
        shape = tuple(self._finals.get(length, length) for length in carried.shape)
        changes = {} if shape == carried.shape else {"lengths": shape}
        return self.builder.make(Op.FINAL, self._closing, carried, **changes)


def _copy(value: ArrayLike, dtype: DTypeLike | None) -> Array:
    if isinstance(value, np.ndarray) and dtype is None and value.dtype.isnative and value.dtype.name in KINDS:
        if value.size > 1 and not any(value.strides):
            return np.broadcast_to(np.array(value.flat[0]), value.shape)
        if value.flags.c_contiguous and isinstance(owner_of(value), bytes | MappedFile):
            return np.asarray(value)
    try:
        with np.errstate(over="ignore"):
            return np.array(value, as_dtype(np.asarray(value).dtype if dtype is None else dtype), order="C")
    except (OverflowError, TypeError, ValueError) as error:
        raise GraphkilnError(f"cannot make a constant of {value!r:.60}: {error}") from None
