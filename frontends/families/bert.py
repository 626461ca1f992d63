"""BERT, and so MiniLM, E5, BGE and most cross-encoders."""

from graphkiln.frontends import ops
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.encoder import Encoder, EncoderFamily, naming

TENSORS = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "blk.{}.attn_q": "encoder.layer.{}.attention.self.query",
    "blk.{}.attn_k": "encoder.layer.{}.attention.self.key",
    "blk.{}.attn_v": "encoder.layer.{}.attention.self.value",
    "blk.{}.attn_output": "encoder.layer.{}.attention.output.dense",
    "blk.{}.attn_output_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "blk.{}.ffn_up": "encoder.layer.{}.intermediate.dense",
    "blk.{}.ffn_down": "encoder.layer.{}.output.dense",
    "blk.{}.layer_output_norm": "encoder.layer.{}.output.LayerNorm",
    "pooler": "pooler.dense",
}


def _body(encoder: Encoder) -> Tensor:
    return encoder.encode(encoder.embed() + encoder.token_types(are_usual=True))


def _pooled(encoder: Encoder, first: Tensor) -> Tensor:
    return ops.tanh(encoder.linear("pooler", first, encoder.width))


BERT = EncoderFamily(naming("bert", TENSORS, vocab_size=30522, max_position_embeddings=512), _body, _pooled)
