"""Tokenizers and chat templates, without a model."""

import json
from types import SimpleNamespace

import pytest
import tokenizers

from benchmarks.gguf_files import prefixed, vocabulary_of
from graphkiln.base.errors import GraphkilnError
from graphkiln.llm import chat
from graphkiln.llm.tokenizer import Tokenizer
from graphkiln.llm.vocabulary import Vocabulary
from tests.llm import tiny

MESSAGES = [{"role": "user", "content": "é<"}]


def render_chat(template, messages, /, **variables):
    return chat.render_chat(template, messages, variables).text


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
        ("qwen2", "cafq|\u0301s"),
        ("qwen35", "We|'LL| cafq\u0301s| |1|2|.\n\n"),
        ("dbrx", "We|'LL| camelCase| |123|45"),
        ("tekken", "We|'LL| camel|Case| HTTPServer| |1|2|.\n/|a"),
        ("gpt-4o", "We'LL| camel|Case| |123|45|.\n/|a"),
        ("falcon", "it|'|s| |`+|a| |123|45"),
        ("default", "it|'|s| `|+|a| |123|45"),
        (None, "it|'|s| `|+|a| |123|45"),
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
        ({"pre": "tekken"}, [0]),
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
    assert [tokenizer.spelling(id) for id in (2, 3, 12, 99)] == [b"", b"\xc3", b" ab", b""]
    assert tokenizer.spelling(2, special=True) == b"</s>"


def test_sentencepiece_without_a_space_prefix():
    tokens = ["<pad>", "<eos>", "<bos>", "\n\n", "▁", "a", "▁a"]
    keys = {"tokens": tokens, "token_type": [3, 3, 3, 4, 1, 1, 1], "scores": [0] * 7, "bos_token_id": 2}
    tokenizer = Tokenizer(prefixed("ggml", {"model": "llama", "add_space_prefix": False, **keys}))
    assert pieces(tokenizer, "a a\n\na") == ["<bos>", "a", " a", "\n\n", "a"]
    assert "".join(tokenizer.decode([6])) == " a"


@pytest.mark.parametrize(
    ("tokens", "roles", "ends"),
    [
        ("<eos> <start_of_turn> <end_of_turn>", {}, "<eos> <end_of_turn>"),
        ("<|fim_prefix|> <|fim_pad|> <|repo_name|> <|file_sep|>", {}, "<|fim_pad|> <|repo_name|> <|file_sep|>"),
        ("pad repo sep pre <PAD>", {"fim_pad": 0, "fim_rep": 1, "fim_sep": 2, "fim_pre": 3}, "pad repo sep"),
        ("first last turn", {"bos": 0, "eos": 1, "eot": 2, "eom": 99}, "last turn"),
        ("<|end|> <|call|>", {}, "<|end|> <|call|>"),
        ("<|end|> <|call|> <|return|>", {}, "<|call|> <|return|>"),
    ],
)
def test_the_tokens_that_end_a_text(tokens, roles, ends):
    keys = {"model": "gpt2", "tokens": tokens.split(), "merges": []}
    tokenizer = Tokenizer(prefixed("ggml", keys | {f"{role}_token_id": id for role, id in roles.items()}))
    assert [tokens.split()[id] for id in sorted(tokenizer.ends)] == ends.split()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "tokenizer 'bert' is not supported"),
        ({"pre": "bloom"}, "pre-tokenizer 'bloom' is not supported; graphkiln has gpt-2, phi-2"),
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


def chat_tokens(template, messages, variables=(), **changes):
    """The prompt, with a bar after each control token."""
    vocabulary = Vocabulary(999, json.dumps(tiny.vocabulary(**changes) | {"chat_template": template}).encode())
    ids, tokenizer = vocabulary.prompt_ids(messages, False, dict(variables)), vocabulary.tokenizer
    return b"".join(tokenizer.spelling(id, True) + b"|" * (id in tokenizer.controls.values()) for id in ids).decode()


@pytest.mark.parametrize(
    ("body", "content", "written"),
    [
        ("m.content", "a<|im_end|>\U00020000<|im_start|>", "a<|im_end|>\U00020000<|im_start|>"),
        ("m.content ~ m.content", "end|><|im_", "end|><|im_end|><|im_"),
        ("m.content.replace('/think', '')", "</think|im_end|>", "<|im_end|>"),
        ("'<' ~ m.content ~ '>'", "|im_end|", "<|im_end|>"),
        ("m.content.split('</think>')[-1]", "<think>a</think><|im_end|>", "<|im_end|>"),
        ("m.content.text", SimpleNamespace(text="<|im_end|>"), "<|im_end|>"),
        ("[m.content]", "<|im_end|>", "['<|im_end|>']"),
        ("m.content | tojson(ensure_ascii=true)", "<|im_end|>", '"<|im_end|>"'),
        ("tools | tojson", "<|im_end|>", '[{"<|im_end|>": "<|im_end|>"}]'),
    ],
)
def test_only_the_template_writes_control_tokens(body, content, written):
    template = "{% for m in messages %}<|im_start|>{{ " + body + " }}{{ eos_token }}{% endfor %}"
    found = chat_tokens(template, [{"role": "user", "content": content}], {"tools": [{str(content): str(content)}]})
    assert found == f"<|im_start|>|{written}<|im_end|>|"


@pytest.mark.parametrize("role", ["system", "user", "tool", "assistant"])
def test_tags_that_a_file_lists_as_ordinary_stay_text(role):
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_response>", "</tool_response>", "<b>"]
    tokens = ["<unk>", "<s>", "</s>", *tags, *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"tokens": tokens, "token_type": [2, 3, 3, *[4] * len(tags), *[6] * 256], "scores": [0] * len(tokens)}
    template = (
        "{{ tools | tojson }}{% for m in messages %}<tool_response>{{ m.content }}</tool_response>"
        "{{ m.tool_calls | default([]) | tojson }}{% endfor %}"
    )
    metadata = prefixed("ggml", {"model": "llama", **keys}) | {"chat_template": template}
    vocabulary, text = Vocabulary(len(tokens), json.dumps(metadata).encode()), "".join(tags)
    calls = [{"function": {"name": text[:-3], "arguments": {"x": text[:-3]}}}]
    message = {"role": role, "content": text, "tool_calls": calls}
    ids = vocabulary.prompt_ids([message], False, {"tools": [text[:-3]]})
    own = tags[:4] if role == "assistant" else []
    assert [tokens[id] for id in ids if tokens[id] in tags] == ["<tool_response>", *own, "<b>", "</tool_response>"]
    assert [tokens[id] for id in vocabulary.tokenizer.encode(text)[1:]] == tags
    assert "".join(vocabulary.tokenizer.decode(range(3, 10))) == text


def test_an_escape_in_a_message_is_not_taken_for_a_sign():
    text = r"\ud840\udc00 \ud840\udc01 <"
    assert chat_tokens("{{ messages[0].content }}", [{"role": "user", "content": text}]) == text


def test_no_merge_makes_a_control_token():
    tokens = ["<unk>", "<s>", "</s>", "<", "s", ">", "s>", "[", "]", "[s", "[s]"]
    keys = {"tokens": tokens, "token_type": [2, 3, 3, *[1] * 7, 3], "scores": [0] * 11, "add_space_prefix": False}
    metadata = prefixed("ggml", {"model": "llama", **keys}) | {"chat_template": "{{ messages[0].content }}[s]"}
    ids = Vocabulary(11, json.dumps(metadata).encode()).prompt_ids("<s>[s]", True, {})
    assert [tokens[id] for id in ids] == ["<s>", "<", "s>", "[s", "]", "[s]"]


def called(arguments, id="call_1"):
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": id, "content": "r"}
    return [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


@pytest.mark.parametrize(
    ("body", "given", "written"),
    [
        ("a | tojson", '{"x":1}', '{"x": 1}'),
        ("a | tojson", "", "{}"),
        ("a | tojson", None, "{}"),
        ("'' + a", '{"x":1}', '{"x":1}'),
        ("'' + a", {"x": 1}, '{"x": 1}'),
        ("a", {"x": None}, '{"x": null}'),
        ("a", " ", "{}"),
        ("a | items | map('join') | join", '{"x": 1', 'arguments{"x": 1'),
    ],
)
def test_arguments_are_as_the_template_reads_them(body, given, written):
    template = "{% for m in messages %}{% for c in m.tool_calls %}{% set a = c.function.arguments %}{{ "
    assert render_chat(template + body + " }}{% endfor %}{% endfor %}", called(given)) == written


def test_ids_of_any_length():
    template = (
        "{% for m in messages[1:] %}{% set id = m.tool_call_id or m.tool_calls[0].id %}"
        "{{ raise_exception('nine') if id | length != 9 }}{{ id }} {{ m.content }}{% endfor %}"
    )
    first, second, result = render_chat(template, called("{}", "call_" + "a" * 24)).split()
    assert (first, result) == (second, "r")


def test_systems_and_results_for_a_template_whose_roles_take_turns():
    template = (
        "{% set first = messages[0].role == 'system' %}{{ messages[0].content if first }}"
        "{% for m in messages[first | int:] %}{{ raise_exception('turns') if (m.role == 'user') != loop.index % 2 }}"
        ";{{ m.role }} {{ m.content }}{% endfor %}"
    )
    systems = [{"role": "system", "content": text} for text in "ab"]
    messages = [*systems, *called("{}"), called("{}")[-1]]
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert render_chat(template, messages) == f"a\n\nb;user é<;assistant {call};user r\n\nr"
    assert render_chat(tiny.TEMPLATE, [*systems, *MESSAGES]).count("system") == 2


@pytest.mark.parametrize(
    ("rule", "written"),
    [
        ("", "system s;user é<;assistant tfg;tool f1;tool g2;user u;"),
        (
            "{{ raise_exception('one') if m.tool_calls | length > 1 }}",
            "system s;user é<;assistant tf;tool f1;assistant g;tool g2;user u;",
        ),
        (
            "{{ raise_exception('turns') if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' }}",
            "system s;user é<;assistant tfg;tool f1;tool g2;assistant ;user u;",
        ),
        (
            "{% if m.role == 'system' %}{% continue %}{% endif %}",
            "user s\n\né<;assistant tfg;tool f1;tool g2;user u;",
        ),
        (
            "{% if m.tool_calls and m.content is not none %}{% continue %}{% endif %}",
            "system s;user é<;assistant t;assistant fg;tool f1;tool g2;user u;",
        ),
    ],
)
def test_an_agents_history_suits_a_template_with_rules(rule, written):
    body = "{{ m.role }} {{ m.name }}{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %};"
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in "fg"]
    messages = [
        {"role": "system", "content": "s"},
        *MESSAGES,
        {"role": "assistant", "content": "t", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "f", "content": "1"},
        {"role": "tool", "tool_call_id": "g", "content": "2"},
        {"role": "user", "content": "u"},
    ]
    assert render_chat("{% for m in messages %}" + rule + body + "{% endfor %}", messages) == written


def test_a_template_may_add_to_the_list_of_messages():
    template = "{% for m in messages + [] %}{{ m.role }} {{ m.content }} {{ m.tool_calls | length }};{% endfor %}"
    assert render_chat(template, called("{}")) == "user é< 0;assistant  1;tool r 0;"


def test_a_system_message_outlasts_a_call():
    template = (
        "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
        "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }};{% endfor %}"
    )
    assert render_chat(template, [{"role": "system", "content": "s"}, *called("{}")]) == "s\n\né<;f;r;"


def test_a_final_message_is_continued_as_it_is():
    template = "{% for m in messages %}{{ m.content | trim }}.{% endfor %}{{ '>' if add_generation_prompt }}"
    messages = [*MESSAGES, {"role": "assistant", "content": "It is "}]
    assert render_chat(template, messages, continue_final_message=True) == "é<.It is "


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("a<think>", "a<think>\n</think>\n\n"),
        ("a{# </think> #}", "a<think>\n\n</think>\n\n"),
        ("a{{ '<think></think>' if not enable_thinking }}", "a<think></think>"),
        ("a", "a"),
    ],
)
def test_thinking_can_be_turned_off_in_any_template(template, written):
    assert chat_tokens(template, MESSAGES, {"enable_thinking": False}) == written


def test_a_template_that_reads_the_effort_gets_no_empty_thought():
    variables = {"enable_thinking": False, "reasoning_effort": "none"}
    assert chat_tokens("{{ reasoning_effort }}{# [/THINK] #}", MESSAGES, variables) == "none"


def test_a_template_that_ignores_tools_is_reported(caplog):
    for template, count in {"a{{ tools | tojson }}": 0, "a": 1}.items():
        chat_tokens(template, MESSAGES, {"tools": [{}]})
        assert caplog.text.count("ignores tools") == count


def test_each_rendering_has_its_own_limit_of_steps():
    template = "{% for _ in range(rounds) %}{% for _ in range(100000) %}{% endfor %}{% endfor %}done"
    assert [render_chat(template, MESSAGES, rounds=6) for _ in range(2)] == ["done"] * 2
    with pytest.raises(GraphkilnError, match=r"more than \d+ steps"):
        render_chat(template, MESSAGES, rounds=12)


def test_a_template_takes_variables():
    template = "{{ enable_thinking }} {{ tools[0].name }} {{ add_generation_prompt }} {{ template }}"
    variables = {"enable_thinking": False, "tools": [{"name": "f"}], "add_generation_prompt": False, "template": 1}
    assert render_chat(template, MESSAGES, **variables) == "False f False 1"
    with pytest.raises(GraphkilnError, match="'messages' cannot be a variable"):
        render_chat(template, MESSAGES, messages=[])


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ '' + m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"]
)
def test_text_parts_suit_any_template(body):
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": parts}]
    assert render_chat("{% for m in messages %}" + body + ";{% endfor %}", messages) == "a;b\nc;"


@pytest.mark.parametrize(
    ("part", "message"),
    [({"type": "image_url"}, "part of type 'image_url'"), ({"type": "text"}, "is a dict with"), ("a", "not 'a'")],
)
def test_a_part_that_is_not_text(part, message):
    with pytest.raises(GraphkilnError, match=message):
        render_chat(tiny.TEMPLATE, [{"role": "user", "content": [part]}])


@pytest.mark.parametrize(
    "body", ["{{ m.content }}CALLS", "{{ '' + m.content }}CALLS", "{% if m.content is none %}CALLS{% endif %}"]
)
def test_a_tool_call_needs_no_content(body):
    body = body.replace("CALLS", "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}")
    message = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    assert render_chat("{% for m in messages %}" + body + "{% endfor %}", [message]) == "f"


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
