"""Finds the tokens that a grammar allows next, with llguidance."""

import re
from collections.abc import Sequence

import llguidance
import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array
from graphkiln.llm.formats import any_of
from graphkiln.llm.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # The library takes a token that starts with this byte for one that no text spells.


class Constraint:
    """Follows one generation."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._consumed: int | None = 0  # It is None while that is not known, as after an interrupt.

    def copy(self) -> "Constraint":
        """Of one that has not been used."""
        return Constraint(self._matcher.deep_copy())

    def allowed(self, generated: Sequence[int]) -> Array:
        """The ids that may follow, in order. `generated` extends that of the call before."""
        consumed, self._consumed = self._consumed, None
        if consumed is None:
            self._matcher.reset()
        self._matcher.consume_tokens(list(generated[consumed:]))
        self._consumed = len(generated)
        mask = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            raise GraphkilnError(f"the schema cannot be followed any further: {_reason(self._matcher)}")
        return np.flatnonzero(np.frombuffer(mask, np.uint8) != 0)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """`size` is the number of logits."""
        ends = sorted(id for id in tokenizer.ends if id < size)
        if not ends:
            raise GraphkilnError("the model's file names no token that ends a text, so it cannot follow a schema")
        wrapper = llguidance.TokenizerWrapper(_Spellings(tokenizer, size, ends[0]))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=ends)

    def compile(self, grammar: str) -> Constraint:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise GraphkilnError(f"the schema cannot be enforced: {_reason(matcher)}")
        return Constraint(matcher)


class _Spellings:
    """A tokenizer as the library wants it. The markers of calls and reasoning are text to it, as to the parser."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end
        self.tokens = [tokenizer.spelling(id, special=id in tokenizer.markers) for id in range(size)]
        for id, spelling in enumerate(self.tokens):
            if not spelling or id in tokenizer.ends:
                self.tokens[id] = _SPECIAL + f"<[{id}]>".encode()
        self._markers = {self.tokens[id]: id for id in tokenizer.markers - tokenizer.ends if id < size}
        self._marker = re.compile(f"({any_of(marker.decode() for marker in self._markers).pattern})".encode())
        self._bytes = {spelling[0]: id for id, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokens that spell just this, within a text."""
        ids = []
        for piece in self._marker.split(text.encode() if isinstance(text, str) else text):
            ids += [self._markers[piece]] if piece in self._markers else self._between_markers(piece)
        return ids

    def _between_markers(self, data: bytes) -> list[int]:
        """After a line break, SentencePiece adds no space of its own."""
        for lead in ("", "\n"):
            skipped = len(self._tokenizer.split(lead))
            ids = self._tokenizer.split(lead + data.decode(errors="replace"))[skipped:]
            if b"".join(self.tokens[id] for id in ids if id < len(self.tokens)) == data:
                return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]


def _reason(matcher: llguidance.LLMatcher) -> str:
    """Without its place in the grammar, which the user has not seen."""
    first_line = matcher.get_error().partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", first_line)[:300]
