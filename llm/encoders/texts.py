"""Turns texts, pairs of texts and token ids into what an encoder reads."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.encoders.files import ModelFiles

_USUAL_LIMIT = 512
_NO_LIMIT = 1 << 24  # For a tokenizer without one, transformers writes 1e30.


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class _Piece(NamedTuple):
    """A part of the tokenizer's template: the place of a text, or else special tokens."""

    text: int | None
    ids: list[int]
    type: int


class TextReader:
    """It reads single texts, or pairs. Any number of threads may use it at once."""

    def __init__(self, files: ModelFiles, *, pairs: bool) -> None:
        path = files.require("tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise GraphkilnError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_padding()  # The file has whatever its author's last call asked for.
        self._tokenizer.no_truncation()
        self._template = _template(self._tokenizer, pairs)
        self.specials = sum(len(piece.ids) for piece in self._template)
        self.vocabulary = self._tokenizer.get_vocab_size()

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, without the special ones."""
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def joined(self, parts: Sequence[list[int]], limit: int) -> Tokens:
        """One text or a pair, among the special tokens, and cut to `limit` in all."""
        kept = _kept_lengths([len(part) for part in parts], limit - self.specials)
        tokens = Tokens([], [])
        for piece in self._template:
            ids = piece.ids if piece.text is None else parts[piece.text][: kept[piece.text]]
            tokens.ids.extend(ids)
            tokens.types.extend([piece.type] * len(ids))
        return tokens

    def given(self, ids: list[int], limit: int) -> Tokens:
        """A caller's own ids. If they are cut, the special tokens that close them stay."""
        closing = self._template[-1].ids
        if len(ids) > limit:
            is_closed = ids[len(ids) - len(closing) :] == closing
            ids = ids[: limit - len(closing)] + closing if is_closed else ids[:limit]
        return Tokens(ids, [self._template[0].type] * len(ids))


def stated_limit(files: ModelFiles) -> int:
    """The most tokens of one text."""
    trained = files.settings("sentence_bert_config.json").get("max_seq_length")
    if _is_limit(trained):
        return int(trained)
    others = (
        files.settings("tokenizer_config.json").get("model_max_length"),
        files.settings("config.json").get("max_position_embeddings"),
    )
    return int(min(filter(_is_limit, others), default=_USUAL_LIMIT))


def _is_limit(value: object) -> bool:
    return isinstance(value, int) and 0 < value < _NO_LIMIT


def _template(tokenizer: Tokenizer, pairs: bool) -> list[_Piece]:
    """With this, a query is tokenized once for all its documents."""
    encoded = tokenizer.encode("a", "b" if pairs else None)
    tokens = zip(encoded.sequence_ids, encoded.type_ids, encoded.ids, strict=True)
    pieces = []
    for (text, type), run in groupby(tokens, key=lambda token: token[:2]):
        pieces.append(_Piece(text, [id for *_, id in run] if text is None else [], type))
    if [piece.text for piece in pieces if piece.text is not None] != ([0, 1] if pairs else [0]):
        raise GraphkilnError(f"the tokenizer does not take {'a pair of texts' if pairs else 'plain text'}")
    return pieces


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair is cut first, as in transformers."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
