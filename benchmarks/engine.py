"""One engine in a process of its own: `python -m benchmarks.engine ENGINE MODEL THREADS`.

It answers each pickled `(feeds, runs)` with the first output, the time of each run, and its peak memory.
"""

import atexit
import os
import pickle
import shutil
import sys
import tempfile
import time
from functools import partial

from benchmarks import function_engines, llm_engines, torch_engines
from graphkiln.instruments.contestant import peak_bytes


def graphkiln(path, threads, **options):
    import graphkiln as gk

    return gk.compile(path, threads=threads, **options).run, _first


def kiln(path, threads):
    import graphkiln as gk

    return gk.load(path, threads=threads).run, _first


def _first(outputs):
    return next(iter(outputs.values()))


def no_winograd(path, threads):
    return graphkiln(path, threads, winograd=False)


def unpaired(engine, path, threads):
    """It has a cache of its own, since no key tells that the table has changed."""
    from graphkiln.backends.cpu import micro_kernels

    os.environ["GRAPHKILN_CACHE_DIR"] = folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    micro_kernels.TABLE = tuple(row for row in micro_kernels.TABLE if not row.paired)
    return engine(path, threads)


def q8_0(path, threads):
    return graphkiln(path, threads, quantize="q8_0")


def onnxruntime(path, threads):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds), lambda outputs: outputs[0]


def openvino(path, threads, precision="f32"):
    import openvino as ov

    # Left alone, it drops to bfloat16 on CPUs that have it.
    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    options |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = ov.Core().compile_model(path, "CPU", options).create_infer_request()
    return request.infer, lambda outputs: outputs[0]


ENGINES = {engine.__name__: engine for engine in (graphkiln, kiln, no_winograd, q8_0, onnxruntime, openvino)}
ENGINES |= {precision: partial(graphkiln, precision=precision) for precision in ("float32", "fast", "bfloat16", "int8")}
ENGINES["skip_padding"] = partial(graphkiln, skip_padding=True)
ENGINES["openvino_default"] = partial(openvino, precision=None)
ENGINES["unpaired"] = partial(unpaired, graphkiln)
ENGINES["unpaired language_model"] = partial(unpaired, llm_engines.language_model)
ENGINES |= function_engines.ENGINES | llm_engines.ENGINES | torch_engines.ENGINES


def serve(engine, path, threads):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    run, first_output = ENGINES[engine](path, int(threads))
    while sys.stdin.buffer.peek(1):
        feeds, runs = pickle.load(sys.stdin.buffer)
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            outputs = run(feeds)
            times.append(time.perf_counter() - start)
        pickle.dump((first_output(outputs), times, peak_bytes()), replies)
        replies.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
