"""One of the texts that a language model reads and continues."""

import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.base.forks import fork_safe
from graphkiln.ir.dtypes import Array
from graphkiln.llm.answers import AnswerParser, Content, Reasoning, Thinking
from graphkiln.llm.batcher import Batcher
from graphkiln.llm.grammars import answer_grammar
from graphkiln.llm.jobs import Evaluation, Generation, Job, Sampled, Scores, Scoring
from graphkiln.llm.sampling import Sampler, check_count
from graphkiln.llm.stops import Stops
from graphkiln.llm.usage import Logprob, Usage
from graphkiln.llm.vocabulary import Prompt, Vocabulary, is_messages, template_variables

if TYPE_CHECKING:
    from graphkiln.llm.constraints import Constraint

_SCORED_AT_ONCE = 64  # Each token has a row of logits.


class Steering(NamedTuple):
    """What the server asks of `generate` beyond a user's arguments."""

    constraint: "Constraint | None" = None
    reuse: int | None = None  # The most tokens to take from the cache.
    markers: bool = False  # Whether those of calls and reasoning are written even if the prompt is no chat.


class Sequence:
    """Tokens, with a place in a model's KV cache. Get one from `LanguageModel.sequence`."""

    def __init__(self, batcher: Batcher, vocabulary: Vocabulary) -> None:
        self._batcher, self._vocabulary, self._slot = batcher, vocabulary, batcher.take_slot()
        weakref.finalize(self, self._slot.close).atexit = False
        self._lock = fork_safe(threading.RLock())
        self._tokens: list[int] = []  # The cache may hold more of them, or fewer, which are then read again.
        self.usage = Usage()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise GraphkilnError("a sequence cannot be pickled or copied; pass its `tokens` to another instead")

    @property
    def position(self) -> int:
        """How many tokens the sequence has."""
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        """Their ids. A generated token is among them once the one after it has been taken."""
        return self._tokens.copy()

    @needs_memory("evaluate the tokens")
    def eval(self, token_ids: Iterable[int]) -> Array:
        """Appends tokens to the sequence, and returns the logits for the next. If it fails, it appends none."""
        if not (ids := self._vocabulary.checked(token_ids)):
            raise GraphkilnError("the prompt is empty; pass at least one token")
        with self._lock:
            self._batcher.check_room(self.position, len(ids))
            job = Evaluation(self._tokens + ids)
            self._complete(job)
            assert job.logits is not None
            self._tokens = job.ids
            return job.logits

    @needs_memory("score the tokens")
    def score(self, token_ids: Iterable[int], logprobs: int = 0) -> list[Logprob]:
        """Makes the tokens the sequence, and says how likely each but the first is, with `logprobs` alternatives."""
        if not (ids := self._vocabulary.checked(token_ids)):
            raise GraphkilnError("the prompt is empty; pass at least one token")
        self._batcher.check_room(0, len(ids))
        job = Scoring(ids, check_count("logprobs", logprobs), _SCORED_AT_ONCE if self._batcher.cache.gives_rows else 1)
        with self._lock:
            self._complete(job)
            self._tokens = ids
        return [self._entry(scores) for scores in job.scores[:-1]]

    def reset(self) -> None:
        """Empties the sequence. Nothing of it is reused."""
        with self._lock:
            self._tokens = []
            self._batcher.empty(self._slot)

    @needs_memory("read the prompt")
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        chat: bool = False,
        *,
        stop: str | Iterable[str] | None = (),
        top_k: int = 0,
        min_p: float = 0,
        repeat_penalty: float = 1,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        schema: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
        variables: Mapping[str, Any] | None = None,
        tools: list[Any] | None = None,
        enable_thinking: bool | None = None,
        continue_final_message: bool | None = None,
        draft: bool = True,
        steering: Steering | None = None,
    ) -> Generator[str, None, None]:
        """Makes `prompt` the sequence, and yields the text that follows it. A prefix that it holds is not read again.

        A list of messages goes through the model's chat template, and with `chat` so does a string, as the user's.
        A `temperature` of 0 takes the likeliest token each time. Without a `seed`, each call draws differently.
        With a `schema`, the text is JSON that fits it, and any reasoning goes to `usage`.
        """
        self._slot.check_open()
        count = check_count("max_tokens", max_tokens)
        logprobs = None if logprobs is None else check_count("logprobs", logprobs)
        penalties = repeat_penalty, frequency_penalty, presence_penalty
        sampler, stops = Sampler(temperature, top_p, seed, top_k, min_p, *penalties, logit_bias), Stops(stop)
        vocabulary = self._vocabulary
        vocabulary.checked(logit_bias or ())
        variables = template_variables(
            variables, tools=tools, enable_thinking=enable_thinking, continue_final_message=continue_final_message
        )
        ids = vocabulary.prompt_ids(prompt, chat, variables)
        self._batcher.check_room(0, len(ids))

        tokenizer, parser = vocabulary.tokenizer, None
        chat, continued = chat or is_messages(prompt), bool(variables.get("continue_final_message"))
        constraint, reuse, markers = steering or Steering()
        if schema is not None:
            thinking = vocabulary.thinking(ids, continued) if chat else Thinking.OVER
            constraint = vocabulary.grammars.compile(answer_grammar(tokenizer.dialect, thinking, schema))
            parser = AnswerParser(tokenizer.dialect, thinking)
        shown = {id for token, id in tokenizer.controls.items() if stops.spell(token)}
        if chat or constraint or markers:
            shown |= tokenizer.markers

        job = Generation(ids, count, sampler, tokenizer.ends, logprobs, draft, constraint, reuse)
        self.usage = usage = Usage(len(ids))
        text = self._text(job, count, stops, usage, chat and not continued, shown)
        return _without_reasoning(text, parser, usage) if parser else text

    def close(self) -> None:
        """Frees its memory, and its place for another sequence."""
        try:
            self._batcher.empty(self._slot)
        finally:
            self._slot.close()

    def _complete(self, job: Job) -> None:
        try:
            self._batcher.join(self._slot, job)
            self._batcher.wait(self._slot, job)
        finally:
            self._slot.leave(job)

    def _text(
        self, job: Generation, count: int, stops: Stops, usage: Usage, first: bool, shown: set[int]
    ) -> Generator[str, None, None]:
        self.usage = usage
        try:
            with needs_memory("generate the text"):
                ids = self._continuation(job, count, usage)
                yield from stops.cut(self._vocabulary.tokenizer.decode(ids, first=first, shown=shown))
            usage.finish_reason = "stop" if stops.met or usage.tokens < count else "length"
        finally:
            self._slot.leave(job)

    def _continuation(self, job: Generation, count: int, usage: Usage) -> Iterator[int]:
        ends = self._vocabulary.tokenizer.ends
        while usage.tokens < count:
            sampled = self._take(job, usage)
            if sampled.token in ends:
                return
            usage.tokens += 1
            if sampled.scores:
                usage.logprobs.append(self._entry(sampled.scores))
            yield sampled.token

    def _take(self, job: Generation, usage: Usage) -> Sampled:
        with self._lock:
            if not usage.tokens:
                self._batcher.join(self._slot, job)
            self._batcher.wait(self._slot, job)
            sampled = job.take()
            if usage.tokens:
                self._tokens.append(job.ids[self.position])
                if sampled.drafted:
                    usage.drafted_tokens += 1
                else:
                    usage.steps += 1
                usage.step_seconds += sampled.seconds
            else:
                self._tokens = job.ids[: usage.prompt_tokens]
                usage.cached_tokens, usage.prompt_seconds = job.reused or 0, sampled.seconds
            return sampled

    def _entry(self, scores: Scores) -> Logprob:
        own, *top = scores
        return self._logprob(*own, tuple(self._logprob(*score) for score in top))

    def _logprob(self, id: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        spelling = self._vocabulary.tokenizer.spelling(id, special=True)
        return Logprob(id, spelling.decode(errors="replace"), spelling, logprob, top)


def _without_reasoning(
    texts: Generator[str, None, None], parser: AnswerParser, usage: Usage
) -> Generator[str, None, None]:
    def content(text: str, last: bool = False) -> Iterator[str]:
        for part in parser.feed(text, last):
            if isinstance(part, Reasoning):
                usage.reasoning += part.text
            elif isinstance(part, Content):
                yield part.text

    with closing(texts):
        for text in texts:
            yield from content(text)
    yield from content("", last=True)
