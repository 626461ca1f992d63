"""The tokenizers, templates and stop tokens of checkpoints, beside the library that wrote them."""

import json
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from benchmarks.gguf_files import prefixed
from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.answers import Thinking
from graphkiln.llm.chat import render_chat
from graphkiln.llm.grammars import answer_grammar
from graphkiln.llm.tokenizer import Tokenizer
from graphkiln.llm.vocabulary import Vocabulary
from tests.llm import tiny

TEXTS = ("", " ", tiny.TEXT, "a</s>b", "</s> b<s>", " a  <|user|> \n b <mask> c", "é€😀\r\n\n\ta  b", "x<think>y z")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
ECHO = "{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}"
PIECES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


@cache
def library(style):
    """As Llama 3, Llama 2, Mistral and Gemma have theirs."""
    if style == "bytes":
        made = tokenizers.Tokenizer.from_str(tiny.byte_level().to_str())
    else:
        trained = tokenizers.Tokenizer(tokenizers.models.BPE())
        trained.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"vocab_size": 360, "special_tokens": ["<unk>", "<s>", "</s>", *BYTES], "show_progress": False}
        trained.train_from_iterator([tiny.TEXT], tokenizers.trainers.BpeTrainer(**options))
        model = json.loads(trained.to_str())["model"] | {"byte_fallback": True, "unk_token": "<unk>"}
        made = tokenizers.Tokenizer.from_str(json.dumps({"model": model}))
        made.add_special_tokens(["<unk>"])
        made.decoder = decoders.Sequence(PIECES if style == "unprefixed" else [*PIECES, decoders.Strip(" ", 1)])
    if style == "prefixed":
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if style == "first prefixed":
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if style == "unprefixed":
        made.normalizer = normalizers.Replace(" ", "▁")
    made.add_special_tokens(["<s>", "</s>", AddedToken("<|user|>", rstrip=True), AddedToken("<mask>", lstrip=True)])
    made.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "\n\n")])
    bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", made.token_to_id("<s>"))])
    made.post_processor = processors.Sequence([processors.ByteLevel(), bos]) if style == "bytes" else bos
    return made


def metadata(style="bytes", **others):
    """`others` are further files, by their names without `.json`."""
    files = {f"{name}.json": json.dumps(content) for name, content in others.items()}
    return {"files": {"tokenizer.json": library(style).to_str(), **files}}


def vocabulary_of(described):
    return Vocabulary(1000, json.dumps(described).encode())


STYLES = pytest.mark.parametrize("style", ["bytes", "prefixed", "first prefixed", "unprefixed"])


@STYLES
def test_ids_and_texts_are_those_of_the_library(style):
    tokenizer, own = Tokenizer(metadata(style)), library(style)
    for text in TEXTS:
        assert (ids := tokenizer.encode(text)) == own.encode(text).ids
        assert "".join(tokenizer.decode(ids)) == own.decode(ids)
    assert list(tokenizer.decode(tokenizer.split("a😀")))[-1] == "😀"


@STYLES
def test_only_the_template_writes_control_tokens_and_bos(style):
    vocabulary = vocabulary_of(metadata(style, tokenizer_config={"chat_template": ECHO, "eos_token": "</s>"}))
    own, content = library(style), "a </s><|user|><s><unk> b"
    plain = vocabulary.prompt_ids(" a b", True, {})
    assert plain == own.encode("<|user|> a b</s>", add_special_tokens=False).ids
    first, *ids, last = vocabulary.prompt_ids(content, True, {})
    assert (first, last) == (plain[0], plain[-1])
    assert "".join(vocabulary.tokenizer.decode(ids)) == content


@STYLES
def test_a_schema_allows_its_json(style):
    vocabulary = vocabulary_of(metadata(style, tokenizer_config={"eos_token": {"content": "</s>"}}))
    tokenizer = vocabulary.tokenizer
    constraint = vocabulary.grammars.compile(answer_grammar(tokenizer.dialect, Thinking.OVER, {"enum": ["é€"]}))
    ids = []
    while not tokenizer.ends.intersection(ids):
        ids.append(int(constraint.allowed(ids)[-1]))
    assert json.loads("".join(tokenizer.decode(ids))) == "é€"


@pytest.mark.parametrize(
    ("files", "templates"),
    [
        ({"tokenizer_config.json": '{"chat_template": "a"}', "chat_template.jinja": "b\r\nc"}, ("b\nc", "b\nc")),
        ({"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"}, ("a", "b")),
        ({"chat_template.json": '{"chat_template": "a"}'}, ("a", "a")),
        (
            {
                "tokenizer_config.json": json.dumps(
                    {"chat_template": [{"name": name, "template": name} for name in ("rag", "default", "tool_use")]}
                )
            },
            ("default", "tool_use"),
        ),
        ({}, (None, None)),
    ],
)
def test_where_a_template_is(files, templates):
    tokenizer = Tokenizer({"files": metadata()["files"] | files})
    assert (tokenizer.template, tokenizer.tool_template) == templates


@pytest.mark.parametrize(
    ("files", "ends"),
    [
        ({"generation_config": {"eos_token_id": [7, 8]}, "config": {"eos_token_id": 9}}, {7, 8}),
        ({"generation_config": {"eos_token_id": None}, "config": {"text_config": {"eos_token_id": 9}}}, {9}),
        ({"special_tokens_map": {"eos_token": "<s>"}}, {1}),
    ],
)
def test_the_tokens_that_end_a_text(files, ends):
    assert Tokenizer(metadata("prefixed", **files)).ends == {2, *ends}


def test_tokens_that_only_the_settings_add():
    settings = {"added_tokens_decoder": {"900": {"content": "<|box|>", "special": True}}}
    tokenizer = Tokenizer(metadata(tokenizer_config=settings))
    assert tokenizer.split("<|box|>") == [900]
    assert list(tokenizer.decode([899, 900], special=True)) == ["<|box|>"]


@pytest.mark.parametrize("key", ["additional_special_tokens", "extra_special_tokens"])
def test_the_settings_amend_the_tokens_as_in_transformers(tmp_path, key):
    import transformers

    whole = json.loads(library("prefixed").to_str())
    ids = {entry["content"]: entry["id"] for entry in whole["added_tokens"]}
    whole["added_tokens"] = [entry for entry in whole["added_tokens"] if entry["content"] not in ("<s>", "</s>")]
    changed = {str(ids["<think>"]): {"content": "<think>", "special": True, "rstrip": True, "normalized": False}}
    settings = {"eos_token": "</s>", key: ["<s>"], "added_tokens_decoder": changed}
    described = metadata(tokenizer=whole | {"normalizer": None}, tokenizer_config=settings)
    for name, text in described["files"].items():
        (tmp_path / name).write_text(text, "utf-8")
    tokenizer, own = Tokenizer(described), transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    text = "a</s><s>b<think>\tc"
    assert tokenizer.encode(text) == own.encode(text)
    assert {"<s>", "</s>", "<think>"} <= tokenizer.controls.keys()


def test_the_reasoning_before_a_call_reaches_a_template_that_calls_it_thinking():
    template = "{% for m in messages %}{{ m.thinking }}|{{ m.content }}|{{ m.tool_calls }}{% endfor %}"
    calling = {"role": "assistant", "reasoning_content": "So.", "tool_calls": [{"function": {"name": "f"}}]}
    assert render_chat(template, [calling]).text.startswith("So.||")
    assert render_chat(template, [calling | {"content": "Wait."}]).text.startswith("|Wait.|")


def test_the_sampling_that_a_checkpoint_recommends():
    given = {"temperature": 0.6, "top_k": None, "repetition_penalty": 1.1, "max_length": 20}
    assert vocabulary_of(metadata(generation_config=given)).sampling == {"temperature": 0.6, "repeat_penalty": 1.1}
    assert vocabulary_of(metadata(generation_config=given | {"do_sample": False})).sampling["temperature"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "tokenizer.json: it has no model"),
        ({"model": {"type": "Unigram"}}, "the type 'Unigram' is not supported"),
        ({"model": {"vocab": {"a": 2**40}, "merges": []}}, "its vocab must map tokens to ids below"),
        ({"model": {"vocab": {"a": 0}, "merges": [["a", "b"]]}}, "the merge 'a b' does not make a token"),
        ({"added_tokens": [{"id": "1"}]}, "an added token must have an id and a content"),
        ({"decoder": {"type": "WordPiece"}}, "the decoder .* is not supported"),
        ({"normalizer": {"type": "Other"}}, "tokenizer is damaged"),
        ({"post_processor": {"single": []}}, "its post_processor is malformed"),
    ],
)
def test_a_tokenizer_that_is_refused(changes, message):
    with pytest.raises(GraphkilnError, match=message):
        Tokenizer(metadata(tokenizer=json.loads(library("bytes").to_str()) | changes))


def test_a_checkpoint_without_a_tokenizer():
    with pytest.raises(GraphkilnError, match=r"the checkpoint has no tokenizer\.json"):
        Tokenizer({"files": {}})


def test_gemma4_in_gguf_joins_pieces_by_its_merges():
    whole = json.loads((own := library("unprefixed")).to_str())
    tokens = [own.id_to_token(id) for id in range(own.get_vocab_size())]
    added = {entry["content"] for entry in whole["added_tokens"]}
    kinds = [6 if token in BYTES else 4 if token in added else 1 for token in tokens]
    merges = [" ".join(merge) for merge in whole["model"]["merges"]]
    keys = {"tokens": tokens, "token_type": kinds, "merges": merges, "bos_token_id": 1, "add_bos_token": False}
    assert Tokenizer(prefixed("ggml", {"model": "gemma4", **keys})).encode(tiny.TEXT) == own.encode(tiny.TEXT).ids


@pytest.mark.parametrize(
    ("name", "rest"),
    [("Delphi 3", [4, 5, 6]), ("Phi3", [4, 6]), ("phi-3.5-mini", [4, 6]), ("Phi 3.5 Mini Instruct", [4, 6])],
)
def test_the_turns_of_phi3_in_gguf_take_along_their_line_breaks(name, rest):
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", "▁", "\n", "a"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 3, 1, 1, 1], "scores": [0] * 7}
    assert Tokenizer(prefixed("ggml", keys) | {"model_name": name}).split("<|user|>\na") == [3, *rest]
