"""What a sequence asks of the batcher: the logits after some tokens, or the tokens that follow a prompt."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import NamedTuple

from graphkiln.ir.dtypes import Array
from graphkiln.llm.drafts import Drafter
from graphkiln.llm.sampling import Sampler, likeliest, log_probabilities

_AHEAD = 8  # A generation sits out the steps while this many of its tokens wait for their consumer.


class Job(ABC):
    """Whichever thread leads a step advances the job. One that is interrupted there can repeat the step."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids  # The whole sequence. The logits after its last token are needed next.
        self.reused: int | None = None  # How many of them the cache held when the job had its first turn.
        self.seconds = 0.0  # Of the steps since its last result.
        self.error: Exception | None = None

    @property
    @abstractmethod
    def ready(self) -> bool:
        """Whether a result waits for the consumer."""

    @property
    @abstractmethod
    def runnable(self) -> bool:
        """Whether it has a use for another step."""

    def draft(self, room: int) -> list[int]:
        """A guess at the tokens after `ids`, of which the context has room for `room`."""
        return []

    @abstractmethod
    def accept(self, logits: Array, draft: list[int]) -> None:
        """Takes a row of logits for the last of `ids`, and one for each token of the draft."""


class Evaluation(Job):
    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids)
        self.logits: Array | None = None
        self.thread = threading.get_ident()

    @property
    def ready(self) -> bool:
        return self.logits is not None

    @property
    def runnable(self) -> bool:
        return self.logits is None

    def accept(self, logits: Array, draft: list[int]) -> None:
        self.logits = logits[0]


class Sampled(NamedTuple):
    """A generated token, and how it came about."""

    token: int
    seconds: float
    drafted: bool  # It needed no step of its own, since the token before it was guessed.
    scores: list[tuple[int, float]]  # Ids and log-probabilities: its own, and then the likeliest.


class Generation(Job):
    def __init__(
        self, prompt: list[int], count: int, sampler: Sampler, ends: Container[int], logprobs: int | None, draft: bool
    ) -> None:
        super().__init__(list(prompt))
        self._first = self._taken = len(prompt)
        self._end = len(prompt) + count
        self._sampler, self._ends, self._logprobs = sampler, ends, logprobs
        self._drafter = Drafter(self.ids) if draft and sampler.greedy else None
        self._sampled: dict[int, Sampled] = {}  # By position. One counts once its token is in `ids`.

    @property
    def ready(self) -> bool:
        return self._taken < len(self.ids)

    @property
    def runnable(self) -> bool:
        length = len(self.ids)
        ended = length > self._first and self.ids[-1] in self._ends
        return not ended and length < self._end and length - self._taken < _AHEAD

    def take(self) -> Sampled:
        self._taken += 1
        return self._sampled.pop(self._taken - 1)

    def draft(self, room: int) -> list[int]:
        if self._drafter is None or len(self.ids) == self._first:
            return []
        return self._drafter.propose(min(room, self._end - len(self.ids) - 1))

    def accept(self, logits: Array, draft: list[int]) -> None:
        hits = 0
        for row in logits:
            token = self._sample(row, drafted=hits > 0)
            if hits == len(draft) or token != draft[hits] or token in self._ends:
                break
            hits += 1
        if draft and self._drafter:
            self._drafter.learn(len(draft), hits)

    def _sample(self, logits: Array, drafted: bool) -> int:
        began, position = time.perf_counter(), len(self.ids)
        self._sampler.turn = position - self._first
        token, scores = self._sampler(logits, self.ids), []
        if self._logprobs is not None:
            tokens = [token, *likeliest(logits, self._logprobs).tolist()]
            scores = list(zip(tokens, log_probabilities(logits, tokens), strict=True))
        self._sampled[position] = Sampled(token, self.seconds + time.perf_counter() - began, drafted, scores)
        self.seconds = 0
        self.ids.append(token)
        return token
