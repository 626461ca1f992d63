"""RoBERTa, XLM-R and CamemBERT: BERT with other positions, and another classifier."""

from graphkiln.frontends import ops
from graphkiln.frontends.families import bert
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.encoder import Encoder, EncoderFamily, naming

CLASSIFIER: dict[str, str | tuple[str, ...]] = {
    "pre_classifier": "classifier.dense",
    "classifier": ("classifier.out_proj", "classifier"),
}


def embed_after(encoder: Encoder, padding: int) -> Tensor:
    """The padding token's position is its own id, and the other tokens count on from there."""
    with encoder.builder.scope("position_embd"):
        is_text = (encoder.ids != padding).astype("int64")
        positions = is_text.cumsum(1) * is_text + padding
    return encoder.embed(padding + 1, positions)


def pooled(encoder: Encoder, first: Tensor) -> Tensor:
    return ops.tanh(encoder.linear("pre_classifier", first, encoder.width))


def _body(encoder: Encoder) -> Tensor:
    embeddings = embed_after(encoder, encoder.config.count("pad_token_id", 1))
    return encoder.encode(embeddings + encoder.token_types(are_usual=False))


ROBERTA = EncoderFamily(naming("roberta", {**bert.TENSORS, **CLASSIFIER}, max_position_embeddings=512), _body, pooled)
