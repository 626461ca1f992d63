"""Finds where each token is in the text of a completion."""

import codecs
from typing import NamedTuple

from graphkiln.llm.tokenizer import Tokenizer
from graphkiln.llm.usage import Logprob


class Scored(NamedTuple):
    token: Logprob
    offset: int  # In characters. The tokens of one character all have its offset.
    predicted: bool = True  # A prompt's first token is not.


class Offsets:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._length = tokenizer, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, tokens: list[Logprob], text: str) -> list[Scored]:
        """The tokenizer may have added to `text`, as it does BOS and SentencePiece's spaces."""
        scored: list[Scored] = []
        offset = 0
        for token in tokens:
            scored.append(Scored(token, offset, predicted=bool(scored)))
            written = self._decoder.decode(token.bytes)
            if text.startswith(written, offset):
                offset += len(written)
            elif token.id not in self._tokenizer.opening:
                offset = min(offset + len(written.removeprefix(" ")), len(text))
        self._decoder.reset()
        self._length = len(text)
        return scored

    def of_answer(self, tokens: list[Logprob]) -> list[Scored]:
        scored = []
        for token in tokens:
            spelling = self._tokenizer.spelling(token.id)
            if (
                spelling and spelling[0] & 0xC0 != 0x80
            ):  # It starts a character, so one that is not whole never will be.
                self._length += len(self._decoder.decode(b"", final=True))
            scored.append(Scored(token, self._length))
            self._length += len(self._decoder.decode(spelling))
        return scored
