"""What a plan leaves uncomputed, for `dump` and `profile` to show."""

from dataclasses import dataclass, replace

from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes


@dataclass(frozen=True)
class Skipped:
    """Of `total` positions, only `computed` are."""

    node: str  # The slice or gather that drops the others, or the first attention that hides them as padding.
    computed: Dim
    total: Dim
    padding: bool

    def __str__(self) -> str:
        cause = f"the mask of {self.node!r} hides" if self.padding else f"{self.node!r} drops"
        return f"{self.computed} of {self.total} positions are computed, since {cause} the others"

    def at(self, sizes: Sizes) -> "Skipped":
        return replace(self, computed=sizes(self.computed), total=sizes(self.total))
