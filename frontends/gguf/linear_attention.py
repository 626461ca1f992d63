"""Linear attention by the gated delta rule. In place of a KV cache, each head has one matrix from keys to values."""

from functools import partial, reduce
from operator import add

from graphkiln.frontends import ops
from graphkiln.frontends.gguf.config import Recurrence
from graphkiln.frontends.gguf.weights import Weights
from graphkiln.frontends.ops.arrays import narrow
from graphkiln.frontends.ops.basic import silu
from graphkiln.frontends.ops.linear_attention import recall
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.ir import dims


def linear_attention(weights: Weights, batch: Batch, layer: str, x: Tensor, sizes: Recurrence) -> Tensor:
    builder, width, name = weights.builder, weights.config.width, f"{layer}.ssm"
    keys, values = sizes.key_heads * sizes.key_size, sizes.heads * sizes.value_size
    # The file's heads of values take turns at the heads of keys, so those are broadcast along the first of these.
    heads = sizes.heads // sizes.key_heads, sizes.key_heads

    def project(prefix: str, **rows: int) -> list[Tensor]:
        return weights.project(prefix, x, weights.read_parts(prefix, width, **rows))

    def by_token(x: Tensor, *shape: int) -> Tensor:
        return x.reshape(batch.size, batch.length, *shape)

    with builder.scope(name):
        mixed, gate = project(f"{layer}.attn", qkv=2 * keys + values, gate=values)
        beta, alpha = project(name, beta=sizes.heads, alpha=sizes.heads)
        mixed = _convolve(weights, batch, name, by_token(mixed, 2 * keys + values), sizes.taps)
        qk = by_token(mixed[..., : 2 * keys], 2, 1, sizes.key_heads, sizes.key_size, 1)
        qk = qk * (1 / ops.sqrt((qk * qk).sum(-2, keepdims=True) + weights.config.eps))
        v = by_token(mixed[..., 2 * keys :], *heads, 1, sizes.value_size)
        interval = ops.softplus(alpha + weights.values(f"{name}_dt.bias", sizes.heads))
        decay = by_token(ops.exp(interval * weights.values(f"{name}_a", sizes.heads)), *heads, 1, 1)
        rule = partial(recall, qk, v, decay, by_token(ops.sigmoid(beta), *heads, 1, 1))
        y = batch.carry(f"{name}_state", (*heads, sizes.key_size, sizes.value_size), rule) * sizes.key_size**-0.5
        y = weights.norm(f"{name}_norm", y.reshape(batch.rows, sizes.heads, sizes.value_size))
        y = builder.name(name, y.reshape(batch.rows, values) * silu(gate))
    return weights.linear(f"{name}_out", y, width)


def _convolve(weights: Weights, batch: Batch, prefix: str, x: Tensor, taps: int) -> Tensor:
    """Each channel of [sequences, tokens, channels] with its own past, and then SiLU."""
    name, channels = f"{prefix}_conv1d", dims.fixed(x.shape[-1])

    def step(past: Tensor) -> tuple[Tensor, Tensor]:
        window = ops.concat([past, x], 1)
        terms = (narrow(window, 1, tap, batch.length) * kernel[tap] for tap in range(taps))
        return reduce(add, terms), narrow(window, 1, batch.length, taps - 1)

    with weights.builder.scope(name):
        kernel = weights.constant(f"{name}.weight", weights.file.values(f"{name}.weight", channels, taps).T)
        return weights.builder.name(name, silu(batch.carry(f"{prefix}_past", (taps - 1, channels), step)))
