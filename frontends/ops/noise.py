"""Random numbers. Each is a hash of the run's number, its op's stream and its position, so all devices agree."""

import hashlib
import math
from numbers import Real

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.ops.basic import cos, like, log, rounds_once, sqrt
from graphkiln.frontends.tensor import Operand, Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from graphkiln.ir.plan import RANDOM_STATE

_GOLDEN = 0x9E3779B97F4A7C15  # The step between the counters of splitmix64.
_SIGNIFICANDS = {FLOAT32: (24, INT32), FLOAT64: (53, INT64)}  # Their bits, and an integer that converts quickly.


@rounds_once
def random_uniform(x: Tensor, low: Operand = 0, high: Operand = 1, *, seed: float | None = None) -> Tensor:
    """New numbers in each run, in the shape and dtype of `x`. Two ops draw the same only if they are given one seed."""
    return _unit(_bits(x, seed), x.dtype) * (like(x, high) - like(x, low)) + like(x, low)


@rounds_once
def random_normal(x: Tensor, mean: Operand = 0, std: Operand = 1, *, seed: float | None = None) -> Tensor:
    """Like `random_uniform`, through the Box-Muller transform."""
    bits = _bits(x, seed)
    others = bits << 32 if x.dtype == FLOAT32 else _mix(bits + _GOLDEN)
    radius = sqrt(log(1 - _unit(bits, x.dtype)) * -2)
    return radius * cos(_unit(others, x.dtype) * (2 * math.pi)) * like(x, std) + like(x, mean)


def _unit(bits: Tensor, dtype: DType) -> Tensor:
    """At least 0, and less than 1."""
    if dtype not in _SIGNIFICANDS:
        raise GraphkilnError(f"random numbers must be floats, not {dtype}")
    count, integer = _SIGNIFICANDS[dtype]
    return (bits >> (64 - count)).astype(integer).astype(dtype) * 2.0**-count


def _bits(x: Tensor, seed: float | None) -> Tensor:
    builder = x.builder
    if not isinstance(seed, Real | None):
        raise GraphkilnError(f"a seed must be a number, not {seed!r:.40}")
    builder.draws += 1
    name = f"op {builder.draws}" if seed is None else f"seed {int(seed) if seed % 1 == 0 else float(seed)}"
    key = _mix(_mix(_run_number(builder)) + int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))
    for loop in builder.loops:  # Each iteration of a loop draws anew.
        key = _mix(key + loop.counter.astype(np.uint64))
    return _mix(builder.arange(dims.product(x.shape)).reshape(x.shape).astype(np.uint64) * _GOLDEN + key)


def _run_number(builder: Builder) -> Tensor:
    for state in builder.updates:
        if state.attrs.get("name") == RANDOM_STATE:
            return Tensor(builder, state)
    number = builder.state(RANDOM_STATE, np.uint64(0))
    with builder.within(()):
        builder.update(number, number + 1)
    return number


def _mix(z: Tensor) -> Tensor:
    """The finaliser of splitmix64: a bijection in which each bit depends on all."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)
