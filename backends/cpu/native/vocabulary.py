"""Every name and operator that a generated kernel may use."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.native import keys, pairs
from graphkiln.backends.cpu.native.primitives import Primitive
from graphkiln.backends.cpu.native.scalars import ON_SCALARS
from graphkiln.backends.cpu.tile import (
    amx,
    arithmetic,
    block_operands,
    blocks,
    codes,
    compress,
    couples,
    depthwise,
    functions,
    halves,
    matrix,
    memory,
    rounding,
    sorting,
    system,
    winograd,
)
from graphkiln.backends.cpu.tile.vec import Pointer, Vec, call_micro_kernel, select
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.ir.dtypes import KINDS, as_dtype

_AS_ON_VEC = (
    operator.add, operator.sub, operator.mul, operator.truediv, operator.and_, operator.or_, operator.xor,
    operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, operator.neg, operator.invert,
)  # fmt: skip
_PURE_OPERATORS: dict[object, Callable[..., Any]] = {
    **{function: function for function in _AS_ON_VEC},
    operator.floordiv: arithmetic.floor_div,
    operator.mod: arithmetic.floor_mod,
    operator.lshift: arithmetic.shift_left,
    operator.rshift: arithmetic.shift_right,
    "min": arithmetic.variadic(arithmetic.minimum),
    "max": arithmetic.variadic(arithmetic.maximum),
    "broadcast": arithmetic.variadic(arithmetic.broadcast),
}
OPERATORS: dict[object, Any] = {
    **{name: Primitive(function, ON_SCALARS.get(name), pure=True) for name, function in _PURE_OPERATORS.items()},
    operator.getitem: Primitive(system.read),
    operator.setitem: Primitive(system.write),
}


def _fill(x: Vec, lanes: int) -> Vec:
    return x.splat(lanes)


def _reinterpreter(name: str) -> Callable[[Vec], Vec]:
    return lambda x: x.bits_as(as_dtype(name))


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "abs": Vec.__abs__,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "pow": functions.power,
    **{name: getattr(functions, name) for name in functions.ULP_BOUNDS},
    "exp_below": functions.exp_below,
    "one_plus_exp": functions.one_plus_exp,
    "exp_to_one": functions.exp_to_one,
    "anywhere": Vec.any,
    "trunc_div": arithmetic.trunc_div,
    "rem": arithmetic.rem,
    "larger": arithmetic.larger,
    "smaller": arithmetic.smaller,
    "where": select,
    **{f"as_{TYPE_NAMES[name]}": _reinterpreter(name) for name in TYPE_NAMES if KINDS[name] != "b"},
    "holds": lambda mask: replace(mask, weak=True),
    "fill": _fill,
    "zeros_like": lambda x: x.full(0),
    "reduce_add": lambda x: arithmetic.fold(x, operator.add),
    "reduce_mul": lambda x: arithmetic.fold(x, operator.mul),
    "reduce_min": lambda x: arithmetic.fold(x, arithmetic.minimum),
    "reduce_max": lambda x: arithmetic.fold(x, arithmetic.maximum),
    "reduce_larger": lambda x: arithmetic.fold(x, arithmetic.larger),
    **{
        function.__name__: function
        for function in (
            memory.arange, memory.first, memory.load, memory.load_strided, memory.gather, memory.store, memory.scatter,
            memory.load_spaced, memory.load_stretched, memory.store_interleaved, memory.not_negative,
            memory.count_lanes, arithmetic.same_sign, arithmetic.same_quotient, sorting.ordered,
            compress.store_wanted, compress.store_pairs, compress.store_positions,
            memory.distance, memory.keep, memory.checked, memory.prefetch, memory.prefetch_to_write,
            matrix.thin_dot, matrix.thin_dot_transposed, matrix.dot, matrix.dot_transposed, matrix.transpose,
            winograd.to_points, winograd.from_points, system.flush_denormals, amx.set_up_tiles,
            rounding.round_rows, rounding.round_panel, depthwise.slide, depthwise.slide_bytes,
            depthwise.slide_down, codes.to_codes, codes.nearest_step, codes.look_up_codes,
            halves.find_scales, halves.round_queries, halves.round_weights, halves.pack_keys, halves.pack_values,
            halves.thin_scores, halves.thin_values,
            block_operands.quantize, block_operands.unpack_panel, blocks.integer_dot,
            couples.couple_rows, couples.couple_columns, couples.dot_of_couples,
        )
    },
}  # fmt: skip
_CONSTANTS = {"inf": math.inf, "nan": math.nan} | block_operands.FORMAT_NUMBERS
_CONSTANTS |= {row.name: number for number, row in enumerate(TABLE)}
_COMMON = OPERATORS | _CONSTANTS | {name: Primitive(function) for name, function in _PRIMITIVES.items()}
# A kernel's subscripts are typed, and unlike the dispatcher's not atomic.
_COMMON |= {operator.getitem: Primitive(memory.element), operator.setitem: Primitive(memory.set_element)}
_COMMON |= {function.__name__: function for function in (*pairs.FUNCTIONS, *keys.FUNCTIONS)}


def _converter(name: str, native_half: bool) -> Primitive:
    """`f32(x)` converts a tile, makes one of a number, or retypes a pointer."""

    def convert(x: Vec | Pointer) -> Vec | Pointer:
        dtype = as_dtype(name)
        if isinstance(x, Pointer):
            return x.retyped(dtype)
        return arithmetic.cast(x, dtype, native_half)

    return Primitive(convert, pure=True)


@cache
def vocabulary(native_half: bool) -> dict[object, Any]:
    return _COMMON | {short: _converter(name, native_half) for name, short in TYPE_NAMES.items()}


@cache
def micro_kernel(name: str) -> Primitive:
    """A call of another generated function, which is linked in later."""

    def call(*args: Vec | Pointer) -> None:
        call_micro_kernel(name, *args)

    return Primitive(call)
