"""Each family's tool calls and reasoning, without a model: how they are read, and what their grammars allow."""

import json
import random
import re
from itertools import groupby, pairwise

import jsonschema
import pytest

from benchmarks.gguf_files import prefixed
from graphkiln.llm.answers import AnswerParser, Content, Reasoning, Thinking
from graphkiln.llm.calls import Call
from graphkiln.llm.constraints import GrammarCompiler
from graphkiln.llm.formats import CALL_FORMATS, THOUGHT_FORMATS, Dialect
from graphkiln.llm.grammars import Calling, Tool, answer_grammar
from graphkiln.llm.tokenizer import Tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "note": {"anyOf": [{"$ref": "#/$defs/note"}, {"type": "null"}]},
    },
    "required": ["days"],
    "additionalProperties": False,
    "$defs": {"note": {"type": "string", "maxLength": 3}},
}
TOOLS = {"weather": WEATHER, "now": {"type": "object", "additionalProperties": False}}
ARGUMENTS = '{"city": "12", "days": 2}'
CALLS = [Call("weather", ARGUMENTS), Call("now", "{}")]
FIRST, SECOND = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "now", "arguments": {}}'
DEEPSEEK = (
    f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>weather\n```json\n{ARGUMENTS}\n```<|tool_call_end|>\n"
    "<|tool_call_begin|>function<|tool_sep|>now\n```json\n{}\n```<|tool_call_end|><|tool_calls_end|>"
)
WRITTEN = [
    ("hermes", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    ("hermes", f"<tool_call>[{FIRST}, {SECOND}]</tool_call>\n"),
    ("hermes", f'<tool_call>{FIRST}</tool_call><tool_call>{{"arguments": "{{}}", "name": "now"}}'),
    (
        "qwen3.5",
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    ("deepseek", DEEPSEEK.replace("|", "\uff5c").replace("_", "\u2581")),
    ("nemotron", f"<TOOLCALL>[{FIRST}, {SECOND}]</TOOLCALL>"),
    ("mistral", f"[TOOL_CALLS] [{FIRST}, {SECOND}]"),
    ("mistral-small", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}"),
    ("llama3", f"{FIRST}; {SECOND}".replace("arguments", "parameters")),
    ("llama3", f"<|python_tag|>{FIRST}\n{SECOND}"),
    ("llama3", f"<function=weather>{ARGUMENTS}</function><function=now>{{}}</function>"),
    ("llama3", "[weather(city='12', days=2), now()]"),
    (
        "functiongemma",
        "<start_function_call>call:weather{city:<escape>12<escape>,days:2}<end_function_call>"
        "<start_function_call>call:now{}<end_function_call>",
    ),
    (
        "gemma4",
        '<|tool_call>call:weather{city:<|"|>12<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>',
    ),
    ("lfm2", '<|tool_call_start|>[weather(city="12", days=2), now()]<|tool_call_end|>'),
    ("granite3", f"<|tool_call|>[{FIRST}, {SECOND}]"),
    ("gemma3", '```tool_code\nprint(weather(city="12", days=2))\nnow()\n```'),
]
FAMILIES = [family for family in CALL_FORMATS if not family.startswith("gpt-oss")]  # That has tests of its own.
DIFFER_FROM_WHAT_IS_ENFORCED = "functiongemma", "gemma3", "gemma4", "lfm2", "mistral-small"
ANALYSIS = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"


def dialect(family):
    return Dialect.of(template_of(family), {"</think>"})


def template_of(family):
    return ANALYSIS if family == "gpt-oss" else CALL_FORMATS[family].signs[0]


def parsed(family, text, thinking=Thinking.POSSIBLE, tools=TOOLS):
    """The parts, once they have been the same for every cut."""

    def at(*cuts):
        parser = AnswerParser(dialect(family), thinking, tools)
        parts = [part for start, end in pairwise([0, *cuts, len(text)]) for part in parser.feed(text[start:end])]
        joined = []
        for kind, group in groupby([*parts, *parser.feed("", last=True)], type):
            run = list(group)
            joined += [(kind, part) for part in run] if kind is Call else [(kind, "".join(p.text for p in run))]
        return joined

    whole = at()
    for cuts in [range(len(text)), *([cut] for cut in range(len(text)))]:
        assert at(*cuts) == whole, cuts
    return [value if kind is not Reasoning else ("thought", value) for kind, value in whole]


@pytest.mark.parametrize(("family", "text"), WRITTEN)
def test_each_family_is_read_the_same_wherever_the_stream_is_cut(family, text):
    assert parsed(family, text) == CALLS
    assert parsed(family, f"<think>\nA < b.\n\nSo.\n</think>\n\n{text}") == [("thought", "A < b.\n\nSo."), *CALLS]
    assert parsed(family, text, tools=None) == [text]
    if not text.startswith(CALL_FORMATS[family].bare):
        assert parsed(family, f"I will look.\n\n{text}") == ["I will look.", *CALLS]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<|channel|>final<|message|>It is <b>hot</b>. ", ["It is <b>hot</b>. "]),
        ("<|channel|>final <|constrain|>json<|message|>{}", ["{}"]),
        (f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}", CALLS[:1]),
        (f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", CALLS[:1]),
        ("<|channel|>analysis to=functions.now code<|message|>{}", CALLS[1:]),
        (
            "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now<|message|>{}",
            ["I will look.", CALLS[1]],
        ),
    ],
)
def test_the_channels_of_gpt_oss(text, parts):
    assert parsed("gpt-oss", text) == parts
    assert parsed("gpt-oss", ANALYSIS + text) == [("thought", "So."), *parts]
    if "to=" not in text:
        assert parsed("gpt-oss", ANALYSIS + text, tools=None) == [("thought", "So."), *parts]


def test_a_schema_follows_the_analysis_of_gpt_oss():
    tokenizer, compiler = tokenizer_of("gpt-oss")
    constraint = compiler.compile(answer_grammar(tokenizer.dialect, Thinking.POSSIBLE, WEATHER))
    ids = [*compiler._tokenizer.greedy_tokenize(f"{ANALYSIS}<|channel|>final<|message|>{ARGUMENTS}"), 2]
    assert all(id in constraint.allowed(ids[:place]) for place, id in enumerate(ids))
    assert tokenizer.controls["<|channel|>"] == ids[0]


def test_the_thoughts_of_gemma4():
    parser = AnswerParser(Dialect.of("", {"<|tool_call>", "<channel|>"}), Thinking.POSSIBLE)
    assert parser.feed("<|channel>thought\nSo.\n<channel|>No.", last=True) == [Reasoning("So."), Content("No.")]


def test_every_family_has_an_example():
    assert {family for family, _ in WRITTEN} == set(FAMILIES)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "  a <tool b \n"),
        ("hermes", " <thin"),
        ("hermes", "a <think>b</think> c"),
        ("hermes", 'a \n<tool_call>\n{"name": "now", "argu'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call> b'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("mistral", "[TOOL_CALLS]{}"),
        ("llama3", ' {"name": "Ada"}'),
        ("llama3", "[1] is a note."),
        ("gemma3", "```tool_code\nimport os\n```"),
    ],
)
def test_what_is_no_call_stays_content(family, text):
    assert parsed(family, text) == [text]


def test_text_around_and_within_calls():
    inner = Call("weather", '{"city": "</tool_call>"}')
    text = f'<tool_call>{{"name": "weather", "arguments": {inner.arguments}}}</tool_call>'
    assert parsed("hermes", f"a\n{text}\nb {text} \n") == ["a", inner, "\nb", inner]
    assert parsed("hermes", f"<tool_call>?</tool_call>\n{text}") == ["<tool_call>?</tool_call>", inner]
    assert parsed("hermes", f" {text}\n</think> a", Thinking.BEGUN) == [("thought", text), "a"]
    assert parsed("hermes", "<think>a </thi") == [("thought", "a </thi")]
    assert parsed("hermes", "<think>\n\n</think>\n\n") == []


def test_text_is_passed_on_as_it_comes():
    parser = AnswerParser(dialect("hermes"), Thinking.POSSIBLE, TOOLS)
    found = [parser.feed(text) for text in ("<think>a", "</think>b <", "c", f"<tool_call>{SECOND}</tool_call>")]
    assert found == [[Reasoning("a")], [Content("b")], [Content(" <c")], CALLS[1:]]


@pytest.mark.parametrize(("written", "value"), [("None", None), ("null", None), ("12", "12"), ('"a"', "a"), ("a", "a")])
def test_a_tagged_value_has_the_type_of_its_schema(written, value):
    (call,) = parsed("qwen3.5", f"<tool_call><function=weather><parameter=note>\n{written}\n</parameter></function>")
    assert json.loads(call.arguments) == {"note": value}


def test_the_template_decides_before_the_vocabulary():
    assert Dialect.of("<tool_call>", {"<|python_tag|>"}).calls is CALL_FORMATS["hermes"]
    found = Dialect.of("", {"<|python_tag|>", "[/THINK]"})
    assert (found.calls, found.thoughts) == (CALL_FORMATS["llama3"], THOUGHT_FORMATS[1])
    assert [dialect(family).calls for family in FAMILIES] == [CALL_FORMATS[family] for family in FAMILIES]
    assert parsed("mistral", WRITTEN[0][1]) == CALLS


def tokenizer_of(family):
    """SentencePiece, with the family's markers as control tokens."""
    markers = sorted(marker for marker in dialect(family).markers if re.fullmatch(r"[<\[][^<>]*[>\]]", marker))
    markers += ["<|call|>", "<|return|>"] if family == "gpt-oss" else []  # Beside these, <|end|> ends no text.
    words = ["\u2581", "</parameter>", '"}', *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens, kinds = ["<unk>", "<s>", "</s>", *markers, *words], [2, 3, 3, *[3] * len(markers), 1, 4, 4, *[6] * 256]
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0] * len(tokens)}
    tokenizer = Tokenizer(prefixed("ggml", keys) | {"chat_template": template_of(family)})
    assert tokenizer.dialect.calls is CALL_FORMATS[family]
    return tokenizer, GrammarCompiler(tokenizer, len(tokens) + 5)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt-oss"])
@pytest.mark.parametrize("thinking", Thinking)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(family, thinking):
    tokenizer, compiler = tokenizer_of(family)
    calling = Calling([Tool(name, schema, True) for name, schema in TOOLS.items()], required=True, several=True)
    compiled = compiler.compile(answer_grammar(tokenizer.dialect, thinking, None, calling))
    for seed in range(3):
        rng, constraint = random.Random(seed), compiled.copy()
        ids = (
            compiler._tokenizer.greedy_tokenize(f"So.{tokenizer.dialect.thoughts.closer}")
            if thinking is Thinking.BEGUN
            else []
        )
        if family == "gpt-oss" and thinking is Thinking.POSSIBLE:  # Chance would never spell the end of a thought.
            ids = compiler._tokenizer.greedy_tokenize(ANALYSIS)
        while tokenizer.ends.isdisjoint(ids[-1:]):
            allowed = constraint.allowed(ids)
            ids.append(int(rng.choice(allowed[:130] if rng.random() < 0.9 else allowed)))
        text = "".join(tokenizer.decode(ids, shown=tokenizer.markers))
        parts = AnswerParser(tokenizer.dialect, thinking, TOOLS).feed(text, last=True)
        calls = [part for part in parts if not isinstance(part, Reasoning)]
        assert {type(part) for part in calls} == {Call}, text
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), TOOLS[call.name])


@pytest.mark.parametrize(("family", "text"), dict(reversed(WRITTEN)).items())
def test_a_strict_tool_binds_only_its_calls(family, text):
    tokenizer, compiler = tokenizer_of(family)
    calling = Calling([Tool(name, schema, True) for name, schema in TOOLS.items()], required=False, several=True)
    compiled = compiler.compile(answer_grammar(tokenizer.dialect, Thinking.POSSIBLE, None, calling))

    def allows(text):
        constraint, ids = compiled.copy(), [*compiler._tokenizer.greedy_tokenize(text), 2]
        return all(id in constraint.allowed(ids[:place]) for place, id in enumerate(ids))

    assert allows("It is <b>hot</b>.") and allows("<think>So.</think>\n\nNo.")
    assert not allows(text.replace("2", "22")) and not allows("<think>So.</think>\n\n" + text.replace("2", "22"))
    if family not in DIFFER_FROM_WHAT_IS_ENFORCED:
        assert allows(text) and allows(f"<think>So.</think>\n\n{text}")


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "boolean", "description": "a"}, "True", True),
        ({"type": ["boolean", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}, "Oslo", "Oslo"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
    ],
)
def test_an_enforced_tag_may_hold_its_value_as_the_template_writes_it(schema, written, value):
    tokenizer, compiler = tokenizer_of("qwen3.5")
    parameters = {"type": "object", "properties": {"x": schema}}
    calling = Calling([Tool("f", parameters, True)], required=True, several=False)
    constraint = compiler.compile(answer_grammar(tokenizer.dialect, Thinking.OVER, None, calling))
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    ids = [*compiler._tokenizer.greedy_tokenize(text), 2]
    assert all(id in constraint.allowed(ids[:place]) for place, id in enumerate(ids))
    assert parsed("qwen3.5", text, tools={"f": parameters}) == [Call("f", json.dumps({"x": value}))]
