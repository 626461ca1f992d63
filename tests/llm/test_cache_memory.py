"""The KV cache takes memory for the tokens that it holds, and moving it about changes no result."""

import copy
import pickle
import tracemalloc
import weakref
from functools import cache
from unittest import mock

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.base.errors import NoMemoryError
from graphkiln.engine.opening import open_source
from graphkiln.engine.sources import Wishes
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.spans import Span
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from graphkiln.runtime import memory, spans
from graphkiln.runtime.limits import free_bytes
from tests.llm import tiny
from tests.support import compile_for, every_backend

CONTEXT, END = 1 << 20, 2
IDS = np.random.default_rng(2).integers(3, tiny.VOCABULARY, 1500).tolist()
LAYERS = {"gemma3": 6}  # Five slide, and one does not.


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda variant: tiny.write(folder / f"{variant}.gguf", variant, LAYERS.get(variant)))


@pytest.fixture
def opened(path_of):
    return lambda variant: gk.LanguageModel(path_of(variant), context=CONTEXT, sequences=1024)


@cache
def expected(variant, start=0):
    """The logits after each token of `IDS[start:]`."""
    return tiny.expected_logits(tiny.reference(variant, LAYERS.get(variant)), IDS[start:])


def assert_close(actual, wanted):
    assert np.linalg.norm(actual - wanted) < 1e-4 * np.linalg.norm(wanted)


def rows(llm, name="blk.0.k_cache"):
    return llm.model.session.state()[name].shape[1]


def read(sequence, ids):
    """Makes them the sequence, with all that can be reused, and returns the log-probabilities of the next token."""
    list(sequence.generate(ids, 1, logprobs=5, logit_bias={END: -100}))
    return [(each.id, each.logprob) for each in sequence.usage.logprobs[0].top]


@pytest.mark.parametrize("variant", ["llama3", "qwen35"])
def test_short_sequences_take_little_at_any_context(opened, variant):
    llm = opened(variant)
    sequences = [llm.sequence() for _ in range(8)]
    for sequence in sequences:
        assert_close(sequence.eval(IDS[:3]), expected(variant)[2])
    state = llm.model.session.state()
    assert {value.shape[1] for name, value in state.items() if "cache" in name} == {64}
    assert {value.shape[1] for name, value in state.items() if "ssm" in name} <= {8}


@pytest.mark.parametrize("variant", ["llama3", "gemma3", "qwen35"])
def test_sequences_grow_in_turn_and_come_and_go(opened, variant, monkeypatch):
    monkeypatch.setattr(spans, "_IDLE_BYTES", 0)
    llm, random = opened(variant), np.random.default_rng(0)
    sequences = {start: llm.sequence() for start in (0, 300, 700)}
    for _ in range(120):
        sequence = sequences[start := random.choice(list(sequences))]
        first, count = sequence.position, random.choice([1, 1, 2, 7, 40, 300])
        if start + first + count > len(IDS) or random.random() < 0.05:
            sequence.close()
            sequences[start] = llm.sequence()
        else:
            assert_close(sequence.eval(IDS[start + first :][:count]), expected(variant, start)[first + count - 1])
    for sequence in sequences.values():
        sequence.close()
    assert not any(value.size for name, value in llm.model.session.state().items() if name.startswith("blk"))


@pytest.mark.parametrize(
    ("kind", "options", "kv"),
    [
        ("F16", {}, "float32"),
        ("Q8_0", {}, "float16"),
        ("Q8_0", {"kv": "float32"}, "float32"),
        ("F16", {"quantize": "q8_0"}, "float16"),
    ],
)
def test_the_defaults_follow_the_model(tmp_path, kind, options, kv):
    path = tiny.write(tmp_path / "m.gguf", metadata={"llama.context_length": 70_000}, types={"weight": kind})
    assert open_source(path, Wishes(**options)).language.cache == {"context": 70_000, "sequences": 1, "kv": kv}


def test_one_long_sequence_does_not_lengthen_the_others(opened):
    llm = opened("llama3")
    llm.eval(IDS)
    others = [llm.sequence() for _ in range(7)]
    for each in others:
        each.eval(IDS[:3])
    assert rows(llm) < 1.7 * len(IDS)


def test_a_sliding_layer_holds_only_its_window_and_gives_the_same_bits_whenever_it_slid(opened):
    llm = opened("mistral")
    for start in range(0, 1490, 10):
        llm.eval(IDS[start : start + 10])
    stepwise = llm.eval(IDS[1490:])
    assert rows(llm) < 600
    assert_close(stepwise, expected("mistral")[-1])
    np.testing.assert_array_equal(llm.sequence().eval(IDS), stepwise)


def test_going_back_past_a_window_reads_again(opened):
    llm = opened("gemma3")
    read(llm, IDS)
    assert read(llm, IDS[:1490]) == read(llm.sequence(), IDS[:1490])
    assert llm.usage.cached_tokens == 1489
    assert read(llm, IDS[:500]) == read(llm.sequence(), IDS[:500])
    assert llm.usage.cached_tokens == 0


@pytest.mark.parametrize("variant", ["qwen35", "gemma3"])
def test_a_chat_goes_back_to_the_end_of_a_message(opened, variant):
    llm = opened(variant)
    system, question, thought = [*IDS[:20], END], [*IDS[20:400], END], IDS[400:]
    turns = [
        (system + question + thought, 0),
        ([*system, *question, *IDS[:30], END, *IDS[:5]], 402),  # The template has dropped the thought.
        ([*system, *question, *IDS[:30], END, *IDS[9:1200]], 433),
        ([*system, *question, *IDS[:30], END, *IDS[1:4]], 433),
        (system + IDS[:300], 21),
    ]
    for prompt, reused in turns:
        with llm.sequence() as fresh:
            assert read(llm, prompt) == read(fresh, prompt)
        assert llm.usage.cached_tokens == reused


def test_idle_prefixes_go_first_and_then_the_error_names_the_cause(opened):
    llm = opened("llama3")
    older, newer = llm.sequence(), llm.sequence()
    pool = memory.HostMemory.pool

    def limited(self, name, shape, dtype, bands):
        if shape[1] > 1300:
            raise NoMemoryError("no more")
        return pool(self, name, shape, dtype, bands)

    with mock.patch.object(memory.HostMemory, "pool", limited):
        read(older, IDS[:500])
        read(newer, IDS[:200])
        assert_close(llm.eval(IDS[:600]), expected("llama3")[599])
        read(newer, IDS[:200])
        assert newer.usage.cached_tokens == 199
        assert_close(older.eval(IDS[500:501]), expected("llama3")[500])
        with pytest.raises(gk.GraphkilnError, match=r"not enough memory for the KV cache to grow to .* MiB: no more"):
            llm.eval(IDS[600:])
        assert_close(llm.eval(IDS[600:601]), expected("llama3")[600])


def test_a_prompt_that_the_machine_cannot_hold_is_refused_before_it_is_read(opened, monkeypatch):
    llm = opened("llama3")
    monkeypatch.setattr(memory, "free_bytes", lambda: 200 << 20)
    with mock.patch.object(llm.model, "run") as run, pytest.raises(gk.GraphkilnError, match="and 72 MiB is free"):
        llm.eval(IDS * 500)
    run.assert_not_called()


def test_an_interrupt_while_the_cache_moves_changes_nothing(opened, monkeypatch):
    monkeypatch.setattr(spans, "_IDLE_BYTES", 0)
    llm, random, copy_rows = opened("gemma3"), np.random.default_rng(0), memory.HostMemory.copy_rows
    sequences, pending, interrupts = [llm, llm.sequence()], [], 0

    def interrupted(*args):
        copy_rows(*args)
        if pending and random.random() < 0.2:
            raise pending.pop()

    monkeypatch.setattr(memory.HostMemory, "copy_rows", interrupted)
    for start in range(0, 1200, 50):
        for sequence in sequences:
            pending[:] = [KeyboardInterrupt]
            try:
                logits = sequence.eval(IDS[start : start + 50])
            except KeyboardInterrupt:
                interrupts += 1
                logits = sequence.eval(IDS[start : start + 50])
            assert_close(logits, expected("gemma3")[start + 49])
    assert interrupts > 8


@pytest.mark.parametrize("variant", ["gemma3", "qwen35"])
def test_a_sequence_whose_move_was_given_up_is_read_again(opened, variant):
    llm, prompt, copy_rows = opened(variant), [*IDS[:20], END, *IDS[20:200]], memory.HostMemory.copy_rows
    other = llm.sequence()
    other.eval(IDS[:3])
    expected = read(llm, prompt)
    other.close()

    def interrupted(self, target, to, source, start, bands, count):
        copy_rows(self, target, to, source, start, bands, count)
        if target is source and count > 1:
            raise KeyboardInterrupt

    with mock.patch.object(memory.HostMemory, "copy_rows", interrupted), pytest.raises(KeyboardInterrupt):
        llm.eval(IDS[:1000])
    assert read(llm, prompt) == expected


@pytest.mark.parametrize("variant", ["gemma3", "qwen35"])
def test_a_step_that_lacks_memory_after_a_checkpoint_is_not_tried_for_ever(opened, variant):
    llm, failures = opened(variant), []

    def limited(self, feeds, run=gk.Model.run):
        if feeds["start"] + len(feeds["tokens"]) > 21:
            failures.append(feeds)
            raise NoMemoryError("no more") if len(failures) < 5 else KeyError
        return run(self, feeds)

    with mock.patch.object(gk.Model, "run", limited), pytest.raises(NoMemoryError):
        read(llm, [*IDS[:20], END, *IDS[20:30]])


def test_a_recurrent_sequence_outlasts_a_shortage_and_gives_its_memory_back(opened):
    llm, starts = opened("qwen35"), []
    idle = llm.sequence()
    idle.eval(IDS[:3])
    llm.eval(IDS[:30])

    def short_once(self, feeds, run=gk.Model.run):
        starts.append(feeds["start"])
        if len(starts) == 1:
            raise NoMemoryError("no more")
        return run(self, feeds)

    with mock.patch.object(gk.Model, "run", short_once):
        assert_close(llm.eval(IDS[30:31]), expected("qwen35")[30])
    assert starts == [30, 30]
    with llm.model.session.shared.arranging() as values:
        pools = [weakref.ref(held.array) for name, held in values.items() if "ssm" in name]
    llm.reset()
    assert {pool() is None for pool in pools} == {True}


def test_a_first_run_on_no_sequences_changes_nothing(opened):
    model, none = opened("llama3").model, np.zeros(0, np.int64)
    model.run({"start": 0} | dict.fromkeys(("tokens", "slots", "offsets", "wanted"), none))
    assert_close(model(IDS[:3], 0), expected("llama3")[2])


def test_a_move_within_a_pool_takes_little_memory():
    pool = np.arange(1 << 22, dtype=np.float32).reshape(4, -1, 64)
    half = pool.shape[1] // 2
    wanted = pool[:3, half:].copy()
    tracemalloc.start()
    memory.HOST_MEMORY.copy_rows(pool, 0, pool, half, 3, half)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    np.testing.assert_array_equal(pool[:3, :half], wanted)
    assert pool[3, 0, 0] == 3 << 20


def test_check_takes_no_memory_for_the_whole_context(opened):
    call = call_of(opened("llama3").model.session, {"tokens": IDS[:3], "start": 0})
    assert not list(divergences(capture(call), 1e-4))


@every_backend
def test_the_compiled_graph_grows_and_slides_by_itself(device, path_of, monkeypatch):
    monkeypatch.setattr(spans, "_BLOCK", 8)
    graph = from_text(to_text(open_source(path_of("mistral"), Wishes(200, 2)).load(None).graph))
    model = compile_for(device, graph)
    for start in range(0, 90, 30):
        logits = model.run({"tokens": IDS[start : start + 30] * 2, "start": start, "slots": [1, 0], "offsets": [0, 0]})
        assert_close(logits["logits"], expected("mistral")[start + 29])
    for feeds, complaint in [
        ({"start": 5}, "slot 0 cannot go on at position 5"),
        ({"start": 200}, "position 200 is out of range for a context of 200"),
        ({"start": -1}, "position -1 is out of range"),
        ({"start": 0, "slots": [2]}, "slot 2 is out of range"),
    ]:
        with pytest.raises(gk.GraphkilnError, match=complaint):
            model.run({"tokens": [1], **feeds})
    for each in (model,) if device.gpu else (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_close(each(IDS[90:91], 90), expected("mistral")[90])
    assert Span(*model.session.state()["kv_window_24"][0]).first > 0


def test_a_table_must_be_what_the_runtime_takes_it_for(path_of):
    text = to_text(open_source(path_of("llama3"), Wishes(8)).load(None).graph)
    for old, new in ("table='kv'", "table='other'"), ("['slots',", "['nothing',"):
        assert old in text
        with pytest.raises(gk.GraphkilnError, match="is not a table of spans"):
            from_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, float("inf")),
        ({"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 5 kB"}, 5120),
        (
            {
                "proc/meminfo": "MemAvailable: 5 kB",
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/box/memory.max": "max",
                "sys/fs/cgroup/pod/memory.max": "1000",
                "sys/fs/cgroup/pod/memory.current": "900",
                "sys/fs/cgroup/pod/memory.stat": "anon 700\ninactive_file 50",
            },
            150,
        ),
        (
            {
                "sys/fs/cgroup/memory.max": "1000",
                "sys/fs/cgroup/memory.current": "1000",
                "sys/fs/cgroup/memory.stat": "inactive_file 50\nactive_file 800\nfile_mapped 300",
            },
            550,
        ),
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": "80", "sys/fs/cgroup/memory/memory.usage_in_bytes": "50"}, 30),
    ],
)
def test_free_bytes(tmp_path, files, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == free
