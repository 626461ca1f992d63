"""DistilBERT: BERT without token types, under other names."""

from graphkiln.frontends import ops
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.encoder import Encoder, EncoderFamily, naming

_TENSORS = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "blk.{}.attn_q": "transformer.layer.{}.attention.q_lin",
    "blk.{}.attn_k": "transformer.layer.{}.attention.k_lin",
    "blk.{}.attn_v": "transformer.layer.{}.attention.v_lin",
    "blk.{}.attn_output": "transformer.layer.{}.attention.out_lin",
    "blk.{}.attn_output_norm": "transformer.layer.{}.sa_layer_norm",
    "blk.{}.ffn_up": "transformer.layer.{}.ffn.lin1",
    "blk.{}.ffn_down": "transformer.layer.{}.ffn.lin2",
    "blk.{}.layer_output_norm": "transformer.layer.{}.output_layer_norm",
    "pre_classifier": "pre_classifier",
}
_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
}


def _body(encoder: Encoder) -> Tensor:
    return encoder.encode(encoder.embed())


def _pooled(encoder: Encoder, first: Tensor) -> Tensor:
    return ops.relu(encoder.linear("pre_classifier", first, encoder.width))


DISTILBERT = EncoderFamily(naming("distilbert", _TENSORS, max_position_embeddings=512), _body, _pooled, _KEYS)
