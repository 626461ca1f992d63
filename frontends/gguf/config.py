"""A model's architecture and sizes, from its file's metadata."""

from dataclasses import dataclass

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.gguf.file import GgufFile


@dataclass(frozen=True)
class Architecture:
    interleaved: bool = False  # RoPE pairs neighbours, not the two halves of a head.
    biased: tuple[str, ...] = ()  # The projections that must have a bias. Any other may.
    head_norms: bool = False  # Each head of q and k is normalised before RoPE.


ARCHITECTURES = {
    "llama": Architecture(interleaved=True),
    "qwen2": Architecture(biased=("attn_q", "attn_k", "attn_v")),
    "qwen3": Architecture(head_norms=True),
}


@dataclass(frozen=True)
class Config:
    name: str
    architecture: Architecture
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    rope_base: float
    rope_factor: float  # Positions are divided by it.


def read_config(file: GgufFile, context: int) -> Config:
    name = str(file.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise GraphkilnError(f"architecture {name!r:.60} is not supported; graphkiln runs {', '.join(ARCHITECTURES)}")

    def size(key: str, default: int | None = None) -> int:
        return int(file.positive(f"{name}.{key}", int, default))

    def real(key: str, default: float | None = None) -> float:
        return float(file.positive(f"{name}.{key}", float, default))

    def require(key: str, feature: str, *accepted: object) -> None:
        if (value := file.get(key, accepted[0])) not in accepted:
            raise GraphkilnError(f"{feature} is not supported, and {key} is {value!r:.60}")

    width, heads = size("embedding_length"), size("attention.head_count")
    kv_heads, head_size = size("attention.head_count_kv", heads), size("attention.key_length", width // heads)
    if heads % kv_heads or head_size % 2:
        raise GraphkilnError(f"cannot attend with {heads} heads of size {head_size} over {kv_heads} heads of keys")
    require("split.count", "a model in several files", 1, 0)
    require(f"{name}.expert_count", "a mixture of experts", 0)
    require(f"{name}.attention.causal", "attention to later tokens", True)
    require(f"{name}.attention.value_length", "a head of values unlike that of keys", head_size)
    require(f"{name}.rope.dimension_count", "RoPE on part of a head", head_size)
    require(f"{name}.rope.scaling.type", "this RoPE scaling", "linear", "none")
    require(f"{name}.rope.scaling.attn_factor", "this RoPE scaling", 1)
    if file.get(f"{name}.attention.sliding_window") and (window := size("attention.sliding_window")) < context:
        raise GraphkilnError(f"a sliding window is not supported; use a context of at most its {window} tokens")
    scaled = file.get(f"{name}.rope.scaling.type") != "none"
    factors = [real(key) for key in ("rope.scaling.factor", "rope.scale_linear") if file.get(f"{name}.{key}")]
    return Config(
        name,
        ARCHITECTURES[name],
        layers=size("block_count"),
        width=width,
        hidden=size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=real("attention.layer_norm_rms_epsilon"),
        rope_base=real("rope.freq_base", 10_000),
        rope_factor=factors[0] if scaled and factors else 1,
    )
