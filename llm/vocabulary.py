"""From prompts to token ids that a model has."""

import json
import logging
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.answers import Thinking

if TYPE_CHECKING:
    from graphkiln.llm.constraints import GrammarCompiler
    from graphkiln.llm.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Iterable[int]

IGNORES_TOOLS = "the model's chat template ignores tools, so the model is not told of them"

_TAIL = 16  # How many of a prompt's last tokens show whether it ends with a marker.


class PromptTooLongError(GraphkilnError):
    """A text has so many more tokens than were wanted that they have not all been counted."""


class Vocabulary:
    def __init__(self, size: int, metadata: bytes) -> None:
        """`metadata` is the tokenizer's, as JSON."""
        self.size, self._metadata = size, metadata
        self._warned_of_tools = False

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from graphkiln.llm.tokenizer import Tokenizer

        return Tokenizer(json.loads(self._metadata))

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from graphkiln.llm.constraints import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.size)

    @cached_property
    def sampling(self) -> dict[str, Any]:
        """The arguments of `generate` that the file recommends. They have not been checked."""
        from graphkiln.llm.tokenizer import recommended_sampling

        return recommended_sampling(json.loads(self._metadata))

    @property
    def ignores_tools(self) -> bool:
        from graphkiln.llm.chat import ignores_tools

        return ignores_tools(self.tokenizer.tool_template or "")

    def checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, token_ids))
        except TypeError:
            raise GraphkilnError(f"token ids must be a list of whole numbers, not {token_ids!r:.60}") from None
        for id in ids:
            if not 0 <= id < self.size:
                raise GraphkilnError(f"token id {id} is not in the model's vocabulary of {self.size}")
        return ids

    def prompt_ids(
        self, prompt: Prompt, chat: bool, variables: Mapping[str, Any], most: int | None = None
    ) -> list[int]:
        """A text of far more than `most` tokens is refused early."""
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
            prompt = self._chat_ids(cast(Messages, prompt), variables, most)
        elif variables:
            raise GraphkilnError(
                f"{next(iter(variables))} is for the chat template; pass messages, or a string with chat=True"
            )
        ids = self.checked(self._encode(prompt, most) if isinstance(prompt, str) else cast(Iterable[int], prompt))
        if not ids:
            raise GraphkilnError("the prompt is empty; pass at least one token")
        return ids

    def thinking(self, ids: list[int], continued: bool = False) -> Thinking:
        """After the prompt of a chat. With `continued`, that ends within the assistant's message."""
        opener, closer = self.tokenizer.dialect.thoughts
        if continued:
            turn = max((place for place, id in enumerate(ids) if id in self.tokenizer.ends), default=0)
            text = "".join(self.tokenizer.decode(ids[turn:], special=True))
            return Thinking.BEGUN if text.rfind(opener) > text.rfind(closer) else Thinking.OVER
        tail = "".join(self.tokenizer.decode(ids[-_TAIL:], special=True)).rstrip()
        if tail.endswith(opener):
            return Thinking.BEGUN
        opens_turns = bool(self.tokenizer.dialect.calls.framing)  # The closer then ends every prompt.
        return Thinking.OVER if tail.endswith(closer) and not opens_turns else Thinking.POSSIBLE

    def _chat_ids(self, messages: Messages, variables: Mapping[str, Any], most: int | None) -> list[int]:
        from graphkiln.llm.chat import render_chat

        tokenizer = self.tokenizer
        template = tokenizer.tool_template if variables.get("tools") else tokenizer.template
        text, reveal = render_chat(
            template, messages, variables, tokenizer.special, tokenizer.controls, tokenizer.answer_tags
        )
        if variables.get("tools") and not self._warned_of_tools and self.ignores_tools:
            self._warned_of_tools = True
            _log.warning(IGNORES_TOOLS)
        opens_a_turn = variables.get("add_generation_prompt", True) and not variables.get("continue_final_message")
        if variables.get("enable_thinking") is False and opens_a_turn:
            text += self._end_of_thinking(text, str(template), variables)
        return self._encode(text, most, reveal, chat=True)

    def _end_of_thinking(self, prompt: str, template: str, variables: Mapping[str, Any]) -> str:
        """An empty thought, for a model whose template has no switch."""
        opener, closer = self.tokenizer.dialect.thoughts
        if prompt.rstrip().endswith(opener):
            return f"\n{closer}\n\n"
        has_switch = any(name in template and name in variables for name in ("enable_thinking", "reasoning_effort"))
        if closer in template and not has_switch and not prompt.rstrip().endswith(closer):
            return f"{opener}\n\n{closer}\n\n"
        return ""

    def _encode(self, text: str, most: int | None, reveal: Callable[[str], str] = str, chat: bool = False) -> list[int]:
        """Ever longer starts of a long text are tried first. A cut changes only the tokens near it."""
        if most is not None:
            length = 16 * most
            while length < len(text):
                if len(self.tokenizer.encode(text[:length], reveal)) > 2 * most:
                    raise PromptTooLongError(f"the prompt has more than {most} tokens")
                length *= 4
        return self.tokenizer.encode(text, reveal, chat)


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
