"""A model's architecture and sizes, from its file's metadata."""

from dataclasses import dataclass, replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.frontends.gguf.keys import Keys, Layers, all_but_every
from graphkiln.frontends.gguf.rope import Rope, read_rope


@dataclass(frozen=True)
class Architecture:
    interleaved: bool = False  # RoPE pairs neighbours, not the two halves of what it turns.
    biased: tuple[str, ...] = ()  # The projections that must have a bias. Any other may.
    head_norms: bool = False  # Each head of q and k is normalised before RoPE.
    gated_heads: bool = False  # Each head of q is followed by a gate for that head's result.
    post_norms: bool = False  # What a layer adds to the residual stream is normalised too.
    ffn_norm: str = "ffn_norm"  # What the file calls the norm before the feed-forward network.
    activation: str = "swiglu"
    scaled_embedding: bool = False  # By the square root of the width.
    width_scaled_depth: int | None = None  # With this many layers, scores are scaled as if heads shared out the width.
    window_period: int | None = None  # Which layers a window applies to, if that is known; see `all_but_every`.
    window_rope_base: float | None = None  # Those layers have a RoPE of their own, which is never stretched.
    attention_period: int = 1  # The last layer of each period has attention, and the others are recurrent.
    experts: bool = False
    shared_expert: bool = False  # Every token goes through one more, which has a gate.


_QWEN35 = Architecture(head_norms=True, gated_heads=True, ffn_norm="post_attention_norm", attention_period=4)
ARCHITECTURES = {
    "llama": Architecture(interleaved=True, window_period=0),
    "qwen2": Architecture(biased=("attn_q", "attn_k", "attn_v", "attn_qkv")),
    "qwen3": Architecture(head_norms=True),
    "qwen3moe": Architecture(head_norms=True, experts=True),
    "qwen35": _QWEN35,
    "qwen35moe": replace(_QWEN35, experts=True, shared_expert=True),
    "gemma3": Architecture(
        head_norms=True,
        post_norms=True,
        activation="geglu",
        scaled_embedding=True,
        width_scaled_depth=62,
        window_period=6,
        window_rope_base=10_000,
    ),
}


@dataclass(frozen=True)
class Window:
    """How the layers that slide differ from the others."""

    layers: Layers
    size: int | None  # None if it spans the context.
    rope: Rope


@dataclass(frozen=True)
class Experts:
    count: int
    used: int  # By each token.
    hidden: int


@dataclass(frozen=True)
class Recurrence:
    """The layers that have linear attention."""

    layers: Layers
    taps: int  # Of the convolution.
    key_heads: int
    key_size: int
    heads: int  # Of values.
    value_size: int


@dataclass(frozen=True)
class Config:
    name: str
    architecture: Architecture
    layers: int
    spare_layers: range  # They predict further tokens, and the next one does not depend on them.
    width: int
    hidden: int  # Of the feed-forward network that every token goes through, or 0 if there is none.
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # Of attention's scores.
    eps: float
    logit_cap: float | None
    rope: Rope
    window: Window | None
    experts: Experts | None
    recurrence: Recurrence | None


def read_config(file: GgufFile, context: int) -> Config:
    name = str(file.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise GraphkilnError(f"architecture {name!r:.60} is not supported; graphkiln runs {', '.join(ARCHITECTURES)}")
    keys, architecture = Keys(file, name), ARCHITECTURES[name]
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    kv_heads, head_size = keys.size("attention.head_count_kv", heads), keys.size("attention.key_length", width // heads)
    if heads % kv_heads:
        raise GraphkilnError(f"cannot attend with {heads} heads of size {head_size} over {kv_heads} heads of keys")
    keys.require("attention.causal", "attention to later tokens", True)
    keys.require("attention.value_length", "a head of values unlike that of keys", head_size)
    keys.require("attn_logit_softcapping", "a cap on attention's scores", 0)
    Keys(file, "prism").require("hadamard.version", "a Hadamard transform of the weights", None)
    blocks, spare = keys.size("block_count"), keys.count("nextn_predict_layers")
    if (layers := blocks - spare) < 1:
        raise GraphkilnError(f"of its {blocks} layers, {spare} only predict further tokens, which leaves none to run")
    rope = read_rope(keys, head_size)
    return Config(
        name,
        architecture,
        layers=layers,
        spare_layers=range(layers, blocks),
        width=width,
        hidden=_read_hidden(keys, architecture),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=(width / heads if layers == architecture.width_scaled_depth else head_size) ** -0.5,
        eps=keys.real("attention.layer_norm_rms_epsilon"),
        logit_cap=keys.amount("final_logit_softcapping"),
        rope=rope,
        window=_read_window(keys, architecture, context, head_size, rope),
        experts=_read_experts(keys, architecture),
        recurrence=_read_recurrence(keys, architecture),
    )


def _read_hidden(keys: Keys, architecture: Architecture) -> int:
    if architecture.shared_expert:
        return keys.count("expert_shared_feed_forward_length") or keys.size("feed_forward_length")
    return 0 if architecture.experts else keys.size("feed_forward_length")


def _read_window(keys: Keys, architecture: Architecture, context: int, head_size: int, rope: Rope) -> Window | None:
    if not (size := keys.count("attention.sliding_window")):
        return None
    if architecture.window_period is None:
        if size < context:
            raise GraphkilnError(
                f"a {keys.prefix} file does not say which layers its sliding window applies to; use a context of at"
                f" most its {size} tokens"
            )
        return None
    for key in ("attention.key_length_swa", "attention.value_length_swa"):
        keys.require(key, "another size of head in the layers that slide", head_size)
    keys.require("rope.dimension_count_swa", "another size of RoPE in the layers that slide", rope.size)
    if architecture.window_rope_base:
        rope = Rope(rope.size, keys.real("rope.freq_base_swa", architecture.window_rope_base), gain=rope.gain)
    layers = keys.pattern("attention.sliding_window_pattern", architecture.window_period)
    return Window(layers, size if size < context else None, rope)


def _read_experts(keys: Keys, architecture: Architecture) -> Experts | None:
    if not architecture.experts:
        keys.require("expert_count", f"a mixture of experts in the {keys.prefix} architecture", 0)
        return None
    keys.require("expert_gating_func", "a router without a softmax", 1)
    keys.require("expert_weights_norm", "a router whose weights do not add up to 1", True)
    keys.require("expert_weights_scale", "a router whose weights do not add up to 1", 1, 0)
    keys.require("expert_group_count", "a router that chooses groups of experts", 1, 0)
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    if used > count:
        raise GraphkilnError(f"cannot choose {used} of {count} experts")
    return Experts(count, used, keys.count("expert_feed_forward_length") or keys.size("feed_forward_length") // used)


def _read_recurrence(keys: Keys, architecture: Architecture) -> Recurrence | None:
    if architecture.attention_period == 1:
        return None
    if keys.get("attention.recurrent_layers") is None:
        layers = all_but_every(keys.size("full_attention_interval", architecture.attention_period))
    else:
        layers = keys.flags("attention.recurrent_layers")
    taps, key_heads, key_size, heads, inner = (
        keys.size(f"ssm.{key}") for key in ("conv_kernel", "group_count", "state_size", "time_step_rank", "inner_size")
    )
    if heads % key_heads or inner % heads:
        raise GraphkilnError(f"cannot attend linearly with {inner} values in {heads} heads over {key_heads} of keys")
    return Recurrence(layers, taps, key_heads, key_size, heads, inner // heads)
