"""`gk.LanguageModel`: a compiled GGUF model, its place in a sequence, and its tokenizer."""

import json
import operator
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.base.forks import fork_safe
from graphkiln.compiling import model_of
from graphkiln.engine.opening import open_source
from graphkiln.engine.recipe import make_recipe
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options
from graphkiln.llm.sampling import Sampler
from graphkiln.model import Model

if TYPE_CHECKING:
    from graphkiln.llm.tokenizer import Tokenizer

_CHUNK = 512  # The most tokens in one run, which bounds the arena.
_MAX_CONTEXT = 1 << 24  # RoPE counts positions in float32.


@dataclass
class Usage:
    """What a call of `generate` has done so far. The time that its caller takes between pieces is left out."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0
    tokens: int = 0  # Generated, without one that ended the text.
    steps: int = 0  # Of decoding. The first token comes with the prompt, and needs none.
    step_seconds: float = 0


class LanguageModel:
    """A `llama`, `qwen2` or `qwen3` model from a GGUF file, with a KV cache for one sequence of `context` tokens."""

    @needs_memory("open the language model")
    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | None = "cpu",
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        """`context` is by default 2048, or that of a `.kiln`."""
        if context is not None and (not isinstance(context, int | np.integer) or not 0 < context <= _MAX_CONTEXT):
            raise GraphkilnError(f"context must be a whole number from 1 to {_MAX_CONTEXT}, not {context!r:.60}")
        if not isinstance(path, str | os.PathLike):
            raise GraphkilnError(
                f"a language model needs a .gguf path or an hf:// address, not a {type(path).__name__}"
            )
        source = open_source(path, context and int(context))
        if source.language is None:
            raise GraphkilnError(f"{path}: this is not a GGUF file, nor a .kiln that was saved from one")
        self._metadata, self._context = source.language.tokenizer(), source.language.context
        self._model = model_of(make_recipe(source, Options(device), threads))
        self._vocabulary = cast(int, self._model.outputs[0].shape[0])
        self._lock = fork_safe(threading.RLock())
        self._position = self._changes = 0
        self.usage = Usage()

    def __reduce__(self) -> NoReturn:
        raise GraphkilnError("a LanguageModel cannot be pickled or copied; open its file again instead")

    @property
    def model(self) -> Model:
        """The compiled model, for the instruments. It takes `tokens` and the position of the first, `start`."""
        return self._model

    @property
    def position(self) -> int:
        """How many tokens the KV cache holds."""
        return self._position

    @needs_memory("evaluate the tokens")
    def eval(self, token_ids: Iterable[int]) -> Array:
        """Appends tokens to the sequence, and returns the logits for the next. If it fails, it appends none."""
        tokens = np.array(self._checked(token_ids), np.int64)
        with self._lock:
            start = self._position
            self._check_room(start, len(tokens))
            for first in range(0, len(tokens), _CHUNK):
                feeds = {"tokens": tokens[first : first + _CHUNK], "start": np.array(start + first, np.int64)}
                logits: Array = self._model.run(feeds)["logits"]
            self._position, self._changes = start + len(tokens), self._changes + 1
        return logits

    def reset(self) -> None:
        """Starts a new sequence. The cache is not cleared: nothing past the position is ever read."""
        with self._lock:
            self._position, self._changes = 0, self._changes + 1

    @needs_memory("read the prompt")
    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_tokens: int = 64,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        chat: bool = False,
    ) -> Iterator[str]:
        """Starts a new sequence with `prompt`, and yields the text that follows it.

        A list of messages goes through the model's chat template, and with `chat` so does a string, as the user's.
        A `temperature` of 0 takes the likeliest token each time. Without a `seed`, each call draws differently.
        """
        if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
            raise GraphkilnError(f"max_tokens must be a whole number from 0 up, not {max_tokens!r:.60}")
        sampler, tokenizer = Sampler(temperature, top_p, seed), self._tokenizer
        if isinstance(prompt, str) and not prompt:
            raise GraphkilnError("the prompt is empty; pass some text")
        if chat := chat or not isinstance(prompt, str):
            from graphkiln.llm.chat import render_chat

            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = render_chat(tokenizer.template, messages, **tokenizer.special)
        ids = self._checked(tokenizer.encode(str(prompt)))
        self._check_room(0, len(ids))
        return tokenizer.decode(self._continuation(ids, int(max_tokens), sampler), first=chat)

    @needs_memory("tokenize the text")
    def tokenize(self, text: str) -> list[int]:
        """Special tokens in `text` are recognised. The ids start with BOS if the model expects that."""
        return self._tokenizer.encode(text)

    @needs_memory("decode the tokens")
    def detokenize(self, token_ids: Iterable[int], special: bool = False) -> str:
        """Control tokens, such as BOS, are written only with `special`."""
        return "".join(self._tokenizer.decode(self._checked(token_ids), special))

    def close(self) -> None:
        """Frees the weights, the code and the KV cache."""
        self._model.close()

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from graphkiln.llm.tokenizer import Tokenizer

        return Tokenizer(json.loads(self._metadata))

    def _continuation(self, ids: list[int], count: int, sampler: Sampler) -> Iterator[int]:
        self.usage, changes = (usage := Usage(len(ids))), 0
        while usage.tokens < count:
            start = time.perf_counter()
            with self._lock:
                if not usage.tokens:
                    self.reset()
                elif changes != self._changes:
                    raise GraphkilnError("the sequence was changed while text was being generated from it")
                token, changes = sampler(self.eval(ids)), self._changes
            if usage.tokens:
                usage.steps, usage.step_seconds = usage.steps + 1, usage.step_seconds + time.perf_counter() - start
            else:
                usage.prompt_seconds = time.perf_counter() - start
            if token in self._tokenizer.ends:
                return
            usage.tokens, ids = usage.tokens + 1, [token]
            yield token

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, token_ids))
        except TypeError:
            raise GraphkilnError(f"token ids must be a list of whole numbers, not {token_ids!r:.60}") from None
        for id in ids:
            if not 0 <= id < self._vocabulary:
                raise GraphkilnError(f"token id {id} is not in the model's vocabulary of {self._vocabulary}")
        return ids

    def _check_room(self, start: int, count: int) -> None:
        if not count:
            raise GraphkilnError("the prompt is empty; pass at least one token")
        if start + count > self._context:
            raise GraphkilnError(
                f"the context is full: it holds {start} of {self._context} tokens, and {count} more do not fit;"
                " reset it, or load the model with a larger context"
            )
