"""Channels stay last from conv to conv, whatever lies between."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from graphkiln import ops
from graphkiln.compiler.passes.layouts import choose_layouts
from graphkiln.compiler.pipeline import optimize
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.ir.verify import verify
from tests.support import assert_close, check, compile_for, every_backend, graph_of, random, sources_of


def conv(x, filters=32, **options):
    return ops.conv(x, random(filters, x.shape[1], 3, 3) / np.float32(17), random(filters), padding=1, **options)


def pixel_shuffle(x):
    batch, channels, height, width = x.shape
    return (
        x.reshape(batch, 2, 2, channels // 4, height, width)
        .transpose(0, 3, 4, 1, 5, 2)
        .reshape(batch, -1, 2 * height, 2 * width)
    )


BETWEEN = {
    "activation": lambda x: ops.gelu(x) * random(32, 1, 1),
    "residual": lambda x: x + conv(x),
    "gate": lambda x: ops.tanh(x[:, :16]) * ops.sigmoid(x[:, 16:]),
    "skip": lambda x: ops.concat([x, conv(x, 16)], 1),
    "pad": lambda x: ops.pad(ops.pad(x, [1, 2]), [1, (0, 1)], mode="reflect"),
    "pool": lambda x: ops.avg_pool(ops.max_pool(x, 3, stride=2, padding=1), 2, stride=1, padding=1),
    "instance norm": lambda x: ops.group_norm(x, 32, random(32), random(32)),
    "group norm": lambda x: ops.group_norm(x, 2, random(32), random(32)),
    "layer norm": lambda x: ops.layer_norm(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
    "squeeze and excite": lambda x: x * ops.sigmoid(x.mean((2, 3)) @ random(32, 32))[..., None, None],
    "depthwise": lambda x: ops.conv(x, random(32, 1, 3, 3), padding=1, groups=32),
    "repeat": lambda x: x[..., None].broadcast_to([*x.shape, 2]).reshape(*x.shape[:3], 2 * x.shape[3]),
    "transposed": lambda x: ops.conv_transpose(x, random(32, 16, 4, 4), random(16), stride=2, padding=1),
    "pixel shuffle": lambda x: pixel_shuffle(conv(x, 64)),
    "running sum": lambda x: x.cumsum(3),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_nothing_is_transposed_between_convs(name):
    def network(x):
        return conv(BETWEEN[name](conv(x.transpose(0, 3, 1, 2)))).transpose(0, 2, 3, 1)

    graph = graph_of(network, x=["batch", "height", "width", 16])
    assert not re.findall(r".*(?:gather|scatter|strided)\(.*", "".join(source.text for source in sources_of(graph)[1]))
    check(graph, {"x": random(2, 5, 7, 16)}, atol=2e-4)


def test_channels_stay_last_through_a_shuffle_and_a_split():
    def network(x):
        x = conv(x.transpose(0, 3, 1, 2))
        shuffled = x.reshape(-1, 2, 16, 5, 7).transpose(0, 2, 1, 3, 4).reshape(x.shape)
        return ops.concat([shuffled[:, :16], conv(shuffled[:, 16:], 16)], 1).transpose(0, 2, 3, 1)

    graph = graph_of(network, x=["batch", 5, 7, 16])
    assert [node.attrs["axes"] for node in optimize(graph).nodes if node.op is Op.PERMUTE] == [(0, 1, 2, 4, 3)]
    check(graph, {"x": random(2, 5, 7, 16)}, atol=2e-4)


def test_any_views_and_folds_after_a_conv_keep_their_values():
    def step(rng, x):
        axis, other = map(int, rng.integers(x.ndim, size=2))
        lengths = [int(n) for n in rng.permutation([2, -1, 1])] if np.prod(x.shape) % 2 == 0 else [-1, 1]
        return [
            lambda: x.transpose([int(a) for a in rng.permutation(x.ndim)]),
            lambda: x.reshape(*x.shape[:axis], -1),
            lambda: x.reshape(lengths),
            lambda: x.reshape(*x.shape[:axis], *([2, -1] if x.shape[axis] % 2 == 0 else [1, -1]), *x.shape[axis + 1 :]),
            lambda: x - x.max(axis, keepdims=True) + x.sum(other, keepdims=True),
            lambda: x * random(*x.shape[axis:]),
            lambda: ops.concat([x, x * 2], axis)[(*[slice(None)] * other, slice(None, None, -2))],
            lambda: ops.take(x, np.array([[0, -1], [0, 0]])[: 1 + other % 2], axis=axis),
            lambda: x[None].broadcast_to([2, *x.shape]).cumsum(axis),
        ][rng.integers(9)]()

    def network(rng, x):
        x = conv(x, 6)
        for _ in range(6):
            x = step(rng, x)
        return x

    feeds = {"x": random(2, 3, 4, 2)}
    for rng in map(np.random.default_rng, range(400)):
        graph = graph_of(lambda x, rng=rng: network(rng, x), **feeds)
        verify(laid := choose_layouts(graph))
        assert_close(interpret(laid, feeds)["y0"], interpret(graph, feeds)["y0"], atol=1e-4)


def test_batch_norm_is_folded_unless_the_conv_is_read_too():
    def normed(y):
        return ops.batch_norm(y, random(32), abs(random(32, seed=1)) + 1, random(32, seed=2), random(32, seed=3))

    def arithmetic(graph):
        check(graph, {"x": random(1, 8, 5, 5)})
        return [node.op for node in optimize(graph, Options(), Tuning()).nodes if node.op in (Op.CONV, Op.ADD, Op.MUL)]

    assert arithmetic(graph_of(lambda x: normed(conv(x)), x=[1, 8, 5, 5])) == [Op.CONV, Op.ADD]
    assert arithmetic(graph_of(lambda x: (y := conv(x), normed(y)), x=[1, 8, 5, 5])) == [
        Op.CONV,
        Op.ADD,
        Op.MUL,
        Op.ADD,
    ]


class UNetBlock(nn.Module):
    """One level of a diffusion model: down, a residual block with a time embedding, attention, and up to the skip."""

    def __init__(self, channels=16):
        super().__init__()
        self.enter, self.down = nn.Conv2d(4, channels, 3, padding=1), nn.Conv2d(channels, channels, 3, 2, 1)
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for _ in range(3))
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.time, self.qkv = nn.Linear(8, channels), nn.Linear(channels, 3 * channels)
        self.leave = nn.Conv2d(2 * channels, 4, 3, padding=1)

    def forward(self, x, time):
        x = self.down(skip := self.enter(x))
        h = self.convs[0](functional.silu(self.norms[0](x))) + self.time(functional.silu(time))[..., None, None]
        x = x + self.convs[1](functional.silu(self.norms[1](h)))
        q, k, v = self.qkv(self.norms[2](x).flatten(2).transpose(1, 2))[:, None].chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(q, k, v)[:, 0].transpose(1, 2).reshape(x.shape)
        return self.leave(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], 1))


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    block, inputs = UNetBlock().eval(), (torch.randn(2, 4, 8, 12), torch.randn(2, 8))
    return (
        torch.onnx.export(block, inputs, verbose=False).model_proto,
        [x.numpy() for x in inputs],
        block(*inputs).detach(),
    )


@every_backend
def test_a_diffusion_unet_block(device, unet):
    proto, inputs, expected = unet
    assert_close(compile_for(device, proto)(*inputs), expected.numpy())
