"""What a sequence asks of the batcher: the logits after some tokens, or the tokens that follow a prompt."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

from graphkiln.ir.dtypes import Array
from graphkiln.llm.drafts import Drafter
from graphkiln.llm.sampling import Sampler, check_logits, likeliest, log_probabilities

if TYPE_CHECKING:
    from graphkiln.llm.constraints import Constraint

Scores = list[tuple[int, float]]  # Ids and log-probabilities: a token's own, and then the likeliest at its place.

_AHEAD = 8  # A generation sits out the steps while this many of its tokens wait for their consumer.


class Job(ABC):
    """Whichever thread leads a step advances the job. One that is interrupted there can repeat the step."""

    chunk = 512  # The most tokens of a prompt in one step, which bounds the arena, and how long the others wait.
    wants_every_row = False  # Whether it takes the logits after each token, and not only after the last.

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids  # The whole sequence. The logits after its last token are needed next.
        self.marks: list[int] = []  # The positions at which a step ends, for the cache to make a checkpoint.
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

    @property
    def reusable(self) -> int:
        """The most of `ids` that may be taken from the cache."""
        return len(self.ids) - 1

    def message_ends(self) -> list[int]:
        """The positions that follow the messages of a prompt."""
        return []

    def upcoming(self, held: int) -> list[int]:
        """The tokens of its next step, when the cache holds so many."""
        return self.ids[held : min([held + self.chunk, *(mark for mark in self.marks if mark > held)])]

    def draft(self, room: int) -> list[int]:
        """A guess at the tokens after `ids`, of which the context has room for `room`."""
        return []

    @abstractmethod
    def accept(self, logits: Array, draft: list[int], start: int) -> None:
        """Takes a row of logits for the last of `ids`, and one for each token of the draft.

        `start` is the position of the first row's token.
        """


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

    def accept(self, logits: Array, draft: list[int], start: int) -> None:
        self.logits = logits[0]


class Scoring(Job):
    """Finds how likely each token after the first is."""

    wants_every_row = True

    def __init__(self, ids: list[int], alternatives: int, chunk: int) -> None:
        super().__init__(ids)
        self.chunk, self._alternatives = chunk, alternatives
        self.scores: list[Scores] = []  # The last token has an empty entry, since nothing follows it.

    @property
    def ready(self) -> bool:
        return len(self.scores) == len(self.ids)

    @property
    def runnable(self) -> bool:
        return not self.ready

    @property
    def reusable(self) -> int:
        return len(self.scores)

    def accept(self, logits: Array, draft: list[int], start: int) -> None:
        for following, row in enumerate(logits, start + 1):
            if following > len(self.scores):
                is_last = following == len(self.ids)
                self.scores.append([] if is_last else _scores(row, self.ids[following], self._alternatives))


class Sampled(NamedTuple):
    """A generated token, and how it came about."""

    token: int
    seconds: float
    drafted: bool  # It needed no step of its own, since the token before it was guessed.
    scores: Scores


class Generation(Job):
    def __init__(
        self,
        prompt: list[int],
        count: int,
        sampler: Sampler,
        ends: Container[int],
        logprobs: int | None,
        draft: bool,
        constraint: "Constraint | None" = None,
        reuse: int | None = None,
    ) -> None:
        super().__init__(list(prompt))
        self._first = self._taken = len(prompt)
        self._end = len(prompt) + count
        self._sampler, self._ends, self._logprobs = sampler, ends, logprobs
        self._constraint, self._reuse = constraint, reuse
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

    @property
    def reusable(self) -> int:
        limited = self.reused is None and self._reuse is not None
        return min(super().reusable, self._reuse or 0) if limited else super().reusable

    def message_ends(self) -> list[int]:
        return [position for position, id in enumerate(self.ids[: self._first - 1], 1) if id in self._ends]

    def take(self) -> Sampled:
        self._taken += 1
        return self._sampled.pop(self._taken - 1)

    def draft(self, room: int) -> list[int]:
        if self._drafter is None or len(self.ids) == self._first:
            return []
        return self._drafter.propose(min(room, self._end - len(self.ids) - 1))

    def accept(self, logits: Array, draft: list[int], start: int) -> None:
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
        generated = self.ids[self._first :]
        allowed = self._constraint.allowed(generated) if self._constraint else None
        token = self._sampler(logits, self.ids, generated, allowed)
        scores = [] if self._logprobs is None else _scores(logits, token, self._logprobs)
        self._sampled[position] = Sampled(token, self.seconds + time.perf_counter() - began, drafted, scores)
        self.seconds = 0
        self.ids.append(token)
        return token


def _scores(logits: Array, token: int, alternatives: int) -> Scores:
    check_logits(logits)
    tokens = [token, *likeliest(logits, alternatives).tolist()]
    return list(zip(tokens, log_probabilities(logits, tokens), strict=True))
