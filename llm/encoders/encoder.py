"""A compiled encoder with its head, which takes a batch of tokenized texts and gives a row for each."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.base.reading import reading
from graphkiln.compiler.demand.independence import mixer_of_rows
from graphkiln.compiling import model_of
from graphkiln.engine.opening import open_source
from graphkiln.engine.recipe import make_recipe
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options
from graphkiln.llm.encoders.files import ModelFiles
from graphkiln.llm.encoders.heads import DIMENSIONS, IDS, MASK, POSITIONS, TYPES, Head, ScoreHead, with_head
from graphkiln.llm.encoders.modules import read_modules
from graphkiln.llm.encoders.texts import TextReader, Tokens, first_position, stated_limit

ALL_DIMENSIONS = 1 << 31
_TRIED_LIMIT = 1024  # A longer text would take too long to try at each start.
_TRIAL_LENGTHS = (3, _TRIED_LIMIT, 8, 17)
_ROUNDING = 1e-4  # The relative error that another order of sums can explain.


class Row(NamedTuple):
    tokens: Tokens
    dimensions: int = ALL_DIMENSIONS


class Encoder:
    """Unless it `shares`, a text's result may depend on the others in its batch, and so each must run alone."""

    def __init__(self, files: ModelFiles, texts: TextReader, head: Head, options: Options, threads: int | None) -> None:
        self.name, self.texts = files.name, texts
        source = open_source(files.location)
        if source.language:
            raise GraphkilnError(f"{files.source} is a language model, and not an encoder such as BERT")
        self.model = model_of(make_recipe(with_head(source, head), options, threads))
        self._dtypes = {spec.name: spec.dtype for spec in self.model.inputs}
        batch, length = next(spec.shape for spec in self.model.inputs if spec.name == IDS)
        self._fixed_length = length if isinstance(length, int) else None
        self._first_position = first_position(files) if POSITIONS in self._dtypes else 0
        self.limit = self._longest_text(stated_limit(files))
        with reading(files.source):
            if isinstance(batch, int) and batch != 1:
                raise GraphkilnError(f"it takes exactly {batch} texts at a time; export it with a dynamic batch axis")
            trials = [self._trial(min(length, self.limit)) for length in _TRIAL_LENGTHS]
            alone = np.concatenate([self.run([row]) for row in trials])
        self.width: int = alone.shape[1]
        self.shares = self._gives_together(trials, alone) and self._keeps_rows_apart()

    def __str__(self) -> str:
        batching = "in shared batches" if self.shares else "one at a time, since a batch could change their results"
        return f"{self.name}, for texts of up to {self.limit} tokens, {batching}"

    def run(self, rows: Sequence[Row]) -> Array:
        shape = len(rows), self._fixed_length or max(len(row.tokens.ids) for row in rows)
        ids, types, mask = np.zeros((3, *shape), np.int64)
        for number, (tokens, _) in enumerate(rows):
            used = number, slice(len(tokens.ids))
            ids[used], types[used], mask[used] = tokens.ids, tokens.types, 1
        feeds = {
            IDS: ids,
            TYPES: types,
            MASK: mask,
            POSITIONS: np.broadcast_to(np.arange(shape[1]) + self._first_position, shape),
            DIMENSIONS: np.array([row.dimensions for row in rows]),
        }
        result: Array = self.model(**{name: np.asarray(feeds[name], dtype) for name, dtype in self._dtypes.items()})
        return result

    def close(self) -> None:
        self.model.close()

    def _trial(self, length: int) -> Row:
        """Special tokens lie at the ends of a vocabulary, and the model may lack some of those."""
        count = self.texts.vocabulary
        ids = np.random.default_rng(length).integers(count // 4, count * 3 // 4, length).tolist()
        return Row(self.texts.given(ids, length))

    def _longest_text(self, stated: int) -> int:
        """The files may be missing, or count positions that the model keeps for itself, as RoBERTa's do."""

        def fails(length: int) -> bool:
            try:
                self.run([self._trial(length)])
            except GraphkilnError:
                return True
            return False

        limit = min(stated, self._fixed_length or stated)
        tried = min(limit, _TRIED_LIMIT)
        if not fails(tried):
            return limit
        return bisect_left(range(1, tried), True, key=fails) or limit  # If all fail, length is not the cause.

    def _gives_together(self, rows: list[Row], alone: Array) -> bool:
        """A conv along the positions reads padding, and some rotary embeddings depend on the padded length."""
        try:
            together = self.run(rows)
        except GraphkilnError:  # Its batch is fixed, by a declared length or within the graph.
            return False
        return together.shape == alone.shape and bool(abs(together - alone).max() <= _ROUNDING * abs(alone).max())

    def _keeps_rows_apart(self) -> bool:
        """A dynamic quantizer takes its range from the whole batch, which may show only with some texts."""
        mixer = mixer_of_rows(self.model.session.programs.latest().recipe.graph())
        if mixer:
            log.info("node %r of %s may let one text change another", mixer.label, self.name)
        return mixer is None


class Embedder(Encoder):
    """A row is an embedding, with zeros after the dimensions that were asked for."""

    def __init__(
        self, source: str, pooling: str | None = None, device: str | None = None, threads: int | None = None
    ) -> None:
        files = ModelFiles(source)
        texts = TextReader(files, pairs=False)
        self.modules = read_modules(files, pooling)
        super().__init__(files, texts, self.modules.head, Options(device), threads)


class Reranker(Encoder):
    """A row is the logit of a pair's relevance, and its sigmoid."""

    def __init__(self, source: str, device: str | None = None, threads: int | None = None) -> None:
        files = ModelFiles(source)
        super().__init__(files, TextReader(files, pairs=True), ScoreHead(), Options(device), threads)
