"""Tiles and pointers while IR is being emitted. Their operators emit instructions, with the interpreter's semantics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from llvmlite import ir

from graphkiln.ir.dtypes import BOOL, INT64, DType, Scalar, kind

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
Operand: TypeAlias = "Vec | Scalar"


def element_type(dtype: DType) -> Any:
    """In a register. Storage types are held as their bits."""
    if kind(dtype) == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return I1 if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def memory_type(dtype: DType) -> Any:
    return I8 if dtype == BOOL else element_type(dtype)


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), args)


def on_x86(b: Any) -> bool:
    return bool(b.module.triple.startswith("x86_64"))


def suffix(vector: Any) -> str:
    """How an intrinsic's name spells a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _instruction(floats: str, signed: str, unsigned: str = "") -> Callable[[Vec, Operand], Vec]:
    def emit(left: Vec, right: Operand) -> Vec:
        x, y = unify(left, right)
        name = {"f": floats, "i": signed}.get(kind(x.dtype), unsigned or signed)
        return x.like(getattr(x.b, name)(x.value, y.value))

    return emit


def _reflected(emit: Callable[[Vec, Operand], Vec]) -> Callable[[Vec, Operand], Vec]:
    return lambda right, left: emit(*unify(left, right))


def _comparison(symbol: str) -> Callable[[Vec, Operand], Vec]:
    def emit(left: Vec, right: Operand) -> Vec:
        x, y = unify(left, right)
        floats = x.b.fcmp_unordered if symbol == "!=" else x.b.fcmp_ordered
        compare = {"f": floats, "i": x.b.icmp_signed}.get(kind(x.dtype), x.b.icmp_unsigned)
        return Vec(x.b, compare(symbol, x.value, y.value), BOOL, x.weak)

    return emit


@dataclass(frozen=True, eq=False)
class Vec:
    b: Any  # The IRBuilder.
    value: Any  # Always of vector type.
    dtype: DType
    weak: bool = False  # One of Numba's own scalars, a literal or an index. It takes the dtype of the tile it meets.

    @classmethod
    def of(cls, b: Any, scalar: Any, dtype: DType, weak: bool = False) -> Vec:
        if isinstance(scalar, ir.Constant):
            return cls(b, ir.VectorType(scalar.type, 1)([scalar]), dtype, weak)
        return cls(b, b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0)), dtype, weak)

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def scalar(self) -> Any:
        """Lane 0. Where that is at hand, LLVM is spared an instruction to remove."""
        if isinstance(self.value, ir.Constant) and self.value.constant:
            return self.value.constant[0]
        if isinstance(self.value, ir.InsertElement) and self.lanes == 1:
            return self.value.operands[1]
        return self.b.extract_element(self.value, I32(0))

    def like(self, value: Any) -> Vec:
        return replace(self, value=value)

    def type_as(self, dtype: DType) -> Any:
        return ir.VectorType(element_type(dtype), self.lanes)

    def full(self, value: Scalar) -> Vec:
        number = float(value) if kind(self.dtype) == "f" else int(value)
        return self.like(self.value.type([number] * self.lanes))

    def shuffle(self, positions: Sequence[int], other: Vec | None = None) -> Vec:
        mask = ir.VectorType(I32, len(positions))(list(positions))
        return self.like(self.b.shuffle_vector(self.value, (self if other is None else other).value, mask))

    def splat(self, lanes: int) -> Vec:
        assert self.lanes in (1, lanes), f"tiles of {self.lanes} and {lanes} lanes meet"
        return replace(self if self.lanes == lanes else self.shuffle([0] * lanes), weak=False)

    def bits_as(self, dtype: DType) -> Vec:
        return Vec(self.b, self.b.bitcast(self.value, self.type_as(dtype)), dtype)

    def intrinsic(self, name: str, *others: Operand) -> Vec:
        x, *rest = unify(self, *others)
        return x.like(call(x.b, f"llvm.{name}.{suffix(x.value.type)}", x.value.type, x.value, *(v.value for v in rest)))

    def convert(self, dtype: DType) -> Vec:
        """LLVM's own conversion. A float must be in the range of the integer type that it is converted to."""
        b, source, target = self.b, kind(self.dtype), kind(dtype)
        wider = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if dtype == self.dtype:
            return replace(self, weak=False)
        if dtype == BOOL:
            return replace(self != 0, weak=False)
        if source == "f":
            emit = {"f": b.fpext if wider else b.fptrunc, "i": b.fptosi, "u": b.fptoui}[target]
        elif target == "f":
            emit = b.sitofp if source == "i" else b.uitofp
        else:
            emit = (b.sext if source == "i" else b.zext) if wider else b.trunc
        return Vec(b, emit(self.value, self.type_as(dtype)), dtype)

    def any(self) -> Vec:
        """Whether a mask holds in some lane."""
        return Vec.of(self.b, call(self.b, f"llvm.vector.reduce.or.{suffix(self.value.type)}", I1, self.value), BOOL)

    __add__ = __radd__ = _instruction("fadd", "add")
    __mul__ = __rmul__ = _instruction("fmul", "mul")
    __sub__ = _instruction("fsub", "sub")
    __truediv__ = _instruction("fdiv", "sdiv", "udiv")  # On integers, this and the next two can trap or give poison.
    __lshift__ = _instruction("", "shl")
    __rshift__ = _instruction("", "ashr", "lshr")
    __and__ = _instruction("", "and_")
    __or__ = _instruction("", "or_")
    __xor__ = _instruction("", "xor")
    __rsub__ = _reflected(__sub__)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return self.like(self.b.fneg(self.value)) if kind(self.dtype) == "f" else 0 - self

    def __invert__(self) -> Vec:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs") if kind(self.dtype) == "f" else select(self < 0, -self, self)


def unify(*operands: Operand) -> list[Vec]:
    """Gives all operands the dtype of the tiles among them, and one number of lanes."""
    vecs = [operand for operand in operands if isinstance(operand, Vec)]
    model = max(vecs, key=lambda vec: (not vec.weak, vec.lanes))

    def fit(x: Operand) -> Vec:
        if not isinstance(x, Vec):
            return model.full(x)
        assert x.weak or x.dtype == model.dtype, f"tiles of {x.dtype} and {model.dtype} meet"
        return model.like(x.convert(model.dtype).splat(model.lanes).value)

    return [fit(operand) for operand in operands]


def select(condition: Vec, a: Operand, b: Operand) -> Vec:
    x, y = unify(a, b)
    if condition.lanes > x.lanes:
        x, y = x.splat(condition.lanes), y.splat(condition.lanes)
    return x.like(x.b.select(condition.splat(x.lanes).value, x.value, y.value))


def fma(a: Vec, b: Operand, c: Operand) -> Vec:
    """Fused where the target can. Nothing else is ever contracted, so a recomputed value has the same bits."""
    return a.intrinsic("fmuladd", b, c)


def opaque(x: Vec, *spared: Vec) -> Vec:
    """Keeps LLVM from merging or reordering what makes a tile and what uses it, which would take more registers.

    What makes `x` may not overwrite the registers of the `spared` tiles.
    """
    register, values = "v" if on_x86(x.b) else "w", [each.value for each in (x, *spared)]
    signature = ir.FunctionType(x.value.type, [value.type for value in values])
    constraints = ",".join([f"={register}", "0", *[register] * len(spared)])
    return x.like(x.b.asm(signature, "", constraints, values, side_effect=True))


def integer(b: Any, value: int) -> Vec:
    return Vec.of(b, I64(value), INT64, weak=True)


@dataclass(frozen=True)
class Pointer:
    b: Any
    value: Any
    dtype: DType

    def __add__(self, elements: Vec | int) -> Pointer:
        offset = elements.scalar if isinstance(elements, Vec) else I64(elements)
        return replace(self, value=self.b.gep(self.value, [offset]))

    def __sub__(self, elements: Vec) -> Pointer:
        return self + -elements

    def retyped(self, dtype: DType) -> Pointer:
        return Pointer(self.b, self.to(memory_type(dtype)), dtype)

    def to(self, pointee: Any) -> Any:
        return self.b.bitcast(self.value, pointee.as_pointer())


def on_stack(b: Any, dtype: DType, count: int) -> Pointer:
    """Memory of the function's own, which LLVM does not move to registers."""
    with b.goto_block(b.function.entry_basic_block):
        b.position_at_start(b.block)
        start = b.alloca(memory_type(dtype), count)
        start.align = 64
        b.asm(ir.FunctionType(ir.VoidType(), [start.type]), "", "r", [start], side_effect=True)
    return Pointer(b, start, dtype)


class Variable:
    """A tile that changes in a loop or a branch. LLVM keeps it in registers.

    On Arm a vector of one int64 would live in a vector register, so an index is kept as a scalar there.
    """

    def __init__(self, initial: Vec, scalar: bool = False) -> None:
        self._like, self._scalar = initial, scalar or (initial.weak and initial.lanes == 1 and not on_x86(initial.b))
        with initial.b.goto_block(initial.b.function.entry_basic_block):
            initial.b.position_at_start(initial.b.block)
            self._slot = initial.b.alloca(initial.value.type.element if self._scalar else initial.value.type)
        self.set(initial)

    def get(self) -> Vec:
        like, value = self._like, self._like.b.load(self._slot)
        return Vec.of(like.b, value, like.dtype, like.weak) if self._scalar else like.like(value)

    def set(self, value: Vec) -> None:
        value.b.store(value.scalar if self._scalar else value.value, self._slot)


@contextmanager
def repeat(count: Vec, scalar: bool = False) -> Iterator[Vec]:
    """A loop from 0 to `count - 1`. LLVM sees through a `scalar` counter, and turns its multiples into additions."""
    b = count.b
    counter = Variable(integer(b, 0), scalar)
    test, body, after = (b.append_basic_block(name) for name in ("test", "body", "after"))
    b.branch(test)
    b.position_at_end(test)
    b.cbranch((counter.get() < count).scalar, body, after)
    b.position_at_end(body)
    yield counter.get()
    counter.set(counter.get() + 1)
    b.branch(test)
    b.position_at_end(after)


def branch(condition: Vec, usual: Callable[[], Vec], otherwise: Callable[[], Vec]) -> Vec:
    """Unlike `select`, runs only one side."""
    b, arrivals = condition.b, []
    with b.if_else(condition.scalar, likely=True) as blocks:
        for block, emit in zip(blocks, (usual, otherwise), strict=True):
            with block:
                arrivals.append((emit(), b.block))
    phi = b.phi(arrivals[0][0].value.type)
    for result, block in arrivals:
        phi.add_incoming(result.value, block)
    return arrivals[0][0].like(phi)


def call_micro_kernel(name: str, *args: Vec | Pointer) -> None:
    b = args[0].b
    call(b, name, I64, *(b.ptrtoint(x.value, I64) if isinstance(x, Pointer) else x.convert(INT64).scalar for x in args))
