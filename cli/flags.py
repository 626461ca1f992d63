"""The flags for the options of a compile. They are plain data, since `exec` has no time to import Typer."""

from typing import Any, NamedTuple

from graphkiln.integrations.ort.settings import NOT_FOR_SESSIONS


class Flag(NamedTuple):
    kind: Any
    help: str
    metavar: str | None = None


# One for each field of Options. They default to None, so that a .kiln keeps the options that it was saved with.
FLAGS = {
    "device": Flag(str, "cpu (the default), cuda, cuda:N, or cuda-sim for the GPU plan in Triton's interpreter."),
    "precision": Flag(
        str, "Of matrix products: float32 (the default), fast (16 bits), bfloat16, int8, or on a GPU tf32 or float16."
    ),
    "cpu_fallback": Flag(bool, "Run on the CPU what the GPU back end cannot. On by default."),
    "winograd": Flag(
        bool, "Let the CPU save multiplies in convs and products, for a little more rounding. On by default."
    ),
    "quantize": Flag(str, "Store large matrices in fewer bits: q8_0.", "FORMAT"),
    "state": Flag(list[str], "Bind an output to an input of the next run.", "auto|INPUT=OUTPUT"),
    "stream": Flag(list[str], "The time axis of an input or of an output to stream.", "NAME=AXIS"),
    "skip_padding": Flag(bool, "Do not compute the positions that attention's mask hides. They are 0 in the outputs."),
}
SESSION_FLAGS = {name: flag for name, flag in FLAGS.items() if name not in NOT_FOR_SESSIONS}
TUNING_HELP = "A tuning file to use in place of your own."
