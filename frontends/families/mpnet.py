"""MPNet: RoBERTa without token types, and with a bias on the scores for the distance between two tokens."""

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.families import bert, roberta
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.encoder import Encoder, EncoderFamily, naming

_TENSORS: dict[str, str | tuple[str, ...]] = {
    **{role: name for role, name in bert.TENSORS.items() if role != "token_types"},
    **roberta.CLASSIFIER,
    "blk.{}.attn_q": "encoder.layer.{}.attention.attn.q",
    "blk.{}.attn_k": "encoder.layer.{}.attention.attn.k",
    "blk.{}.attn_v": "encoder.layer.{}.attention.attn.v",
    "blk.{}.attn_output": "encoder.layer.{}.attention.attn.o",
    "blk.{}.attn_output_norm": "encoder.layer.{}.attention.LayerNorm",
    "attn_rel_b": "encoder.relative_attention_bias",
}
_PADDING = 1  # transformers takes this whatever the config says.
# The least distance in each bucket but the first. Past 8 they grow by the square root of 2.
_BUCKET_STARTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


def _distance_bias(encoder: Encoder) -> Tensor:
    """[heads, queries, keys]. The keys after a query have the second half of the buckets."""
    farthest, half = _BUCKET_STARTS[-1], len(_BUCKET_STARTS) + 1
    offsets = np.arange(-farthest, farthest + 1)
    buckets = np.searchsorted(_BUCKET_STARTS, abs(offsets), "right") + np.where(offsets > 0, half, 0)
    rows = encoder.config.size("relative_attention_num_buckets", 2 * half)
    table = encoder.look_up("attn_rel_b", encoder.builder.constant(buckets), rows, encoder.heads)
    with encoder.builder.scope("attn_rel_b"):
        places = encoder.builder.arange(encoder.ids.shape[1])
        offset = ops.minimum(ops.maximum(places - places[:, None], -farthest), farthest)
        return ops.take(table.transpose(), offset + farthest, axis=1)


def _body(encoder: Encoder) -> Tensor:
    return encoder.encode(roberta.embed_after(encoder, _PADDING), _distance_bias(encoder))


MPNET = EncoderFamily(naming("mpnet", _TENSORS, max_position_embeddings=512), _body, roberta.pooled)
