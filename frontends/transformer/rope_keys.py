"""Reads a model's RoPE. GGUF and transformers describe it in ways that have little in common."""

import math
from dataclasses import replace

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.transformer.rope import LongRope, Rope, yarn_gain, yarn_ramp

_KINDS = "default", "mrope", "linear", "llama3", "yarn", "longrope", "su", "proportional"
_LARGEST_HEAD = 1 << 16


def read_rope(checkpoint: Checkpoint, head_size: int) -> Rope:
    """The sections of a multimodal RoPE share the pairs among an image's axes. Text has one position on them all."""
    if checkpoint.is_gguf:
        return _of_gguf(checkpoint, head_size)
    return rope_of(checkpoint.config, rope_section(checkpoint.config), head_size)


def rope_section(config: Config) -> Config:
    """transformers 5 has `rope_parameters`. Earlier ones have `rope_scaling`, and the rest beside that."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_of(config: Config, section: Config, head_size: int, base_key: str = "rope_theta") -> Rope:
    """From a `section` of a folder's `config`."""
    section.require("full_attention", "a RoPE for each type of layer", None)
    kind_key = "rope_type" if section.get("rope_type") else "type"
    section.require(kind_key, "this RoPE scaling", *_KINDS)
    kind = section.get(kind_key)
    base = section.real("rope_theta") if section.get("rope_theta") is not None else config.real(base_key)
    share = section.real("partial_rotary_factor", config.real("partial_rotary_factor", 1))
    if share > 1 or head_size > _LARGEST_HEAD:
        raise GraphkilnError(f"RoPE cannot turn a head of {head_size} with a partial_rotary_factor of {share}")
    if kind == "proportional":  # The slowest pairs of the whole head stand still.
        turning = int(share * head_size // 2)
        divisors = (1,) * turning + (math.inf,) * (head_size // 2 - turning)
        return Rope(head_size, base, section.real("factor", 1), divisors=divisors)
    rope = Rope(int(head_size * share), base)
    match kind:
        case "linear":
            return replace(rope, stretch=section.real("factor"))
        case "llama3":
            return _llama3(rope, section, trained_context(config, section))
        case "longrope" | "su" | "yarn" if kind != "yarn" or section.get("long_factor"):  # As early Phi-3 calls it.
            return _longrope(rope, config, section)
        case "yarn":
            return _yarn(rope, config, section)
    return rope


def trained_context(config: Config, section: Config) -> int:
    """The context before RoPE was stretched."""
    key = "original_max_position_embeddings"
    return config.count(key) or section.count(key) or config.size("max_position_embeddings")


def _stretch(config: Config, section: Config) -> float:
    return section.amount("factor") or config.size("max_position_embeddings") / trained_context(config, section)


def _llama3(rope: Rope, section: Config, trained: int) -> Rope:
    """Pairs that turn less than `low` times over the trained context are slowed fully, and past `high` not at all."""
    factor, low, high = section.real("factor"), section.real("low_freq_factor"), section.real("high_freq_factor")
    if high < low:
        raise section.invalid("high_freq_factor", "be no less than low_freq_factor")
    pairs = np.arange(rope.size // 2)
    turns = trained * rope.base ** (-pairs / len(pairs)) / (2 * math.pi)
    return replace(rope, divisors=tuple(1 / np.interp(turns, (low, high), (1 / factor, 1))))


def _yarn(rope: Rope, config: Config, section: Config) -> Rope:
    stretch = _stretch(config, section)
    fast, slow = section.amount("beta_fast") or 32, section.amount("beta_slow") or 1
    ramp = yarn_ramp(rope, trained_context(config, section), fast, slow, section.flag("truncate", True))
    above, below = section.amount("mscale"), section.amount("mscale_all_dim")
    gain = yarn_gain(stretch, above) / yarn_gain(stretch, below) if above and below else yarn_gain(stretch)
    return replace(rope, stretch=stretch, ramp=ramp, gain=section.real("attention_factor", gain))


def _longrope(rope: Rope, config: Config, section: Config) -> Rope:
    short, long = (section.reals(key, rope.size // 2) for key in ("short_factor", "long_factor"))
    switch, stretch = trained_context(config, section), _stretch(config, section)
    gain = math.sqrt(1 + math.log(max(stretch, 1), max(switch, 2)))
    return replace(rope, gain=section.real("attention_factor", gain), divisors=short, long=LongRope(switch, long))


def _of_gguf(checkpoint: Checkpoint, head_size: int) -> Rope:
    config = checkpoint.config
    size, base = config.size("rope.dimension_count", head_size), config.real("rope.freq_base", 10_000)
    if size > head_size:
        raise GraphkilnError(f"RoPE cannot turn {size} values in pairs, in a head of {head_size}")
    rope = Rope(size, base, gain=config.real("rope.scaling.attn_factor", 1))

    def divisors(name: str) -> tuple[float, ...]:
        return tuple(checkpoint.values(f"{name}.weight", size // 2).tolist())

    def trained() -> int:
        return config.count("rope.scaling.original_context_length") or config.size("context_length")

    if checkpoint.has("rope_factors_long.weight"):
        config.require("rope.scaling.type", "this RoPE scaling beside LongRoPE", "longrope")
        long = LongRope(trained(), divisors("rope_factors_long"))
        return replace(rope, divisors=divisors("rope_factors_short"), long=long)
    if checkpoint.has("rope_freqs.weight"):
        rope = replace(rope, divisors=divisors("rope_freqs"))
    config.require("rope.scaling.type", "this RoPE scaling", "linear", "none", "yarn")
    if (kind := config.get("rope.scaling.type")) == "none":
        return rope
    rope = replace(rope, stretch=config.amount("rope.scaling.factor") or config.amount("rope.scale_linear") or 1)
    return _gguf_yarn(rope, checkpoint, trained()) if kind == "yarn" else rope


def _gguf_yarn(rope: Rope, checkpoint: Checkpoint, trained: int) -> Rope:
    config, gain = checkpoint.config, yarn_gain(rope.stretch)
    config.require("rope.scaling.yarn_ext_factor", "this variant of YaRN", 1)
    # One key holds either a gain that replaces YaRN's or one that multiplies it, and a file does not say which.
    config.require("rope.scaling.yarn_attn_factor", "this variant of YaRN", float(np.float32(gain)))
    if checkpoint.architecture != "mistral3":  # The others give this key other meanings, or none.
        config.require("rope.scaling.yarn_log_multiplier", "this variant of YaRN", 0)
    gain /= yarn_gain(rope.stretch, config.amount("rope.scaling.yarn_log_multiplier") or 0)
    fast, slow = config.real("rope.scaling.yarn_beta_fast", 32), config.real("rope.scaling.yarn_beta_slow", 1)
    ramp = yarn_ramp(rope, trained, fast, slow, config.flag("rope.scaling.yarn_truncate", True))
    return replace(rope, ramp=ramp, gain=rope.gain * gain)
