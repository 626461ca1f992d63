"""Builds small graphs, and holds compiled kernels to the interpreter."""

import os
import re
import subprocess
import sys
import textwrap
import zlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphkiln as gk
from graphkiln.backends.cpu import targets
from graphkiln.compiler.pipeline import graph_passes
from graphkiln.compiling import model_of
from graphkiln.engine.building import plan_for
from graphkiln.engine.devices import Device, open_device
from graphkiln.engine.recipe import make_recipe
from graphkiln.ir.dtypes import as_dtype, kind
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan.options import Options
from graphkiln.ir.text.printer import to_text
from graphkiln.ir.verify import verify
from tests.guard_pages import guarded_runner

HOST = open_device("cpu")
SIMULATOR = open_device("cuda-sim")
CPUS = [Device(targets.on_host(shape)) for shape in (targets.AVX512, targets.AVX2, targets.NEON)]
try:
    GPU = open_device("cuda")
except gk.GraphkilnError:
    if os.environ.get("GPU_CHECK") == "cuda":  # There, a skip would look like success.
        raise
    GPU = None

needs_gpu = [pytest.mark.gpu]  # Without one, tests/conftest.py deselects these.
_GPUS = [pytest.param(SIMULATOR, id="cuda-sim"), pytest.param(GPU, id="cuda", marks=needs_gpu)]
_CPUS = [pytest.param(device, id=device.cpu.name) for device in CPUS]
every_cpu = pytest.mark.parametrize("device", _CPUS)
every_gpu = pytest.mark.parametrize("device", _GPUS)
every_target = pytest.mark.parametrize("device", _CPUS + _GPUS)
every_backend = pytest.mark.parametrize("device", [pytest.param(HOST, id="cpu"), *_GPUS])


def f32(*values):
    return np.array(values[0] if len(values) == 1 else values, np.float32)


def random(*shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), as_dtype(dtype)
    if kind(dtype) in "fs":
        return np.asarray(rng.standard_normal(shape), dtype)
    return np.asarray(rng.integers(0 if kind(dtype) in "bu" else -9, 2 if kind(dtype) == "b" else 10, shape), dtype)


def graph_of(function, **inputs):
    """Each input is an example array, a float32 shape, or a dtype and a shape. `function` returns the outputs."""
    builder = gk.Builder()

    def declare(name, spec):
        if isinstance(spec, np.ndarray):
            return builder.input(name, spec.dtype, spec.shape)
        return builder.input(name, *(spec if isinstance(spec, tuple) else ("float32", spec)))

    results = function(*(declare(name, spec) for name, spec in inputs.items()))
    results = results if isinstance(results, tuple | list) else [results]
    return builder.build({f"y{number}": result for number, result in enumerate(results)})


def compile_for(device, source, threads=None, outputs=None, tuning=None, **options):
    """`gk.compile`, for a device that may have no name, such as this CPU with another's tiles."""
    return model_of(make_recipe(source, Options(**options), threads, outputs, tuning, device=device))


def executor_of(runner):
    """Of a runner that has run one program."""
    (executor,) = runner._executors.values()
    return executor


def plan_of(graph, device=HOST, **options):
    return plan_for(graph, device, Options(**options).settled()).plan


def sources_of(graph, device=HOST, **options):
    """Those of the device's own back end, with that back end."""
    found = plan_for(graph, device, Options(**options).settled()).sources.items()
    return next(((b, sources) for b, sources in found if b.target == (device.gpu or device.cpu)), (None, []))


def with_multiprocessors(device, count):
    return replace(device, gpu=replace(device.gpu, multiprocessors=count))


def gpu_listings(graph, arch, precision="float32", multiprocessors=None):
    """Each GPU kernel's PTX, after a check that it fits the smallest GPU of its generation and does not spill."""
    device = open_device("cuda", precision, arch=arch)
    device = with_multiprocessors(device, multiprocessors or device.gpu.multiprocessors)
    backend, sources = sources_of(graph, device, precision=precision)
    missing = [source for source in sources if (source, arch) not in _listings]
    _listings.update(
        {(source, arch): text.decode() for source, text in (backend.disassemble(missing) if missing else ())}
    )
    for source in sources:
        _, spilled, shared, _ = map(int, re.findall(r"\d+", _listings[source, arch].partition("\n")[0]))
        assert (spilled, shared <= {"sm_80": 99, "sm_90": 227}[arch] * 1024) == (0, True), f"{arch}:\n{source.text}"
    return {source.name: _listings[source, arch] for source in sources}


_listings = {}


def assert_close(actual, expected, rtol=1e-5, atol=1e-5):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if kind(actual.dtype) in "fs":
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def check(graph, *cases, device=HOST, **tolerance):
    """Runs each case, on a CPU also on guard pages, against the interpreter. Returns the last case's outputs."""
    stage = graph
    for graph_pass in graph_passes():
        verify(stage := graph_pass(stage))
    model = compile_for(device, graph, threads=2)
    runners = [model.runner()]
    if device.gpu is None:
        runners += [guarded_runner(model, at_end) for at_end in (True, False)]
    elif device.gpu.simulated:  # The interpreter accepts source that does not compile.
        both = ("sm_80", "sm_90")  # Compiling is most of the suite's time, so by default each graph gets one.
        for arch in both if os.environ.get("BOTH_ARCHS") else [both[zlib.crc32(to_text(graph).encode()) % 2]]:
            gpu_listings(graph, arch, device.gpu.precision, device.gpu.multiprocessors)
    state = {}
    for feeds in cases:
        expected = interpret(graph, feeds, state)
        for runner in runners:
            actual = runner.run(feeds)
            assert list(actual) == list(expected)
            for name in expected:
                assert_close(actual[name], expected[name], **tolerance)
    return list(actual.values())


def run(function, *arrays, device=HOST, **tolerance):
    """`check`, for a function of run-time inputs of these very shapes. Returns one output, or a list of them."""
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    outputs = check(graph_of(function, **feeds), feeds, device=device, **tolerance)
    return outputs[0] if len(outputs) == 1 else outputs


def onnx_model(nodes, inputs, outputs, constants=None, opset=18):
    """`inputs` maps names to example arrays, or to a dtype and a shape."""

    def declare(name, spec):
        dtype, shape = (spec.dtype, spec.shape) if isinstance(spec, np.ndarray) else spec
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, spec) for name, spec in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def parsed(text):
    """From ONNX's text format."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')


def by_hand(proto, pairs, start, steps):
    """onnxruntime's outputs for each step, if the caller feeds some of them back. It trusts no name of a length."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse, options.log_severity_level = False, 3
    session, held = onnxruntime.InferenceSession(proto.SerializeToString(), options), start
    for feeds in steps:
        outputs = dict(zip((each.name for each in proto.graph.output), session.run(None, feeds | held), strict=True))
        held = {name: outputs[output] for name, output in pairs.items()}
        yield outputs


def dense_model(weight):
    """y = relu(x @ weight), for any number of rows."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "dense"), helper.make_node("Relu", ["h"], ["y"], "act")]
    return onnx_model(nodes, {"x": ("float32", ["rows", len(weight)])}, ["y"], {"w": weight})


def python(script, *args):
    """Runs a script in a new process, and returns what it printed."""
    command = [sys.executable, "-P", "-c", textwrap.dedent(script), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
