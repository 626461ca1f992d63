"""Qwen2 and Qwen2.5, and the text part of their VL models."""

from collections.abc import Mapping

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.frontends.transformer.layers import Layer, has_type
from graphkiln.frontends.transformer.weights import Affine


class Qwen(Decoder):
    """The sliding windows of every Qwen. A GGUF file may give their size, but never says which layers have one."""

    @classmethod
    def context_length(cls, config: Config) -> int:
        own = super().context_length(config)
        return min(own, config.count("attention.sliding_window") or own)

    def window(self, layer: Layer) -> int | None:
        if 0 < (size := self.config.count("attention.sliding_window")) < self.batch.context:
            raise GraphkilnError(
                f"a {self.checkpoint.architecture} file does not say which layers its sliding window applies to; use a"
                f" context of at most its {size} tokens"
            )
        if not self.config.flag("use_sliding_window") or not self.slides(layer):
            return None
        return self.config.count("sliding_window") or None

    def slides(self, layer: Layer) -> bool:
        listed = has_type(self.config, layer, "sliding_attention")
        return layer.number >= self.config.count("max_window_layers") if listed is None else listed


class Qwen2(Qwen):
    def projections(self, layer: Layer, shapes: Mapping[str, tuple[int, int]]) -> dict[str, Affine]:
        rows = {part: heads * size for part, (heads, size) in shapes.items()}
        return self.weights.read_parts(f"{layer}.attn", self.width, rows, biased=True)
