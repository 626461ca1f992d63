"""Holds the PyTorch front end to eager PyTorch."""

import numpy as np
import pytest
import torch
from torch._dynamo.backends import registry
from torch.utils._pytree import tree_leaves

from graphkiln.frontends.torch.exported import import_program
from graphkiln.frontends.torch.tensors import as_array
from graphkiln.integrations import torch_backend
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.verify import verify
from tests.support import assert_close


@pytest.fixture(autouse=True)
def inference():
    """A seed, no gradients, and nothing left in Dynamo's cache."""
    if "graphkiln" not in torch.compiler.list_backends():  # The sources are used without being installed.
        registry.register_backend(torch_backend.backend, name="graphkiln")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def built(monkeypatch):
    """The models that the back end compiles."""
    models, compile = [], torch_backend.compile

    def record(*args, **kwargs):
        models.append(compile(*args, **kwargs))
        return models[-1]

    monkeypatch.setattr(torch_backend, "compile", record)
    return models


class Function(torch.nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *args):
        return self.function(*self.parts, *args)


def export(function, *args, dynamic=None):
    """`dynamic` has the dynamic axes of each argument."""
    module = function if isinstance(function, Function) else Function(function)
    return torch.export.export(module, args, dynamic_shapes=dynamic and (tuple(dynamic),))


def interpreted(program):
    """A function like a Model, which compiles nothing."""
    verify(graph := import_program(program))
    names, state = [spec.name for spec in graph.input_specs], {}
    return lambda *arrays: tuple(interpret(graph, dict(zip(names, arrays, strict=True)), state).values())


def assert_matches(model, function, *args, tolerance=1e-5):
    """`model` takes and gives arrays."""
    actual, expected = model(*(as_array(x) for x in args)), tree_leaves(function(*args))
    for number, (a, b) in enumerate(zip(tree_leaves(actual), expected, strict=True)):
        try:
            assert_close(np.asarray(a), as_array(b), tolerance, tolerance)
        except AssertionError as error:
            raise AssertionError(f"output {number}: {error}") from None
