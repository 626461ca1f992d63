"""`gk.LanguageModel`: its sequence, its text, and its warm start."""

import pickle
from unittest import mock

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.gguf_files import gguf_path, greedy_ids, reference
from benchmarks.language import HARD_TEXTS
from benchmarks.llm_engines import greedy
from benchmarks.workloads import relative_error
from graphkiln.llm.sampling import Sampler
from graphkiln.runtime.storage.cache import Cache
from tests.llm import tiny
from tests.support import python
from tests.test_docs import blocks

CONTEXT = 600
IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, CONTEXT).tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llm") / "model.gguf")


@pytest.fixture
def llm(path):
    return gk.LanguageModel(path, context=CONTEXT)


@pytest.fixture(scope="module")
def expected():
    return tiny.expected_logits(tiny.reference("llama3"), IDS)


def scripted(llm, ids):
    """Makes the model choose these tokens."""
    logits = ({"logits": np.eye(tiny.VOCABULARY, dtype=np.float32)[id]} for id in ids)
    return mock.patch.object(llm.model, "run", side_effect=logits)


def test_any_split_of_a_prompt_gives_the_same_logits_and_compiles_nothing(llm, expected, monkeypatch):
    monkeypatch.setattr(Cache, "get", lambda *_: pytest.fail("it compiled"))  # Every compile asks the cache first.
    for ends in ([600], [1, 2, 515, 599, 600], [13, 77, 78], [5]):
        llm.reset()
        for end in ends:
            assert relative_error(llm.eval(IDS[llm.position : end]), expected[end - 1]) < 1e-4


def test_a_long_prompt_goes_in_chunks_and_an_interrupted_one_is_not_kept(llm, expected):
    llm.eval(IDS[:9])
    second_fails = mock.patch.object(
        llm.model, "run", wraps=llm.model.run, side_effect=[mock.DEFAULT, KeyboardInterrupt]
    )
    with second_fails as run, pytest.raises(KeyboardInterrupt):
        llm.eval([7] * 590)
    assert [(len(call.args[0]["tokens"]), call.args[0]["start"]) for call in run.mock_calls] == [(512, 9), (78, 521)]
    assert relative_error(llm.eval(IDS[9:12]), expected[11]) < 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(b"ab"), "a prompt is a string or a list"),
        (lambda llm: llm.generate("a", temperature=10**400), "temperature must be"),
        (lambda llm: llm.eval([1] * 592), "context is full: it holds 9 of 600 tokens, and 592 more do not fit"),
        (lambda llm: llm.eval([1, 320]), "token id 320 is not in the model's vocabulary of 320"),
        (lambda llm: llm.eval([-1]), "token id -1 is not"),
        (lambda llm: llm.eval([1.0]), "must be a list of whole numbers"),
        (lambda llm: llm.eval("text"), "must be a list of whole numbers"),
        (lambda llm: llm.eval(np.ones((2, 2), int)), "must be a list of whole numbers"),
        (lambda llm: llm.eval([]), "prompt is empty"),
        (lambda llm: llm.generate(""), "prompt is empty"),
        (lambda llm: llm.generate([]), "prompt is empty"),
        (lambda llm: llm.generate(["a", "b"]), "a string or a list of dicts"),
        (lambda llm: llm.generate(None), "a string or a list of dicts"),
        (lambda llm: llm.generate([1, 320]), "token id 320 is not"),
        (lambda llm: llm.generate([1, "a"]), "must be a list of whole numbers"),
        (lambda llm: llm.generate("~" * 601), "601 more do not fit"),
        (lambda llm: llm.generate("\udcff"), "not Unicode text"),
        (lambda llm: llm.generate("a", max_tokens=-1), "max_tokens must be"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature must be"),
        (lambda llm: llm.generate("a", top_p=0), "top_p must be"),
        (lambda llm: llm.generate("a", seed=-1), "a seed must be"),
        (lambda llm: llm.generate("a", top_k=1.5), "top_k must be"),
        (lambda llm: llm.generate("a", min_p=2), "min_p must be"),
        (lambda llm: llm.generate("a", repeat_penalty=0), "repeat_penalty must be"),
        (lambda llm: llm.generate("a", logprobs=-1), "logprobs must be"),
        (lambda llm: llm.generate("a", stop=["a", ""]), "stop must be"),
        (lambda llm: llm.generate("a", stop=7), "stop must be"),
        (lambda llm: llm.generate("a", enable_thinking=False), "enable_thinking is for the chat template"),
        (lambda llm: llm.generate("a", chat=True, variables=["a"]), "variables must be a dict"),
        (lambda llm: llm.generate("a", chat=True, variables={"messages": []}), "'messages' cannot be a variable"),
        (lambda llm: llm.sequence(), "room for 1 sequence, counting itself, and none is free"),
        (lambda llm: llm.detokenize([999]), "token id 999 is not"),
    ],
)
def test_a_bad_call_loses_nothing(llm, expected, call, message):
    llm.eval(IDS[:9])
    with pytest.raises(gk.GraphkilnError, match=message):
        call(llm)
    assert relative_error(llm.eval(IDS[9:10]), expected[9]) < 1e-4


def test_a_file_may_change_once_it_is_loaded(path, expected, tmp_path):
    (own := tmp_path / "own.gguf").write_bytes(path.read_bytes() + bytes(32))  # A new file, so the compile is cold.
    llm = gk.LanguageModel(own, context=CONTEXT)
    with own.open("r+b") as file:
        file.write(bytes(own.stat().st_size))
    assert relative_error(llm.eval(IDS[:9]), expected[8]) < 1e-4


def test_bad_arguments_and_a_closed_model(llm, path):
    with pytest.raises(gk.GraphkilnError, match="context must be a whole number"):
        gk.LanguageModel(path, context=0)
    with pytest.raises(gk.GraphkilnError, match="sequences must be a whole number"):
        gk.LanguageModel(path, sequences=0)
    with pytest.raises(gk.GraphkilnError, match="kv must be 'float32' or 'float16', not 'int8'"):
        gk.LanguageModel(path, kv="int8")
    with pytest.raises(gk.GraphkilnError, match=r"needs a .gguf path"):
        gk.LanguageModel(None)
    with pytest.raises(gk.GraphkilnError, match=r"cannot read .*absent"):
        gk.LanguageModel(path.with_name("absent"))
    llm.close()
    with pytest.raises(gk.GraphkilnError, match="closed"):
        llm.eval([1])


def test_pickling_is_refused_with_advice(llm):
    with pytest.raises(gk.GraphkilnError, match="open its file again"):
        pickle.dumps(llm)


def test_greedy_text_is_that_of_transformers(llm):
    ids = greedy_ids(tiny.reference("llama3"), prompt := tiny.byte_level().encode("the café").ids, 12)
    assert not {0, 2} & set(ids)
    llm.eval(IDS[:5])
    assert "".join(llm.generate("the café", 12)) == tiny.byte_level().decode(ids)
    assert (llm.usage.prompt_tokens, llm.usage.tokens, llm.usage.steps) == (len(prompt), 12, 11)
    assert list(llm.generate("the café", 0)) == []


def test_a_seed_repeats_the_draws(llm):
    first, again, other = ("".join(llm.generate("a", 20, temperature=2, top_p=0.9, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("end", tiny.SPECIAL[::2])
def test_text_comes_in_whole_characters_until_an_end(llm, end):
    with scripted(llm, llm.tokenize(f"~€<|im_start|>~{end}~")):
        assert list(llm.generate("a")) == ["~", "€", "~"]


def test_text_that_fills_the_context_is_yielded_before_the_error(llm):
    pieces = []
    with scripted(llm, llm.tokenize("~") * 9), pytest.raises(gk.GraphkilnError, match="context is full"):
        pieces.extend(llm.generate("~" * (CONTEXT - 2)))
    assert pieces == ["~"] * 3


def test_a_sequence_cannot_change_under_a_generator(llm):
    with scripted(llm, llm.tokenize("~") * 9):
        next(pieces := llm.generate("a"))
        llm.reset()
        with pytest.raises(gk.GraphkilnError, match="the sequence was changed"):
            next(pieces)


def test_chat_goes_through_the_template(llm):
    plain = "".join(llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", 8))
    assert plain == "".join(llm.generate("Hi", 8, chat=True)) != "".join(llm.generate("Hi", 8))
    assert plain == "".join(llm.generate([{"role": "user", "content": "Hi"}], 8))


@pytest.mark.models
def test_the_example_in_the_docs(capsys):
    exec(blocks("docs/llm.md", "python")[0], scope := {})
    assert scope["logits"].shape == (49152,)
    assert capsys.readouterr().out.endswith(" Paris\n")


def test_ids_need_no_tokenizer(tmp_path, expected):
    llm = gk.LanguageModel(tiny.write(tmp_path / "m.gguf", metadata={"tokenizer.ggml.model": "t5"}), context=CONTEXT)
    assert relative_error(llm.eval(IDS[:3]), expected[2]) < 1e-4
    with pytest.raises(gk.GraphkilnError, match="tokenizer 't5' is not supported"):
        llm.generate("a")


def test_the_scope_shows_the_cache_and_keeps_the_sequence(llm, expected):
    llm.eval(IDS[:5])
    scope = llm.model.scope(r"blk\.1\.attn$")
    assert relative_error(llm.eval(IDS[5:7]), expected[6]) < 1e-4
    frame = scope.next_frame(5)
    scope.close()
    caches = {node["name"] for node in frame["nodes"] if node.get("leaf") == "kv"}
    assert caches == {"blk.1.k_cache", "blk.1.v_cache"}
    assert relative_error(llm.eval(IDS[7:8]), expected[7]) < 1e-4


def test_a_warm_start_imports_only_what_it_uses(llm, path):
    script = f"""
        import sys, graphkiln as gk
        heavy = lambda: print(*sorted({{"gguf", "jinja2", "numba", "onnx", "tokenizers"}} & set(sys.modules)), end=";")
        llm = gk.LanguageModel(sys.argv[1], context={CONTEXT})
        llm.eval([1]), heavy(), list(llm.generate("a", 2)), heavy(), list(llm.generate("a", 2, chat=True)), heavy()
    """
    assert python(script, path) == ";tokenizers;jinja2 tokenizers;"


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (0, 1, [0, 1, 0, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0, 0]),
        (1, 1, [0.15, 0.5, 0, 0.05, 0.3]),
        (0.5, 1, np.array([9, 100, 0, 1, 36]) / 146),
        (1, 0.79, [0, 0.625, 0, 0, 0.375]),
        (1, 0.81, np.array([3, 10, 0, 0, 6]) / 19),
        (1, 1e-9, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_p, shares):
    sampler, logits = Sampler(temperature, top_p, 0), np.float32([*np.log([0.15, 0.5]), -np.inf, *np.log([0.05, 0.3])])
    drawn = np.bincount([sampler(logits + 200) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(drawn, shares, atol=0.03)
    assert list(drawn == 0) == [share == 0 for share in shares]
    with pytest.raises(gk.GraphkilnError, match="logits hold nan"):
        sampler(np.float32([1, np.nan]))


@pytest.mark.models
def test_smollm_agrees_with_transformers():
    (network, tokenizer), llm = reference(), gk.LanguageModel(gguf_path("F16"))
    for text in HARD_TEXTS:
        assert llm.tokenize(text) == tokenizer(text).input_ids
        assert llm.detokenize(llm.tokenize(text), special=True) == text
    messages = [{"role": "user", "content": "Tell me a story about a kiln."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert greedy(llm, prompt, 32) == (ids := greedy_ids(network, prompt, 32))
    assert "".join(llm.generate(messages, 8)) == tokenizer.decode(ids[:8])
