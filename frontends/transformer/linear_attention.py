"""Linear attention by the gated delta rule. In place of a KV cache, each head has one matrix from keys to values."""

from dataclasses import dataclass, replace
from functools import partial

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint
from graphkiln.frontends.ops.basic import silu
from graphkiln.frontends.ops.linear_attention import recall
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.frontends.transformer.convolution import convolve
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.weights import Weights, width_of

_KEYS = "linear_conv_kernel_dim", "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads"


@dataclass(frozen=True)
class Recurrence:
    taps: int  # Of the convolution.
    key_heads: int
    key_size: int
    heads: int  # Of values.
    value_size: int


def read_recurrence(checkpoint: Checkpoint) -> Recurrence:
    config = checkpoint.config
    taps, key_heads, key_size, heads = map(config.size, _KEYS)
    inner = config.size("ssm.inner_size") if checkpoint.is_gguf else heads * config.size("linear_value_head_dim")
    if heads % key_heads or inner % heads:
        raise GraphkilnError(f"cannot attend linearly with {inner} values in {heads} heads over {key_heads} of keys")
    return Recurrence(taps, key_heads, key_size, heads, inner // heads)


def linear_attention(weights: Weights, batch: Batch, layer: Layer, x: Tensor, sizes: Recurrence) -> Tensor:
    builder, is_gguf, name = weights.builder, weights.checkpoint.is_gguf, f"{layer}.ssm"
    keys, values = sizes.key_heads * sizes.key_size, sizes.heads * sizes.value_size
    # GGUF's heads of values take turns at the heads of keys. transformers keeps those that share one together.
    group = sizes.heads // sizes.key_heads
    heads = (group, sizes.key_heads) if is_gguf else (sizes.key_heads, group)
    key_heads = (1, sizes.key_heads) if is_gguf else (sizes.key_heads, 1)
    eps = weights.eps if is_gguf else 1e-6

    def project(prefix: str, **rows: int) -> list[Tensor]:
        return weights.project(prefix, x, weights.read_parts(prefix, width_of(x), rows))

    def by_token(x: Tensor, *shape: int) -> Tensor:
        return x.reshape(batch.size, batch.length, *shape)

    with builder.scope(name):
        mixed, gate = project(f"{layer}.attn", qkv=2 * keys + values, gate=values)
        beta, alpha = project(name, beta=sizes.heads, alpha=sizes.heads)
        mixed = convolve(weights, batch, f"{name}_conv1d", f"{name}_past", mixed, sizes.taps)
        with builder.scope(f"{name}_conv1d") as convolved:
            mixed = builder.name(convolved, silu(mixed))
        qk = by_token(mixed[..., : 2 * keys], 2, *key_heads, sizes.key_size, 1)
        qk = qk * (1 / ops.sqrt((qk * qk).sum(-2, keepdims=True) + eps))
        v = by_token(mixed[..., 2 * keys :], *heads, 1, sizes.value_size)
        interval = ops.softplus(alpha + weights.values(f"{name}_dt.bias", sizes.heads))
        rate = weights.values(f"{name}_a", sizes.heads)
        decay = by_token(ops.exp(interval * (rate if is_gguf else -ops.exp(rate))), *heads, 1, 1)
        rule = partial(recall, qk, v, decay, by_token(ops.sigmoid(beta), *heads, 1, 1))
        y = batch.carry(f"{name}_state", (*heads, sizes.key_size, sizes.value_size), rule) * sizes.key_size**-0.5
        y = replace(weights, norm_offset=0).norm(f"{name}_norm", y.reshape(batch.rows, sizes.heads, sizes.value_size))
        y = builder.name(name, y.reshape(batch.rows, values) * silu(gate))
    return weights.linear(f"{name}_out", y, width_of(x))
