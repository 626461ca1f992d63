"""A small transformer encoder from the builder, in the many spellings that a mask has, and seeded padded batches."""

import numpy as np

import graphkiln as gk
from graphkiln import ops
from tests.support import random

LEAST = float(np.finfo(np.float32).min)
MASKS = {
    "least float": lambda scores, mask: scores + (1 - mask.astype("float32")) * LEAST,
    "minus ten thousand": lambda scores, mask: scores + (mask.astype("float32") - 1) * 10_000,
    "filled with -inf": lambda scores, mask: ops.where(mask == 0, -np.inf, scores),
    "causal": lambda scores, mask: ops.where((mask != 0) & _lower_triangle(scores), scores, LEAST),
    "of queries too": lambda scores, mask: ops.where(mask * mask.swapaxes(-1, -2) != 0, scores, LEAST),
    "with relative positions": lambda scores, mask: scores + (_relative(scores) + (mask - 1).astype("float32") * 1e9),
}
HEADS = {
    "every position": lambda h, mask: h,
    "first": lambda h, mask: h[:, :1],
    "mean": lambda h, mask: (h * mask[..., None].astype("float32")).sum(1),
    "max": lambda h, mask: ops.where(mask[..., None] == 0, -1e9, h).max(1),
    "weighted sum": lambda h, mask: mask[:, None].astype("float32") @ h,
    "picked": lambda h, mask: ops.take(h, h.builder.arange(h.shape[0]), mask.sum(1) - 1),
    "attention": lambda h, mask: ops.attention(h[:, :1] * 0.1, h, h, mask[:, None] != 0),
}


def _distances(scores):
    positions = scores.builder.arange(scores.shape[-1])
    return positions[:, None] - positions


def _lower_triangle(scores):
    return _distances(scores) >= 0


def _relative(scores):
    table = scores.builder.constant(random(scores.shape[1], 7))
    return ops.take(table, ops.minimum(abs(_distances(scores)), 6), axis=1)


def encoder(masking="least float", head="mean", layers=2, width=16, heads=2, batch="batch", mix=lambda h: h):
    builder = gk.Builder("encoder")
    ids, mask = (builder.input(name, "int64", [batch, "length"]) for name in ("ids", "mask"))
    count, length = ids.shape
    h = ops.take(builder.constant(random(50, width)), ids) + ops.take(
        builder.constant(random(300, width)), builder.arange(length)
    )
    for layer in range(layers):
        with builder.scope(f"layer{layer}"):
            h = ops.layer_norm(h)
            q, k, v, o = (random(width, width, seed=4 * layer + n) / np.float32(width**0.5) for n in range(4))
            q, k, v = ((h @ w).reshape(count, length, heads, width // heads).swapaxes(1, 2) for w in (q, k, v))
            weights = ops.softmax(MASKS[masking](q @ k.swapaxes(-1, -2) * 0.3, mask[:, None, None]))
            h = mix(h + ops.tanh((weights @ v).swapaxes(1, 2).reshape(count, length, width) @ o))
    with builder.scope("head"):
        return builder.build({"y": HEADS[head](h, mask) if isinstance(head, str) else head(h, mask)})


def padded(seed, batch=6, length=11, empty_rows=True):
    """Each row is padded on the right or the left, has holes, or is full or empty."""
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    for row, kind in zip(mask, rng.permutation(max(batch, 6)), strict=False):
        forms = row[::-1].copy(), rng.permutation(row), np.roll(row, 2), not empty_rows
        row[:] = forms[kind] if kind < len(forms) else row
    return {"ids": rng.integers(3, 50, mask.shape), "mask": mask.astype(np.int64)}
