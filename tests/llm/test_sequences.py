"""Several sequences in one model: the steps that they share, and what one cannot do to another."""

import os
import pickle
import random
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.workloads import relative_error
from graphkiln.llm import batcher
from tests.llm import tiny
from tests.llm.stepping import CONTEXT, IDS, SEQUENCES, endless, expected_logits, steps_of
from tests.test_docs import blocks

PROMPTS = [IDS[:7], IDS[10:13], IDS[20:41], IDS[50:51]]
WAIT_S = 60  # Only so that a fault is no hang.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llm") / "model.gguf")


@pytest.fixture
def llm(path):
    return endless(path)


@pytest.fixture
def seqs(llm):
    return [llm, *(llm.sequence() for _ in range(SEQUENCES - 1))]


@pytest.fixture(scope="module")
def alone(path):
    """The ids that follow a prompt, with nothing shared, reused or drafted."""
    lone = endless(path)

    def generate(prompt, count, **options):
        lone.reset()
        return list(lone.generate(prompt, count, **options | {"draft": False}))

    return generate


def test_each_sequence_has_the_logits_of_transformers(seqs):
    for end in (3, 4, 40):
        for number, seq in enumerate(seqs):
            ids = IDS[100 * number :][: end + number]
            assert relative_error(seq.eval(ids[seq.position :]), expected_logits(ids)) < 1e-4
            assert seq.tokens == ids


def test_a_place_is_freed_by_closing_or_dropping_its_sequence(llm):
    assert (llm.context, llm.sequences) == (CONTEXT, SEQUENCES)
    first, second, third = llm.sequence(), llm.sequence(), llm.sequence()
    with pytest.raises(gk.GraphkilnError, match="room for 4 sequences, counting itself, and none is free"):
        llm.sequence()
    with first:
        next(pieces := first.generate(IDS[:9], 5))
    for call in (lambda: first.eval([1]), lambda: first.generate("a"), lambda: next(pieces)):
        with pytest.raises(gk.GraphkilnError, match="the sequence is closed"):
            call()
    new = llm.sequence()
    assert new.position == 0
    list(new.generate(IDS[:9], 2))
    assert new.usage.cached_tokens == 0
    first.close(), first.reset()
    list(new.generate(IDS[:9], 2))
    assert new.usage.cached_tokens == 8

    next(pieces := second.generate(IDS[:9], 5))
    del second
    with pytest.raises(gk.GraphkilnError, match="none is free"):
        llm.sequence()
    pieces = None
    assert relative_error(llm.sequence().eval(IDS[:3]), expected_logits(IDS[:3])) < 1e-4
    with pytest.raises(gk.GraphkilnError, match="a sequence cannot be pickled"):
        pickle.dumps(third)


def test_a_dropped_model_is_freed_at_once(path):
    llm = endless(path)
    next(pieces := llm.generate("a"))
    model = weakref.ref(llm.model)
    del llm, pieces
    assert model() is None


@pytest.mark.parametrize("options", [{"draft": False}, {"temperature": 1.5, "top_k": 40, "seed": 3}])
def test_generators_that_take_turns_share_their_steps(llm, seqs, alone, options):
    with steps_of(llm) as steps:
        streams = [seq.generate(prompt, 20, **options) for seq, prompt in zip(seqs, PROMPTS, strict=True)]
        rounds = list(zip(*streams, strict=True))
    assert [list(ids) for ids in zip(*rounds, strict=True)] == [alone(prompt, 20, **options) for prompt in PROMPTS]
    assert len(steps) <= SEQUENCES + 19
    assert steps.count(([0, 1, 2, 3], 1)) >= 18


def test_a_sequence_shows_only_what_its_consumer_has_taken(llm, seqs, alone):
    slow, (first, second, *_) = seqs[1].generate(PROMPTS[1], 50, draft=False), alone(PROMPTS[1], 50)
    assert [next(slow), next(slow)] == [first, second]
    with steps_of(llm) as steps:
        list(llm.generate(PROMPTS[0], 30, draft=False))
    assert steps.count(([0, 1], 1)) == 8
    assert (seqs[1].tokens, seqs[1].usage.tokens, seqs[1].usage.steps) == ([*PROMPTS[1], first], 2, 1)
    assert relative_error(seqs[1].eval([5]), expected_logits([*PROMPTS[1], first, 5])) < 1e-4
    with pytest.raises(gk.GraphkilnError, match="the sequence was changed"):
        next(slow)


@pytest.mark.parametrize("leave", [lambda held: held[0].close(), list.clear])
def test_a_generator_that_is_closed_or_dropped_leaves_the_batch(llm, seqs, leave):
    next((held := [seqs[1].generate(PROMPTS[1], 50)])[0])
    leave(held)
    with steps_of(llm) as steps:
        list(llm.generate(PROMPTS[0], 3, draft=False))
    assert steps == [([0], 7), ([0], 1), ([0], 1)]
    assert seqs[1].usage.finish_reason is None


def test_a_long_prompt_is_read_between_the_steps_of_the_others(llm, seqs, alone):
    expected = alone(PROMPTS[0], 9)
    assert next(pieces := llm.generate(PROMPTS[0], 9, draft=False)) == expected[0]
    with steps_of(llm) as steps:
        assert relative_error(seqs[1].eval(IDS[:590]), expected_logits(IDS[:590])) < 1e-4
    assert steps == [([1], 512), ([0], 1), ([1], 78)]
    assert list(pieces) == expected[1:]


def raises(error):
    def before(slots):
        if 1 in slots:
            raise error

    return {"before": before}


def poison(slots, logits):
    logits[np.equal(slots, 1)] = np.nan


@pytest.mark.parametrize(
    ("prompt", "fault", "error", "message"),
    [
        (IDS[: CONTEXT - 1], {}, gk.GraphkilnError, "context is full"),
        (IDS[:5], {"after": poison}, gk.GraphkilnError, "logits hold nan"),
        (IDS[:5], raises(RuntimeError("a fault")), RuntimeError, "a fault"),
        (IDS[:5], raises(MemoryError()), gk.GraphkilnError, "not enough memory"),
    ],
)
def test_a_failure_stays_with_its_sequence(llm, seqs, alone, prompt, fault, error, message):
    options = {"temperature": 1, "seed": 5}
    next(failing := seqs[1].generate(prompt, 9))
    with steps_of(llm, **fault):
        assert list(llm.generate(PROMPTS[0], 12, **options)) == alone(PROMPTS[0], 12, **options)
    with pytest.raises(error, match=message):
        list(failing)
    assert list(seqs[1].generate(IDS[:6], 5)) == alone(IDS[:6], 5)


@pytest.mark.parametrize("leader_reads", [IDS[:1], IDS[:590]])
def test_what_a_signals_handler_raises_goes_to_the_thread_that_it_interrupted(llm, seqs, alone, leader_reads):
    """That thread is in a step that it shares, or in one that it runs for the other alone."""
    errors = [TimeoutError()]

    def handler(slots):
        if 1 in slots and errors:
            raise errors.pop()

    taken = [next(other := seqs[1].generate(PROMPTS[1], 5))]
    with steps_of(llm, handler), pytest.raises(TimeoutError):
        llm.eval(leader_reads)
    assert ([*taken, *other], llm.position) == (alone(PROMPTS[1], 5), 0)


@pytest.mark.parametrize("recurrent", [False, True])
def test_an_interrupt_anywhere_in_the_leader_leaves_the_others_their_text(llm, seqs, alone, recurrent):
    """Python runs a signal's handler where a function starts or a call returns. This tries each such place in turn."""
    options, cache = {"temperature": 1, "seed": 5}, llm._batcher.cache
    expected, cache._recurrent = alone(PROMPTS[1], 4, **options), recurrent
    folder, places = str(Path(batcher.__file__).parent), 0

    def interrupt(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(folder) and (left := left - 1) < 0:
            raise KeyboardInterrupt

    while True:
        taken = [next(other := seqs[1].generate(PROMPTS[1], 4, **options))]
        next(leader := llm.generate(PROMPTS[0], 4, **options))
        left = places = places + 1
        with suppress(KeyboardInterrupt), profiled(interrupt):
            next(leader)
        assert [*taken, *other] == expected
        if left >= 0:
            break
    assert places > 50


@contextmanager
def profiled(function):
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_threads_that_join_and_leave_get_the_text_that_they_would_alone(llm, alone):
    rng = random.Random(0)
    requests = [
        (IDS[:9] + IDS[rng.randrange(99) :][: rng.randrange(30)], rng.randrange(1, 30), rng.choice([0, 1]), seed)
        for seed in range(60)
    ]
    expected = [alone(prompt, count, temperature=heat, seed=seed) for prompt, count, heat, seed in requests]

    def serve(request):
        prompt, count, heat, seed = request
        with llm.sequence() as seq:
            return list(islice(seq.generate(prompt, 30, temperature=heat, seed=seed), count))

    with ThreadPoolExecutor(SEQUENCES - 1) as pool:
        assert list(pool.map(serve, requests)) == expected


def test_threads_that_evaluate_at_the_same_time_share_every_step(llm, seqs, monkeypatch):
    monkeypatch.setattr(batcher, "_LINGER", 1e6)  # However late a thread is.
    prompts, join, all_came = [IDS[first:][:6] for first in range(SEQUENCES)], llm._batcher.join, threading.Barrier(4)

    def join_together(slot, job):
        join(slot, job)
        if len(job.ids) == 1:
            all_came.wait(WAIT_S)

    monkeypatch.setattr(llm._batcher, "join", join_together)
    with steps_of(llm) as steps, ThreadPoolExecutor(SEQUENCES) as pool:
        results = list(pool.map(lambda seq, ids: [seq.eval([id]) for id in ids], seqs, prompts))
    assert steps == [([0, 1, 2, 3], 1)] * 6
    for ids, logits in zip(prompts, results, strict=True):
        assert relative_error(logits[-1], expected_logits(ids)) < 1e-4


@contextmanager
def stalled_step(llm, call):
    """Another thread makes the call, and stays in its first step for as long as this block lasts."""
    entered, released, parent = threading.Event(), threading.Event(), os.getpid()

    def stall(slots):
        entered.set()
        assert os.getpid() != parent or released.wait(WAIT_S)

    with steps_of(llm, stall), ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        assert entered.wait(WAIT_S)
        try:
            yield future
        finally:
            released.set()


def test_closing_the_model_during_a_step_ends_every_sequence(llm, seqs):
    next(pieces := seqs[1].generate(PROMPTS[1], 9))
    with stalled_step(llm, lambda: seqs[2].eval(IDS[:5])) as future:
        llm.close()
    for call in (future.result, lambda: next(pieces), llm.sequence):
        with pytest.raises(gk.GraphkilnError, match="the model is closed"):
            call()


def test_a_place_may_change_hands_during_a_step(llm, seqs):
    with stalled_step(llm, lambda: seqs[2].eval(IDS[:5])) as future:
        seqs[2].close()
        new = llm.sequence()
    with pytest.raises(gk.GraphkilnError, match="the sequence is closed"):
        future.result()
    assert relative_error(new.eval(IDS[1:9]), expected_logits(IDS[1:9])) < 1e-4


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_child_forked_during_a_step_carries_on(llm, seqs):
    expected = expected_logits(IDS[:8])
    seqs[1].eval(IDS[:3])
    with stalled_step(llm, lambda: seqs[1].eval(IDS[20:25])) as future:
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(WAIT_S)
                os._exit(int(relative_error(seqs[1].eval(IDS[3:8]), expected) > 1e-4))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert relative_error(future.result(), expected_logits(IDS[:3] + IDS[20:25])) < 1e-4


def test_a_signals_handler_cannot_use_the_model_that_it_has_interrupted(llm, seqs):
    def handler(slots):
        with pytest.raises(gk.GraphkilnError, match="a signal's handler has interrupted a run"):
            seqs[1].eval([1])

    with steps_of(llm, handler):
        assert relative_error(llm.eval(IDS[:5]), expected_logits(IDS[:5])) < 1e-4


def test_the_examples_in_the_docs(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    exec("".join(blocks("docs/sequences.md", "python")), scope := {"gk": gk})
    assert len(scope["answers"]) == 3
    assert scope["reused"] > 0
