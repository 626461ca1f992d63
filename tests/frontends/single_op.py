"""Models of one ONNX node, held to onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from tests.support import assert_close, check, onnx_model, random


class Single:
    """An array is a run-time input, a list or a NumPy scalar is a constant, and None is left out."""

    def __init__(self, op, *inputs, outputs=1, opset=20, **attrs):
        names = ["" if value is None else f"x{number}" for number, value in enumerate(inputs)]
        given = {name: value for name, value in zip(names, inputs, strict=True) if name}
        self.feeds = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
        self.constants = {name: value for name, value in given.items() if name not in self.feeds}
        attrs = {name.removeprefix("attr_"): value for name, value in attrs.items()}  # For one that is named opset.
        domain, _, op = op.rpartition(".")
        self.node = helper.make_node(op, names, [f"y{n}" for n in range(outputs)], domain=domain, **attrs)
        self.opset = opset

    def model(self, symbolic=(0,)):
        """`symbolic` lists the axes of the first input that have no fixed length."""
        declared = {
            name: (x.dtype, [f"n{a}" if name == "x0" and a in symbolic else n for a, n in enumerate(x.shape)])
            for name, x in self.feeds.items()
        }
        model = onnx_model([self.node], declared, self.node.output, self.constants, self.opset)
        model.opset_import.extend([helper.make_opsetid(self.node.domain, 1)] if self.node.domain else [])
        return model

    def expected(self):
        return onnxruntime.InferenceSession(self.model().SerializeToString()).run(None, self.feeds)

    def interpreted(self, symbolic=(0,)):
        return list(interpret(import_model(self.model(symbolic)), self.feeds).values())


def case(op, *inputs, **options):
    return pytest.param(Single(op, *inputs, **options), id=op)


def floats(*values):
    return list(np.float32(values))


def fixed(*shape, seed=0):
    """A random constant."""
    return list(random(*shape, seed=seed))


def compare(single, device=None, symbolic=tuple(range(8))):
    """Without a device, the interpreter stands in: once with fixed lengths, and once with symbolic ones."""
    if device is None:
        results = [single.interpreted(axes) for axes in ((), symbolic)]
    else:
        results = [check(import_model(single.model()), single.feeds, device=device)]
    expected = single.expected()
    for result in results:
        for actual, wanted in zip(result, expected, strict=True):
            assert_close(actual, wanted)
