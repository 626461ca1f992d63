"""Keeps the text that a chat template is given from spelling control tokens."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from graphkiln.base.errors import GraphkilnError

# Rare ideographs. They have no case and are printable, so `trim`, `upper` and `repr` leave them as they are.
_STAND_INS = range(0x20000, 0x2A6D0)
_IS_STAND_IN = re.compile(f"[{chr(_STAND_INS[0])}-{chr(_STAND_INS[-1])}]")
_ESCAPED_STAND_IN = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")  # As JSON may write one.
_TAG = re.compile(r"</?\w+>")
_BARS = "|\uff5c"


class Mask:
    """Swaps the signs that control tokens start with for characters that occur nowhere else, and later back.

    Every such sign is swapped, and not only those of whole tokens, because a template may join, cut or replace text.
    The exception is a tag that the template names and that is no control token, since it may look for that.
    """

    def __init__(self, controls: Collection[str], template: str, values: object) -> None:
        signs = {token[0] for token in controls if _is_sign(token[0])}
        signs |= {token[1] for token in controls if len(token) > 1 and token[1] in _BARS}
        words = [token for token in controls if not _is_sign(token[0])]
        hidden = sorted(signs | {word[0] for word in words})

        text = "".join([template, *controls, *_strings(values)])
        taken = {*_IS_STAND_IN.findall(text), *(json.loads(f'"{pair}"') for pair in _ESCAPED_STAND_IN.findall(text))}
        free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
        self._stand_ins = dict(zip(hidden, free, strict=False))
        if len(self._stand_ins) < len(hidden):
            raise GraphkilnError("the messages use every character that could stand in for a control token's")
        self._signs = signs
        self._words = words
        self._tags = [tag for tag in set(_TAG.findall(template)) if "<" in signs and tag not in controls]

    def hide(self, value: Any) -> Any:
        match value:
            case str():
                return self._hide_text(value)
            case Mapping():
                return {self.hide(key): self.hide(item) for key, item in value.items()}
            case list() | tuple():
                return [self.hide(item) for item in value]
            case _ if _is_record(value):
                return self.hide(vars(value))
        return value

    def hide_message(self, message: Mapping[str, Any], answer_tags: Collection[str]) -> Any:
        """The assistant's content keeps the tags that a model writes around its reasoning and its calls."""
        hidden = self.hide(message)
        if message["role"] == "assistant" and "content" in hidden:
            hidden["content"] = self._with_tags(hidden["content"], answer_tags)
        return hidden

    def _with_tags(self, content: Any, tags: Collection[str]) -> Any:
        match content:
            case str():
                for tag in tags:
                    content = content.replace(self._hide_text(tag), tag)
            case [{"text": str(text)} as part]:
                return [{**part, "text": self._with_tags(text, tags)}]
        return content

    def reveal(self, text: str) -> str:
        for sign, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, sign).replace(json.dumps(stand_in)[1:-1], json.dumps(sign)[1:-1])
        return text

    def _hide_text(self, text: str) -> str:
        for word in self._words:
            text = text.replace(word, self._stand_ins[word[0]] + word[1:])
        for sign in self._signs:
            text = text.replace(sign, self._stand_ins[sign])
        for tag in self._tags:
            text = text.replace(self._stand_ins["<"] + tag[1:], tag)
        return text


def _is_record(value: object) -> bool:
    """Such as a call from OpenAI's client. A template reads a dict's items as it would those attributes."""
    has_fields = is_dataclass(value) or isinstance(value, SimpleNamespace) or hasattr(value, "model_dump")
    return has_fields and hasattr(value, "__dict__") and not isinstance(value, type)


def _is_sign(char: str) -> bool:
    return not (char.isalnum() or char.isspace() or char == "_")


def _strings(value: object) -> Iterator[str]:
    match value:
        case str():
            yield value
        case Mapping():
            yield from _strings(list(value.items()))
        case list() | tuple():
            for item in value:
                yield from _strings(item)
        case _ if _is_record(value):
            yield from _strings(vars(value))
