"""A short causal convolution of each channel with its own past."""

from functools import reduce
from operator import add

from graphkiln.frontends import ops
from graphkiln.frontends.ops.arrays import narrow
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.frontends.transformer.weights import Weights, width_of


def convolve(weights: Weights, batch: Batch, name: str, state: str, x: Tensor, taps: int) -> Tensor:
    """From [rows, channels] to [sequences, tokens, channels]. `state` names what is kept of the past."""
    channels = width_of(x)
    x = x.reshape(batch.size, batch.length, channels)

    def step(past: Tensor) -> tuple[Tensor, Tensor]:
        window = ops.concat([past, x], 1)
        terms = (narrow(window, 1, tap, batch.length) * kernel[tap] for tap in range(taps))
        return reduce(add, terms), narrow(window, 1, batch.length, taps - 1)

    with weights.builder.scope(name):
        kernel = weights.constant(f"{name}.weight", weights.checkpoint.values(f"{name}.weight", channels, taps).T)
        y = batch.carry(state, (taps - 1, channels), step)
        return y + weights.values(f"{name}.bias", channels) if weights.has(f"{name}.bias") else y
