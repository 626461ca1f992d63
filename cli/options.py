"""The arguments that several commands share. The engine is imported late, since `exec` does without it."""

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.integrations.ort.settings import NOT_FOR_SESSIONS

if TYPE_CHECKING:
    from graphkiln.ir.plan.options import Options
    from graphkiln.model import Model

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
Tuning = Annotated[Path | None, Option(help="A tuning file to use in place of your own.", readable=False)]
Context = Annotated[int | None, Option(min=1, help="The tokens that the KV cache holds. Default: 2048.")]
Sequences = Annotated[int | None, Option(min=1, help="How many sequences the KV cache holds. Default: 1.")]
Kv = Annotated[str | None, Option(metavar="TYPE", help="Of the KV cache: float32 (the default), or float16.")]
Threads = Annotated[int | None, Option(help="Default: one for each usable core.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


_FLAGS = {  # One for each field of Options.
    "device": Device,
    "precision": Annotated[
        str | None,
        Option(help="Of matrix products: float32 (the default), fast (16 bits), int8, or on a GPU tf32 or float16."),
    ],
    "cpu_fallback": Annotated[bool | None, Option(help="Run on the CPU what the GPU back end cannot. On by default.")],
    "winograd": Annotated[
        bool | None,
        Option(help="Let the CPU convolve with fewer multiplies, and a little more rounding. On by default."),
    ],
    "quantize": Annotated[str | None, Option(metavar="FORMAT", help="Store large matrices in fewer bits: q8_0.")],
    "state": Annotated[
        list[str] | None, Option(metavar="auto|INPUT=OUTPUT", help="Tie an output to an input of the next run.")
    ],
    "stream": Annotated[
        list[str] | None, Option(metavar="NAME=AXIS", help="The time axis of an input or of an output to stream.")
    ],
}


def _pairs(flag: str, form: str, arguments: list[str] | None, parse: Callable[[str], Any]) -> Any:
    try:
        return arguments and tuple((name, parse(value)) for name, value in (each.rsplit("=", 1) for each in arguments))
    except ValueError:
        raise GraphkilnError(f"--{flag} takes {form}, not {' '.join(arguments or ())!r}") from None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each option of a compile, in place of its parameter `asked`."""
    return _with(command, list(_FLAGS), _as_options)


def with_session_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`with_flags`, for the options that leave a model's interface as it is. `asked` is a dict of those given."""
    names = [name for name in _FLAGS if name not in NOT_FOR_SESSIONS]
    return _with(command, names, lambda flags: {name: value for name, value in flags.items() if value is not None})


def _as_options(flags: dict[str, Any]) -> "Options":
    from graphkiln.ir.plan.options import Options

    state = flags["state"]
    flags["state"] = "auto" if state == ["auto"] else _pairs("state", "auto or INPUT=OUTPUT", state, str) or None
    flags["stream"] = _pairs("stream", "NAME=AXIS, such as audio=-1", flags["stream"], int) or None
    return Options(**flags)


def _with(
    command: Callable[..., None], names: list[str], gather: Callable[[dict[str, Any]], object]
) -> Callable[..., None]:
    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        asked = gather({name: given.pop(name) for name in names})
        command(asked=asked, **given)

    flags = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_FLAGS[name]) for name in names]
    own = (parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in signature(command).parameters.values())
    parameters = [each for parameter in own for each in (flags if parameter.name == "asked" else [parameter])]
    gathering.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def compile_model(
    source: object, asked: "Options", threads: int | None, values: list[str] | None = None, tuning: Path | None = None
) -> "Model":
    from graphkiln.compiling import model_of
    from graphkiln.engine.recipe import make_recipe

    return model_of(make_recipe(source, asked, threads, values or None, tuning))


def refuse_overwriting(output: Path, sources: Iterable[str | Path]) -> None:
    def same(source: str | Path) -> bool:
        try:
            return output.samefile(source)
        except OSError:
            return False

    if any(map(same, sources)):
        raise GraphkilnError(f"{output} is also read by this command; choose another --output")
