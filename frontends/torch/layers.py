"""Converters for ATen's products, norms and attention."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.einsum import einsum
from graphkiln.frontends.ops.norms import layer_statistics
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Number, table
from graphkiln.frontends.torch.movement import fixed
from graphkiln.frontends.torch.pointwise import times
from graphkiln.ir.dims import Dim


def _product(call: AtenNode, a: Tensor, b: Tensor) -> Tensor:
    return call.operand(a) @ call.operand(b)


def linear(call: AtenNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _product(call, x, weight.transpose())
    return product if bias is None else product + call.operand(bias)


def _bilinear(call: AtenNode, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = einsum("...i,oij,...j->...o", *map(call.operand, (a, weight, b)))
    return product if bias is None else product + call.operand(bias)


def _grouped_product(
    call: AtenNode, x: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None = None, out: object = None
) -> Tensor:
    """A mixture of experts: each matrix takes its own run of rows, whose length is measured. Rows left over are 0."""
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise GraphkilnError("it must take a matrix, a stack of matrices and offsets, and no bias")
    bounds = [0, *(call.builder.measure(ends[n]) for n in range(fixed("the number of groups", weights.shape[0])))]
    products = [
        _product(call, arrays.narrow(x, 0, start, stop - start), weights[n])
        for n, (start, stop) in enumerate(pairwise(bounds))
    ]
    return ops.pad(ops.concat(products), [(0, x.shape[0] - bounds[-1]), (0, 0)])


def _add_product(call: AtenNode, x: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    product = times(call, _product(call, a, b), alpha)
    return product if not isinstance(beta, Tensor) and beta == 0 else product + times(call, x, beta)


def _layer_norm(
    call: AtenNode, x: Tensor, shape: Sequence[Dim], scale: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    axes = range(x.ndim - len(shape), x.ndim)
    return ops.layer_norm(x, scale, bias, axes, eps), *layer_statistics(call.operand(x), axes, eps)


def _group_norm(
    call: AtenNode,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    n: Dim,
    c: Dim,
    size: Dim,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = x.reshape(n, groups, c // groups * size)
    return ops.group_norm(x, groups, scale, bias, eps), *layer_statistics(call.operand(grouped), 2, eps)


def _batch_norm(
    call: AtenNode, x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *rest: float
) -> list[Tensor]:
    _momentum, eps = rest
    return [ops.batch_norm(x, mean, variance, scale, bias, eps)]


def _attention(
    call: AtenNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    if dropout:
        raise GraphkilnError("attention with dropout is for training; call eval() on the model")
    if grouped and k.shape[-3] != v.shape[-3]:
        k, v = (arrays.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    if grouped and (shared := k.shape[-3]) != q.shape[-3]:

        def in_groups(x: Tensor) -> Tensor:
            """The heads that share keys get an axis of their own, over which the keys broadcast."""
            groups = 1 if x.shape[-3] == 1 else shared
            return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])

        q, k, v = map(in_groups, (q, k, v))
        mask = mask if mask is None or mask.ndim < 3 else in_groups(mask)
    lengths = ops.minimum(call.builder.arange(q.shape[-2]) + 1, k.shape[-2]) if causal else None
    return ops.attention(q, k, v, mask, scale, lengths=lengths)


def _encoder_layer(call: AtenNode, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls for inference. A mask of type 1 is [batch, keys]; nonzero hides a key."""
    qkv, out, (gelu, norm_first, eps) = rest[:2], rest[2:4], rest[4:7]
    norms, up, down, (mask, mask_type) = rest[7:11], rest[11:13], rest[13:15], rest[15:]
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(x: Tensor) -> Tensor:
        parts = linear(call, x, *qkv).reshape(*x.shape[:2], 3, heads, width // heads).transpose(2, 0, 3, 1, 4)
        return linear(call, ops.attention(parts[0], parts[1], parts[2], seen).swapaxes(1, 2).reshape(x.shape), *out)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(call, x, *up)
        return linear(call, ops.gelu(hidden) if gelu else ops.relu(hidden), *down)

    x = call.operand(x)
    for block, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(ops.layer_norm, scale=scale, bias=bias, eps=eps)
        x = block(norm(x)) + x if norm_first else norm(block(x) + x)
    return x


CONVERTERS = table(
    {
        "matmul mm bmm mv dot": _product,
        "linear": linear,
        "bilinear": _bilinear,
        "_grouped_mm transformers::grouped_mm_fallback": _grouped_product,
        "addmm addmv baddbmm": _add_product,
        "einsum": lambda call, equation, operands, path: einsum(equation, *map(call.operand, operands)),
        "native_layer_norm": _layer_norm,
        "native_group_norm": _group_norm,
        "_native_batch_norm_legit_no_training _batch_norm_no_update": _batch_norm,
        "scaled_dot_product_attention": _attention,
        "_transformer_encoder_layer_fwd": _encoder_layer,
    }
)
