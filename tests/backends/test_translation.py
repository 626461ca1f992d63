"""The language of kernels means what Python does, and its index arithmetic what `ir.dims` does."""

import itertools

import pytest

from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.source import Source
from tests.native_calls import call_native
from tests.support import HOST

BODIES = {
    "division": "return x // y * 1000 + x % y if y else 0",
    "constants": "return x // 8 + x % 8 * 100 + x // 7 * 10_000 + x % 7 * 1_000_000 - -3",
    "bools": "return (x < y) + 2 * ((x == 0) | (y > 1)) + max(x, y, 2) * min(x, y) - -(x > 0)",
    "conditions": "return 1 if 0 <= x < y and not y == 3 or x == -8 else 2",
    "swap": "a, b = x, y\n    for i in range(3):\n        a, b = b, a + b * i\n    return a * 100 + b",
    "stale": "a = x\n    b = a + 1\n    if y > 0:\n        a += 5\n    return a + 1 + b * 100",
    "jumps": """total = i = 0
    while i < x:
        i += 1
        if i % 2:
            continue
        for j in range(y, 9, 2):
            if j > i:
                break
            total += j + 1
    return total""",
}


def compiled(body):
    source = Source(name := f"{abi.MICRO_KERNEL}f", f"def {name}(x, y):\n    {body}\n", ("length", "length"))
    ((_, binary),) = CpuBackend(HOST.cpu).build([source])
    exec(source.text, scope := {})
    return scope[name], lambda pairs: call_native(binary, name, pairs)


@pytest.mark.parametrize("name", BODIES)
def test_integer_code_agrees_with_python(name):
    expected, actual = compiled(BODIES[name])
    pairs = list(itertools.product(range(-17, 18), range(-4, 9)))
    assert actual(pairs) == [expected(*pair) for pair in pairs]


def test_division_by_zero_gives_zero():
    _, actual = compiled("return x // y + x % y")
    assert actual([(x, 0) for x in (-3, 0, 5)]) == [0, 0, 0]
