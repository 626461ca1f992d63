"""A language model whose tokens and steps a test can see."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import graphkiln as gk
from tests.llm import tiny

CONTEXT, SEQUENCES = 600, 4
IDS = np.random.default_rng(1).integers(3, tiny.VOCABULARY, CONTEXT).tolist()


def endless(path, context=CONTEXT, sequences=SEQUENCES):
    """Its generators yield ids instead of text, and no token ends them."""
    llm = gk.LanguageModel(path, context=context, sequences=sequences)
    tokenizer = llm._vocabulary.tokenizer
    tokenizer.ends, tokenizer.decode = set(), lambda ids, **_: ids
    return llm


def expected_logits(ids):
    return tiny.expected_logits(tiny.reference("llama3"), ids)[-1]


@contextmanager
def steps_of(llm, before=lambda slots: None, after=lambda slots, logits: None):
    """Records the slots of each run, and how many tokens it had for each."""
    run, steps = llm.model.run, []

    def spy(feeds):
        before(slots := list(feeds.get("slots", [0])))
        outputs = run(feeds)
        steps.append((slots, len(feeds["tokens"]) // len(slots)))
        after(slots, outputs["logits"].reshape(len(slots), -1))
        return outputs

    with mock.patch.object(llm.model, "run", spy):
        yield steps
