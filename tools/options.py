"""The arguments that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.compiling import compile_for
from graphkiln.ir.errors import GraphkilnError
from graphkiln.model import Model
from graphkiln.options import Options
from graphkiln.sources import CONTEXT
from graphkiln.tools.terminal import progress_bar

ModelPath = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx, .gguf, .gkir or .kiln file, or hf://owner/repo/file.")
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="[NAME=]FILE", help="Inputs from a .npy, .npz, .safetensors, .json or .wav file."),
]
Lengths = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=N", help="A length for seeded inputs; the start of its name will do. Others are 1."),
]
Seed = Annotated[int | None, Option(min=0, help="Seed the inputs that no file gives.")]
Values = Annotated[
    list[str] | None, Option("--value", metavar="NAME", help="Return this value of the model instead of its outputs.")
]
# These default to None, so that a .kiln keeps the options that it was saved with.
Device = Annotated[
    str | None, Option(help="cpu (the default), cuda, cuda:N, or cuda-sim for the GPU plan in Triton's interpreter.")
]
Precision = Annotated[str | None, Option(help="Of a GPU's matrix products: float32 (the default), tf32 or float16.")]
Fallback = Annotated[bool | None, Option(help="Run on the CPU what the GPU back end cannot. On by default.")]
Winograd = Annotated[
    bool | None, Option(help="Let the CPU convolve with fewer multiplies, and a little more rounding. On by default.")
]
Quantize = Annotated[str | None, Option(metavar="FORMAT", help="Store large matrices in fewer bits: q8_0.")]
Tuning = Annotated[Path | None, Option(help="A tuning file to use in place of your own.", readable=False)]
Context = Annotated[int | None, Option(min=1, help=f"The tokens that the KV cache holds. Default: {CONTEXT}.")]
Threads = Annotated[int | None, Option(help="Default: one for each usable core.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


def compile_with_progress(
    source: object,
    asked: Options,
    threads: int | None,
    values: list[str] | None = None,
    tuning: Path | None = None,
) -> Model:
    with progress_bar() as progress:
        return compile_for(asked, source, threads, values or None, progress, tuning)


def refuse_overwriting(output: Path, sources: Iterable[str | Path]) -> None:
    def same(source: str | Path) -> bool:
        try:
            return output.samefile(source)
        except OSError:
            return False

    if any(map(same, sources)):
        raise GraphkilnError(f"{output} is also read by this command; choose another --output")
