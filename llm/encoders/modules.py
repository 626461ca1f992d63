"""Reads what sentence-transformers does around a model: the prompt before it, and the modules after it."""

from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import reading
from graphkiln.frontends.checkpoints.checkpoint import Naming
from graphkiln.frontends.checkpoints.config import JsonConfig
from graphkiln.frontends.checkpoints.folder import FolderCheckpoint
from graphkiln.frontends.checkpoints.tensor_file import map_tensors
from graphkiln.llm.encoders.files import ModelFiles
from graphkiln.llm.encoders.heads import ACTIVATIONS, POOLINGS, Dense, EmbeddingHead

_POOLING_FOLDER = "1_Pooling"
# In the order in which their results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "last",
}


class Modules(NamedTuple):
    head: EmbeddingHead
    prompt: str
    lower_case: bool

    def prepared(self, text: str) -> str:
        text = (self.prompt + text).strip()
        return text.lower() if self.lower_case else text


def read_modules(files: ModelFiles, pooling: str | None) -> Modules:
    """`pooling` overrides the files'. Without a list of modules, embeddings have the length 1, as OpenAI's do."""
    listed = files.settings("modules.json", list)
    pooled = {} if listed else files.settings(f"{_POOLING_FOLDER}/config.json")
    layers, normalizes = [], False
    for module in listed:
        match module:
            case {"type": str(type), "path": str(folder)}:
                kind = type.rpartition(".")[2]
            case _:
                raise GraphkilnError("each entry of modules.json must have a type and a path")
        if kind == "Pooling":
            pooled = files.settings(f"{folder}/config.json", required=pooling is None)
        elif kind == "Dense" and not normalizes:
            layers.append(_dense(files, folder))
        elif kind == "Normalize":
            normalizes = True
        elif kind != "Transformer":
            raise GraphkilnError(f"modules.json has a module {type!r:.80}, which is not supported there")
    prompt = _default_prompt(files.settings("config_sentence_transformers.json"))
    if prompt and not pooled.get("include_prompt", True):
        raise GraphkilnError("its pooling leaves out the tokens of a default prompt, which is not supported")
    poolings = (pooling,) if pooling else _poolings(pooled)
    head = EmbeddingHead(poolings, tuple(layers), normalizes or not listed, overrides=pooling is not None)
    return Modules(head, prompt, bool(files.settings("sentence_bert_config.json").get("do_lower_case")))


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [name for flag, name in _POOLING_FLAGS.items() if config.get(flag)]
    names = tuple(str(name).replace("lasttoken", "last") for name in (named if isinstance(named, list) else [named]))
    for name in names:
        if name not in POOLINGS:
            raise GraphkilnError(f"the pooling {name!r:.60} is not supported")
    return names


def _dense(files: ModelFiles, folder: str) -> Dense:
    config = files.settings(f"{folder}/config.json", required=True)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise GraphkilnError(f"the activation {activation!r:.60} of {folder} is not supported")
    path = files.require(f"{folder}/model.safetensors")
    with reading(path):
        tensors = map_tensors(path)
        layer = FolderCheckpoint(JsonConfig({"model_type": "Dense"}), lambda: tensors, Naming({"linear": "linear"}))
        weight = layer.values("linear.weight", *layer.shape("linear.weight"))
        bias = layer.values("linear.bias", len(weight)) if layer.has("linear.bias") else np.zeros(1, np.float32)
        layer.refuse_unread()
    if config.get("use_residual"):
        raise GraphkilnError(f"the residual connection of {folder} is not supported")
    return Dense(weight, bias, activation)


def _default_prompt(config: dict[str, Any]) -> str:
    match config:
        case {"prompts": dict(prompts), "default_prompt_name": str(name)}:
            return str(prompts.get(name) or "")
    return ""
