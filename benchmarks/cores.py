"""`python -m benchmarks.cores`: how the CPU's speed grows with threads, beside onnxruntime. It downloads nothing."""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import graphkiln as gk
from benchmarks.gpu import WORKLOADS, Graphkiln, Torch, seeded
from benchmarks.gpu_check import SKIPPED
from benchmarks.harness import OURS, race
from benchmarks.models import wrapped
from graphkiln.base.versions import OldLibraryError, require_version

PEER = "onnxruntime"
CHOSEN = ("encoder 1x128", "resnet50-1", "piper-100")


def thread_counts(cores):
    """The powers of four, and all the cores."""
    return [*(4**n for n in range(cores.bit_length()) if 4**n < cores), cores]


def export(name, path):
    """Writes a seeded workload as an ONNX file, and returns its feeds."""
    function, shape, weight_shapes = WORKLOADS[name]
    rng = np.random.default_rng(0)
    weights, x = seeded(weight_shapes, rng), rng.standard_normal(shape, np.float32)
    function(Graphkiln, gk.Builder().input("x", "float32", shape), weights)  # The convs ask for their weights.
    tensors = {key: torch.from_numpy(value) for key, value in weights.items()}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        module = wrapped(None, lambda x: function(Torch, x, tensors))
        torch.onnx.export(module, (torch.from_numpy(x),), path, input_names=["x"], dynamo=False, opset_version=17)
    return {"x": x}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=CHOSEN, help="of benchmarks.gpu; default: %(default)s")
    parser.add_argument("--threads", type=int, nargs="+", default=thread_counts(len(os.sched_getaffinity(0))))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    try:
        require_version("numba")
    except OldLibraryError as error:
        print(error)
        return SKIPPED

    print(f"| workload | threads | {OURS} | {PEER} | speed-up |\n|---|---|---|---|---|")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            feeds, first = export(name, path := Path(folder, "model.onnx")), None
            for threads in args.threads:
                result = race(path, feeds, [PEER], threads, args.rounds)
                first = first or result["seconds"]
                times = (f"{s * 1e3:.1f} ms, {first[engine] / s:.1f}x" for engine, s in result["seconds"].items())
                print(f"| {name} | {threads} | {' | '.join(times)} | {result['speedup']:.2f}x |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
