"""Turns chat messages into a prompt. The template comes from a model's file, so it runs in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NoReturn

from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.sandbox import Sandbox

_Messages = Sequence[Mapping[str, Any]]

# Short chats, which show what form of content a template reads by whether the mark comes out.
_MARK = "mark_of_a_probe"
_ASKING = {"role": "user", "content": _MARK}
_ASKING_IN_PARTS = {"role": "user", "content": [{"type": "text", "text": _MARK}]}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": "{}"}}


class _GenerationTag(Extension):
    """Templates mark the assistant's text with this tag, for training. It changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_chat(template: str | None, messages: _Messages, /, **variables: Any) -> str:
    """Ends with the opening of the assistant's turn, unless `add_generation_prompt` is false."""
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise GraphkilnError(
            f"a prompt is a string or a list of dicts with a 'role' and a 'content', not {messages!r:.60}"
        )
    if not messages:
        raise GraphkilnError("the prompt is empty; pass at least one message")
    if not template:
        raise GraphkilnError("the model's file has no chat template; pass a plain string, without chat")
    if "messages" in variables:
        raise GraphkilnError("'messages' cannot be a variable of the chat template; pass the messages as the prompt")
    render = partial(_render, template, {"add_generation_prompt": True, **variables})
    return render(_adapted(messages, render))


def _adapted(messages: _Messages, render: Callable[[_Messages], str]) -> _Messages:
    """Content becomes a string, which nearly all templates read. A few need parts, or None beside a tool call."""

    def shows(*chat: Mapping[str, Any]) -> bool:
        try:
            return _MARK in render(chat)
        except GraphkilnError:
            return False

    def shows_call(content: str | None) -> bool:
        return shows({"role": "user", "content": "?"}, {"role": "assistant", "content": content, "tool_calls": [_CALL]})

    contents = [message.get("content") for message in messages]
    keep_parts = any(isinstance(c, list | tuple) for c in contents) and not shows(_ASKING) and shows(_ASKING_IN_PARTS)
    keep_none = any(c is None for c in contents) and not shows_call("") and shows_call(None)

    def adapted(content: Any) -> Any:
        if isinstance(content, list | tuple):
            content = "".join(map(_text_of, content))
        elif content is None and not keep_none:
            content = ""
        return [{"type": "text", "text": content}] if keep_parts and isinstance(content, str) else content

    return [{**message, "content": adapted(content)} for message, content in zip(messages, contents, strict=True)]


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise GraphkilnError(f"a message has a part of type {kind!r:.60}, and the model reads only text")
    raise GraphkilnError(f"a part of a message is a dict with the 'type' 'text' and a 'text', not {part!r:.60}")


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
