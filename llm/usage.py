"""What `generate` reports besides its text."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any of the sampling arguments were applied."""

    id: int
    text: str  # A part of a character is written as U+FFFD.
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()  # The likeliest tokens at its place, from the likeliest down.


@dataclass
class Usage:
    """What a call of `generate` has done so far. The time that its caller takes between pieces is left out."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0
    tokens: int = 0  # Generated, without one that ended the text.
    steps: int = 0  # Of decoding. The first token comes with the prompt, and needs none.
    step_seconds: float = 0
    cached_tokens: int = 0  # Of the prompt, which were not read again.
    drafted_tokens: int = 0  # Guessed rightly. Each saved a step.
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    reasoning: str = ""  # What the model thought before an answer that has a schema.
