"""From a checkpoint to the graph of an encoder, with the inputs and the outputs that it has in transformers."""

from collections.abc import Callable, Collection

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint
from graphkiln.frontends.families.bert import BERT
from graphkiln.frontends.families.distilbert import DISTILBERT
from graphkiln.frontends.families.mpnet import MPNET
from graphkiln.frontends.families.roberta import ROBERTA
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.encoder import Encoder, EncoderFamily
from graphkiln.ir.graph import Graph
from graphkiln.ir.undecided import NoDefaultError

FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "camembert": ROBERTA,
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
}

_Head = Callable[[Encoder, EncoderFamily, Tensor], dict[str, Tensor]]


def build_encoder(checkpoint: Checkpoint, fed: Collection[str] = ()) -> Graph:
    """`fed` names the inputs that the graph has only on request: `position_ids`, and `token_type_ids` but for BERT."""
    family = FAMILIES[checkpoint.architecture]
    checkpoint = checkpoint.named(family.naming)
    head, encoder = _head_of(checkpoint), Encoder(checkpoint, fed, family.keys)
    outputs = head(encoder, family, family.body(encoder))
    if "token_type_ids" in fed and "token_types" not in family.naming.tensors:
        encoder.input("token_type_ids")  # Its tokenizer may give them all the same, and transformers ignores them.
    graph = encoder.builder.build(outputs)
    checkpoint.refuse_unread()
    for name in set(fed).difference(spec.name for spec in graph.input_specs):
        raise NoDefaultError(name)
    return graph


def _no_head(encoder: Encoder, family: EncoderFamily, hidden: Tensor) -> dict[str, Tensor]:
    if encoder.checkpoint.has("pooler.weight"):
        encoder.builder.name("pooler_output", ops.tanh(encoder.linear("pooler", hidden[:, 0], encoder.width)))
    return {"last_hidden_state": hidden}


def _classify_texts(encoder: Encoder, family: EncoderFamily, hidden: Tensor) -> dict[str, Tensor]:
    return {"logits": encoder.linear("classifier", family.pooled(encoder, hidden[:, 0]))}


def _classify_tokens(encoder: Encoder, family: EncoderFamily, hidden: Tensor) -> dict[str, Tensor]:
    return {"logits": encoder.linear("classifier", hidden)}


def _find_answers(encoder: Encoder, family: EncoderFamily, hidden: Tensor) -> dict[str, Tensor]:
    both = encoder.linear("qa_outputs", hidden, 2)
    return {"start_logits": both[..., 0], "end_logits": both[..., 1]}


# By how the name of transformers' class ends.
_HEADS: dict[str, _Head] = {
    **dict.fromkeys(("Model", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction"), _no_head),
    "ForSequenceClassification": _classify_texts,
    "ForTokenClassification": _classify_tokens,
    "ForQuestionAnswering": _find_answers,
}


def _head_of(checkpoint: Checkpoint) -> _Head:
    match checkpoint.config.get("architectures", []):
        case []:
            return _no_head
        case [str(name), *_]:
            for ending, head in _HEADS.items():
                if name.endswith(ending):
                    return head
            raise GraphkilnError(f"the head of {name!r:.60} is not supported; export the model to ONNX")
    raise checkpoint.config.invalid("architectures", "be a list of the names of classes")
