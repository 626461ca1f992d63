"""The rows of the micro-kernel table that go past the FMA peak, on models that are mostly large products."""

import math
from statistics import geometric_mean, median

import numpy as np

from benchmarks import llm_engines as tasks
from benchmarks.gguf_files import LARGE, gguf_path
from benchmarks.harness import OURS, Engine, alternating, race, race_row
from benchmarks.models import cached, model_path
from benchmarks.workloads import DENSE, SD_VAE, SMALL_NETWORKS, among, relative_error


def _in_float64(name):
    """The model's file, with float64 wherever that has float32."""

    def write(path):
        import onnx
        from onnx import TensorProto, numpy_helper

        model = onnx.load(model_path(name))
        graph, attributes = model.graph, [each for node in model.graph.node for each in node.attribute]
        for tensor in (*graph.initializer, *(each.t for each in attributes)):
            if tensor.data_type == TensorProto.FLOAT:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("d"), tensor.name))
        for attribute in attributes:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT:
                value.type.tensor_type.elem_type = TensorProto.DOUBLE
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")

    return cached(f"{name}-float64.onnx", write)


def _errors(workload, engines, threads):
    """Against our own run in float64, in which no product is paired or rounded."""
    feeds = workload.feeds()
    with Engine(OURS, _in_float64(workload.model), threads) as engine:
        exact = engine.run({name: x.astype("d") if x.dtype == np.float32 else x for name, x in feeds.items()}).output
    for name in engines:
        with Engine(name, model_path(workload.model), threads) as engine:
            yield relative_error(engine.run(feeds).output, exact)


def _against(ours, peer, chosen, threads, rounds):
    speedups = []
    for workload in chosen:
        result = race(model_path(workload.model), workload.feeds(), [peer], threads, rounds, math.inf, ours=ours)
        speedups.append(result["speedup"])
        yield race_row(f"{workload}, {ours}", result, ours)
        own, theirs = _errors(workload, (ours, peer), threads)
        yield (
            f"{workload}, error against float64",
            f"{own:.1e}",
            f"{peer} {theirs:.1e}",
            f"{own / theirs:.2f}x the error",
        )
    if speedups:
        yield f"{ours}, geometric mean of {len(speedups)}", "", peer, f"{geometric_mean(speedups):.2f}x faster"


def paired(threads, rounds, workloads):
    """Against a table without its paired rows. Unlike `winograd=False`, that leaves convs their transforms."""
    yield from _against(OURS, "unpaired", among(workloads, *DENSE, SD_VAE), threads, rounds)


def paired_prompts(threads, rounds, workloads):
    """A prompt of 256 tokens on SmolLM2-1.7B, against a table without its paired rows."""
    request, names = (tasks.prefill_rate, list(range(1000, 1256))), [tasks.OURS, "unpaired language_model"]
    for kind in ("Q4_0", "Q4_K_M"):
        path, rates = gguf_path(kind, size=LARGE), {name: [] for name in names}
        with Engine(names[0], path, threads) as ours, Engine(names[1], path, threads) as plain:
            engines = dict(zip(names, (ours, plain), strict=True))
            for name in alternating(names, rounds + 1):
                rates[name].append(engines[name].run(request).output)
        own, theirs = (rates[name][1:] for name in names)  # The first turn reads the weights from the disk.
        speeds = f"{median(own):.0f} tokens/s", f"unpaired {median(theirs):.0f} tokens/s"
        yield f"{LARGE} {kind}, prefill of 256", *speeds, f"{median(np.divide(own, theirs)):.2f}x faster"


def rounded_against_openvino(threads, rounds, workloads):
    """OpenVINO is at its default precision, which is bfloat16 where the CPU has it."""
    for precision in ("fast", "bfloat16"):
        chosen = among(workloads, *DENSE, SMALL_NETWORKS[0])
        yield from _against(precision, "openvino_default", chosen, threads, rounds)


SUITES = {suite.__name__: suite for suite in (paired, paired_prompts, rounded_against_openvino)}
