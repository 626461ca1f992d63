"""The short ways to quantize, and functions of a byte that are looked up, against their plain ops."""

from dataclasses import replace

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.backends.cpu import targets
from graphkiln.engine.devices import Device
from graphkiln.ir.ops import Op
from tests.backends.test_micro_kernels import byte_conv, codes
from tests.support import CPUS, HOST, check, every_cpu, graph_of, sources_of

_TIES = np.arange(-300, 300, dtype="f") + 0.5
_STEPS = np.concatenate([np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 4e4, -4e4, -0.0, -0.3, 1e-40]), _TIES])


def quantize(x, scale, zero):
    return x.builder.make(Op.QUANTIZE, x, *(x.builder.constant(each) for each in (np.float32(scale), zero)))


def dequantize(x, scale, zero):
    return x.builder.make(Op.DEQUANTIZE_LINEAR, x, *(x.builder.constant(each) for each in (np.float32(scale), zero)))


def texts_of(graph, device=HOST):
    return "".join(source.text for source in sources_of(graph, device)[1])


@every_cpu
@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-77)])
def test_quantizing_rounds_to_even_saturates_and_gives_a_nan_the_code_0(device, zero):
    graph = graph_of(lambda x, y: (quantize(x, 1, zero), dequantize(quantize(y, 1, zero), 2, zero)), x=["n"], y=["m"])
    assert "to_codes" in texts_of(graph, device) and "nearest_step" in texts_of(graph, device)
    y = _STEPS if zero.dtype == np.uint8 else _STEPS[1:]  # Signed codes that are only dequantized become unsigned.
    _, values = check(graph, {"x": _STEPS, "y": y}, device=device, rtol=0, atol=0)
    assert not np.signbit(values[values == 0]).any()


def hard_swish(sums, zero):
    """Each op is quantized, as a QDQ file has it. All are exact, so the interpreter's codes are the kernel's."""
    x = dequantize(quantize(sums.astype("float32") * 2**-9, 1, zero), 0.0625, zero)
    gate = dequantize(quantize(ops.minimum(ops.relu(x + 3), 6), 2**-5, np.uint8(0)), 2**-5, np.uint8(0))
    return quantize(x * gate / 8, 2**-5, zero)


@pytest.mark.parametrize(
    ("device", "width", "zero"), [(HOST, 88, np.uint8(120)), (HOST, 7, np.int8(-3)), (CPUS[2], 64, np.uint8(9))]
)
def test_a_function_of_a_byte_is_looked_up(device, width, zero):
    w, x = codes(20, width, dtype=np.int8), codes(300, 20, dtype=np.uint8)
    graph = graph_of(lambda x: hard_swish(x.builder.make(Op.MATMUL, x, x.builder.constant(w), sums="int32"), zero), x=x)
    assert texts_of(graph, device).count("look_up_codes") == 1
    (y,) = check(graph, {"x": x}, device=device)
    assert len(np.unique(y)) > 50


def test_a_table_follows_the_scale_and_the_zero_point_of_each_run():
    w, x = codes(20, 64, dtype=np.int8), codes(3000, 20, dtype=np.uint8)

    def layer(x, scale, zero):
        make = x.builder.make
        sums = make(Op.MATMUL, x, x.builder.constant(w), sums="int32")
        y = make(Op.DEQUANTIZE_LINEAR, quantize(sums.astype("float32") * 2**-9, 1, np.uint8(128)), scale, zero)
        return make(Op.QUANTIZE, y * y / (abs(y) + 1) / 8, scale, zero)

    graph = graph_of(layer, x=x, scale=[], zero=("uint8", []))
    assert "look_up_codes" in texts_of(graph)
    check(graph, {"x": x, "scale": 1.0, "zero": 7}, {"x": x, "scale": 0.25, "zero": 200})


def test_a_look_up_may_come_before_a_residual_of_ragged_bytes():
    w, x, zero = codes(3, 3, 1, 43, dtype=np.int8), codes(2, 9, 11, 43, dtype=np.uint8), np.uint8(120)

    def block(x):
        y = hard_swish(byte_conv(x, w, x.builder.constant(zero), groups=43), zero)
        return quantize(dequantize(y, 0.5, zero) + dequantize(x, 0.25, zero), 1, zero)

    graph = graph_of(block, x=x)
    assert texts_of(graph).count("look_up_codes") == 1
    check(graph, {"x": x})


def test_vnni_takes_a_column_of_a_depthwise_window_at_once_and_packs_whole_registers(pytestconfig):
    if pytestconfig.option.arm:
        pytest.skip("kernels are compiled for the emulator")
    features = ",".join(f"+{name}" for name in ("avx512f", "avx512bw", "avx512vl", "avx512vnni"))
    device = Device(replace(targets.AVX512, triple="x86_64-linux-gnu", cpu="icelake-server", features=features))
    w, zero = codes(3, 3, 1, 64, dtype=np.int8), np.uint8(120)
    shape = ("uint8", [1, 8, 8, 64])
    graph = graph_of(lambda x: hard_swish(byte_conv(x, w, x.builder.constant(zero), groups=64), zero), x=shape)
    backend, (source,) = sources_of(graph, device)
    listings = dict(backend.disassemble([source, *source.calls]))
    assert listings[source.calls[0]].count(b"\tvpdpbusd\t") == 8 * 3
    assert b"vpackuswb\t%zmm" in listings[source]
