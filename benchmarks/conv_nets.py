"""The convolutional cores of the CPU benchmark's models, at their sizes, for graphkiln and PyTorch alike.

`lib` has the functions of either, and `w` the weights. Widths follow the input's, so a thin input makes a small net.
"""

import math

import numpy as np


class SeededWeights(dict):
    """Makes the weight for a key of (name, shape) when it is first asked for."""

    def __missing__(self, key):
        _, shape = key
        values = np.random.default_rng(len(self)).standard_normal(shape, np.float32)
        return self.setdefault(key, values * (0.6 / math.prod(shape[1:]) ** 0.5 if shape[1:] else 0.1))


def conv(lib, x, w, name, filters, taps, stride=1, dilation=1):
    weight, bias = w[name, (filters, x.shape[1], *[taps] * (x.ndim - 2))], w[name, (filters,)]
    return lib.conv(x, weight, bias, stride=stride, dilation=dilation, padding=taps // 2 * dilation)


def upsample(lib, x, w, name, stride):
    """Halves the channels."""
    filters = x.shape[1] // 2
    weight, bias = w[name, (x.shape[1], filters, 2 * stride)], w[name, (filters,)]
    return lib.conv_transpose(x, weight, bias, stride=stride, padding=(stride + 1) // 2)


def resnet50(lib, x, w):
    """The 16 bottlenecks between the stem and the classifier."""
    narrowest = x.shape[1]
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, width, stride = f"{stage}.{block}", narrowest << stage, 2 if stage and not block else 1
            y = lib.relu(conv(lib, x, w, f"{name}.reduce", width, 1))
            y = lib.relu(conv(lib, y, w, f"{name}.middle", width, 3, stride))
            shortcut = x if block else conv(lib, x, w, f"{name}.shortcut", 4 * width, 1, stride)
            x = lib.relu(shortcut + conv(lib, y, w, f"{name}.expand", 4 * width, 1))
    return x


def dac(lib, x, w):
    """The decoder, from latents to audio."""

    def snake(x, name):
        alpha = 1 + w[f"{name}.alpha", (x.shape[1],)][:, None]
        return x + lib.sin(x * alpha) ** 2 / alpha

    x = conv(lib, x, w, "first", x.shape[1] * 3 // 2, 7)
    for stage, stride in enumerate((8, 5, 4, 2)):
        x = upsample(lib, snake(x, stage), w, stage, stride)
        for dilation in (1, 3, 9):
            wide, narrow = (f"{stage}.{dilation}.{taps}" for taps in (7, 1))
            y = conv(lib, snake(x, wide), w, wide, x.shape[1], 7, dilation=dilation)
            x = x + conv(lib, snake(y, narrow), w, narrow, x.shape[1], 1)
    return lib.tanh(conv(lib, snake(x, "last"), w, "last", 1, 7))


def piper(lib, x, w):
    """A medium voice's vocoder, from latents to audio."""

    def leaky(x):
        return lib.maximum(x, x * 0.1)

    def branch(x, stage, taps, dilations):
        for dilation in dilations:
            x = x + conv(lib, leaky(x), w, f"{stage}.{dilation}", x.shape[1], taps, dilation=dilation)
        return x

    x = conv(lib, x, w, "first", x.shape[1] * 4 // 3, 7)
    for stage, stride in enumerate((8, 8, 4)):
        x = upsample(lib, leaky(x), w, stage, stride)
        x = (branch(x, stage, 3, (1, 2)) + branch(x, stage, 5, (2, 6)) + branch(x, stage, 7, (3, 12))) / 3
    return lib.tanh(conv(lib, leaky(x), w, "last", 1, 7))
