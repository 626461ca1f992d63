"""How a model was compiled, so that it can be saved, and an instrument can compile it again in another way."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from graphkiln.devices import Device
from graphkiln.fingerprint import fingerprint
from graphkiln.ir.digest import digest
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.plan import Program
from graphkiln.ir.tuning import Tuning
from graphkiln.runtime.cache import Cache
from graphkiln.runtime.runner import Executable
from graphkiln.runtime.store import load_program, share_weights
from graphkiln.runtime.threads import resolve_threads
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
    asked_threads: int | None  # A pickle keeps None, for another machine's default.
    tuning: Tuning

    @cached_property
    def threads(self) -> int:
        return resolve_threads(self.asked_threads)

    def key(self, content: str) -> str:
        """Of the program in the cache. `content` is the source's digest."""
        device = self.device
        gpu = f"{fingerprint(device.gpu)} {device.cpu_fallback}" if device.gpu else ""
        choices = repr((self.tuning, device.winograd, device.quantize))
        return digest(fingerprint(device.cpu), gpu, choices, content, *(self.outputs or ()))

    def look_up(self) -> tuple[Program, dict[str, str]] | None:
        """The program and its dependencies, from the source if that is a `.kiln` which has it, or from the cache."""
        kiln = self.source.kiln
        if kiln and self.outputs is None and (program := kiln.program(self.device, self.tuning)):
            return program, {}
        return load_program(Cache(), self.key(self.source.digest), self.source.digest_of)

    def graph(self) -> "Graph":
        imported = self.source.load(self.outputs)
        if (imported.digest, imported.dependencies) != (self.source.digest, self.dependencies):
            raise GraphkilnError("the model's source has changed since it was compiled; compile it again")
        return imported.graph

    def program(self) -> Program:
        """The model's own, once more. A model does not keep it, since a device may have copied the weights."""
        if (found := self.look_up()) and found[1] == self.dependencies:
            return found[0]
        from graphkiln.building import plan_for

        return _build(plan_for(self.graph(), self.device, self.tuning))

    def load(self, scheduled: "Scheduled") -> Executable:
        return self.device.load(_build(scheduled), self.threads)


def _build(scheduled: "Scheduled") -> Program:
    """Weights that are packed as the model's own are the same memory."""
    from graphkiln.building import build_program

    cache = Cache()
    return share_weights(cache, build_program(scheduled, cache)[0])[0]
