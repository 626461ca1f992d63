"""Every pointwise op on every dtype, and the accuracy of the vector functions."""

import math
from dataclasses import replace

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.backends.cpu import targets
from graphkiln.backends.cpu.tile.functions import ULP_BOUNDS
from graphkiln.engine.devices import Device
from graphkiln.ir.dtypes import KINDS, as_dtype, extremes, kind
from graphkiln.ir.ops import POINTWISE, Op
from tests.support import HOST, every_backend, every_target, random, run

# The oldest CPU of the host's family: on x86, no FMA, no half conversions and no masked loads.
OLDEST = Device(replace(targets.BASELINE, triple=HOST.cpu.triple, cpu="generic"))
both_machines = pytest.mark.parametrize("device", [HOST, OLDEST], ids=["host", "oldest"])
every_machine = pytest.mark.parametrize("device", [*every_backend.args[1], pytest.param(OLDEST, id="oldest")])


def awkward(dtype):
    dtype = as_dtype(dtype)
    if kind(dtype) in "fs":
        values = [0, -0.0, 0.5, -1.5, 2.5, 3, -7, 127.9, -128.5, 255.5, 65519, 65520, 2**31, -(2**31), 2**63, 1e20]
        with np.errstate(over="ignore"):
            return np.array([*values, np.inf, -np.inf, np.nan], np.float64).astype(dtype)
    low, high = extremes(dtype)
    values = (low, low + 1, -9, -1, 0, 1, 2, 7, 8, 31, 64, high - 1, high)
    return np.array([value for value in values if low <= value <= high], dtype)


@every_target
@pytest.mark.parametrize("dtype", [name for name in KINDS if KINDS[name] != "s"])
def test_every_op(device, dtype):
    usable = [
        op
        for op, facts in POINTWISE.items()
        if KINDS[dtype] in facts.kinds and facts.arity < 3 and op not in (Op.CAST, Op.BITCAST)
    ]
    x = awkward(dtype)

    def function(a, b):
        return [*(a.builder.make(op, *(b, a)[: POINTWISE[op].arity]) for op in usable), ops.where(a < b, a, b)]

    run(function, x[:, None], x, device=device, rtol=1e-6, atol=1e-37)


@every_machine
@pytest.mark.parametrize("dtype", KINDS)
def test_every_cast(device, dtype):
    run(lambda x: [x.astype(other) for other in KINDS], awkward(dtype), device=device, rtol=0, atol=0)


@every_backend
@pytest.mark.parametrize("dtype", KINDS)
def test_constants_are_printed_exactly(device, dtype):
    x = awkward(dtype)
    chosen = [x[0], x[1], x[-1], x[-2], random(dtype=dtype)[()]]
    run(
        lambda x: [y for c in chosen for y in (ops.where(x == x, c, x), ops.maximum(x, c))],
        x,
        device=device,
        rtol=0,
        atol=0,
    )


@every_machine
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_storage_types_convert_exactly(device, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(as_dtype(dtype))
    wide = run(lambda x: x.astype("float32"), every, device=device, rtol=0, atol=0)
    finite = np.sort(wide[np.isfinite(wide)]).astype(np.float64)
    ties = ((finite[1:] + finite[:-1]) / 2).astype("f")
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    run(lambda x: x.astype(dtype), near, device=device, rtol=0, atol=0)


def test_arithmetic_on_a_storage_type_rounds_as_numpy_does():
    a, b = random(300, dtype="float16"), random(300, dtype="float16", seed=1)
    np.testing.assert_array_equal(run(lambda a, b: a * b + a / b, a, b), a * b + a / b)


@both_machines
@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_ulp_bounds(device, name):
    spread = np.arange(0x00800000, 0x7F800000, 9973, dtype=np.uint32).view(np.float32)
    near_zeros = (np.arange(1, 100_000) * (math.pi / 2)).astype("f")
    x = np.concatenate([spread, -spread, np.linspace(-10, 10, 500_001, dtype="f"), near_zeros])
    actual = run(getattr(ops, name), x, device=device, atol=2e-38)
    with np.errstate(all="ignore"):
        exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(np.float64))
    normal = (abs(exact) > 2e-38) & (abs(exact) < 3.4e38)
    ulps = abs(actual[normal] - exact[normal]) / np.spacing(abs(exact[normal]).astype("f")).astype(np.float64)
    assert ulps.max() <= ULP_BOUNDS[name]
