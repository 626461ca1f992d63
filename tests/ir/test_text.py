import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphkiln as gk
from graphkiln.compiler.pipeline import optimize
from graphkiln.ir.dtypes import KINDS, as_dtype
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import f32, graph_of, random

FORMAT_1 = """\
gkir(1, 'counter')
v0: float32[rows, 2] = input(name='x')
v1: float32[2] = state(name='total', value=[1.0, -inf])
v2: float32[1, 2] = reduce(v0, combine=add, axes=[0], origin='sum', names=['column sums'])
v3: float32[2] = reshape(v2)
v4: float32[2] = max(v1, v3)
v5: float32[9] = constant(value='AAAAAAAAgD8AAABAAABAQAAAgEAAAKBAAADAQAAA4EAAAABB')
v6: float32[min(rows, 4)] = slice(v5, starts=[8], steps=[-2])
require(rows, '<=', 100, 'limit')
update(v1, v4)
output('y', v4)
output('z', v6)
end()
"""


def test_format_1_reads_runs_and_prints():
    graph = from_text(FORMAT_1)
    assert to_text(graph) == FORMAT_1
    y, z = gk.compile(graph)(f32([0, -1], [0, -2]))
    assert (y.tolist(), z.tolist()) == ([1, -3], [8, 6])


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (4, 5)])
def test_constants_keep_their_values(dtype, shape):
    value = random(*shape, dtype=dtype)
    builder = gk.Builder()
    parsed = from_text(to_text(builder.build({"y": builder.constant(value)})))
    result = interpret(parsed, {})["y"]
    assert (result.dtype, result.shape, result.tobytes()) == (as_dtype(dtype), shape, value.tobytes())


@given(st.text())
def test_any_name_stays_text(name):
    builder = gk.Builder(name)
    with builder.scope(name):
        y = builder.name(name, -builder.input(name, "int8", []))
    parsed = from_text(to_text(builder.build({name: y})))
    assert (parsed.name, *parsed.names, *parsed.outputs, parsed.outputs[name].origin) == (name,) * 4


def test_guards_of_removed_nodes_are_kept():
    graph = from_text(to_text(optimize(graph_of(lambda x: x.reshape(-1, 2).reshape(x.shape), x=["n"]))))
    with pytest.raises(gk.GraphkilnError, match="n = 3"):
        interpret(graph, {"x": np.zeros(3, "f")})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("end()\n", "", "truncated"),
        ("gkir(1,", "gkir(2,", "line 1: this is format 2.*upgrade"),
        ("gkir(1, 'counter')", "import os", "line 1: this is not gkir"),
        ("max(v1, v3)", "maxi(v1, v3)", "line 6: 'maxi' is not an op"),
        ("max(v1, v3)", "max(v1, v9)", "line 6: v9 is not a value defined above"),
        ("max(v1, v3)", "max(v1)", "line 6: .*takes 2 operands"),
        ("v4: float32[2]", "v4: float32[3]", r"line 6: v4 is float32\[2\], not float32\[3\]"),
        ("v3: float32[2]", "v3: float32[7]", "line 5: reshape .* holds its 2 elements, not 7"),
        ("v5: float32[9]", "v5: float32[8]", "line 7: v5 has 9 values"),
        ("v5: float32[9]", "v5: complex64[9]", "line 7: dtype complex64 is not supported"),
        ("value=[1.0, -inf]", "value=...", "line 3: this weight was left out"),
        ("starts=[8]", "starts=[other]", "uses the length other"),
        ("name='x'", "name=__import__('os').getcwd()", "line 2: cannot read"),
        ("update(v1, v4)", "update(v1, v5)", r"state 'total' is float32\[2\], but its update"),
        ("output('z'", "output('y'", "output 'y' is given twice"),
    ],
)
def test_damage_is_named(old, new, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        from_text(FORMAT_1.replace(old, new))


def test_a_slice_cannot_leave_its_tensor():
    model = gk.compile(from_text(FORMAT_1.replace("starts=[8]", "starts=[2]")))
    with pytest.raises(gk.GraphkilnError, match=r"'slice' needs .* rows = 3"):
        model(np.zeros((3, 2), "f"))


@settings(max_examples=500)
@given(st.integers(0, len(FORMAT_1)), st.integers(0, 6), st.text("v019[](),=-'. \n", max_size=3))
def test_an_edit_parses_or_is_refused(position, cut, pasted):
    try:
        graph = from_text(FORMAT_1[:position] + pasted + FORMAT_1[position + cut :])
    except gk.GraphkilnError as error:
        assert "\n" not in str(error)
    else:
        assert to_text(from_text(to_text(graph))) == to_text(graph)
