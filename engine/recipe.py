"""All that decides a compile. It is kept, so that a model can be saved, and an instrument can compile it again."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.base.reading import reading
from graphkiln.engine.devices import Device, open_device
from graphkiln.engine.opening import is_saved, open_source
from graphkiln.engine.progress import Progress
from graphkiln.engine.sources import Imported, ModelSource, Outputs, Saved, Wishes
from graphkiln.engine.tuning_file import PathLike, hardware_of, load_tuning
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.options import Options, Part
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.ir.signature import Unshared
from graphkiln.runtime.executor import Executable
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import fingerprint
from graphkiln.runtime.storage.programs import SharedWeights, load_program
from graphkiln.runtime.threads import resolve_threads

if TYPE_CHECKING:
    from graphkiln.compiler.planning.buffers import Keep
    from graphkiln.compiler.planning.schedule import Scheduled
    from graphkiln.ir.graph import Graph


@dataclass(frozen=True)
class Recipe:
    source: ModelSource
    outputs: Outputs
    device: Device
    options: Options
    asked_threads: int | None  # A pickle keeps None, for another machine's default.
    tuning: Tuning
    dependencies: dict[str, str] | None = None  # Known once it has been compiled.
    part: Part = Part.WHOLE
    snapshot: Array | None = field(default=None, compare=False, repr=False)  # That of its program.

    @cached_property
    def threads(self) -> int:
        return resolve_threads(self.asked_threads)

    @property
    def identity(self) -> str:
        """All that decides a program, besides the graph and the code that compiles it."""
        options = replace(self.options if self.device.gpu else self.options.on_cpu(), device=None)
        machine, tuning = (self.device.cpu, self.device.gpu), json.dumps(asdict(self.tuning), sort_keys=True)
        return digest(repr((machine, options, self.part)), tuning)

    def with_unshared(self, unshared: Unshared) -> "Recipe":
        assert self.source.with_unshared
        return replace(self, source=self.source.with_unshared(unshared), snapshot=None)

    def with_fed(self, names: tuple[str, ...]) -> "Recipe":
        assert self.source.with_fed
        return replace(self, source=self.source.with_fed(names), snapshot=None)

    def look_up(self) -> tuple[Program, dict[str, str]] | None:
        """The program and its dependencies, from the source if that is a `.kiln` which has it, or from the cache."""
        saved = self.source.saved
        if saved and self.outputs is None and (program := saved.program(self.identity)):
            return program, {}
        cache, content = Cache(), self.source.digest
        listed = cache.get("models", self._list_key(content)) if self.tuning.kernels else None
        kernels = json.loads(listed) if listed else ()
        found = load_program(cache, self._key(content, kernels), self.source.digest_of)
        if found is None or self.dependencies not in (None, found[1]):
            return None
        outdated = self.tuning.kernels and not listed and self.tuning.only(found[0].plan.kernel_keys).kernels
        return None if outdated else found

    def store(self, program: Program, imported: Imported, weights: SharedWeights) -> Program:
        """Puts it in the cache, and returns it with its weights shared."""
        kernels = program.plan.kernel_keys
        if self.tuning.only(kernels).kernels:
            weights.cache.put("models", self._list_key(imported.digest), json.dumps(kernels).encode())
        return weights.save(self._key(imported.digest, kernels), program, imported.dependencies)

    def _key(self, content: str, kernels: Iterable[str]) -> str:
        """Only the choices for a program's own kernels count, so tuning one model leaves the others in the cache."""
        identity = replace(self, tuning=self.tuning.only(kernels)).identity
        return digest(identity, fingerprint(self.device.gpu or self.device.cpu), content, repr(self.outputs))

    def _list_key(self, content: str) -> str:
        """Of the list of a tuned program's kernels, which their tuning does not change."""
        return digest("kernels", self._key(content, ()))

    def graph(self) -> "Graph":
        """The one that is compiled."""
        return self.applied_to(self.imported().graph)

    def applied_to(self, graph: "Graph") -> "Graph":
        if self.options.state or self.options.stream:
            from graphkiln.compiler.stateful.applying import apply_options

            graph = apply_options(graph, self.options, self.part)
        if self.options.skip_padding:
            from graphkiln.compiler.demand.skip_padding import zero_padding

            graph = zero_padding(graph)
        return graph

    def imported(self) -> Imported:
        imported = self.source.load(self.outputs)
        if imported.digest != self.source.digest or self.dependencies not in (None, imported.dependencies):
            raise GraphkilnError("the model's source has changed since it was compiled; compile it again")
        return imported

    def plan(self, graph: "Graph", keep: "Keep | None" = None) -> "Scheduled":
        from graphkiln.engine.building import plan_for

        return plan_for(graph, self.device, self.options, self.tuning, keep)

    def program(self) -> Program:
        """The model's own, once more. A model does not keep it, since a device may have copied the weights."""
        found = self.look_up()
        return found[0] if found else build(self.plan(self.graph()))

    def load(self, scheduled: "Scheduled", progress: Progress | None = None) -> Executable:
        return self.device.load(build(scheduled, progress), self.threads)


def build(scheduled: "Scheduled", progress: Progress | None = None) -> Program:
    """Weights that are packed as the model's own are the same memory."""
    from graphkiln.engine.building import build_program

    cache = Cache()
    return SharedWeights(cache).share(build_program(scheduled, cache, progress)[0])


def make_recipe(
    source: object,
    asked: Options,
    threads: int | None = None,
    outputs: Outputs = None,
    tuning: PathLike | None = None,
    *,
    device: Device | None = None,
    arch: str | None = None,
) -> Recipe:
    """A `device` stands in for the one that `asked` names. With an `arch`, a GPU is only compiled for."""
    resolve_threads(threads)  # All that can be refused is, before a download or a compile.
    if device is None and not is_saved(source):
        device = _open(asked, arch)
    if outputs is not None:
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise GraphkilnError(f"outputs must be a list of value names, not {outputs!r}")
        outputs = names

    opened, choices = open_source(source, Wishes(quantize=asked.quantize)), None
    if saved := opened.saved:
        device, asked = device or _open_for_saved(saved, asked, arch), asked.over(saved.options)
        choices = None if tuning else saved.tunings.get(hardware_of(device))
    assert device
    return Recipe(
        opened, outputs, device, asked.settled(), threads, choices or load_tuning(tuning, device, opened.digest)
    )


def _open(asked: Options, arch: str | None, cpu: Target | None = None) -> Device:
    options = asked.settled()
    return open_device(cast(str, options.device), str(options.precision), arch, cpu)


def _open_for_saved(saved: Saved, asked: Options, arch: str | None) -> Device:
    """A device that the file names, and that is not here, gives way to the CPU."""
    options = asked.over(saved.options)
    try:
        return _open(options, arch, saved.cpu)
    except GraphkilnError as error:
        if asked.device is not None:
            raise
        with reading(saved.name):  # The options may be the file's, and from a later release.
            if options.cpu_fallback is False:
                raise
            device = _open(replace(options, device="cpu"), arch, saved.cpu)
        log.warning("%s is run on the CPU, not on the device that it was saved for: %s", saved.name, error)
        return device
