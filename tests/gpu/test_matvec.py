"""Weights in a block format, as a GPU repacks them and multiplies a few rows by them."""

import re

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.backends.gpu import blocks
from graphkiln.backends.gpu.blocks import SectionLayout, pack_blocks
from graphkiln.ir.quantized import FORMATS
from tests.backends.test_quantized import blocks_of, every_format, linear, repacked_bytes
from tests.gpu.test_size_classes import H100, classes, running
from tests.support import check, every_gpu, gpu_listings, graph_of, plan_of, random, with_multiprocessors


def fixed(name, rows, columns, depth):
    weights = blocks_of(name, columns, depth)
    return graph_of(lambda x: x @ ops.dequantize(x.builder.constant(weights), name).transpose(), x=[rows, depth])


@pytest.mark.parametrize(("columns", "depth"), [(576, 576), (576, 1536), (9000, 576), (256, 32768)])
def test_one_row_occupies_the_gpu(columns, depth):
    plan = plan_of(linear(blocks_of("q4_0", columns, depth), "q4_0"), H100)
    (name, programs), *join = running(plan, rows=1)
    assert (name, programs >= 132, bool(join)) == ("matvec", True, columns == 256)
    assert [running(plan, rows=rows)[0][0] for rows in (4, 5, 2000)] == ["matvec", "small", "large"]


@pytest.mark.parametrize(("name", "arch"), [("q4_k", "sm_90"), ("q6_k", "sm_80"), ("q5_0", "sm_90"), ("f16", "sm_80")])
def test_weights_are_loaded_128_bits_at_a_time(name, arch):
    (ptx,) = gpu_listings(fixed(name, 1, 1200, 1024), arch).values()
    assert len(re.findall(r"ld\.global\.v4\.b32", ptx)) == FORMATS[name].bits
    assert not re.search(r"ld\.global\.b(8|16)|mma", ptx)


@every_format
def test_packing_adds_little_and_is_the_same_in_batches(name, monkeypatch):
    rows, layout = blocks_of(name, 24, 512), SectionLayout(FORMATS[name], 512, columns=24, panel=8)
    packed = pack_blocks(rows, layout)
    assert packed.nbytes <= 1.2 * repacked_bytes(rows, name)
    monkeypatch.setattr(blocks, "_BATCH", 1)
    np.testing.assert_array_equal(pack_blocks(rows, layout), packed)


@every_gpu
@pytest.mark.parametrize(("name", "depth"), [("i8", 45), ("bf16", 1)])
def test_plain_numbers_need_not_fill_a_step(device, name, depth):
    check(linear(blocks_of(name, 9, depth), name), {"x": random(2, depth)}, {"x": random(6, depth)}, device=device)


@every_gpu
def test_wide_panels_serve_every_class(device):
    device, graph = with_multiprocessors(device, 2), linear(blocks_of("q5_1", 70, 160), "q5_1")
    sizes = {1: ["matvec"], 9: ["small"], 70: ["large"]}
    assert {rows: classes(graph, device, rows=rows) for rows in sizes} == sizes
    check(graph, *({"x": random(rows, 160)} for rows in sizes), device=device)


@every_gpu
def test_a_few_long_columns_are_cut_in_parts(device):
    device, graph = with_multiprocessors(device, 2), fixed("q8_0", 1, 3, 32768 + 32)
    assert classes(graph, device) == ["matvec", "join"]
    check(graph, {"x": random(1, 32768 + 32) / 16}, device=device)


@every_gpu
def test_each_token_takes_its_own_experts(device):
    stack = blocks_of("q3_k", 3 * 6, 256).reshape(3, 6, -1)

    def mixture(x, experts):
        return x @ ops.take(ops.dequantize(x.builder.constant(stack), "q3_k"), experts).swapaxes(-1, -2)

    graph = graph_of(mixture, x=["n", 1, 1, 256], experts=("int64", ["n", 2]))
    assert classes(graph, device, n=2) == ["matvec"]
    check(graph, {"x": random(2, 1, 1, 256), "experts": np.array([[2, 0], [1, -1]])}, device=device)
