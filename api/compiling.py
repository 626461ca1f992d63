"""`gk.compile`. This module is the whole of a warm start; building.py is imported only when the cache misses."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from graphkiln.devices import Device, open_device
from graphkiln.fingerprint import fingerprint
from graphkiln.ir.digest import digest
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.log import log, phase
from graphkiln.ir.undecided import UndecidedError
from graphkiln.model import Model
from graphkiln.recipe import Recipe
from graphkiln.runtime.cache import Cache
from graphkiln.runtime.store import load_program, save_program
from graphkiln.runtime.threads import resolve_threads
from graphkiln.sources import Outputs, open_source
from graphkiln.tuning_file import PathLike, load_tuning

if TYPE_CHECKING:
    import onnx

    from graphkiln.ir.graph import Graph

Progress = Callable[[int, int], None]  # Called with the kernels compiled so far, and their total.


def compile(
    source: "str | os.PathLike[str] | onnx.ModelProto | Graph",
    device: str = "cpu",
    threads: int | None = None,
    *,
    outputs: Sequence[str] | None = None,
    precision: str = "float32",
    cpu_fallback: bool = True,
    tuning: PathLike | None = None,
    winograd: bool = True,
    quantize: str | None = None,
) -> Model:
    """Compiles a model, or loads it from the cache. The result runs at any batch size and length.

    `source` is an `.onnx` or `.gkir` path, an `onnx.ModelProto` or a `Graph`. `threads` defaults to the usable cores.
    `outputs` names the values to return, any in the model, in place of its own outputs.
    On a GPU, `precision` may lower matrix products to "tf32" or "float16", and without `cpu_fallback` it is an error
    if some node can only run on the CPU. `tuning` names a tuning file to use in place of the user's own.
    Without `winograd`, the CPU computes every convolution by the direct method. `quantize="q8_0"` stores the large
    constant matrices of products in 8 bits.
    """
    target = open_device(device, precision, cpu_fallback, winograd=winograd, quantize=quantize)
    return compile_for(target, source, threads, outputs, tuning=tuning)


def compile_for(
    device: Device,
    source: object,
    threads: int | None = None,
    outputs: Outputs = None,
    progress: Progress | None = None,
    tuning: PathLike | None = None,
) -> Model:
    threads, cache = resolve_threads(threads), Cache()
    if outputs is not None:
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise GraphkilnError(f"outputs must be a list of value names, not {outputs!r}")
        outputs = names

    def key(content: str) -> str:
        gpu = f"{fingerprint(device.gpu)} {device.cpu_fallback}" if device.gpu else ""
        return digest(
            fingerprint(device.cpu), gpu, repr((choices, device.winograd, device.quantize)), content, *(outputs or ())
        )

    with phase("look up"):
        opened = open_source(source)
        choices = load_tuning(tuning, device, opened.digest)
        found, compiled = load_program(cache, key(opened.digest), opened.digest_of), 0
    log.debug("the cache %s a plan for this model, its options, tuning and release", "has" if found else "lacks")
    if found is None:
        from graphkiln.building import build_program, plan_for, warm_up

        warm_up(device, cache)
        try:
            with phase("import"):
                imported = opened.load(outputs)
        except UndecidedError as undecided:
            from graphkiln.specialising import SpecialisingModel

            return SpecialisingModel(undecided, partial(compile_for, device, threads=threads, tuning=tuning))
        program, compiled = build_program(plan_for(imported.graph, device, choices), cache, progress)
        with phase("save"):
            found = save_program(cache, key(imported.digest), program, imported.dependencies), imported.dependencies
    with phase("load"):
        return Model(
            device.load(found[0], threads), Recipe(opened, outputs, found[1], device, threads, choices), compiled
        )
