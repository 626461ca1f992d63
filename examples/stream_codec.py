"""Decodes audio chunk by chunk, as latents arrive, and shows that it equals the audio from one whole run.

A causal conv looks only backwards. On a whole signal, what lies before the start is zeros. In a stream it is the end
of the last chunk, which a state tensor keeps from one run to the next.
"""

import sys

import numpy as np

import graphkiln as gk
from graphkiln import ops

CHANNELS, STRIDES, DILATIONS, TAPS = 64, (5, 4), (1, 3, 9), 7
CHUNKS = (1, 7, 0, 2, 40, 1, 24)  # In frames. Any lengths will do, and none compiles anything.


def decoder(streaming: bool) -> gk.Graph:
    builder, rng = gk.Builder("decoder"), np.random.default_rng(0)

    def weights(*shape):
        return rng.standard_normal(shape, np.float32) * (0.6 / (shape[1] * shape[2]) ** 0.5)

    def snake(x):
        alpha = rng.uniform(0.5, 1.5, (x.shape[1], 1)).astype(np.float32)
        return x + ops.sin(x * alpha) ** 2 / alpha

    def with_past(x, name, frames):
        past = np.zeros((1, x.shape[1], frames), np.float32)
        if not streaming:
            return ops.concat([builder.constant(past), x], axis=2)
        state = builder.state(name, past)
        x = ops.concat([state, x], axis=2)
        builder.update(state, x[:, :, -frames:])
        return x

    def conv(x, name, filters, dilation=1):
        x = with_past(x, name, (TAPS - 1) * dilation)
        return ops.conv(x, weights(filters, x.shape[1], TAPS), dilation=dilation)

    def upsample(x, name, stride):
        """Each sample hears two frames. The padding drops those at either end that have heard only one."""
        x = with_past(x, name, 1)
        return ops.conv_transpose(x, weights(x.shape[1], x.shape[1] // 2, 2 * stride), stride=stride, padding=stride)

    x = builder.input("latents", "float32", [1, CHANNELS, "frames"])
    for stage, stride in enumerate(STRIDES):
        x = upsample(snake(x), f"up{stage}", stride)
        for dilation in DILATIONS:
            x = x + conv(snake(x), f"residual{stage}.{dilation}", x.shape[1], dilation)
    return builder.build({"audio": ops.tanh(conv(snake(x), "last", 1))})


def main():
    latents = np.random.default_rng(1).standard_normal((1, CHANNELS, sum(CHUNKS)), np.float32)
    whole = gk.compile(decoder(streaming=False))(latents)

    stream, pieces = gk.compile(decoder(streaming=True)).runner(), []  # Each runner is a stream of its own.
    for chunk in np.split(latents, np.cumsum(CHUNKS)[:-1], axis=2):
        pieces.append(stream.run({"latents": chunk})["audio"])
        print(f"{chunk.shape[2]:3} frames in, {pieces[-1].shape[2]:4} samples out")

    error = np.linalg.norm(np.concatenate(pieces, axis=2) - whole) / np.linalg.norm(whole)
    if not error <= 1e-4:
        sys.exit(f"the stream differs from the whole signal by {error:.1e}")
    print(f"The {whole.size} samples match the whole signal's, with a relative error of {error:.1e}.")


if __name__ == "__main__":
    main()
