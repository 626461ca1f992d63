"""Turns chat messages into a prompt. The template comes from a model's file, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.sandbox import Sandbox


class _Generation(Extension):
    """Templates mark the assistant's text with this tag, for training. It changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_chat(template: str | None, messages: Sequence[Mapping[str, Any]], **tokens: str) -> str:
    """Ends with the opening of the assistant's turn."""
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise GraphkilnError(
            f"a prompt is a string or a list of dicts with a 'role' and a 'content', not {messages!r:.60}"
        )
    if not messages:
        raise GraphkilnError("the prompt is empty; pass at least one message")
    if not template:
        raise GraphkilnError("the model's file has no chat template; pass a plain string, without chat")
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    try:
        return sandbox.render(template, messages=messages, add_generation_prompt=True, **tokens)
    except Exception as error:  # A template can provoke any of Python's.
        raise GraphkilnError(f"the model's chat template failed: {str(error) or type(error).__name__}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
