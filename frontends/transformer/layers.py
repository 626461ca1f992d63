"""A model's layers, and which of them are of one type."""

from dataclasses import dataclass

from graphkiln.frontends.checkpoints.config import Config


@dataclass(frozen=True)
class Layer:
    number: int

    def __str__(self) -> str:
        """What the roles of its tensors start with."""
        return f"blk.{self.number}"

    def ends(self, period: int) -> bool:
        """Whether it is the last of a period. With a period of 0 none is, and with 1 all are."""
        return period != 0 and (self.number + 1) % period == 0


def has_type(config: Config, layer: Layer, kind: str) -> bool | None:
    """By transformers' `layer_types`, in which the other layers have full attention. It is None without that key."""
    if config.get("layer_types") is None:
        return None
    return bool(config.for_each_layer("layer_types", kind, "full_attention")[layer.number] == kind)


def slides(config: Config, layer: Layer, period: int) -> bool:
    """Whether a sliding window applies. Unless the config says otherwise, only the last of each period has none."""
    if (listed := has_type(config, layer, "sliding_attention")) is not None:
        return listed
    if isinstance(config.get("sliding_window_pattern"), list):
        return bool(config.for_each_layer("sliding_window_pattern", False, True)[layer.number])
    return not layer.ends(config.count("sliding_window_pattern", period))
