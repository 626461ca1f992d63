"""What follows an encoder, as more nodes of its graph: pooling and normalising, or a reranker's score.

A head reads the positions under the mask alone, so the compiler packs the batch, and computes no padding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from graphkiln.base.digest import digest, digest_array
from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.opening import open_source
from graphkiln.engine.sources import Imported, ModelSource, Outputs, select
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.undecided import UndecidedError

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
DIMENSIONS = "graphkiln_dimensions"  # For each text, how many of its embedding's values are wanted.

_POOLED = "sentence_embedding"
_HIDDEN = ("last_hidden_state", "token_embeddings")
_LEAST_NORM = 1e-12


def _weighted_mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights[..., None]).sum(1) / weights.sum(1, keepdims=True)


def _last(hidden: Tensor, mask: Tensor) -> Tensor:
    return ops.take(hidden, hidden.builder.arange(hidden.shape[0]), mask.astype("int64").sum(1) - 1)


# From [batch, length, width] and a float32 mask whose padding is on the right.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, _: hidden[:, 0],
    "max": lambda hidden, mask: ops.where(mask[..., None] == 0, -1e9, hidden).max(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda hidden, mask: _weighted_mean(hidden, mask) * ops.sqrt(mask.sum(1, keepdims=True)),
    "weightedmean": lambda hidden, mask: _weighted_mean(hidden, mask * mask.cumsum(1)),
    "last": _last,
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": ops.tanh,
    "ReLU": ops.relu,
    "GELU": ops.gelu,
    "Sigmoid": ops.sigmoid,
}


class Head(Protocol):
    @property
    def key(self) -> str:
        """All that decides its nodes."""

    def __call__(self, outputs: Mapping[str, Tensor], mask: Tensor) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Dense:
    weight: Array  # [outputs, inputs]
    bias: Array
    activation: str

    def __call__(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x @ np.ascontiguousarray(self.weight.T) + self.bias)


@dataclass(frozen=True)
class EmbeddingHead:
    poolings: tuple[str, ...]  # Their results are joined.
    layers: tuple[Dense, ...]
    normalizes: bool
    overrides: bool  # Whether the pooling holds even for a graph that has its own.

    @property
    def key(self) -> str:
        layers = [(digest_array(each.weight), digest_array(each.bias), each.activation) for each in self.layers]
        return repr((self.poolings, layers, self.normalizes, self.overrides))

    def __call__(self, outputs: Mapping[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
        builder, x = mask.builder, self._pooled(outputs, mask)
        wanted = builder.input(DIMENSIONS, "int64", mask.shape[:1])
        x = ops.where(builder.arange(x.shape[1]) < wanted[:, None], x, 0)
        if self.normalizes:
            x = x / ops.maximum(ops.sqrt((x * x).sum(1, keepdims=True)), _LEAST_NORM)
        return {"embedding": x}

    def _pooled(self, outputs: Mapping[str, Tensor], mask: Tensor) -> Tensor:
        preferred = [outputs[name] for name in _HIDDEN if name in outputs]
        others = [x for name, x in outputs.items() if "logits" not in name]  # Logits are a classifier's.
        hidden = next((x for x in (*preferred, *others) if x.ndim == 3), None)
        if hidden is None or (_POOLED in outputs and not self.overrides):
            embedding = _own_embedding(outputs)
            if self.overrides:
                raise GraphkilnError("it pools by itself, and has no output for each token; leave out --pooling")
            return embedding
        if not self.poolings:
            raise GraphkilnError(
                "no file of sentence-transformers says how to pool its tokens; pass --pooling mean, cls or last"
            )
        x = ops.concat([POOLINGS[name](hidden.astype("float32"), mask) for name in self.poolings], axis=1)
        for layer in self.layers:
            x = layer(x)
        return x


def _own_embedding(outputs: Mapping[str, Tensor]) -> Tensor:
    name = _POOLED if _POOLED in outputs else next(iter(outputs))
    if outputs[name].ndim != 2 or "logits" in name:
        raise GraphkilnError(f"it is no embedding model: its output {name!r} is not a hidden state or an embedding")
    return outputs[name].astype("float32")


class ScoreHead:
    key = "score"

    def __call__(self, outputs: Mapping[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
        name = "logits" if "logits" in outputs else next(iter(outputs))
        logits = outputs[name].astype("float32")
        match logits.shape:
            case () | (_,) | (_, 1):
                logit = logits.reshape(-1)
            case (_, 2):  # The second class is "relevant", and this is the logit of its probability.
                logit = logits[:, 1] - logits[:, 0]
            case _:
                raise GraphkilnError(f"it is no reranker: its output {name!r} is not one score for each pair of texts")
        return {"score": ops.concat([logit[:, None], ops.sigmoid(logit)[:, None]], axis=1)}


def with_head(source: ModelSource, head: Head) -> ModelSource:
    """A `.kiln` keeps its options and its tuning. Its program has no head, so its graph is compiled."""

    def key(of_model: str) -> str:
        return digest(of_model, head.key, Path(__file__).read_bytes())  # The cache's own keys do not cover this file.

    def load(outputs: Outputs) -> Imported:
        try:
            imported = source.load(None)
        except UndecidedError as undecided:
            resume = undecided.resume
            undecided.resume = lambda answer: with_head(open_source(resume(answer)), head)
            raise
        return Imported(select(_extended(imported.graph, head), outputs), key(imported.digest), imported.dependencies)

    saved = source.saved and replace(source.saved, program=lambda _: None)
    return ModelSource(key(source.digest), load, source.folder, saved=saved, may_change=source.may_change)


def _extended(graph: Graph, head: Head) -> Graph:
    builder = Builder(graph.name)
    inputs = {node.attrs["name"]: Tensor(builder, node) for node in graph.inputs if "default" not in node.attrs}
    takes_texts = IDS in inputs and inputs.keys() <= {IDS, MASK, TYPES, POSITIONS}
    if not takes_texts or any(x.ndim != 2 for x in inputs.values()):
        raise GraphkilnError(
            f"an encoder takes {IDS}, and perhaps {MASK}, {TYPES} and {POSITIONS}, each as [batch, length];"
            f" this model takes {', '.join(map(str, graph.input_specs)):.200}"
        )
    if graph.updates:
        raise GraphkilnError("it has state, through which one text would change the next")
    mask = inputs[MASK] if MASK in inputs else builder.input(MASK, "int64", inputs[IDS].shape)
    with builder.scope("head"):
        outputs = head({name: Tensor(builder, y) for name, y in graph.outputs.items()}, mask.astype("float32"))
    return replace(
        graph,
        inputs=(*graph.inputs, *builder.inputs),
        outputs={name: y.node for name, y in outputs.items()},
        names={**graph.names, **graph.outputs},
    )
