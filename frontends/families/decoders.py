"""From a checkpoint to the graph of a language model, by the family that its architecture belongs to."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Naming
from graphkiln.frontends.families.defaults import defaults_of
from graphkiln.frontends.families.gemma2 import Gemma2
from graphkiln.frontends.families.gemma3 import Gemma3
from graphkiln.frontends.families.gemma4 import Gemma4
from graphkiln.frontends.families.gpt_oss import GptOss
from graphkiln.frontends.families.granite import Granite, Granite4
from graphkiln.frontends.families.lfm2 import Lfm2
from graphkiln.frontends.families.llama import Llama, Mistral
from graphkiln.frontends.families.mistral3 import Mistral3
from graphkiln.frontends.families.phi3 import Phi3
from graphkiln.frontends.families.qwen2 import Qwen2
from graphkiln.frontends.families.qwen3 import Qwen3, Qwen3Moe
from graphkiln.frontends.families.qwen35 import Qwen35, Qwen35Moe
from graphkiln.frontends.families.smollm3 import SmolLm3
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.ir.graph import Graph

# By GGUF's `general.architecture`.
ARCHITECTURES: dict[str, type[Decoder]] = {
    "llama": Mistral,
    "mistral3": Mistral3,
    "qwen2": Qwen2,
    "qwen2vl": Qwen2,
    "qwen3": Qwen3,
    "qwen3vl": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen3vlmoe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "phi3": Phi3,
    "gpt-oss": GptOss,
    "smollm3": SmolLm3,
    "granite": Granite,
    "lfm2": Lfm2,
}
# By transformers' `model_type`.
MODEL_TYPES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "mixtral": Mistral,
    "ministral3": Mistral3,
    "qwen2": Qwen2,
    "qwen2_vl_text": Qwen2,
    "qwen2_5_vl_text": Qwen2,
    "qwen3": Qwen3,
    "qwen3_vl_text": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl_moe_text": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "phi3": Phi3,
    "gpt_oss": GptOss,
    "smollm3": SmolLm3,
    "granite": Granite,
    "granitemoehybrid": Granite4,
    "lfm2": Lfm2,
}
# The multimodal models whose text part runs by itself, and its type unless the config names another.
MULTIMODAL = {
    "mistral3": "mistral",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
}
_PREFIXES = "", "model.", "model.language_model.", "language_model.model.", "language_model."
# What text does not depend on: images and sound, the layers that predict further tokens, and a table of RoPE's.
_IGNORED = (
    r"^(model\.)?(visual|vision_tower|vision_embedder|multi_modal_projector|embed_vision|audio_tower|embed_audio|mtp)\."
    r"|\.rotary_emb\.inv_freq$"
)
# GGUF files of Gemma 2 may leave these out.
_GGUF_DEFAULTS = {"gemma2": {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}}


def is_decoder(checkpoint: Checkpoint) -> bool:
    """It reads no weights."""
    return checkpoint.architecture in (ARCHITECTURES if checkpoint.is_gguf else MODEL_TYPES | MULTIMODAL)


def facts_of(checkpoint: Checkpoint) -> dict[str, int | bool]:
    """The longest sequence that the model was made for, and whether it is quantized. It reads no weights."""
    family, named = _family_of(checkpoint)
    return {"context": family.context_length(named.config), "quantized": checkpoint.quantized}


def build_decoder(checkpoint: Checkpoint, context: int, sequences: int = 1, kv: str = "float32") -> Graph:
    """The KV cache holds up to `context` positions for each of `sequences`, in the type `kv`."""
    family, named = _family_of(checkpoint)
    return family(named, Batch(Builder(checkpoint.architecture), context, sequences, kv)).build()


def _family_of(checkpoint: Checkpoint) -> tuple[type[Decoder], Checkpoint]:
    name = checkpoint.architecture
    if checkpoint.is_gguf:
        family = _look_up(ARCHITECTURES, name)
        naming = Naming({}, defaults=_GGUF_DEFAULTS.get(name, {}))
    else:
        if name in MULTIMODAL:
            text_type = str(checkpoint.config.get("model_type", name))
            name = MULTIMODAL[name] if text_type == name else text_type
        family = _look_up(MODEL_TYPES, name)
        naming = Naming(family.tensors, _PREFIXES, _IGNORED, defaults_of(name))
    named = checkpoint.named(naming)
    family.check(named.config)
    return family, named


def _look_up(families: dict[str, type[Decoder]], name: str) -> type[Decoder]:
    if name not in families:
        known = ", ".join(known.removesuffix("_text") for known in families)
        raise GraphkilnError(f"architecture {name!r:.60} is not supported; graphkiln runs {known}")
    return families[name]
