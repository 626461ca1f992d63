"""How a model was compiled, so that an instrument can compile it again in another way."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphkiln.devices import Device
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.tuning import Tuning
from graphkiln.runtime.cache import Cache
from graphkiln.runtime.runner import Executable
from graphkiln.runtime.store import share_weights
from graphkiln.sources import ModelSource, Outputs

if TYPE_CHECKING:
    from graphkiln.compiler.schedule import Scheduled
    from graphkiln.ir.graph import Graph


@dataclass(frozen=True)
class Recipe:
    source: ModelSource
    outputs: Outputs
    dependencies: dict[str, str]
    device: Device
    threads: int
    tuning: Tuning

    def graph(self) -> "Graph":
        imported = self.source.load(self.outputs)
        if (imported.digest, imported.dependencies) != (self.source.digest, self.dependencies):
            raise GraphkilnError("the model's source has changed since it was compiled; compile it again")
        return imported.graph

    def load(self, scheduled: "Scheduled") -> Executable:
        """Weights that are packed as the model's own are the same memory."""
        from graphkiln.building import build_program

        cache = Cache()
        return self.device.load(share_weights(cache, build_program(scheduled, cache)[0])[0], self.threads)
