import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, symbol
from graphkiln.ir.dims.formulas import Formulas
from graphkiln.ir.dims.samples import ever_negative
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.text.syntax import parse_dim

m, n = symbol("m"), symbol("n")
i, j, k = (dims.of(Axis(*axis)) for axis in [("i", m), ("j", n), ("k", 6)])

# Each as (on dims, on plain integers).
OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.add, operator.sub, operator.mul)],
    (dims.FUNCTIONS["//"], lambda a, b: a // b if b else None),
    (dims.FUNCTIONS["%"], lambda a, b: a % b if b else None),
    (dims.minimum, min),
    (dims.maximum, max),
]
trees = st.recursive(
    st.sampled_from([m, n, i, j, k]) | st.integers(-4, 12),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
points = st.tuples(st.integers(1, 9), st.integers(1, 9)).flatmap(
    lambda ends: st.fixed_dictionaries(
        {"m": st.just(ends[0]), "n": st.just(ends[1])}
        | {name: st.integers(0, end - 1) for name, end in zip("ijk", (*ends, 6), strict=True)}
    )
)


def build(tree):
    return tree[0][0](build(tree[1]), build(tree[2])) if isinstance(tree, tuple) else tree


def compute(tree, point):
    """None where there is a division by zero."""
    if not isinstance(tree, tuple):
        return Sizes(point)(tree)
    args = compute(tree[1], point), compute(tree[2], point)
    return None if None in args else tree[0][1](*args)


@given(st.lists(trees, min_size=1, max_size=4), st.lists(st.tuples(st.sampled_from("mnijk"), st.integers(0, 9))))
def test_formulas_follow_their_symbols_as_those_change(forest, changes):
    found, formulas, point = list(map(build, forest)), Formulas(), dict.fromkeys("mnijk", 1)
    evaluate = formulas.compile_incremental(formulas.listed(map(formulas, found)))()
    for name, value in [("m", 1), *changes]:
        point[name] = value
        assert evaluate(point) == Sizes(point).shape(found)


def test_only_the_formulas_of_a_changed_symbol_are_evaluated_again():
    seen, formulas = [], Formulas()

    def noted(value):
        seen.append(value)
        return value

    calls = [formulas.let(f"noted({formulas(dim)})") for dim in (7, m, 10 * n, m + n)]
    evaluate = formulas.compile_incremental(formulas.listed(calls), noted)()
    assert evaluate({"m": 1, "n": 2}) == (7, 1, 20, 3)
    seen.clear()
    assert evaluate({"m": 1, "n": 3}) == evaluate({"m": 1, "n": 3}) == (7, 1, 30, 4)
    assert seen == [30, 4]


@settings(max_examples=2000)
@given(trees, trees, points)
def test_simplifying_printing_and_proving_are_sound(tree, other, point):
    dim, value, rival = build(tree), compute(tree, point), compute(other, point)
    if value is not None:
        assert Sizes(point)(dim) == Sizes(point)(dims.recombine(dim)) == value
        assert Sizes(point)(parse_dim(str(dim))) == value
        assert dims.bounds(dim)[0] <= value <= dims.bounds(dim)[1]
        assert rival is None or value <= rival or not dims.at_most(dim, build(other))


@pytest.mark.parametrize(
    ("dim", "text"),
    [
        (320 * n - 8, "n * 320 - 8"),
        ((m + 1) * (m - 1) - m * m, "-1"),
        (m * n * 384 // (n * 32), "m * 12"),
        ((i * n + j) // n, "i"),
        ((i * n + j) % n, "j"),
        ((i * 6 + k) // 12, "i // 2"),
        (n // 2 // 3, "n // 6"),
        (dims.recombine(i // n * n * 4 + i % n * 4 + k), "i * 4 + k"),
        (dims.minimum(n, n + 1), "n"),
        (dims.maximum(dims.maximum(n - 1, 0) - 1, 0), "max(n - 2, 0)"),
        (dims.broadcast(n, 1), "n"),
        (dims.broadcast(n, dims.minimum(n, 512)), "n"),
        (dims.broadcast(dims.broadcast(m, n), m), "broadcast(m, n)"),
    ],
)
def test_canonical_forms(dim, text):
    assert str(dim) == text


def test_equal_dims_are_one_object():
    assert (m + n) * 2 is 2 * n + m + m is pickle.loads(pickle.dumps(2 * (m + n)))


@pytest.mark.parametrize("text", ["", "n +", "1.5", "n ** 2", "exit()", "a.b", "True"])
def test_other_text_is_not_a_dim(text):
    with pytest.raises(GraphkilnError, match="is not a dimension"):
        parse_dim(text)


@settings(max_examples=500)
@given(trees)
def test_a_formula_is_its_start_and_its_strides(tree):
    start, strides = dims.by_axes(dim := build(tree))
    assert not any(isinstance(v, Axis) for part in (start, *dict(strides).values()) for v in dims.variables(part))
    assert start + sum(stride * dims.product(map(dims.of, atoms)) for atoms, stride in strides) == dim


@pytest.mark.parametrize("dim", [n - 1, m - n, 100 - n, i - 1, 3 - k, n // 2 - n % 2 - 1, dims.minimum(n, 7) - 7])
def test_a_false_claim_has_a_counterexample(dim):
    assert ever_negative(dim)


@pytest.mark.parametrize("dim", [m - 1 - i, n - 1 - m % n, n - n // 2, dims.broadcast(m, n)])
def test_an_empty_loop_or_a_division_by_zero_is_no_counterexample(dim):
    assert not ever_negative(dim)


def test_a_broadcast_takes_a_few_proofs_for_each_length(monkeypatch):
    claims, at_most = [], dims.at_most
    monkeypatch.setattr(dims, "at_most", lambda a, b: claims.append(b) or at_most(a, b))
    lengths = [symbol(f"batch{number}") for number in range(300)]
    assert len(dims.variables(dims.broadcast(*lengths))) == 300
    assert len(claims) <= 2 * 300
