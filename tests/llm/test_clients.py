"""What agents ask of the server, through OpenAI's client and LangChain."""

import json
from contextlib import closing
from typing import Literal

import openai
import pydantic
import pytest

import graphkiln as gk
from graphkiln.llm.sampling import Sampler
from graphkiln.llm.tokenizer import Tokenizer
from tests.llm import tiny
from tests.llm.test_server import CHAT, CONTEXT, chat, complete, fetched, sent, served

TEMPLATE = (
    "{# </think> enable_thinking #}{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}" + tiny.TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"
)
ARGUMENTS = '{"city": "Oslo", "warm": false}'
CALL = f'<tool_call>\n{{"name": "Weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
THOUGHT = "<think>\nHm.\n</think>\n\n"
ROOM = {"max_tokens": None}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Weather(pydantic.BaseModel):
    """Reports the weather."""

    city: Literal["Oslo", "Rome"]
    warm: bool


TOOL = {"type": "function", "function": {"name": "Weather", "parameters": Weather.model_json_schema()}}
OSLO = Weather(city="Oslo", warm=False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("clients") / "tiny.gguf", metadata={"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def client(path):
    with served(path, queue=4) as client:
        yield client


@pytest.fixture
def say(monkeypatch):
    """Makes the model prefer a text. A constraint still applies."""
    sample, tokenizer = Sampler.__call__, Tokenizer(tiny.vocabulary())

    def say(text):
        script = tokenizer.encode(f"{text}<|im_end|>")

        def steered(sampler, logits, history, generated, allowed):
            logits = logits.copy()
            logits[script[min(len(generated), len(script) - 1)]] += 1000
            return sample(sampler, logits, history, generated, allowed)

        monkeypatch.setattr(Sampler, "__call__", steered)

    return say


def test_calls_and_reasoning_whole_and_streamed(client, say):
    say(f"{THOUGHT}Wait.\n{CALL}\n{CALL}")
    options = {"model": "any", "messages": CHAT, "tools": [TOOL]}
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, whole := client.chat.completions.create(**options)):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("Weather", ARGUMENTS)
        ] * 2
        assert (len({call.id for call in message.tool_calls}), reply.choices[0].finish_reason) == (2, "tool_calls")
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens <= len(THOUGHT)
    assert len(chat(client, tools=[TOOL], parallel_tool_calls=False, **ROOM).choices[0].message.tool_calls) == 1
    assert CALL in chat(client, tools=[TOOL], tool_choice="none", **ROOM).choices[0].message.content
    cut = chat(client, tools=[TOOL], max_tokens=50).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_model_that_knows_no_tools_can_be_made_to_call(client, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    (reply,) = chat(client, tools=[TOOL], **options, **ROOM).choices
    (call,) = reply.message.tool_calls
    assert (reply.message.content, reply.finish_reason) == (None, "tool_calls")
    Weather.model_validate_json(call.function.arguments)


def test_the_client_is_told_if_the_template_ignores_tools(client, tmp_path):
    assert "warnings" not in chat(client, tools=[TOOL]).to_dict()
    with served(tiny.write(tmp_path / "m.gguf")) as other:
        assert "warnings" not in chat(other).to_dict()
        tools = [{"type": "function", **TOOL["function"]}]
        response = other.responses.create(model="any", input="a", tools=tools, max_output_tokens=1)
        for reply in (chat(other, tools=[TOOL]), *chat(other, tools=[TOOL], stream=True), response):
            assert "ignores tools" in reply.warnings[0]


def test_parse(client, say):
    options = {"model": "any", "messages": CHAT, "seed": 0}
    reply = client.chat.completions.parse(**options, response_format=Weather, n=3, reasoning_effort="none")
    assert [type(choice.message.parsed) for choice in reply.choices] == [Weather] * 3
    say(THOUGHT + ARGUMENTS)
    for form in (Weather, {"type": "json_object"}):
        message = client.chat.completions.parse(**options, response_format=form).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", ARGUMENTS)
    say(CALL.replace("Oslo", "Bonn"))
    reply = client.chat.completions.parse(**options, tools=[openai.pydantic_function_tool(Weather)])
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Weather)


def test_generate_keeps_reasoning_out_of_typed_text(path, say):
    say(THOUGHT + ARGUMENTS)
    with closing(gk.LanguageModel(path, threads=1, context=CONTEXT, sequences=2)) as llm:
        assert "".join(llm.generate(CHAT, 99, schema=Weather.model_json_schema())) == ARGUMENTS
        assert (llm.usage.reasoning, llm.usage.finish_reason) == ("Hm.", "stop")


def test_langchain(client, say, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI

    for responses in (False, True):
        direct = openai.DefaultHttpxClient(trust_env=False)
        model = ChatOpenAI(
            model="any",
            base_url=str(client.base_url),
            api_key="unused",
            http_client=direct,
            use_responses_api=responses,
        )
        say(THOUGHT + CALL)
        bound = model.bind_tools([Weather])
        first, *rest = bound.stream("Hot?")
        for asked in (sum(rest, first), bound.invoke("Hot?")):
            assert [(call["name"], call["args"]) for call in asked.tool_calls] == [("Weather", json.loads(ARGUMENTS))]
        assert model.with_structured_output(Weather, method="function_calling").invoke("Hot?") == OSLO
        say(ARGUMENTS)
        result = {"role": "tool", "tool_call_id": asked.tool_calls[0]["id"], "content": "no"}
        assert bound.invoke([("user", "Hot?"), asked, result]).text == ARGUMENTS
        for method in ("json_schema", "json_mode"):
            assert model.with_structured_output(Weather, method=method).invoke("Hot?") == OSLO
        direct.close()


def test_responses(client, say):
    options = {"model": "any", "input": CHAT[0]["content"], "temperature": 0}
    short = client.responses.create(**options, max_output_tokens=2)
    assert short.output_text == chat(client, max_tokens=2).choices[0].message.content
    assert (short.status, short.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        client.responses.create(**options, previous_response_id=short.id)

    say(f"{THOUGHT}Wait.{CALL}")
    options["tools"] = [{"type": "function", **TOOL["function"]}]
    with client.responses.stream(**options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Wait."
    for response in (streamed, whole := client.responses.create(**options)):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.arguments) == ("Hm.", "Wait.", ARGUMENTS)
    type(whole).model_validate(whole.to_dict())

    say(ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "no"}
    history = [*CHAT, *whole.output, result]
    typed = client.responses.parse(model="any", instructions="a", input=history, text_format=Weather)
    turns = [("system", "a"), ("user", CHAT[0]["content"]), ("assistant", "Wait."), ("tool", "no")]
    prompt = ARGUMENTS + "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    expected = complete(client, prompt=f"{prompt}<|im_start|>assistant\n").usage.prompt_tokens
    assert (typed.output_parsed, typed.usage.input_tokens) == (OSLO, expected)


def test_several_choices_and_prompts(client):
    options = {"prompt": ["pay", "It"], "n": 3, "temperature": 1, "seed": 1}
    reply = complete(client, **options)
    texts = [choice.text for choice in reply.choices]
    assert ([choice.index for choice in reply.choices], len(set(texts))) == (list(range(6)), 6)
    alone = [complete(client, prompt=prompt, temperature=1, seed=1) for prompt in options["prompt"]]
    assert texts[::3] == [each.choices[0].text for each in alone]
    assert reply.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)
    chunks = [chunk.choices[0] for chunk in complete(client, **options, stream=True)]
    assert ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in range(6)] == texts


def test_an_echoed_prompt_has_the_scores_that_it_would_be_generated_with(client):
    bias = {str(id): 30 for id in Tokenizer(tiny.vocabulary()).encode("~^")}
    plain = complete(client, prompt="é<|im_end|>", logit_bias=bias, logprobs=1, max_tokens=4).choices[0]
    assert set(plain.text) <= set("~^")
    prompt = "é<|im_end|>" + plain.text
    echoed = complete(client, prompt=prompt, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert (echoed.text, echoed.logprobs.token_logprobs[0], echoed.logprobs.top_logprobs[0]) == (prompt, None, None)
    assert echoed.logprobs.token_logprobs[-4:] == pytest.approx(plain.logprobs.token_logprobs, abs=1e-3)
    assert echoed.logprobs.text_offset[-5:] == [1, 11, 12, 13, 14]
    assert complete(client, echo=True).choices[0].text == "pay" + complete(client).choices[0].text


def test_a_stop_string_may_spell_a_control_token(client, say):
    say("a<|im_start|>b")
    assert [complete(client, stop=stop).choices[0].text for stop in ("c", "<|im_start|>")] == ["ab", "a"]


def test_a_guess_at_another_clients_text_learns_nothing(client, say):
    def cached(*texts, salt="one"):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return chat(
            client, messages=messages, extra_body={"cache_salt": salt}
        ).usage.prompt_tokens_details.cached_tokens

    say("ok")
    system = len(Tokenizer(tiny.vocabulary()).encode("<|im_start|>system\nBe brief.<|im_end|>"))
    for guess in ("PIN 5", "PIN 4", "PIN 471"):
        cached("Be brief.", "PIN 4711")
        assert cached("Be brief.", guess) == system
    assert cached("Be brief.", "PIN 471", "ok", "And?") > system + 20
    assert [cached("Be brief.", "PIN", salt=salt) for salt in ("two", "two", None)][::2] == [0, 0]


def test_the_files_sampling_defaults_and_turning_them_off(tmp_path, client):
    keys = {"general.sampling.top_k": 1, "general.sampling.temp": 2.0, "general.sampling.top_p": 7.0}
    options = {"seed": 1, "temperature": openai.omit}
    with served(tiny.write(tmp_path / "m.gguf", metadata=keys)) as other:
        assert complete(other, **options).choices == complete(client).choices
        off = complete(other, **options, extra_body={"top_k": -1}).choices
        assert off == complete(client, seed=1, temperature=2).choices != complete(client).choices
    assert complete(client, prompt=[7] * (CONTEXT - 2), max_tokens=-1, seed=-1).usage.completion_tokens == 2


def test_an_oversized_prompt_is_not_tokenized_whole(client, monkeypatch):
    lengths, split = [], Tokenizer.split
    monkeypatch.setattr(Tokenizer, "split", lambda *given: lengths.append(len(given[1])) or split(*given))
    for send, options in [
        (complete, {"prompt": "a " * 2**18}),
        (chat, {"messages": [CHAT[0] | {"content": "a" * 2**19}]}),
    ]:
        with pytest.raises(openai.BadRequestError, match=f"more than {CONTEXT} tokens") as refused:
            send(client, **options)
        assert refused.value.code == "context_length_exceeded"
    assert max(lengths) < 2**13
    with pytest.raises(openai.BadRequestError, match="has 300 messages"):
        chat(client, messages=CHAT * 300)
    for extra in ({"tools": [{"function": {"name": "f"}}] * 9000}, {"messages": [CHAT[0] | {"x": [1] * 20000}]}):
        with pytest.raises(openai.BadRequestError, match="JSON values"):
            chat(client, extra_body=extra)


def test_health_and_other_sites(client, path):
    def answer(client, page, method, **headers):
        with closing(sent(client, page, None, {"Origin": "https://example.com", **headers}, method)) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert answer(client, "/v1/completions", "OPTIONS", **preflight) == (403, None)
    with served(path, key="secret") as locked:
        assert fetched(locked, "/health") == fetched(client, "/health") == (200, b'{"status":"ok"}')
        assert answer(locked, "/v1/completions", "OPTIONS", **preflight) == (200, "*")
        assert answer(locked, "/v1/models", "GET") == (401, "*")
        assert answer(locked, "/v1/models", "GET", Authorization="Bearer secret") == (200, "*")
