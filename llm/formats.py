"""How each family of models writes its tool calls and its reasoning."""

import re
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from graphkiln.llm import calls


@dataclass(frozen=True)
class CallFormat:
    """The calls of one answer are `opener`, then `body` with a `call` for each, and then `closer`."""

    signs: tuple[str, ...]  # A chat template or a vocabulary that has one of these uses the format.
    opener: str
    closer: str  # Without one, the calls are read when the answer has ended.
    readers: tuple[calls.Reader, ...]  # Each is tried on the text after the opener.
    call: str  # ARGUMENTS stands for a JSON object, and PARAMETERS for a tag around each value.
    between: str  # Without this, an answer has one call.
    body: str = "CALLS"
    inner: tuple[str, ...] = ()  # Other markers, which may be control tokens too.
    bare: tuple[str, ...] = ()  # An answer that starts with one of these may be a call without the opener.
    framing: tuple[str, ...] = ()  # These stand between the parts of an answer, and are not content.
    lead: str = ""  # What comes before the content, made of those.


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str

    @property
    def signs(self) -> tuple[str, ...]:
        return self.closer, self.opener


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_MISTRAL_READERS = (
    calls.read_objects,
    calls.named_objects(r"(?:\[TOOL_CALLS\])?\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]"),
)

_HARMONY = CallFormat(
    signs=("<|channel|>analysis", "<|constrain|>"),
    opener="<|channel|>commentary to=functions.",
    closer="",
    readers=(calls.named_objects(r"([^\s<]+)[^{]*<\|message\|>"),),
    call="NAME <|constrain|>json<|message|>ARGUMENTS",
    between="",
    inner=("<|constrain|>",),
    framing=(
        *(f"<|channel|>{channel}" for channel in ("final", "commentary", "analysis")),
        *("<|constrain|>json", "<|constrain|>JSON", "<|message|>", "<|end|>", "<|start|>assistant"),
    ),
    lead="<|channel|>final<|message|>",
)
_TOKEN = re.compile(r"<\|\w+\|?>")

# The first row whose sign is found is the model's own.
CALL_FORMATS = {
    "gpt-oss": _HARMONY,
    "gpt-oss, with the tool before the channel": replace(_HARMONY, opener="to=functions."),
    "gemma4": CallFormat(
        signs=("<|tool_call>",),
        opener="<|tool_call>",
        closer="<tool_call|>",
        readers=(calls.escaped_by('<|"|>'),),
        call="call:NAMEARGUMENTS",
        between="<tool_call|><|tool_call>",
        inner=('<|"|>',),
    ),
    "lfm2": CallFormat(
        signs=("<|tool_call_start|>", "<|tool_list_start|>"),
        opener="<|tool_call_start|>",
        closer="<|tool_call_end|>",
        readers=(calls.read_objects, calls.read_python),
        call=_OBJECT,
        between=", ",
        body="[CALLS]",
    ),
    "granite3": CallFormat(
        signs=("<|tool_call|>",),
        opener="<|tool_call|>",
        closer="",
        readers=(calls.read_objects,),
        call=_OBJECT,
        between=", ",
        body="[CALLS]",
    ),
    "qwen3.5": CallFormat(
        signs=("<parameter=",),
        opener="<tool_call>",
        closer="</tool_call>",
        readers=(calls.read_tags, calls.read_objects),
        call="\n<function=NAME>\nPARAMETERS</function>\n",
        between="</tool_call>\n<tool_call>",
    ),
    "deepseek": CallFormat(
        signs=(_deepseek("tool calls begin"),),
        opener=_deepseek("tool calls begin"),
        closer=_deepseek("tool calls end"),
        readers=(
            calls.named_objects(rf"{_BEGIN}function{_SEPARATOR}([^\s`]+)\s*```(?:json)?", rf"```\s*{_END}"),
            calls.named_objects(rf"{_BEGIN}([^\s<]+){_SEPARATOR}", _END),
        ),
        call=f"{_BEGIN}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END}",
        between="\n",
        inner=(_BEGIN, _SEPARATOR, _END),
    ),
    "hermes": CallFormat(
        signs=("<tool_call>",),
        opener="<tool_call>",
        closer="</tool_call>",
        readers=(calls.read_objects, calls.read_tags),
        call=f"\n{_OBJECT}\n",
        between="</tool_call>\n<tool_call>",
    ),
    "nemotron": CallFormat(
        signs=("<TOOLCALL>",),
        opener="<TOOLCALL>",
        closer="</TOOLCALL>",
        readers=(calls.read_objects, calls.read_python),
        call=_OBJECT,
        between=", ",
        body="[CALLS]",
    ),
    "mistral-small": CallFormat(
        signs=("[ARGS]",),
        opener="[TOOL_CALLS]",
        closer="",
        readers=_MISTRAL_READERS,
        call="NAME[ARGS]ARGUMENTS",
        between="[TOOL_CALLS]",
        inner=("[ARGS]", "[CALL_ID]"),
    ),
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]",),
        opener="[TOOL_CALLS]",
        closer="",
        readers=_MISTRAL_READERS,
        call=_OBJECT,
        between=", ",
        body=" [CALLS]",
    ),
    "llama3": CallFormat(
        signs=("<|python_tag|>", "ipython"),
        opener="<|python_tag|>",
        closer="",
        readers=(calls.read_objects, calls.named_objects(r"<function=([^\s>]+)>", "</function>"), calls.read_python),
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        between="; ",
        bare=("{", "[", "<function="),
    ),
    "functiongemma": CallFormat(
        signs=("<start_function_call>",),
        opener="<start_function_call>",
        closer="<end_function_call>",
        readers=(calls.escaped_by("<escape>"),),
        call="call:NAMEARGUMENTS",
        between="<end_function_call><start_function_call>",
        inner=("<escape>",),
    ),
    "gemma3": CallFormat(
        signs=("<start_of_turn>",),
        opener="```tool_code",
        closer="```",
        readers=(calls.read_python, calls.read_objects),
        call=f"\n{_OBJECT}\n",
        between="```\n```tool_code",
    ),
}
THOUGHT_FORMATS = (
    ThoughtFormat("<think>", "</think>"),
    ThoughtFormat("[THINK]", "[/THINK]"),
    ThoughtFormat("<|channel>thought", "<channel|>"),
    ThoughtFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)

_Row = TypeVar("_Row", CallFormat, ThoughtFormat)


@dataclass(frozen=True)
class Dialect:
    """The formats of one model."""

    calls: CallFormat
    thoughts: ThoughtFormat
    reasons: bool  # Whether anything shows that the model knows `thoughts`.
    others: tuple[CallFormat, ...] = ()  # A tuned model may fall back on the format of the one that it came from.

    @classmethod
    def of(cls, templates: str, tokens: Container[str]) -> "Dialect":
        """Any model may use the commonest formats."""
        thoughts = _shown(THOUGHT_FORMATS, templates, tokens)
        own, *others = dict.fromkeys([*_shown(CALL_FORMATS.values(), templates, tokens), CALL_FORMATS["hermes"]])
        return cls(own, thoughts[0] if thoughts else THOUGHT_FORMATS[0], bool(thoughts), tuple(others))

    @property
    def markers(self) -> set[str]:
        """Some are longer than a token, so the tokens in them count too."""
        whole = set(self.thoughts)
        for form in (self.calls, *self.others):
            whole |= {form.opener, form.closer, *form.inner, *form.framing}
        return {*whole, *_TOKEN.findall(" ".join(whole))} - {""}


def _shown(rows: Collection[_Row], templates: str, tokens: Container[str]) -> list[_Row]:
    """Those that the templates show come first."""
    return [row for place in (templates, tokens) for row in rows if any(sign in place for sign in row.signs)]


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest at the earliest place. With no strings, it finds nothing."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
