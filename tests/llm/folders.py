"""Checkpoints on the interpreter, and changes to the folders that transformers has saved."""

import json

import numpy as np
import safetensors.numpy

from benchmarks.workloads import relative_error
from graphkiln.frontends.checkpoints.folder import open_folder
from graphkiln.frontends.families.decoders import build_decoder
from graphkiln.ir.interpreter import interpret
from tests.llm import tiny

IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY - 10, 70)  # The last few may stand for images.


def error_of(checkpoint, network, ends=(70,)):
    """Of the worst row of logits. A step reads the tokens up to each of the `ends`."""
    graph, state, rows = build_decoder(checkpoint, 80), {}, []
    for start, end in zip((0, *ends), ends, strict=False):
        feeds = {"tokens": IDS[start:end], "start": start, "wanted": np.arange(end - start)}
        rows += list(interpret(graph, feeds, state)["logits"].reshape(end - start, -1))
    expected = tiny.expected_logits(network, IDS[: ends[-1]])
    return np.max([relative_error(*pair) for pair in zip(rows, expected, strict=True)])


def error_of_folder(folder, network, ends=(70,)):
    return error_of(open_folder(folder.joinpath), network, ends)


def change_config(folder, without=(), **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without} | keys))


def write_tensors(folder, tensors):
    """Those that are None are left out."""
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items() if tensor is not None}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})


def read_tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")
