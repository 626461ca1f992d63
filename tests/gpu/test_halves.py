"""Models in float16 and bfloat16 are multiplied in their own type, with float32 sums, and no cast is stored."""

import re

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan import Place
from tests.support import (
    HOST,
    SIMULATOR,
    check,
    compile_for,
    every_gpu,
    gpu_listings,
    graph_of,
    plan_of,
    random,
    sources_of,
)

every_half = pytest.mark.parametrize("half", ["float16", "bfloat16"])
LAST_PLACE = {"float16": 2**-10, "bfloat16": 2**-7}
OPERANDS = {"float16": "f16", "bfloat16": "bf16"}


def weights(half, *shape, seed=0):
    return (random(*shape, seed=seed) / np.sqrt(shape[0])).astype(random(dtype=half).dtype)


def encoder(half):
    """A transformer's layer as exporters write it, in which each op rounds its result."""

    def layer(x):
        q, k, v = ((x @ weights(half, 64, 64, seed=n)).reshape(x.shape[0], 2, 32).swapaxes(0, 1) for n in range(3))
        mixed = (ops.softmax(q @ k.swapaxes(1, 2) * 0.17) @ v).swapaxes(0, 1).reshape(*x.shape)
        x = ops.layer_norm(x + mixed @ weights(half, 64, 64, seed=3))
        return x + ops.gelu(x @ weights(half, 64, 96) + weights(half, 96)) @ weights(half, 96, 64)

    return graph_of(layer, x=(half, ["n", 64]))


def convs(half):
    def layers(x):
        y = ops.relu(ops.conv(x, weights(half, 32, 16, 3) / 2, weights(half, 32), padding=1))
        return ops.conv(ops.tanh(y), weights(half, 16, 32, 3) / 2, padding=1) + x

    return graph_of(layers, x=(half, [1, 16, "n"]))


def dots(graph, device=SIMULATOR):
    return [line for source in sources_of(graph, device)[1] for line in source.text.splitlines() if "tl.dot" in line]


@every_half
def test_a_layer_takes_the_launches_of_float32_and_stores_only_halves(half):
    plans = [plan_of(encoder(dtype), SIMULATOR) for dtype in (half, "float32")]
    assert [step.about.op for step in plans[0].steps] == [step.about.op for step in plans[1].steps]
    assert {buffer.dtype.name for buffer in plans[0].buffers if len(buffer.shape) > 1} == {half}
    assert not any("tf32" in line for line in dots(encoder(half)))


@every_gpu
@every_half
@pytest.mark.parametrize(("model", "shape"), [(encoder, (40, 64)), (convs, (1, 16, 40))])
def test_models_are_right_to_their_last_place(device, half, model, shape):
    graph, x = model(half), random(*shape, dtype=half)
    (expected,) = (y.astype(np.float64) for y in interpret(graph, {"x": x}).values())
    actual = compile_for(device, graph)(x)
    assert actual.dtype == x.dtype
    assert np.linalg.norm(actual.astype(np.float64) - expected) < LAST_PLACE[half] * np.linalg.norm(expected)


@pytest.mark.parametrize(("half", "arch"), [("float16", "sm_90"), ("bfloat16", "sm_90"), ("bfloat16", "sm_80")])
def test_tensor_cores_take_halves_and_load_ahead(half, arch):
    def anchors(x, q, image):
        convolved = ops.conv(image.swapaxes(1, 2), weights(half, 64, 64, 3)).swapaxes(1, 2)
        return x @ weights(half, 256, 512), ops.attention(q, q, q), convolved

    graph = graph_of(anchors, x=(half, [4096, 256]), q=(half, [16, 1024, 64]), image=(half, [4, 4096, 64]))
    listings = gpu_listings(graph, arch)
    assert sorted(name.split("_")[0] for name in listings) == ["attention", "conv", "matmul"]
    instruction = {"sm_80": r"mma\.sync", "sm_90": "wgmma"}[arch]
    for ptx in listings.values():
        assert re.search(rf"{instruction}\S*\.f32\.{OPERANDS[half]}\.{OPERANDS[half]}", ptx)
        assert "cp.async" in ptx
        assert "tf32" not in ptx


@every_gpu
@every_half
def test_products_of_halves_are_exact_and_summed_in_float32(device, half):
    x, y, w = random(20, 200, dtype=half), random(200, 24, dtype=half), weights(half, 200, 24).astype(np.float32)
    graph = graph_of(lambda x, y: [x.astype("float32") @ b for b in (w, y.astype("float32"))], x=x, y=y)
    assert not any("tf32" in line for line in dots(graph))
    check(graph, {"x": x, "y": y}, device=device)


@every_gpu
def test_nothing_that_is_float32_is_rounded(device):
    def mixed(x, other):
        x = x.astype("float32")
        return x @ random(32, 16), x @ other.astype("float32"), ops.attention(x, x, x)

    feeds = {"x": random(20, 32, dtype="float16"), "other": random(32, 16, dtype="bfloat16")}
    graph = graph_of(mixed, **feeds)
    assert all("tf32x3" in line for line in dots(graph))
    assert {step.about.op for step in plan_of(graph, device).steps} == {"matmul", "attention"}
    check(graph, feeds, device=device)


def test_the_cpu_still_widens_ahead():
    plan = plan_of(encoder("float16"), HOST)
    assert "float16" not in {buffer.dtype.name for buffer in plan.placed(Place.WEIGHT).values()}
    assert "attention" not in {step.about.op for step in plan.steps}


@every_gpu
def test_the_precision_bfloat16(device):
    x, w = random(5, 64), random(64, 64)
    y = compile_for(device, graph_of(lambda x: x @ w, x=["m", 64]), precision="bfloat16")(x)
    assert (np.linalg.norm(y - x @ w, axis=1) / np.linalg.norm(x @ w, axis=1)).max() < 2e-3
