"""From prompts to token ids that a model has."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

from graphkiln.base.errors import GraphkilnError

if TYPE_CHECKING:
    from graphkiln.llm.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Iterable[int]


class Vocabulary:
    def __init__(self, size: int, metadata: bytes) -> None:
        """`metadata` is the tokenizer's, as JSON."""
        self.size, self._metadata = size, metadata

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from graphkiln.llm.tokenizer import Tokenizer

        return Tokenizer(json.loads(self._metadata))

    def checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, token_ids))
        except TypeError:
            raise GraphkilnError(f"token ids must be a list of whole numbers, not {token_ids!r:.60}") from None
        for id in ids:
            if not 0 <= id < self.size:
                raise GraphkilnError(f"token id {id} is not in the model's vocabulary of {self.size}")
        return ids

    def prompt_ids(self, prompt: Prompt, chat: bool, variables: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
            raise GraphkilnError(
                "a prompt is a string or a list of dicts with a 'role' and a 'content', or of token ids,"
                f" not {prompt!r:.60}"
            )
        if isinstance(prompt, str) and not prompt:
            raise GraphkilnError("the prompt is empty; pass some text")
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if is_messages(prompt):
            prompt = self._render(cast(Messages, prompt), variables)
        elif variables:
            raise GraphkilnError(
                f"{next(iter(variables))} is for the chat template; pass messages, or a string with chat=True"
            )
        ids = self.checked(self.tokenizer.encode(prompt) if isinstance(prompt, str) else cast(Iterable[int], prompt))
        if not ids:
            raise GraphkilnError("the prompt is empty; pass at least one token")
        return ids

    def _render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        from graphkiln.llm.chat import render_chat

        return render_chat(self.tokenizer.template, messages, **{**self.tokenizer.special, **variables})


def is_messages(prompt: Prompt) -> bool:
    """As opposed to text or token ids. Whether they are well formed is for the template's renderer to say."""
    if isinstance(prompt, str) or not isinstance(prompt, Sequence) or not prompt:
        return False
    return not isinstance(prompt[0], SupportsIndex | float)


def template_variables(variables: Mapping[str, Any] | None, **named: Any) -> dict[str, Any]:
    """With those of `named` that are not None."""
    variables = {} if variables is None else variables
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise GraphkilnError(f"variables must be a dict from names to values, not {variables!r:.60}")
    return {**variables, **{name: value for name, value in named.items() if value is not None}}
