"""The arguments that several commands share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.flags import FLAGS, SESSION_FLAGS, TUNING_HELP, Flag
from graphkiln.compiling import model_of
from graphkiln.engine.recipe import make_recipe
from graphkiln.frontends.checkpoints.names import is_checkpoint_file
from graphkiln.ir.plan.options import Options
from graphkiln.model import Model

ModelPath = Annotated[
    str,
    Argument(metavar="MODEL", help="An .onnx, .gguf, .gkir or .kiln file, a checkpoint's folder, or an hf:// address."),
]
LANGUAGE_MODEL_HELP = "A .gguf file, a checkpoint's folder, their .kiln, or an hf:// address."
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
Tuning = Annotated[Path | None, Option(help=TUNING_HELP, readable=False)]
Context = Annotated[int | None, Option(min=1, help="The most tokens in a sequence. Default: the model's own.")]
Sequences = Annotated[int | None, Option(min=1, help="How many sequences the KV cache holds. Default: 1.")]
Kv = Annotated[str | None, Option(metavar="TYPE", help="KV cache: float32 or float16 (default if quantized).")]
Quantize = Annotated[str | None, Option(metavar=FLAGS["quantize"].metavar, help=FLAGS["quantize"].help)]
Threads = Annotated[int | None, Option(help="Default: one for each usable core.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Device = Annotated[str | None, Option(help=FLAGS["device"].help)]


def _pairs(flag: str, form: str, arguments: list[str] | None, parse: Callable[[str], Any]) -> Any:
    try:
        return arguments and tuple((name, parse(value)) for name, value in (each.rsplit("=", 1) for each in arguments))
    except ValueError:
        raise GraphkilnError(f"--{flag} takes {form}, not {' '.join(arguments or ())!r}") from None


def with_flags(command: Callable[..., None], table: Mapping[str, Flag] = FLAGS) -> Callable[..., None]:
    """Gives a command a flag for each option of a compile, in place of its parameter `asked`."""

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        chosen = {name: given.pop(name) for name in table}
        state, stream = chosen.get("state"), chosen.get("stream")
        chosen["state"] = "auto" if state == ["auto"] else _pairs("state", "auto or INPUT=OUTPUT", state, str) or None
        chosen["stream"] = _pairs("stream", "NAME=AXIS, such as audio=-1", stream, int) or None
        command(asked=Options(**chosen), **given)

    kinds = {
        name: Annotated[flag.kind | None, Option(metavar=flag.metavar, help=flag.help)] for name, flag in table.items()
    }
    flags = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in kinds.items()]
    own = (parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in signature(command).parameters.values())
    parameters = [each for parameter in own for each in (flags if parameter.name == "asked" else [parameter])]
    gathering.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def with_session_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`with_flags`, for the options that leave a model's inputs and outputs as they are."""
    return with_flags(command, SESSION_FLAGS)


def compile_model(
    source: object, asked: Options, threads: int | None, values: list[str] | None = None, tuning: Path | None = None
) -> Model:
    return model_of(make_recipe(source, asked, threads, values or None, tuning))


def refuse_overwriting(output: Path, sources: Iterable[str | Path]) -> None:
    def same(source: str | Path) -> bool:
        try:
            if Path(source).is_dir():  # A checkpoint, whose own files have these names.
                own = (file for file in Path(source).iterdir() if is_checkpoint_file(file.name))
                return any(map(output.samefile, own))
            return output.samefile(source)
        except OSError:
            return False

    if any(map(same, sources)):
        raise GraphkilnError(f"{output} is also read by this command; choose another --output")
