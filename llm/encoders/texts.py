"""Turns texts, pairs of texts and token ids into what an encoder reads."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.normalizers import BertNormalizer

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import decode_text, reading
from graphkiln.llm.encoders.files import ModelFiles

_USUAL_LIMIT = 512
_NO_LIMIT = 1 << 24  # For a tokenizer without one, transformers writes 1e30.
# transformers puts these settings of tokenizer_config.json over those of tokenizer.json.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# The families that number their positions from after the id of the padding.
_AFTER_PADDING = ("roberta", "camembert", "mpnet", "longformer", "luke", "xmod", "ibert", "data2vec-text")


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
        with reading(path):
            text = decode_text(path.read_bytes())
        try:
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise GraphkilnError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_padding()  # The file has whatever its author's last call asked for.
        self._tokenizer.no_truncation()
        settings = files.settings("tokenizer_config.json")
        if isinstance(normalizer := self._tokenizer.normalizer, BertNormalizer):
            for name, attribute in _BERT_SETTINGS.items():
                if isinstance(settings.get(name), bool):
                    setattr(normalizer, attribute, settings[name])
        self._keeps_ends = settings.get("truncation_side") == "left"
        self._template = _template(self._tokenizer, pairs)
        self.specials = sum(len(piece.ids) for piece in self._template)
        self.vocabulary = self._tokenizer.get_vocab_size()

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, without the special ones.

        Only the library's call for a batch lets other threads run. With several texts, it takes a pool that all share.
        """
        return [self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids for text in texts]

    def joined(self, parts: Sequence[list[int]], limit: int) -> Tokens:
        """One text or a pair, among the special tokens, and cut to `limit` in all."""
        kept = _kept_lengths([len(part) for part in parts], limit - self.specials)
        tokens = Tokens([], [])
        for piece in self._template:
            ids = piece.ids if piece.text is None else self._cut(parts[piece.text], kept[piece.text])
            tokens.ids.extend(ids)
            tokens.types.extend([piece.type] * len(ids))
        return tokens

    def given(self, ids: list[int], limit: int) -> Tokens:
        """A caller's own ids. If they are cut, the special tokens around them stay."""
        if len(ids) > limit:
            opening, closing = self._template[0].ids, self._template[-1].ids
            start = len(opening) if ids[: len(opening)] == opening else 0
            end = len(ids) - len(closing) if ids[len(ids) - len(closing) :] == closing else len(ids)
            ids = ids[:start] + self._cut(ids[start:end], end - start - (len(ids) - limit)) + ids[end:]
        return Tokens(ids, [self._template[0].type] * len(ids))

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(len(ids) - length, 0) :] if self._keeps_ends else ids[:length]


def first_position(files: ModelFiles) -> int:
    """For a model that takes its positions as an input. With others than its own, it would be wrong, and not fail."""
    config = files.settings("config.json", required=True)
    if not any(family in str(config.get("model_type")) for family in _AFTER_PADDING):
        return 0
    padding = config.get("pad_token_id")
    return (padding if isinstance(padding, int) else 1) + 1


def stated_limit(files: ModelFiles) -> int:
    """The most tokens of one text."""
    if trained := _limit_in(files, "sentence_bert_config.json", "max_seq_length"):
        return trained
    others = (
        _limit_in(files, "tokenizer_config.json", "model_max_length"),
        _limit_in(files, "config.json", "max_position_embeddings"),
    )
    return min(filter(None, others), default=_USUAL_LIMIT)


def _limit_in(files: ModelFiles, name: str, key: str) -> int | None:
    value = files.settings(name).get(key)
    if value is None:
        return None
    if not isinstance(value, int | float) or math.isnan(value):
        raise GraphkilnError(f"{key} in {files.require(name)} must be a number, not {value!r:.60}")
    return int(value) if 0 < value < _NO_LIMIT else None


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
