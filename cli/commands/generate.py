"""`graphkiln generate`."""

import json
import re
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.terminal import note, print_json, printable, status_line
from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.usage import Usage

# Control codes other than tabs and line feeds, and the marks that change the direction of text.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def generate(
    path: Annotated[str, Argument(metavar="MODEL", help=options.LANGUAGE_MODEL_HELP)],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")] = False,
    max_tokens: Annotated[int, Option(min=0, help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token each time.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Draw from the likeliest tokens that add up to this.")] = 1,
    top_k: Annotated[int, Option(min=0, help="Draw from this many of the likeliest tokens. 0 allows all.")] = 0,
    min_p: Annotated[float, Option(min=0, max=1, help="Leave out tokens below this share of the likeliest.")] = 0,
    repeat_penalty: Annotated[float, Option(help="Above 1, makes the last 64 tokens less likely.")] = 1,
    frequency_penalty: Annotated[float, Option(help="Lowers a token's logit each time that it is generated.")] = 0,
    presence_penalty: Annotated[float, Option(help="Lowers a token's logit once it has been generated.")] = 0,
    schema: Annotated[str | None, Option(metavar="JSON", help="A JSON schema that the text must fit.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the draws repeat.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")] = None,
    logprobs: Annotated[
        int | None, Option(min=0, metavar="K", help="With --json: each token's log-probability, and the K likeliest.")
    ] = None,
    variables: Annotated[
        list[str] | None,
        Option("--variable", metavar="NAME=JSON", help="For the chat template, such as enable_thinking=false."),
    ] = None,
    draft: Annotated[bool, Option(help="Guess tokens from the context when greedy. The text is the same.")] = True,
    context: options.Context = None,
    kv: options.Kv = None,
    quantize: options.Quantize = None,
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Generate text with a language model."""
    if logprobs is not None and not as_json:
        raise GraphkilnError("--logprobs needs --json, whose output holds them")
    named = dict(map(_variable, variables or ()))
    if named and not chat:
        raise GraphkilnError("--variable is for the chat template, so it needs --chat")
    parsed_schema = None if schema is None else _schema(schema)
    with status_line("Loading the model"):
        llm = LanguageModel(path, device, threads, context, kv=kv, quantize=quantize)
    pieces = llm.generate(
        prompt,
        max_tokens,
        temperature,
        top_p,
        seed,
        chat,
        stop=stop,
        top_k=top_k,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        schema=parsed_schema,
        logprobs=logprobs,
        variables=named,
        draft=draft,
    )
    if as_json:
        return print_json({"text": "".join(pieces), **asdict(llm.usage, dict_factory=_without_bytes)})
    encoding = sys.stdout.encoding
    try:
        for piece in pieces:
            text = _UNSAFE.sub(lambda code: printable(code[0]), piece)
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    return note(_speeds(llm.usage))


def _variable(argument: str) -> tuple[str, Any]:
    name, _, value = argument.partition("=")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        raise GraphkilnError(
            f"--variable takes NAME=JSON, such as enable_thinking=false or 'name=\"text\"', not {argument!r:.60}"
        ) from None


def _schema(argument: str) -> Any:
    try:
        return json.loads(argument)
    except (ValueError, RecursionError):
        raise GraphkilnError(f"--schema takes the JSON text of a schema, not {argument!r:.60}") from None


def _without_bytes(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, bytes) else value for name, value in fields}


def _speeds(usage: Usage) -> str:
    def rate(count: int, seconds: float) -> str:
        return f" at {count / seconds:.1f} tokens/s" if seconds else ""

    return (
        f"read {usage.prompt_tokens} tokens{rate(usage.prompt_tokens, usage.prompt_seconds)}, "
        f"generated {usage.tokens}{rate(usage.steps + usage.drafted_tokens, usage.step_seconds)}"
    )
