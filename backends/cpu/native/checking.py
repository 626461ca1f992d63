"""Runs a row of the table and its twin on the same operands. This is in a compile process, which a fault may end."""

import ctypes
from collections.abc import Callable

import llvmlite.binding as llvm
import numpy as np

from graphkiln.backends.cpu.micro_kernels import TABLE, TILE_SIDE, MicroKernel
from graphkiln.base.tiles import may_use_tiles
from graphkiln.ir.dtypes import FLOAT32, Array, kind
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import CACHE_LINE, Target

_STEPS = 11  # Several turns of a paired loop and of a gathering one, and some left over.
_HEADER = 1024  # The elements before each operand, where a block's header would be.


def agrees_with_twin(name: str, target: Target, build: Callable[[Source, Target], bytes]) -> bool:
    """The operands are such that every sum is exact, so the two must have the same bits."""
    rows = {row.name: row for row in TABLE}
    row, twin = rows[name], rows[rows[name].twin]
    if row.on_tiles and not may_use_tiles():
        return False
    lanes = target.lanes(FLOAT32)
    height, columns = (2 * TILE_SIDE, 2 * TILE_SIDE) if row.on_tiles else (row.shape[0], lanes)
    step = row.shape[2] * row.pieces
    pitch = _STEPS * step + CACHE_LINE
    a, b = _operands(row, _HEADER + height * pitch, _HEADER + _STEPS * step * columns)
    operands = f"(c, {columns}), (a, {pitch}, {step}), (b, {step * columns})"
    results = []
    for each in row, twin:
        function = f"{abi.MICRO_KERNEL}check"
        text = f"""def {function}(c, a, b, rows, steps):
    set_up_tiles(True, {each.name})
    dot({operands}, rows, steps, {height}, {columns}, {lanes}, add=rows == 0, micro={each.name})
    set_up_tiles(False, {each.name})
"""
        params = row.sums.name, row.left.name, row.right.name, "length", "length"
        c = np.zeros((height, height, columns), row.sums)
        engine = _load(build(Source(function, text, params), target))
        run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(engine.get_function_address(function))
        for count, sums in enumerate(c, 1):
            run(sums.ctypes.data, a[_HEADER:].ctypes.data, b[_HEADER:].ctypes.data, count, _STEPS)
        results.append(c)
    ours, twins = results
    return bool(ours.any()) and np.array_equal(ours, twins)


def _operands(row: MicroKernel, left: int, right: int) -> tuple[Array, Array]:
    """Integers take their whole range, unless the row would saturate. It has no outliers then."""
    rng, operands = np.random.default_rng(0), []
    for dtype, count in (row.left, left), (row.right, right):
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if kind(dtype) in "iu" else (-99, 99)
        operands.append(rng.integers(low, high, count, endpoint=True).astype(dtype))
    a, b = operands
    if row.saturates:
        b >>= 1
        b[:_HEADER] = 0
    return a, b


def _load(binary: bytes) -> llvm.ExecutionEngine:
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return engine
