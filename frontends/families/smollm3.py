"""SmolLM3: Llama with no RoPE in some layers."""

from graphkiln.frontends.families.llama import Llama
from graphkiln.frontends.transformer.layers import Layer, has_type
from graphkiln.frontends.transformer.rope import Rope


class SmolLm3(Llama):
    def rope(self, layer: Layer) -> Rope | None:
        if self.config.get("no_rope_layers") is None:
            turns = not layer.ends(self.config.size("no_rope_layer_interval", 4))
        else:  # In spite of its name, this key is true for the layers that have RoPE.
            turns = self.config.for_each_layer("no_rope_layers", False, True)[layer.number]
        return self.main_rope if turns else None

    def window(self, layer: Layer) -> int | None:
        sliding = has_type(self.config, layer, "sliding_attention")
        if sliding is None:
            sliding = self.config.flag("use_sliding_window") and not self.rope(layer)
        size = self.config.count("sliding_window")
        return size if size and sliding else None
