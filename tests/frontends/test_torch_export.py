"""`gk.compile` of a program from `torch.export`."""

import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.export._patches import register_lstm_while_loop_decomposition

import graphkiln as gk
from graphkiln.frontends.torch.exported import import_program
from tests.frontends.torch_support import Function, assert_matches, export, inference, interpreted  # noqa: F401


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(3, 2)
        self.register_buffer("total", torch.ones(2))

    def forward(self, rows, scale):
        self.total += self.dense(rows).sum(0)
        return {"scaled": self.total * scale, "nothing": None}


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


def test_names_symbols_and_state():
    module, x = Running(), torch.randn(4, 3)
    program = torch.export.export(module, (x, 2.0), dynamic_shapes=({0: Dim("batch")}, None))
    model = gk.compile(program)
    assert [str(spec) for spec in model.inputs] == ["rows: float32[batch, 3]"]
    assert [spec.name for spec in model.outputs] == [program.graph_signature.user_outputs[0]]
    np.testing.assert_allclose(gk.compile(program, outputs=["linear"])(x.numpy()), module.dense(x), atol=1e-6)
    others = interpreted(program.run_decompositions()), interpreted(saved_and_loaded(program))
    for rows in (x, x[:1], x[:0]):
        expected = module(rows, 2.0)["scaled"]
        for each in (model, *others):
            np.testing.assert_allclose(np.reshape(each(rows.numpy()), 2), expected, atol=1e-5)


def test_lengths_become_formulas():
    def function(x):
        n = x.shape[0]
        padded = F.pad(x, (0, math.ceil(n / 4) * 4 - n))
        return padded.view(-1, 4).sum(1), x[1:] - x[:-1], x / torch.sym_sqrt(n), torch.arange(n, 2 * n), x[-2:]

    program = export(function, torch.randn(10), dynamic=[{0: Dim.AUTO}])
    assert not import_program(program).lengths
    for length in (7, 12):
        assert_matches(interpreted(program), function, torch.randn(length))


def test_derived_lengths_and_ranges():
    def function(x):
        return x[1:].view(-1, 2).sum(1)

    model = gk.compile(export(function, torch.randn(9), dynamic=[{0: 2 * Dim("n", min=3, max=6) + 1}]))
    assert_matches(model, function, torch.randn(13))
    for length in (5, 8, 15):
        with pytest.raises(gk.GraphkilnError, match=f"= {length}"):
            model(np.zeros(length, np.float32))


@pytest.mark.parametrize("stored", [False, True])
def test_a_length_that_would_take_another_branch_is_refused(stored):
    class Branch(torch.nn.Module):
        def forward(self, x):
            return -x if x.shape[0] % 3 == 1 else x + 1

    program = torch.export.export(Branch(), (torch.randn(4),), dynamic_shapes=[{0: Dim.AUTO}])
    model = gk.compile(saved_and_loaded(program) if stored else program)
    assert_matches(model, Branch(), torch.randn(7))
    with pytest.raises(gk.GraphkilnError, match="the branches that its tracing took; the inputs have x_0 = 5"):
        model(np.zeros(5, np.float32))


def test_an_integer_input():
    def function(x, n):
        return x * n, x.new_ones(n)

    model = interpreted(export(function, torch.ones(2), 5, dynamic=[None, Dim.DYNAMIC]))
    assert [y.tolist() for y in model(np.ones(2, np.float32), np.array(3))] == [[3, 3], [1, 1, 1]]


def test_an_lstm_of_any_length():
    module = Function(lambda lstm, x: lstm(x), torch.nn.LSTM(3, 4))
    with register_lstm_while_loop_decomposition():
        program = export(module, torch.randn(5, 2, 3), dynamic=[{0: Dim("time")}])
    assert_matches(interpreted(program), module, torch.randn(8, 2, 3))


def test_a_scale_that_keeps_a_length_copies_the_axis():
    def function(x):
        return torch.nn.functional.interpolate(x, scale_factor=1.125, mode="linear")

    model = interpreted(export(function, torch.randn(1, 2, 30), dynamic=[{2: Dim.AUTO}]))
    for length in (7, 8):
        assert_matches(model, function, torch.randn(1, 2, length))


def test_cond_runs_only_the_branch_that_is_taken():
    def function(x, at):
        """The result's length differs between the branches."""
        return torch.cond((at < x.shape[0]).all(), lambda: x[at] + 1, lambda: -x)

    model = interpreted(export(function, torch.randn(4, 2), torch.tensor([1]), dynamic=[{0: Dim("rows")}, None]))
    for rows, at in ((3, 2), (4, 7)):
        assert_matches(model, function, torch.randn(rows, 2), torch.tensor([at]))


def test_one_error_lists_every_unsupported_op():
    program = export(lambda x: x.inverse() + (x + 1).inverse(), torch.randn(2, 2))
    with pytest.raises(
        gk.GraphkilnError,
        match=r"not supported: _linalg_check_errors \(2 nodes\), linalg_inv_ex \(2 nodes\)$",
    ):
        gk.compile(program)


def test_a_program_that_writes_its_input_is_refused():
    with pytest.raises(gk.GraphkilnError, match="writes its input"):
        gk.compile(export(lambda x: x.add_(1) * 2, torch.randn(2)))
