"""Small ONNX files for the tests of the drop-in. They share most of their kernels."""

import numpy as np
import onnx
from onnx.helper import make_node

from tests.support import onnx_model

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
METADATA = {"character": "a\nß\n字", "empty": ""}


def scaled(table=TABLE):
    """Rows of a table, and those times `scale`. Both inputs name their length `n`, though a call may broadcast."""
    nodes = [make_node("Gather", ["table", "ids"], ["rows"]), make_node("Mul", ["rows", "scale"], ["scaled"])]
    inputs = {"ids": ("int64", ["n"]), "scale": ("float32", ["n", 1])}
    model = onnx_model(nodes, inputs, ["scaled", "rows"], {"table": table})
    model.producer_name, model.doc_string, model.graph.doc_string = "a test", "of the model", "of the graph"
    onnx.helper.set_model_props(model, METADATA)
    return model


def feeds(n=2):
    return {"ids": np.arange(n) % 4, "scale": np.full((n, 1), 2, np.float32)}


def refused():
    """graphkiln has no strings."""
    nodes = [make_node("Identity", ["x"], ["y"])]
    return onnx_model(nodes, {"x": (object, [1])}, ["y"])


def unranked():
    """It has a program for each pair of ranks."""
    return onnx_model([make_node("Add", ["a", "b"], ["y"])], {"a": ("float32", None), "b": ("float32", None)}, ["y"])


def write(path, model, **options):
    onnx.save(model, path, **options)
    return path
