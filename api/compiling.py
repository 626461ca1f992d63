"""`gk.compile` and `gk.load`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.engine.opening import open_saved
from graphkiln.engine.programs import Programs
from graphkiln.engine.recipe import Recipe, make_recipe
from graphkiln.engine.session import Session
from graphkiln.engine.tuning_file import PathLike
from graphkiln.instruments.profile import standing_observers
from graphkiln.ir.plan.options import Options
from graphkiln.model import Model

if TYPE_CHECKING:
    import onnx
    import torch

    from graphkiln.ir.graph import Graph


@needs_memory("compile the model")
def compile(
    source: "str | os.PathLike[str] | bytes | onnx.ModelProto | torch.export.ExportedProgram | Graph",
    device: str = "cpu",
    threads: int | None = None,
    *,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    cpu_fallback: bool | None = None,
    tuning: PathLike | None = None,
    winograd: bool | None = None,
    quantize: str | None = None,
    state: str | Mapping[str, str] | None = None,
    stream: Mapping[str, int] | None = None,
    skip_padding: bool | None = None,
) -> Model:
    """Compiles a model, or loads it from the cache. The result runs at any batch size and length.

    `source` is an `.onnx`, `.gguf`, `.gkir` or `.kiln` path, an ONNX model as bytes or as a proto, or a `Graph`.
    `threads` defaults to the usable cores.
    `outputs` names the values to return, any in the model, in place of its own outputs.
    `precision` lets matrix products round their operands: "fast" to 16 bits, "bfloat16" to that or better, and "int8"
    to 8, or on a GPU to "tf32" or "float16".
    With `cpu_fallback=False`, it is an error if some node of a model for a GPU can only run on the CPU.
    `tuning` names a tuning file to use in place of the user's own.
    With `winograd=False`, the CPU computes every convolution by the direct method, and pairs no products.
    `quantize="q8_0"` stores the large constant matrices of products in 8 bits.
    `state` binds outputs to the inputs of the next run: "auto", or a dict from input to output. `stream` names time
    axes: of inputs, which then come in chunks, or of outputs, for `Model.iterate`.
    With `skip_padding=True`, the positions that attention's mask hides are not computed, and are 0 in the outputs.
    A `.kiln` has its own values for the options that are left as None.
    """
    pairs = cast(Any, state), cast(Any, stream)
    options = Options(device, precision, cpu_fallback, winograd, quantize, *pairs, skip_padding)
    return model_of(make_recipe(source, options, threads, outputs, tuning))


@needs_memory("load the model")
def load(path: PathLike, device: str | None = None, threads: int | None = None) -> Model:
    """Opens a `.kiln` file, by default on the kind of device that it was saved for. Trust it as you would a program.

    On another CPU, device or release of graphkiln, the graph in the file is compiled, through the cache.
    """
    if not isinstance(path, str | os.PathLike):
        raise GraphkilnError(f"load takes the path of a .kiln file, not a {type(path).__name__}")
    return model_of(make_recipe(open_saved(path), Options(device), threads))


def model_of(recipe: Recipe) -> Model:
    return Model(Session(Programs(recipe, standing_observers())))
