"""What the dispatcher needs beyond tiles: shared words, the clock, sleep, indirect calls, and the float mode."""

from typing import Any

from llvmlite import ir

from graphkiln.backends.cpu.tile.vec import I8, I32, I64, Pointer, Vec, call, integer, on_x86, select
from graphkiln.ir.dtypes import INT64

_VOID = ir.VoidType()

# A floating-point mode is the bits in which the control register differs from IEEE 754's defaults.
STANDARD_MODE = 0
_FLUSHING = 0x8040
_STANDARD_MXCSR = 0x1FBF  # The exception flags are set already, since to raise one is slow on some cores.


def _word(b: Any, value: Any) -> Vec:
    return Vec.of(b, value, INT64, weak=True)


def _temporary(b: Any, pointee: Any) -> Any:
    with b.goto_entry_block():
        return b.alloca(pointee)


def words(address: Vec) -> Pointer:
    return Pointer(address.b, address.b.inttoptr(address.scalar, I64.as_pointer()), INT64)


def address_of(pointer: Pointer) -> Vec:
    return _word(pointer.b, pointer.b.ptrtoint(pointer.value, I64))


def read(pointer: Pointer, at: Vec) -> Vec:
    return _word(at.b, at.b.load_atomic((pointer + at).value, "acquire", align=8))


def write(pointer: Pointer, at: Vec, value: Vec) -> None:
    at.b.store_atomic(value.scalar, (pointer + at).value, "release", align=8)


def fetch_add(pointer: Pointer, value: Vec) -> Vec:
    return _word(value.b, value.b.atomic_rmw("add", pointer.value, value.scalar, "acq_rel"))


def exchange(pointer: Pointer, value: Vec) -> Vec:
    return _word(value.b, value.b.atomic_rmw("xchg", pointer.value, value.scalar, "acq_rel"))


def compare_exchange(pointer: Pointer, expected: Vec, value: Vec) -> Vec:
    """Returns the word that it found."""
    b = value.b
    return _word(b, b.extract_value(b.cmpxchg(pointer.value, expected.scalar, value.scalar, "acq_rel", "acquire"), 0))


def invoke(entry: Vec, frame: Pointer, slots: Vec, task: Vec, scratch: Vec) -> None:
    args = [address_of(frame).scalar, slots.scalar, task.scalar, scratch.scalar]
    entry.b.call(entry.b.inttoptr(entry.scalar, ir.FunctionType(_VOID, [I64] * 4).as_pointer()), args)


def nanoseconds(clock: Vec) -> Vec:
    b = clock.b
    time = Pointer(b, b.bitcast(_temporary(b, ir.ArrayType(I64, 2)), I64.as_pointer()), INT64)
    call(b, "clock_gettime", I32, b.trunc(clock.scalar, I32), time.value)
    return _word(b, b.load(time.value)) * 10**9 + _word(b, b.load((time + 1).value))


def relax(yielding: Vec) -> None:
    """One turn of a spin loop. `yielding` also offers the core to any thread that is waiting for one."""
    b = yielding.b
    if on_x86(b):
        call(b, "llvm.x86.sse2.pause", _VOID)
    else:
        call(b, "llvm.aarch64.hint", _VOID, I32(1))
    with b.if_then(yielding.scalar):
        call(b, "sched_yield", I32)


def _pthread(name: str, first: Pointer, second: Any = None) -> None:
    call(first.b, f"pthread_{name}", I32, first.value, *([] if second is None else [second]))


def make_waitable(mutex: Pointer, condition: Pointer) -> None:
    for kind, place in ("mutex", mutex), ("cond", condition):
        _pthread(f"{kind}_init", place, place.value.type(None))


def lock(mutex: Pointer) -> None:
    _pthread("mutex_lock", mutex)


def unlock(mutex: Pointer) -> None:
    _pthread("mutex_unlock", mutex)


def wait(condition: Pointer, mutex: Pointer) -> None:
    _pthread("cond_wait", condition, mutex.value)


def signal(condition: Pointer) -> None:
    _pthread("cond_signal", condition)


def exchange_mode(mode: Vec) -> Vec:
    """Sets this thread's floating-point mode, and returns the mode before."""
    b = mode.b
    if on_x86(b):
        register = _temporary(b, I32)
        call(b, "llvm.x86.sse.stmxcsr", _VOID, b.bitcast(register, I8.as_pointer()))
        before = _word(b, b.zext(b.load(register), I64)) ^ _STANDARD_MXCSR
    else:
        before = _word(b, call(b, "llvm.aarch64.get.fpcr", I64))
    set_mode(mode)
    return before


def set_mode(mode: Vec) -> None:
    b = mode.b
    if on_x86(b):
        register = _temporary(b, I32)
        b.store(b.trunc((mode ^ _STANDARD_MXCSR).scalar, I32), register)
        call(b, "llvm.x86.sse.ldmxcsr", _VOID, b.bitcast(register, I8.as_pointer()))
    else:
        call(b, "llvm.aarch64.set.fpcr", _VOID, mode.scalar)


def flush_denormals(flush: Vec) -> None:
    """Starts or stops counting denormals as zero. Arm keeps them: there they are fast, and a change of mode is slow."""
    if on_x86(flush.b):
        set_mode(select(flush, integer(flush.b, _FLUSHING), STANDARD_MODE))
