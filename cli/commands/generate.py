"""`graphkiln generate`."""

import re
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from graphkiln.cli import options
from graphkiln.cli.terminal import note, print_json, printable, status_line
from graphkiln.llm.language_model import LanguageModel, Usage

# Control codes other than tabs and line feeds, and the marks that change the direction of text.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def generate(
    path: Annotated[str, Argument(metavar="MODEL", help="A .gguf file or its .kiln, or hf://owner/repo/file.")],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")] = False,
    max_tokens: Annotated[int, Option(min=0, help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token each time.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Draw from the likeliest tokens that add up to this.")] = 1,
    seed: Annotated[int | None, Option(min=0, help="Makes the draws repeat.")] = None,
    context: options.Context = None,
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Generate text with a language model."""
    with status_line("Loading the model"):
        llm = LanguageModel(path, device, threads, context)
    pieces = llm.generate(prompt, max_tokens, temperature, top_p, seed, chat)
    if as_json:
        return print_json({"text": "".join(pieces), **asdict(llm.usage)})
    encoding = sys.stdout.encoding
    try:
        for piece in pieces:
            text = _UNSAFE.sub(lambda code: printable(code[0]), piece)
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    return note(_speeds(llm.usage))


def _speeds(usage: Usage) -> str:
    def rate(count: int, seconds: float) -> str:
        return f" at {count / seconds:.1f} tokens/s" if seconds else ""

    return (
        f"read {usage.prompt_tokens} tokens{rate(usage.prompt_tokens, usage.prompt_seconds)}, "
        f"generated {usage.tokens}{rate(usage.steps, usage.step_seconds)}"
    )
