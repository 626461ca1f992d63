"""`gk.compile` and `gk.load`. This module is the whole of a warm start; only a miss imports building.py."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from graphkiln.devices import Device
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.log import log, phase
from graphkiln.ir.tuning import Tuning
from graphkiln.ir.undecided import UndecidedError
from graphkiln.model import Model
from graphkiln.options import Options
from graphkiln.recipe import Recipe
from graphkiln.runtime.cache import Cache
from graphkiln.runtime.store import save_program
from graphkiln.runtime.threads import resolve_threads
from graphkiln.sources import ModelSource, Outputs, is_saved, open_saved, open_source
from graphkiln.tuning_file import PathLike, load_tuning

if TYPE_CHECKING:
    import onnx
    import torch

    from graphkiln.ir.graph import Graph

Progress = Callable[[int, int], None]  # Called with the kernels compiled so far, and their total.


def compile(
    source: "str | os.PathLike[str] | onnx.ModelProto | torch.export.ExportedProgram | Graph",
    device: str = "cpu",
    threads: int | None = None,
    *,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    cpu_fallback: bool | None = None,
    tuning: PathLike | None = None,
    winograd: bool | None = None,
    quantize: str | None = None,
) -> Model:
    """Compiles a model, or loads it from the cache. The result runs at any batch size and length.

    `source` is an `.onnx`, `.gguf`, `.gkir` or `.kiln` path, an `onnx.ModelProto` or a `Graph`. `threads` defaults to
    the usable cores. `outputs` names the values to return, any in the model, in place of its own outputs.
    On a GPU, `precision` may lower matrix products to "tf32" or "float16", and with `cpu_fallback=False` it is an error
    if some node can only run on the CPU. `tuning` names a tuning file to use in place of the user's own.
    With `winograd=False`, the CPU computes every convolution by the direct method. `quantize="q8_0"` stores the large
    constant matrices of products in 8 bits. A `.kiln` has its own values for the options that are left as None.
    """
    options = Options(device, precision, cpu_fallback, winograd, quantize)
    return compile_for(options, source, threads, outputs, tuning=tuning)


def load(path: PathLike, device: str | None = None, threads: int | None = None) -> Model:
    """Opens a `.kiln` file, by default on the kind of device that it was saved for. Trust it as you would a program.

    On another CPU, device or release of graphkiln, the graph in the file is compiled, through the cache.
    """
    if not isinstance(path, str | os.PathLike):
        raise GraphkilnError(f"load takes the path of a .kiln file, not a {type(path).__name__}")
    return compile_for(Options(device), open_saved(path), threads)


def device_for(source: ModelSource, options: Options, arch: str | None = None) -> Device:
    return source.kiln.open_device(options, arch) if source.kiln else options.open(arch)


def tuning_for(source: ModelSource, device: Device, path: PathLike | None) -> Tuning:
    """A `.kiln` keeps its own on the hardware that it was saved on, unless a file is named."""
    saved = source.kiln.tuning(device) if source.kiln and not path else None
    return saved or load_tuning(path, device, source.digest)


def compile_for(
    device: Device | Options,
    source: object,
    threads: int | None = None,
    outputs: Outputs = None,
    progress: Progress | None = None,
    tuning: PathLike | None = None,
) -> Model:
    resolve_threads(threads)  # Better now than after a download or a compile.
    if isinstance(device, Options) and not is_saved(source):
        device = device.open()
    if outputs is not None:
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise GraphkilnError(f"outputs must be a list of value names, not {outputs!r}")
        outputs = names

    with phase("look up"):
        opened = open_source(source)
        device = device_for(opened, device) if isinstance(device, Options) else device
        recipe = Recipe(opened, outputs, {}, device, threads, tuning_for(opened, device, tuning))
        found, compiled = recipe.look_up(), 0
    log.debug("the cache %s a plan for this model, its options, tuning and release", "has" if found else "lacks")
    if found is None:
        from graphkiln.building import build_program, plan_for, warm_up

        warm_up(device, cache := Cache())
        try:
            with phase("import"):
                imported = opened.load(outputs)
        except UndecidedError as undecided:
            from graphkiln.specialising import SpecialisingModel

            return SpecialisingModel(undecided, partial(compile_for, device, threads=threads, tuning=tuning))
        program, compiled = build_program(plan_for(imported.graph, device, recipe.tuning), cache, progress)
        with phase("save"):
            program = save_program(cache, recipe.key(imported.digest), program, imported.dependencies)
        found = program, imported.dependencies
    with phase("load"):
        recipe = replace(recipe, dependencies=found[1])
        return Model(device.load(found[0], recipe.threads), recipe, compiled)
