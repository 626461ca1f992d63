"""Quantized files against the peers, and `precision=` against our own float32."""

import math
from statistics import geometric_mean

import numpy as np

import graphkiln as gk
from benchmarks.harness import OURS, Engine, race, race_row
from benchmarks.models import SPECTRUM, model_path
from benchmarks.suites import PEERS, kokoro_errors
from benchmarks.workloads import KOKORO, KOKORO_INT8, QUANTIZED, SMALL_NETWORKS, WORKLOADS, among, relative_error


def _reply(name, workload, threads):
    with Engine(name, model_path(workload.model), threads) as engine:
        return engine.run(workload.feeds(), 3)


def quantized(threads, rounds, workloads):
    """Errors are against the float32 model, on onnxruntime. OpenVINO cannot read the QOperator form."""
    speedups = []
    for workload in among(workloads, *QUANTIZED):
        peers = PEERS[:1] if workload.model.endswith("qop") else PEERS
        result = race(model_path(workload.model), workload.feeds(), peers, threads, rounds, math.inf)
        speedups.append(result["speedup"])
        yield race_row(str(workload), result)
        exact = _reply(PEERS[0], workload.float_twin, threads).output
        ours, peer = (_reply(name, workload, threads) for name in (OURS, PEERS[0]))
        errors = [relative_error(reply.output, exact) for reply in (ours, peer)]
        yield (
            f"{workload}, error",
            f"{errors[0]:.2e}",
            f"{PEERS[0]} {errors[1]:.2e}",
            f"{errors[0] / errors[1]:.2f}x the error",
        )
        yield (
            f"{workload}, warm memory",
            f"{ours.peak_bytes / 1e6:.0f} MB",
            f"{PEERS[0]} {peer.peak_bytes / 1e6:.0f} MB",
            f"{ours.peak_bytes / peer.peak_bytes:.2f}x the size",
        )
    if len(speedups) == len(QUANTIZED):
        yield "quantized files, geometric mean", "", "the faster peer", f"{geometric_mean(speedups):.2f}x faster"


def _kokoro_vocoder():
    """One code that rounds the other way changes the durations. So here both engines get onnxruntime's, and its pitch.

    The peer is also set against itself, with those inputs moved by one part in a million.
    """
    import onnx
    import onnxruntime

    def run(model, feeds):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        return session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})

    whole, feeds = onnx.load(model_path(KOKORO_INT8.model)), KOKORO_INT8.feeds()
    nodes = [node for node in whole.graph.node if node.name.startswith("/decoder/decoder/generator/ups.0/")]
    made = {name for node in nodes for name in node.output} | {each.name for each in whole.graph.initializer}
    cut = [SPECTRUM, next(name for node in nodes for name in node.input if name not in made)]
    vocoder = onnx.load(model_path(KOKORO_INT8.model))
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in cut)
    given = dict(zip(cut, run(whole, feeds)[-2:], strict=True))
    for node in vocoder.graph.node:
        node.output[:] = [f"{name} unused" if name in cut else name for name in node.output]
    vocoder.graph.input.extend(onnx.helper.make_tensor_value_info(n, 1, x.shape) for n, x in given.items())
    expected, nudged = (
        run(vocoder, feeds | {n: x * np.float32(k) for n, x in given.items()})[0] for k in (1, 1 + 1e-6)
    )
    errors = (relative_error(x, expected) for x in (gk.compile(vocoder)(**feeds, **given), nudged))
    return (
        f"{KOKORO_INT8}, its vocoder alone, relative L2 error",
        f"{next(errors):.1e}",
        f"{PEERS[0]}, nudged {next(errors):.1e}",
        "",
    )


def kokoro_int8(threads, rounds, workloads):
    """This file quantizes each conv's input as it runs, which makes it chaotic.

    So its vocoder's error is set beside that of onnxruntime on an input that has moved by one part in a million.
    """
    yield from kokoro_errors(KOKORO_INT8, threads)
    yield _kokoro_vocoder()
    path, feeds = model_path(KOKORO_INT8.model), KOKORO_INT8.feeds()
    for peer, files in (PEERS[0], {}), ("float32", {"float32": model_path(KOKORO.model)}):
        yield race_row(str(KOKORO_INT8), race(path, feeds, [peer], threads, rounds, None, files=files))


def _against_float32(precision, chosen, threads, rounds):
    speedups = []
    for workload in chosen:
        result = race(model_path(workload.model), workload.feeds(), [OURS], threads, rounds, math.inf, ours=precision)
        speedups.append(result["speedup"])
        yield race_row(f"{workload}, {precision}, error {result['error']:.1e}", result, precision)
    yield f"{precision}, geometric mean of {len(chosen)}", "", "float32", f"{geometric_mean(speedups):.2f}x faster"


def fast(threads, rounds, workloads):
    yield from _against_float32("fast", among(workloads, *WORKLOADS), threads, rounds)


def fast_against_openvino(threads, rounds, workloads):
    """OpenVINO at its default precision, which is bfloat16 where the CPU has it. Errors are against onnxruntime."""
    for workload in among(workloads, *WORKLOADS, *SMALL_NETWORKS[:1]):
        path, peer = model_path(workload.model), "openvino_default"
        result = race(path, workload.feeds(), [peer], threads, rounds, None, ours="fast")
        exact, *outputs = (_reply(name, workload, threads).output for name in (PEERS[0], "fast", peer))
        ours, theirs = (
            f"{relative_error(y, exact):.1e}" if y.shape == exact.shape else "another length" for y in outputs
        )
        yield race_row(f"{workload}, errors {ours} and {theirs}", result, "fast")


def int8(threads, rounds, workloads):
    chosen = [workload for workload in among(workloads, *WORKLOADS) if workload.model in ("minilm", "gpt2", "resnet50")]
    yield from _against_float32("int8", chosen, threads, rounds)
    for workload in (each for each in chosen if each.model == "minilm"):
        a, b = (_reply(name, workload, threads).output.mean(1) for name in ("int8", OURS))
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        yield f"{workload}, int8, least cosine of an embedding", f"{cosines.min():.5f}", "float32", ""


SUITES = {suite.__name__: suite for suite in (quantized, kokoro_int8, fast, fast_against_openvino, int8)}
