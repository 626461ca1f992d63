"""Tokenizers and chat templates, without a model."""

import pytest
import tokenizers

from benchmarks.gguf_files import prefixed, vocabulary_of
from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.chat import render_chat
from graphkiln.llm.tokenizer import Tokenizer
from tests.llm import tiny

MESSAGES = [{"role": "user", "content": "é<"}]


def pieces(tokenizer, text):
    return ["".join(tokenizer.decode([id], special=True, first=False)) for id in tokenizer.encode(text)]


def test_byte_level_ids_are_those_of_the_original():
    tokenizer = Tokenizer(tiny.vocabulary())
    for text in (tiny.TEXT, "".join(map(chr, range(0x800))), "a<|im_end|> b", ""):
        assert (ids := tokenizer.encode(text)) == tiny.byte_level().encode(text).ids
        assert "".join(tokenizer.decode(ids, special=True)) == text


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "We|'|LL| pay|  | 12345|.|\n|\n|(|it|'s|)"),
        ("smollm", "We|'|LL| pay|   |1|2|3|4|5|.|\n|\n|(|it|'s|)"),
        ("llama-bpe", "We|'LL| pay|  | |123|45|.\n\n|(it|'s|)"),
        ("qwen2", "We|'LL| pay|  | |1|2|3|4|5|.\n\n|(it|'s|)"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(pre, expected):
    """The merges join all that the splitting leaves together."""
    text = expected.replace("|", "")
    joined = tokenizers.Tokenizer(tokenizers.models.BPE())
    joined.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    parts = [text[start:end] for end in range(len(text) + 1) for start in range(end)]
    joined.train_from_iterator(parts, tokenizers.trainers.BpeTrainer(show_progress=False))
    assert "|".join(pieces(Tokenizer(vocabulary_of(joined, pre)), text)) == expected


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({}, []),
        ({"add_bos_token": True}, [0]),
        ({"pre": "llama-bpe"}, [0]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
    ],
)
def test_bos_is_added_once_if_the_model_expects_it(changes, start):
    tokenizer = Tokenizer(tiny.vocabulary(**changes))
    assert tokenizer.encode("<|im_end|>") == [*start, 2]
    assert tokenizer.encode("<|endoftext|><|im_end|>") == [0, 2]


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes():
    scored = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁ab": -5}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *scored]
    keys = {"tokens": tokens, "token_type": [2, 3, 3, 6, 6] + [1] * 8, "scores": [0] * 5 + [*scored.values()]}
    tokenizer = Tokenizer(prefixed("ggml", {"model": "llama", **keys}))
    ids = tokenizer.encode("abc abé</s>c")
    assert " ".join(tokens[id] for id in ids) == "<s> ▁a bc ▁ab <0xC3> <0xA9> </s> ▁ c"
    assert list(tokenizer.decode(ids[:6])) == ["a", "bc", " ab", "é"]
    assert "".join(tokenizer.decode([*ids[1:5], 99], first=False)) == " abc ab\ufffd"
    assert tokenizer.ends == {2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "tokenizer 'bert' is not supported"),
        ({"pre": "falcon"}, "pre-tokenizer 'falcon' is not supported; graphkiln has gpt-2, smollm"),
        ({"model": "llama"}, "'tokenizer.ggml.scores' is missing"),
        ({"merges": ["no such"]}, "tokenizer is damaged"),
        ({"merges": ["a"]}, "tokenizer is damaged"),
        ({"tokens": [1, 2]}, "tokenizer is damaged: .* not a list of strings"),
        ({"token_type": [1]}, "tokenizer is damaged: .* has 1 items, for 320 tokens"),
    ],
)
def test_a_tokenizer_that_cannot_be_built(changes, message):
    with pytest.raises(GraphkilnError, match=message):
        Tokenizer(tiny.vocabulary(**changes))


def test_a_fault_of_the_library_is_not_blamed_on_the_file(monkeypatch):
    metadata = tiny.vocabulary()
    monkeypatch.setattr(tokenizers, "Tokenizer", object)
    with pytest.raises(AttributeError):
        Tokenizer(metadata)


def test_a_template_has_what_transformers_gives_it():
    template = "{{ bos_token }}\n  {% for m in messages %}\n{{ m | tojson }}{% break %}{% endfor %}"
    template += "{% generation %}{{ add_generation_prompt }}{% endgeneration %} {{ strftime_now('%Y') | length }}"
    assert render_chat(template, MESSAGES, bos_token="<s>") == '<s>\n{"role": "user", "content": "é<"}True 4'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "template failed: roles must alternate"),
        ("{% for %}", "template failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox(template, message):
    with pytest.raises(GraphkilnError, match=message):
        render_chat(template, MESSAGES)
