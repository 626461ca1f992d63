"""`generate`: the prefix that it reuses, its drafts, where it stops, and what it reports."""

import json
import random
from itertools import zip_longest
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.typed_output import SCHEMAS
from benchmarks.workloads import relative_error
from graphkiln.llm.drafts import Drafter
from graphkiln.llm.sampling import Sampler
from graphkiln.llm.stops import Stops
from tests.cli.conftest import cli as cli
from tests.llm import tiny
from tests.llm.stepping import CONTEXT, IDS, SEQUENCES, endless, expected_logits, steps_of
from tests.llm.test_language_model import scripted

OLD_KILN = Path(__file__).parents[1] / "fixtures/v1.language.kiln"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llm") / "model.gguf")


@pytest.fixture
def llm(path):
    return gk.LanguageModel(path, context=CONTEXT, sequences=SEQUENCES)


@pytest.fixture
def counting(path):
    return endless(path)


def greedy(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(expected_logits(ids).argmax()))
    return ids[len(prompt) :]


def test_only_what_follows_the_common_prefix_is_read(counting):
    reply = list(counting.generate(IDS[:30], 5, draft=False))
    assert (counting.usage.cached_tokens, counting.tokens) == (0, IDS[:30] + reply[:-1])
    for prompt, cached in [(IDS[:30] + reply + IDS[:6], 34), (IDS[:20] + IDS[:9], 20), (IDS[:20], 19), (IDS[1:9], 0)]:
        with steps_of(counting) as steps:
            assert list(counting.generate(np.array(prompt), 3, draft=False)) == greedy(prompt, 3)
        assert (counting.usage.prompt_tokens, counting.usage.cached_tokens) == (len(prompt), cached)
        assert steps[0] == ([0], len(prompt) - cached)


def test_what_eval_has_read_is_reused_until_a_reset(counting):
    counting.eval(IDS[:9])
    list(counting.generate(IDS[:12], 1))
    assert counting.usage.cached_tokens == 9
    counting.reset()
    list(counting.generate(IDS[:12], 1))
    assert counting.usage.cached_tokens == 0


def test_a_run_of_the_users_own_spoils_no_sequence(counting):
    def overwrite():
        counting.model(tokens=[7] * 20, start=0)

    counting.eval(IDS[:9])
    overwrite()
    assert relative_error(counting.eval(IDS[9:11]), expected_logits(IDS[:11])) < 1e-4
    overwrite()
    ids = [next(pieces := counting.generate(IDS[:15], 4))]
    overwrite()
    assert [*ids, *pieces] == greedy(IDS[:15], 4)
    assert counting.usage.cached_tokens == 0


def test_recurrent_state_is_only_extended_or_started_again(counting):
    cache = counting._batcher.cache
    cache._recurrent, cache.takes_drafts = True, False
    reply = list(counting.generate(IDS[:30], 5))
    for prompt, cached in [(IDS[:30] + reply, 34), (IDS[:30] + reply, 0), (IDS[:20] + IDS[:19], 0)]:
        assert list(counting.generate(prompt, 1)) == greedy(prompt, 1)
        assert counting.usage.cached_tokens == cached
    with steps_of(counting, after=mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        counting.eval([5])
    with steps_of(counting) as steps:
        counting.eval([6])
    assert steps == [([0], 40)]


def test_a_kiln_of_the_first_format_reuses_its_prefix_and_drafts_nothing():
    old = endless(OLD_KILN, None, None)
    with steps_of(old) as steps:
        first, again = (list(old.generate([5, 6, 5, 6, 5], 8)) for _ in range(2))
    assert (first, old.usage.cached_tokens, old.sequences) == (again, 4, 1)
    assert {length for _, length in steps[1:]} == {1}


def echoing(llm, period):
    """Makes the model favour the token that came `period` places earlier, as one does that copies from its prompt."""
    run, texts = llm.model.run, {}

    def biased(feeds):
        slots, rows = feeds.get("slots", [0]), []
        starts = feeds["start"] + feeds.get("offsets", np.zeros(1, int))
        for slot, start, tokens in zip(slots, starts, feeds["tokens"].reshape(len(slots), -1), strict=True):
            text = texts[slot] = [*texts.get(slot, [])[:start], *tokens]
            rows += [(end, text[max(end - period, 0)]) for end in range(start + 1, len(text) + 1)]
        logits = run(feeds)["logits"].reshape(-1, tiny.VOCABULARY)
        for row, wanted in zip(logits, feeds.get("wanted", [-1]), strict=True):
            end, echo = rows[wanted]
            row[echo] += 40 * bool(end % 23)
        return {"logits": logits.ravel()}

    return mock.patch.object(llm.model, "run", biased)


@pytest.mark.parametrize("options", [{}, {"repeat_penalty": 1.3}, {"logprobs": 2}, {"max_tokens": 9}])
def test_drafts_save_steps_and_change_nothing_else(counting, options):
    def outcome(draft):
        counting.reset()
        pieces = counting.generate(IDS[:30], **{"max_tokens": 90} | options, draft=draft)
        return [(id, counting.tokens) for id in pieces], [entry.id for entry in counting.usage.logprobs]

    with echoing(counting, 30):
        plain = outcome(draft=False)
        assert counting.usage.drafted_tokens == 0
        with steps_of(counting) as steps:
            assert outcome(draft=True) == plain
    usage = counting.usage
    assert usage.steps == len(steps) - 1 == usage.tokens - 1 - usage.drafted_tokens
    assert usage.drafted_tokens > usage.tokens // 3
    assert relative_error(counting.eval([5]), expected_logits([*plain[0][-1][1], 5])) < 1e-4


def test_drafts_keep_within_the_context(counting):
    taken = []
    with echoing(counting, 30), pytest.raises(gk.GraphkilnError, match="it holds 600 of 600 tokens"):
        taken.extend(counting.generate(IDS[:30] * 19, 99))
    assert (len(taken), counting.position) == (31, CONTEXT)
    assert counting.usage.drafted_tokens


def test_sequences_verify_their_drafts_in_one_step(counting):
    pairs = [(counting, IDS[:30]), (counting.sequence(), IDS[40:70])]
    with echoing(counting, 30):
        expected = [list(seq.generate(prompt, 40, draft=False)) for seq, prompt in pairs]
        with steps_of(counting) as steps:
            rounds = list(zip(*(seq.generate(prompt, 40) for seq, prompt in pairs), strict=True))
    assert rounds == list(zip(*expected, strict=True))
    assert any(slots == [0, 1] and length > 1 for slots, length in steps)


@pytest.mark.parametrize("ending", ["stop", "token"])
def test_text_may_end_in_the_middle_of_a_draft(llm, ending):
    prompt = f"~ABCDEFGHIJ{'<|im_end|>' if ending == 'token' else 'K'}LMNOPQ~A"
    with echoing(llm, len(llm.tokenize(prompt)) - 2):
        for draft in (False, True):
            assert "".join(llm.generate("~" * 23 + prompt[:-1] + "A", stop="KL", draft=draft)).startswith("BC")
    assert llm.usage.finish_reason == "stop"


def drafting(text, known):
    """The length of the draft at each step, in generating `text` after its first `known` tokens."""
    drafter, lengths = Drafter(ids := text[:known]), []
    while len(ids) < len(text):
        draft, rest = drafter.propose(len(text) - len(ids) - 1), text[len(ids) :]
        hits = next((place for place, token in enumerate(draft) if token != rest[place]), len(draft))
        ids += rest[: hits + 1]
        lengths.append(len(draft))
        if draft:
            drafter.learn(len(draft), hits)
    return lengths


def test_drafts_grow_while_they_hit():
    assert drafting([*range(200), *range(200)], 200)[:8] == [0, 0, 0, 2, 5, 11, 15, 15]
    assert drafting([7] * 50, 4)[:4] == [2, 5, 11, 15]


def test_drafts_back_off_while_they_miss():
    """Every n-gram soon occurs in this text, and says little about what follows."""
    text = random.Random(0).choices(range(8), k=3000)
    assert sum(lengths := drafting(text, 2000)) < len(lengths) / 4


@pytest.mark.parametrize(
    ("stop", "pieces", "expected", "met"),
    [
        ("END", ["a", "bE", "N", "Dc", "d"], ["a", "b"], True),
        ("END", ["aE", "N", "x", "E"], ["a", "ENx", "E"], False),
        ("aab", ["a", "a", "a", "b"], ["a"], True),
        (["cd", "bcde"], ["abcdef"], ["a"], True),
        (["\n"], ["\n", "a"], [], True),
        (None, ["a", "b"], ["a", "b"], False),
    ],
)
def test_what_may_start_a_stop_string_is_held_back(stop, pieces, expected, met):
    assert list((stops := Stops(stop)).cut(iter(pieces))) == expected
    assert stops.met == met


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_tokens": 0}, "", "length"),
        ({"max_tokens": 2}, "~A", "length"),
        ({}, "~AB€C", "stop"),
        ({"stop": ["B€", "Z"]}, "~A", "stop"),
        ({"stop": "AB", "max_tokens": 3}, "~", "stop"),
        ({"stop": "AB", "max_tokens": 2}, "~A", "length"),
    ],
)
def test_the_reason_for_finishing(llm, options, text, reason):
    with scripted(llm, llm.tokenize("~AB€C<|im_end|>")):
        pieces = llm.generate("a", **options)
        assert llm.usage.finish_reason is None
        assert ("".join(pieces), llm.usage.finish_reason) == (text, reason)


def test_text_that_is_held_back_comes_before_an_error(llm):
    pieces = []
    with scripted(llm, llm.tokenize("~AB")), pytest.raises(gk.GraphkilnError, match="context is full"):
        pieces.extend(llm.generate("~" * (CONTEXT - 1), stop="ABC"))  # It is read in two chunks.
    assert pieces == ["AB"]


def test_log_probabilities_are_those_of_transformers_whatever_the_sampling(counting):
    import torch

    ids = list(counting.generate(IDS[:9], 6, 2, seed=1, repeat_penalty=1.5, logprobs=3))
    logits = tiny.expected_logits(tiny.reference("llama3"), IDS[:9] + ids[:-1])[8:]
    for id, entry, row in zip(ids, counting.usage.logprobs, torch.tensor(logits).log_softmax(-1), strict=True):
        tokens = [id, *row.topk(3).indices.tolist()]
        assert [each.id for each in (entry, *entry.top)] == tokens
        np.testing.assert_allclose([each.logprob for each in (entry, *entry.top)], row[tokens], atol=1e-3)


def test_log_probabilities_spell_their_tokens(llm):
    with scripted(llm, llm.tokenize("~€<|im_end|>")):
        assert "".join(llm.generate("a", logprobs=0)) == "~€"
    assert b"".join(entry.bytes for entry in llm.usage.logprobs) == "~€".encode()
    assert [(entry.text, entry.top) for entry in llm.usage.logprobs] == [("~", ()), *[("\ufffd", ())] * 3]
    list(llm.generate("a", 1, logprobs=999))
    assert sum(np.exp(each.logprob) for each in llm.usage.logprobs[0].top) == pytest.approx(1)


def test_the_penalty_is_that_of_transformers(counting):
    import torch

    options = {"max_new_tokens": 40, "do_sample": False, "repetition_penalty": 1.8, "eos_token_id": None}
    expected = tiny.reference("llama3").generate(torch.tensor([IDS[:9]]), **options)[0, 9:].tolist()
    assert list(counting.generate(IDS[:9], 40, repeat_penalty=1.8)) == expected != greedy(IDS[:9], 40)


def test_the_penalty_looks_back_64_tokens_and_counts_each_once():
    sampler = Sampler(0, 1, None, repeat_penalty=2)
    assert [sampler(np.float32([3, 2, -9]), [0, *[2] * since]) for since in (63, 64)] == [1, 0]
    assert sampler(np.float32([5, 2]), [0, 0]) == 0
    assert sampler(np.float32([-2, -3]), [0]) == 1
    assert Sampler(1, 1, 0, repeat_penalty=1e-320)(np.float32([1, 2]), [0]) == 0


@pytest.mark.parametrize(
    ("temperature", "options", "weights"),
    [
        (1, {"top_k": 2}, [0, 10, 0, 0, 6]),
        (1, {"top_k": 99}, [3, 10, 0, 1, 6]),
        (1, {"top_k": 3, "top_p": 0.82}, [0, 10, 0, 0, 6]),  # Of the three, two have 0.84.
        (1, {"min_p": 0.25}, [3, 10, 0, 0, 6]),
        (0.5, {"min_p": 0.25}, [9, 100, 0, 0, 36]),  # The temperature does not change which are kept.
        (1e300, {"min_p": 1, "top_p": 0.9}, [0, 1, 0, 0, 0]),
    ],
)
def test_unlikely_tokens_are_left_out(temperature, options, weights):
    sampler = Sampler(temperature, seed=0, **{"top_p": 1} | options)
    logits = np.float32([*np.log([3, 10]), -np.inf, *np.log([1, 6])])
    drawn = np.bincount([sampler(logits) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(drawn, np.divide(weights, sum(weights)), atol=0.03)
    assert list(drawn == 0) == [weight == 0 for weight in weights]


def test_a_seed_gives_the_numbers_of_numpys_generator():
    sampler = Sampler(1, 1, 7)
    assert [sampler(np.zeros(16, "f")) for _ in range(300)] == list(np.random.default_rng(7).random(300) * 16 // 1)


def test_penalties_count_the_generated_tokens_and_a_bias_is_added():
    logits = np.float32([3, 2, 0])
    assert [Sampler(0, 1, None, frequency_penalty=0.6)(logits, [0] * 9, [0] * n) for n in (1, 2)] == [0, 1]
    assert [Sampler(0, 1, None, presence_penalty=p)(logits, [0] * 9, [0] * 9) for p in (0.6, 1.1)] == [0, 1]
    assert Sampler(0, 1, None, logit_bias={2: 4})(logits) == 2
    assert Sampler(1, 1, 0, top_k=1)(logits, allowed=np.array([1, 2])) == 1


def test_scores_are_those_of_transformers(llm):
    import torch

    llm.eval(IDS[:70])
    expected = torch.tensor(tiny.expected_logits(tiny.reference("llama3"), IDS[:129])).log_softmax(-1)
    entries = llm.score(IDS[:129], 1)
    np.testing.assert_allclose([entry.logprob for entry in entries], expected[range(128), IDS[1:129]], atol=1e-3)
    assert [entry.top[0].id for entry in entries] == expected[:128].argmax(-1).tolist()
    assert (llm.tokens, llm.score([5])) == (IDS[:129], [])
    assert len(gk.LanguageModel(OLD_KILN).score([5, 6, 5])) == 2


def test_sampled_answers_fit_their_schemas_in_shared_steps(llm):
    import jsonschema

    sequences = [llm, llm.sequence()]
    for seed, schema in enumerate(SCHEMAS.values()):
        answers = [each.generate("Hi", 550, 1, seed=seed + n, schema=schema) for n, each in enumerate(sequences)]
        with steps_of(llm) as steps:
            texts = ["".join(pieces) for pieces in zip(*zip_longest(*answers, fillvalue=""), strict=True)]
        assert any(len(slots) == 2 for slots, _ in steps)
        for text in texts:
            jsonschema.validate(json.loads(text), schema)


def test_drafts_change_nothing_under_a_schema(llm):
    schema = {"type": "array", "items": {"enum": ["abcdef", "abcxyz"]}, "minItems": 9, "maxItems": 9}
    plain, drafted = ("".join(llm.generate("Hi", 200, schema=schema, draft=draft)) for draft in (False, True))
    assert (drafted, len(json.loads(drafted))) == (plain, 9)
    assert llm.usage.drafted_tokens


@pytest.mark.parametrize(
    ("schema", "message"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ("object", "is a dict"), ({"enum": {1}}, "not JSON")],
)
def test_a_schema_that_cannot_be_enforced(llm, schema, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        llm.generate("Hi", schema=schema)


def test_variables_reach_the_template(tmp_path):
    template = "{{ messages[0].content }}{{ tools | length if tools }}{{ enable_thinking }}{{ mood }}"
    path = tiny.write(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template})
    llm = gk.LanguageModel(path, context=CONTEXT, sequences=SEQUENCES)
    assert llm.prompt_ids("Hi", chat=True) == llm.prompt_ids("Hi") == llm.tokenize("Hi")
    assert llm.prompt_ids([{"role": "user", "content": "Hi"}], variables={"mood": "~"}) == llm.tokenize("Hi~")
    list(llm.generate("Hi", 1, chat=True, tools=[{}, {}], enable_thinking=False, variables={"mood": "~"}))
    assert llm.tokens == llm.tokenize("Hi2False~")


def test_the_commands_flags(cli, path):
    llm = gk.LanguageModel(path, context=CONTEXT)
    options = {"seed": 1, "top_k": 9, "min_p": 0.1, "repeat_penalty": 1.4, "logprobs": 1}
    whole = "".join(llm.generate("Hi", 30, 1, **options))
    stop = next(char for char in whole[3:] if char.isalnum() and char not in whole[:3])
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    line = f"generate {path} Hi --context {CONTEXT} --max-tokens 30 --temperature 1"
    report = json.loads(cli(f"{line} {flags} --stop never --stop {stop} --no-draft --json"))
    assert (report["text"], report["finish_reason"]) == (whole.partition(stop)[0], "stop")
    (first, *_), (printed, *_) = llm.usage.logprobs, report["logprobs"]
    assert (bytes(printed["bytes"]), printed["top"][0]["logprob"]) == (first.bytes, first.top[0].logprob)

    assert "--logprobs needs --json" in cli(f"{line} --logprobs 1", fails=True)
    assert "it needs --chat" in cli(f"{line} --variable a=1", fails=True)
    assert "takes NAME=JSON" in cli(f"{line} --chat --variable mood=calm", fails=True)
    unopened = json.loads(cli(f"{line} --chat --variable add_generation_prompt=false --json"))
    assert unopened["prompt_tokens"] == len(llm.tokenize("<|im_start|>user\nHi<|im_end|>\n"))


def test_a_kiln_keeps_its_sequences(cli, path):
    cli(f"compile {path} -o m.kiln --context {CONTEXT} --sequences 2 --kv float16")
    llm = gk.LanguageModel("m.kiln", kv="float16")
    assert (llm.context, llm.sequences) == (CONTEXT, 2)
    assert relative_error(llm.sequence().eval(IDS[:9]), expected_logits(IDS[:9])) < 1e-2
    assert "--sequences is for language models" in cli("compile m.onnx -o m.kiln --sequences 2", fails=True)
