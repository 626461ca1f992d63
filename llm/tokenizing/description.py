"""A tokenizer as plain data, whichever container it comes from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

SPACE = "\u2581"  # As SentencePiece writes it.
BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}

Stages = dict[str, Any]  # A normalizer, a pre-tokenizer and a model, as `tokenizer.json` has them.


class Kind(IntEnum):
    """With GGUF's numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Script(Enum):
    """How normal tokens spell text."""

    BYTES = auto()  # Each character stands for a byte.
    PIECES = auto()  # `SPACE` stands for a space.
    WORDS = auto()  # A space comes before each.


@dataclass(frozen=True)
class Description:
    tokens: list[str]
    kinds: list[int]
    stages: Stages  # The model's `merges` are pairs, and its `vocab` has all the tokens.
    script: Script
    prefixed: bool  # Whether a text's first token has a space that the text has not.
    opening: list[int]  # What a text starts with: BOS, or nothing.
    opens_chats: bool  # Whether a chat gets the opening too, where its template has not written that.
    ends: set[int]
    special: dict[str, str]  # Variables of the chat template, such as `bos_token`.
    template: str | None
    tool_template: str | None
    # How added tokens are found in a text, such as `rstrip`: with the blanks after them.
    matching: Mapping[int, Mapping[str, bool]] = field(default_factory=dict)
