"""Converters for the attention ops. Each becomes one fused kernel. Heads are [batch, heads, time, size]."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.microsoft import join_heads, split_heads
from graphkiln.frontends.onnx.options import expect_entries, of_rank, supporting
from graphkiln.frontends.ops.arrays import narrow
from graphkiln.frontends.ops.basic import attend, like, positions, with_mask
from graphkiln.frontends.slicing import with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, INT64, compute_type


@dataclass(frozen=True)
class Heads:
    """Queries, keys and values. Several heads of queries may share one of the others."""

    q: Tensor
    k: Tensor
    v: Tensor

    def __post_init__(self) -> None:
        if dims.at_most(self.k.shape[1], 0) or dims.at_most(1, self.q.shape[1] % self.k.shape[1]):
            raise GraphkilnError(f"{self.q.shape[1]} heads of queries cannot share {self.k.shape[1]} of keys")

    def attend(
        self, call: OnnxNode, masks: Sequence[Tensor | None], lengths: Tensor | None, sinks: Tensor | None = None
    ) -> Tensor:
        """`lengths` is how many of the leading keys each query sees, and broadcasts to [batch, heads, time, 1].

        `sinks` has a score for each head, which takes the place of that of the first key.
        """
        scores, lengths = self.scores(call, masks)[-1], None if lengths is None else self.grouped(lengths)[..., 0]
        if sinks is not None:
            own = like(scores, self.grouped(sinks.reshape(self.q.shape[1], 1, 1)))
            scores = ops.where(positions(scores, -1) == 0, own, scores)
        return self.ungrouped(attend(scores, like(scores, self.grouped(self.v)), lengths))

    def scores(self, call: OnnxNode, masks: Sequence[Tensor | None]) -> list[Tensor]:
        """Scaled, then capped, then masked. A bool mask keeps, and any other is added."""
        q = self.grouped(self.q).astype(compute_type(self.q.dtype))
        scale = call.attr("scale", None)
        if scale is None or (scale == 0 and call.proto.domain == "com.microsoft"):
            scale = 1 / ops.sqrt(like(q, q.shape[-1]))
        scaled = q @ like(q, self.grouped(self.k)).swapaxes(-1, -2) * scale
        capped = ops.tanh(scaled / cap) * cap if (cap := call.attr("softcap", 0.0)) > 0 else scaled
        grouped = (self.grouped(mask) for mask in masks if mask is not None)
        return [scaled, capped, functools.reduce(with_mask, grouped, capped)]

    def grouped(self, x: Tensor) -> Tensor:
        """Gives the heads that share their keys an axis of their own, over which the keys broadcast."""
        x, heads, shared = x[(None,) * (4 - x.ndim)], self.q.shape[1], self.k.shape[1]
        if shared == heads:
            return x
        if x.shape[1] in (1, shared):
            return x[:, :, None]
        return x.broadcast_to(with_axis(x.shape, 1, heads)).reshape(with_axis(x.shape, 1, shared, heads // shared))

    def ungrouped(self, x: Tensor) -> Tensor:
        return like(self.q, x).reshape(*self.q.shape[:3], x.shape[-1])


def _standard_attention(call: OnnxNode) -> list[Tensor]:
    """ONNX's function body zeroes the masked rows between the softmax and the product, which keeps those apart."""
    q, k, v = (_as_heads(call, n, count) for n, count in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads")))
    at, limits = positions(q, 2), []
    if call.optional(4) is not None:
        at, k, v = at + call[4].shape[2], ops.concat([call[4], k], 2), ops.concat([call[5], v], 2)
    if call.optional(6) is not None:
        limits.append(call[6].reshape(q.shape[0], 1, 1, 1))
        at = at + (limits[0] - q.shape[2])
    if (ahead := 0 if call.attr("is_causal", 0) else call.attr("right_window_size", -1)) >= 0:
        limits.append(at + (ahead + 1))
    keys, behind, mask = call.builder.arange(k.shape[2]), call.attr("left_window_size", -1), call.optional(3)
    if mask is not None and call.opset >= 24:  # It may leave out the last keys.
        call.builder.assume(mask.shape[-1], "<=", k.shape[2], "a mask for its {1} keys at most, not for {0}")
        mask = mask if mask.dtype == BOOL else mask.astype(compute_type(q.dtype))
        mask = ops.pad(mask, [(0, k.shape[2] - mask.shape[-1])], value=False if mask.dtype == BOOL else -math.inf)
    heads, masks = Heads(q, k, v), [mask, keys >= at - behind if behind >= 0 else None]
    y = heads.attend(call, masks, functools.reduce(ops.minimum, limits) if limits else None)
    results = [y if call[0].ndim == 4 else join_heads(y), k, v]
    if any(call.proto.output[3:]):
        *stages, masked = heads.scores(call, [*masks, *(keys < limit for limit in limits)])
        weights = ops.where(masked.max(-1, keepdims=True) == -math.inf, 0, ops.softmax(masked))
        results.append(heads.ungrouped([*stages, masked, weights][call.attr("qk_matmul_output_mode", 0)]))
    return results


def _parts(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    """Of the last axis."""
    x = x.reshape(*x.shape[:-1], sum(widths, 0))
    return [narrow(x, -1, start, width) for start, width in zip(accumulate(widths, initial=0), widths, strict=False)]


def _padding(call: OnnxNode, mask: Tensor | None, batch: Dim, keys: Dim) -> Tensor | None:
    """What to add to the scores. A vector has each row's end, and may go on with each row's start."""
    if mask is None:
        return None
    if mask.ndim == 1:
        at, has_starts = call.builder.arange(keys), mask.shape[0] == 2 * batch
        bounds = mask.astype(INT64).reshape(2 if has_starts else 1, batch, 1, 1, 1)
        kept = (at < bounds[0]) & (at >= bounds[1]) if has_starts else at < bounds[0]
    elif mask.ndim in (2, 3):
        kept = (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    else:
        raise GraphkilnError(f"a mask of rank {mask.ndim} is not supported")
    return ops.where(kept, 0.0, call.attr("mask_filter_value", -10000.0))


def _self_or_cross(
    call: OnnxNode, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, past: Dim
) -> Tensor:
    """`k` and `v` begin with `past` earlier positions."""
    (batch, _, time, _), keys, lengths = q.shape, k.shape[2], None
    if call.attr("unidirectional", 0):
        call.builder.assume(
            past + time, "==", keys, "a new key for each query, since it is unidirectional: {0} in all, not {1}"
        )
        lengths = positions(q, 2) + (past + 1)
    return join_heads(Heads(q, k, v).attend(call, [_padding(call, mask, batch, keys), bias], lengths))


_MASKING = ("mask_filter_value", "num_heads", "scale", "unidirectional")


@supporting(
    *_MASKING, "qkv_hidden_sizes", inputs=6, outputs=2, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0
)
def _projected_attention(call: OnnxNode) -> list[Tensor]:
    x, w = of_rank(call, 0, 3), of_rank(call, 1, 2)
    projected = x @ w if call.optional(2) is None else x @ w + call[2]
    return attend_projected(call, projected, call.optional(3), call.optional(4), call.optional(5))


def attend_projected(
    call: OnnxNode, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The queries, the keys and the values lie side by side in the last axis of `projected`."""
    expect_entries("qkv_hidden_sizes", widths := call.attr("qkv_hidden_sizes", [projected.shape[2] // 3] * 3), 3)
    q, k, v = (split_heads(part, call.attr("num_heads")) for part in _parts(projected, widths))
    if past is not None:
        k, v = ops.concat([past[0], k], 2), ops.concat([past[1], v], 2)
    y = _self_or_cross(call, q, k, v, mask, bias, k.shape[2] - q.shape[2])
    return [y, ops.concat([k[None], v[None]])] if any(call.proto.output[1:]) else [y]


@supporting(*_MASKING, inputs=8, outputs=3)
def _multi_head_attention(call: OnnxNode) -> list[Tensor]:
    if call[0].ndim == 5:
        q, k, v = (call[0][:, :, :, part].swapaxes(1, 2) for part in range(3))
    elif call[1].ndim == 5:
        q, k, v = _as_heads(call, 0, "num_heads"), *(call[1][:, :, :, part].swapaxes(1, 2) for part in range(2))
    else:
        q, k, v = (_as_heads(call, position, "num_heads") for position in range(3))
    if (bias := call.optional(3)) is not None:
        shifts = [
            split_heads(b, q.shape[1]) for b in _parts(bias[None, None], [x.shape[1] * x.shape[3] for x in (q, k, v)])
        ]
        cached = (
            call[0].ndim == 3 and call[1].ndim == 4
        )  # Keys and values that come as heads have their biases in them.
        q, k, v = q + shifts[0], k if cached else k + shifts[1], v if cached else v + shifts[2]
    fresh = k.shape[2]
    if call.optional(6) is not None:
        k, v = ops.concat([call[6], k], 2), ops.concat([call[7], v], 2)
    return [_self_or_cross(call, q, k, v, call.optional(4), call.optional(5), k.shape[2] - fresh), k, v]


def _as_heads(call: OnnxNode, position: int, count: str) -> Tensor:
    x = of_rank(call, position, 3, 4)
    return x if x.ndim == 4 else split_heads(x, call.attr(count))


CONVERTERS: dict[str, Converter] = {
    "Attention": _standard_attention,
    "com.microsoft.Attention": _projected_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
