"""Turns chat messages into a prompt. The template comes from a model's file, so it runs in a sandbox."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.histories import MARK, Adapter, Message
from graphkiln.llm.masking import Mask
from graphkiln.llm.sandbox import Sandbox

_Messages = Sequence[Message]
_END = "end_of_the_final_message"


class Rendered(NamedTuple):
    text: str  # Only the template has written the control tokens in it.
    reveal: Callable[[str], str]  # Restores the messages' own characters in a piece of `text`.


class _GenerationTag(Extension):
    """Templates mark the assistant's text with this tag, for training. It changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_chat(
    template: str | None,
    messages: _Messages,
    variables: Mapping[str, Any] | None = None,
    special: Mapping[str, str] | None = None,
    controls: Collection[str] = (),
    answer_tags: Collection[str] = (),
) -> Rendered:
    """Ends with the opening of the assistant's turn, unless `add_generation_prompt` or `continue_final_message` say no.

    `special` has the variables that come from the file, such as `bos_token`. No others can spell one of `controls`,
    but the assistant's content may have `answer_tags`.
    """
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise GraphkilnError(
            f"a prompt is a string or a list of dicts with a 'role' and a 'content', not {messages!r:.60}"
        )
    if not messages:
        raise GraphkilnError("the prompt is empty; pass at least one message")
    if not template:
        raise GraphkilnError("the model's file has no chat template; pass a plain string, without chat")
    variables, special = variables or {}, special or {}
    if "messages" in variables:
        raise GraphkilnError("'messages' cannot be a variable of the chat template; pass the messages as the prompt")
    continued = bool(variables.get("continue_final_message"))
    if continued and variables.get("add_generation_prompt"):
        raise GraphkilnError("continue_final_message and add_generation_prompt cannot both be true")

    defaults = {"add_generation_prompt": not continued, **special}
    probed = {**defaults, **variables}
    if isinstance(tools := variables.get("tools"), list):
        probed["tools"] = tools[:1]  # There are many probes, and each would write them all.
    history = Adapter(partial(_render, template, probed), "tool_calls" in template).adapt(
        _with_end_marked(messages) if continued else messages
    )
    try:
        mask = Mask(controls, template, [history, variables])
        history = [mask.hide_message(message, answer_tags) for message in history]
        variables = mask.hide(variables)
    except RecursionError:
        raise GraphkilnError("the messages or the template's variables are nested too deeply") from None
    text = _render(template, {**defaults, **variables}, history)
    if continued:
        text, found, _ = text.rpartition(_END)
        if not found:
            raise GraphkilnError("the model's chat template leaves out the final message, so it cannot be continued")
    return Rendered(text, mask.reveal)


@lru_cache(maxsize=8)
def ignores_tools(template: str) -> bool:
    parameters = {"type": "object", "properties": {}, "required": []}
    tool = {"type": "function", "function": {"name": MARK, "description": "", "parameters": parameters}}
    variables = {"tools": [tool], "bos_token": "", "eos_token": "", "add_generation_prompt": True}
    try:
        return MARK not in _render(template, variables, [{"role": "user", "content": "?"}])
    except GraphkilnError:
        return "tools" not in template


def _with_end_marked(messages: _Messages) -> _Messages:
    *earlier, final = messages
    match final.get("content") or "":
        case [*parts, {"type": "text", "text": str(text)}]:
            return [*earlier, {**final, "content": [*parts, {"type": "text", "text": text + _END}]}]
        case str(text):
            return [*earlier, {**final, "content": text + _END}]
    raise GraphkilnError("only a message that ends with text can be continued")


def _render(template: str, variables: Mapping[str, Any], messages: _Messages) -> str:
    try:
        return _sandbox().render(_compiled(template), {**variables, "messages": messages})
    except Exception as error:  # A template can provoke any of Python's.
        raise GraphkilnError(f"the model's chat template failed: {str(error) or type(error).__name__}") from None


@lru_cache(maxsize=8)
def _compiled(template: str) -> CodeType:
    """Compiling takes far longer than rendering, and would delay the first token of every turn."""
    return _sandbox().metered(template)


def _sandbox() -> Sandbox:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
