"""The bodies of requests for embeddings and for rankings: what they may hold, their rows, and their replies."""

from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from graphkiln.ir.dtypes import Array
from graphkiln.llm.encoders.encoder import ALL_DIMENSIONS, Embedder, Encoder, Reranker, Row
from graphkiln.llm.server.errors import ApiError

E = TypeVar("E", bound=Encoder)
_MOST_TEXTS = 2048  # As at OpenAI.
_GLANCE = 1 << 16  # Characters. To tokenize a text of many megabytes takes seconds, and gigabytes.
_DOUBT = 1024  # Tokens. A word that is cut in two may have more than the whole.
_ADVICE = 'shorten it, or send "truncate": true'
_IGNORED = {"model", "user"}


class EncoderRequest(BaseModel, ABC, Generic[E]):
    """An unknown parameter is refused, since its sender would get other numbers than meant."""

    model_config = ConfigDict(strict=True, extra="forbid")

    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 stands for the model's limit.

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
        param = ".".join(map(str, error["loc"]))[:100]
        why = "this parameter is not supported" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(f"{param or 'the body'}: {why.removeprefix('Value error, ')}", param=param or None)

    @abstractmethod
    def rows(self, encoder: E) -> list[Row]: ...

    @abstractmethod
    def reply(self, results: list[Array]) -> dict[str, Any]: ...

    def _split(self, encoder: Encoder, texts: Sequence[str], param: str, what: str) -> list[list[int]]:
        """A huge text is refused by its start, where that leaves no doubt."""
        may_cut = self.truncate or self.truncate_prompt_tokens is not None
        for number, text in enumerate(() if may_cut else texts):
            if len(text) > _GLANCE and len(encoder.texts.split([text[:_GLANCE]])[0]) > encoder.limit + _DOUBT:
                why = f"{what} {number} has far more than the {encoder.limit} tokens that the model takes"
                raise ApiError(f"{why}; {_ADVICE}", param=param, code="context_length_exceeded")
        return encoder.texts.split(texts)

    def _limit(self, encoder: Encoder, lengths: Sequence[int], param: str, what: str) -> int:
        """The length to cut texts to. If that was not asked for, none may be longer."""
        asked, least = self.truncate_prompt_tokens, encoder.texts.specials + 1
        if asked is not None and 0 <= asked < least:
            raise ApiError(f"truncate_prompt_tokens: it must be -1 or at least {least}", param="truncate_prompt_tokens")
        for number, length in enumerate(lengths):
            if not length:
                raise ApiError(f"{what} {number} has no tokens", param=param)
            if length > encoder.limit and not self.truncate and asked is None:
                why = f"{what} {number} has {length} tokens, and the model takes {encoder.limit}"
                raise ApiError(f"{why}; {_ADVICE}", param=param, code="context_length_exceeded")
        return encoder.limit if asked is None or asked == -1 else min(asked, encoder.limit)

    @model_validator(mode="before")
    @classmethod
    def _without_what_does_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ValueError("it must be a JSON object")
        return {name: value for name, value in body.items() if value is not None and name not in _IGNORED}


class EmbeddingRequest(EncoderRequest[Embedder]):
    input: list[Any] = Field(min_length=1, max_length=_MOST_TEXTS)  # All texts, or all lists of token ids.
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    def rows(self, encoder: Embedder) -> list[Row]:
        if self.dimensions and self.dimensions > encoder.width:
            raise ApiError(f"dimensions: the model's embeddings have only {encoder.width}", param="dimensions")
        reader = encoder.texts
        if isinstance(self.input[0], str):
            texts = self._split(encoder, [encoder.modules.prepared(text) for text in self.input], "input", "input")
            limit = self._limit(encoder, [len(ids) + reader.specials for ids in texts], "input", "input")
            tokens = [reader.joined([ids], limit) for ids in texts]
        else:
            limit = self._limit(encoder, [len(ids) for ids in self.input], "input", "input")
            for number, ids in enumerate(self.input):
                if min(ids) < 0 or max(ids) >= reader.vocabulary:
                    why = f"input {number} has a token id outside the model's vocabulary of {reader.vocabulary}"
                    raise ApiError(f"{why}; send text, or the ids of the model's own tokenizer", param="input")
            tokens = [reader.given(ids, limit) for ids in self.input]
        return [Row(each, self.dimensions or ALL_DIMENSIONS) for each in tokens]

    def reply(self, results: list[Array]) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": number, "embedding": self._encoded(result[: self.dimensions])}
            for number, result in enumerate(results)
        ]
        return {"object": "list", "data": data}

    def _encoded(self, vector: Array) -> Any:
        if self.encoding_format == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    @field_validator("input", mode="before")
    @classmethod
    def _as_a_batch(cls, given: Any) -> Any:
        def is_ids(item: Any) -> bool:
            return isinstance(item, list) and all(type(id) is int for id in item)

        if isinstance(given, str) or (given and is_ids(given)):
            return [given]
        if isinstance(given, list) and (all(isinstance(item, str) for item in given) or all(map(is_ids, given))):
            return given
        raise ValueError("it must be a string, a list of token ids, or a list of either")


class RerankRequest(EncoderRequest[Reranker]):
    query: str
    documents: list[str] = Field(min_length=1, max_length=_MOST_TEXTS)
    top_n: int = Field(0, ge=-1)  # 0 and -1 stand for all.
    return_documents: bool = True
    raw_scores: bool = False

    def rows(self, encoder: Reranker) -> list[Row]:
        reader = encoder.texts
        (query,) = self._split(encoder, [self.query], "query", "query")
        documents = self._split(encoder, self.documents, "documents", "document")
        lengths = [len(query) + len(ids) + reader.specials for ids in documents]
        limit = self._limit(encoder, lengths, "documents", "with the query, document")
        return [Row(reader.joined([query, ids], limit)) for ids in documents]

    def reply(self, results: list[Array]) -> dict[str, Any]:
        logits, scores = zip(*(result.tolist() for result in results), strict=True)
        order = sorted(range(len(results)), key=logits.__getitem__, reverse=True)  # High scores all round to 1.
        ranked = []
        for number in order[: self.top_n] if self.top_n > 0 else order:
            entry = {"index": number, "relevance_score": logits[number] if self.raw_scores else scores[number]}
            if self.return_documents:
                entry["document"] = {"text": self.documents[number]}
            ranked.append(entry)
        return {"object": "list", "results": ranked}

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        return [item.get("text", item) if isinstance(item, dict) else item for item in given]
