"""A small model for the commands to run, and its inputs in each format."""

from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx.helper import make_node

from tests.support import onnx_model, random

TABLE, IDS, SCALE = random(20, 8), np.array([[3, 1, 19]]), np.float32([2])
EXPECTED = np.tanh(TABLE[IDS] @ TABLE.T * 2)


def write_files():
    nodes = [
        make_node("Gather", ["table", "ids"], ["embedded"], "[red]embed"),
        make_node("MatMul", ["embedded", "head"], ["logits"], "project"),
        make_node("Mul", ["logits", "scale"], ["scaled"], "scale\x1b[2J"),
        make_node("Tanh", ["scaled"], ["y"], "squash"),
    ]
    inputs = {"ids": ("int64", ["batch", "sequence"]), "scale": SCALE}
    onnx.save(onnx_model(nodes, inputs, ["y"], {"table": TABLE, "head": TABLE.T}), "m.onnx")
    np.save("ids.npy", IDS)
    np.save("two.npy", SCALE)
    np.savez("all.npz", ids=IDS, scale=SCALE)
    safetensors.numpy.save_file({"ids": IDS, "scale": SCALE}, "all.safetensors")
    Path("all.JSON").write_text('{"ids": [[3, 1.0, 19]],\r\n "scale": [2]}', "utf-8-sig")
