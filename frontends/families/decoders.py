"""From a checkpoint to the graph of a language model."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint
from graphkiln.frontends.gguf.checkpoint import GgufCheckpoint
from graphkiln.frontends.gguf.config import ARCHITECTURES
from graphkiln.frontends.gguf.decoder import decode
from graphkiln.ir.graph import Graph


def is_decoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture in ARCHITECTURES


def context_length(checkpoint: Checkpoint) -> int:
    """The longest sequence that the model was made for."""
    return checkpoint.config.size("max_position_embeddings")


def build_decoder(checkpoint: Checkpoint, context: int, sequences: int = 1, kv: str = "float32") -> Graph:
    """The KV cache holds up to `context` positions for each of `sequences`, in the type `kv`."""
    if not isinstance(checkpoint, GgufCheckpoint):
        raise GraphkilnError("a language model must be a GGUF file")
    return decode(checkpoint.file, context, sequences, kv)
