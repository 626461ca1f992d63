"""Each family against transformers, from a folder and from a GGUF file."""

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.workloads import relative_error
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.gguf.checkpoint import open_gguf
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.frontends.transformer.rope import Rope
from graphkiln.ir.interpreter import interpret
from tests.llm import tiny
from tests.llm.folders import IDS, error_of, error_of_folder
from tests.llm.stepping import endless, steps_of

VARIANTS = [variant for variant in tiny.VARIANTS if variant != "partial"]  # As a folder, that one is of no family.


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers(tmp_path, variant):
    (network := tiny.reference(variant)).save_pretrained(tmp_path)
    assert error_of_folder(tmp_path, network, ends=(50, 51, 70)) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS[VARIANTS.index("qwen2vl") :])  # Other tests compile the earlier ones.
def test_a_gguf_file_matches_transformers(tmp_path, variant):
    assert error_of(open_gguf(tiny.write(tmp_path / "m.gguf", variant)), tiny.reference(variant)) < 1e-4


@pytest.mark.parametrize("variant", ["gemma4", "gpt-oss", "lfm2"])
def test_compiled_steps_match_transformers(tmp_path, variant):
    llm = gk.LanguageModel(tiny.write(tmp_path / "m.gguf", variant), context=80)
    expected = tiny.expected_logits(tiny.reference(variant), IDS)
    for end in (3, 23, 24, 25, 26, 69, 70):
        assert relative_error(llm.eval(IDS[llm.position : end]), expected[end - 1]) < 1e-4


@pytest.fixture
def longrope(tmp_path):
    return endless(tiny.write(tmp_path / "m.gguf", "longrope"), context=1280, sequences=2)


def last_logits(ids):
    """transformers chooses LongRoPE's factors by the length of all that it is given."""
    return tiny.expected_logits(tiny.reference("longrope"), ids)[-1]


def test_longrope_follows_the_length_of_the_sequence(longrope):
    ids = np.resize(IDS, 600).tolist()  # Several steps read these.
    for end in (10, tiny.SWITCH, tiny.SWITCH + 1, tiny.SWITCH + 2, 600):
        assert relative_error(longrope.eval(ids[longrope.position : end]), last_logits(ids[:end])) < 1e-4
    assert list(longrope.generate(ids[:20], max_tokens=1)) == [last_logits(ids[:20]).argmax()]
    assert longrope.usage.cached_tokens == 0


def test_a_long_prompt_has_long_factors_from_its_first_step(longrope, monkeypatch):
    monkeypatch.setattr("graphkiln.llm.jobs.Job.chunk", 16)
    assert relative_error(longrope.eval(IDS), last_logits(IDS)) < 1e-4


def test_no_draft_crosses_the_switch_of_longrope(longrope, monkeypatch):
    ids = IDS[: tiny.SWITCH - 4].tolist()
    while len(ids) < tiny.SWITCH + 6:
        ids.append(int(last_logits(ids).argmax()))
    monkeypatch.setattr("graphkiln.llm.drafts.Drafter.propose", lambda self, most: ids[len(job.ids) :][:most])
    with steps_of(longrope) as steps:
        tokens = longrope.generate(ids[: tiny.SWITCH - 4], max_tokens=10)
        first, job = next(tokens), longrope._slot.job
        assert [first, *tokens] == ids[tiny.SWITCH - 4 :]
    assert [length for _, length in steps] == [tiny.SWITCH - 4, 4, tiny.SWITCH + 1, 4]


def test_short_and_long_sequences_share_a_step(longrope):
    model = longrope.model
    model.run({"tokens": IDS[:60], "start": 0})
    model.run({"tokens": IDS[:10], "start": 0, "slots": [1]})
    logits = model.run({"tokens": IDS[[60, 10]], "start": 0, "slots": [0, 1], "offsets": [60, 10], "wanted": [0, 1]})
    for actual, end in zip(logits["logits"].reshape(2, -1), (61, 11), strict=True):
        assert relative_error(actual, last_logits(IDS[:end])) < 1e-4


def test_late_positions_turn_as_in_transformers():
    """There, the last bit of a rate is worth thousandths of a radian."""
    import torch

    cos, _ = Rope(32, tiny.BASE).tables(Batch(builder := Builder(), 100_001, 1, "float32"))
    actual = interpret(builder.build({"cos": cos}), {"tokens": IDS[:1], "start": 100_000}, {})["cos"]
    expected, _ = tiny.reference("qwen3").model.rotary_emb(torch.zeros(1), torch.tensor([[100_000]]))
    assert np.mean(abs(actual - expected[0].numpy()) < 1e-6) > 0.9  # Its own `pow` is now and then a bit off.
