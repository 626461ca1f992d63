"""`graphkiln serve`, through OpenAI's own client, on loopback."""

import base64
import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from queue import Queue
from select import select

import openai
import pytest

import graphkiln as gk
from benchmarks.serving import launched, under_load
from graphkiln.cli.main import main
from graphkiln.instruments.tokens import Tokens
from graphkiln.llm.sequence import Sequence
from graphkiln.llm.server.listening import Server
from tests.llm import tiny

CONTEXT, PATIENCE_S = 256, 120
CHAT = [{"role": "user", "content": "It's 2024"}]
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.name }}{% endfor %}{{ mood }}{{ reasoning_effort }}"
    "{% for m in messages %}{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
) + tiny.TEMPLATE
ENDLESS, FAILING = 101, 102  # Seeds, for the `events` fixture.

# The client warns at each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("served") / "tiny.gguf", metadata={"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def llm(path):
    """Says what the server should answer."""
    with closing(gk.LanguageModel(path, threads=1, context=CONTEXT, sequences=2)) as llm:
        yield llm


@contextmanager
def served(path, queue=1, key=None, scope=False):
    llm = gk.LanguageModel(path, threads=1, context=CONTEXT, sequences=2)
    with closing(llm), closing(Server("127.0.0.1", 0, key)) as server, ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, llm, "tiny", queue, scope)
        try:
            with client_of(f"{server.url}/v1", key or "unused") as client:
                yield client
        finally:
            server.stop()
            running.result(PATIENCE_S)


def client_of(url, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=direct)


@pytest.fixture
def client(path):
    with served(path) as client:
        yield client


@pytest.fixture
def events(monkeypatch):
    """With the seed `ENDLESS` a text goes on until it is closed, and reports both ends. With `FAILING` it breaks."""
    events, generate = Queue(), Sequence.generate

    def endless():
        events.put("began")
        try:
            while True:
                yield "."
                time.sleep(0.01)
        finally:
            events.put("ended")

    def failing():
        yield "."
        raise gk.GraphkilnError("the logits hold nan")

    def by_seed(sequence, prompt, **options):
        special = {ENDLESS: endless, FAILING: failing}.get(options.get("seed"))
        return special() if special else generate(sequence, prompt, **options)

    monkeypatch.setattr(Sequence, "generate", by_seed)
    return lambda: events.get(timeout=PATIENCE_S)


def chat(client, **options):
    defaults = {"model": "any", "messages": CHAT, "max_tokens": 12, "temperature": 0}
    return client.chat.completions.create(**defaults | options)


def complete(client, **options):
    return client.completions.create(**{"model": "any", "prompt": "pay", "max_tokens": 12, "temperature": 0} | options)


def sent(client, path, body=None, headers=(), method=None):
    """A connection with a request on it, for what OpenAI's client cannot send or do."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=PATIENCE_S)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
    return connection


def fetched(*request, **options):
    with closing(sent(*request, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read()


def once_admitted(request):
    """The server takes a moment to notice that a client has left."""
    for _ in range(PATIENCE_S * 50):
        try:
            return request()
        except openai.RateLimitError:
            time.sleep(0.02)
    pytest.fail("no place became free")


def test_a_chat_is_what_the_model_generates(client, llm):
    expected, reply = "".join(llm.generate(CHAT, 12)), chat(client)
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == ("chat.completion", "tiny", "stop")
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", expected)
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens
    assert counts == (llm.usage.prompt_tokens, llm.usage.tokens, llm.usage.prompt_tokens + llm.usage.tokens)

    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], llm.usage.tokens)
    assert len({chunk.id for chunk in (*chunks, last)} | {reply.id}) == 2


def test_a_completion_takes_text_or_token_ids(client, llm):
    expected, ids = "".join(llm.generate("pay", 12)), llm.tokenize("pay")
    for prompt in ("pay", ["pay"], ids, [ids]):
        assert complete(client, prompt=prompt).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in complete(client, stream=True)) == expected
    status, events = fetched(client, "/v1/completions", {"prompt": "pay", "max_tokens": 1, "stream": True})
    assert (status, events.endswith(b"}\n\ndata: [DONE]\n\n"), b"usage" in events) == (200, True, False)


def test_the_list_of_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        client.models.retrieve("other")


@pytest.mark.parametrize("option", [{"top_p": 0.5}, {"top_k": 3}, {"min_p": 0.3}, {"repeat_penalty": 9}, {"seed": 0}])
def test_each_way_of_sampling_is_passed_on(client, llm, option):
    plain = {"temperature": 1.5, "seed": 3, "max_tokens": 40}
    text = complete(client, extra_body=plain | option).choices[0].text
    assert text == "".join(llm.generate("pay", **plain | option)) != "".join(llm.generate("pay", **plain))


def test_openais_edges_of_sampling(client):
    assert complete(client, temperature=2, top_p=0, seed=-5).choices[0].text == complete(client).choices[0].text
    neutral = {"n": 1, "frequency_penalty": 0.0, "response_format": {"type": "text"}, "user": "me", "stop": None}
    assert chat(client, **neutral).choices == chat(client).choices


def test_a_stop_string_ends_the_text(client):
    text = complete(client).choices[0].text
    for stop in (text[5:7], ["never", text[5:7]]):
        (choice,) = complete(client, stop=stop).choices
        assert (choice.text, choice.finish_reason) == (text[: text.index(text[5:7])], "stop")


def test_a_text_goes_on_until_the_context_is_full(client):
    for limit in (None, 1000):
        reply = complete(client, prompt=[7] * (CONTEXT - 3), max_tokens=limit)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")
    assert chat(client, max_tokens=None, max_completion_tokens=2).usage.completion_tokens == 2
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=f"has {CONTEXT} tokens") as refused:
            complete(client, prompt=[7] * CONTEXT, stream=stream)
        assert refused.value.code == "context_length_exceeded"


def test_log_probabilities_of_a_chat(client, llm):
    list(llm.generate(CHAT, 12, logprobs=3))
    chunks = chat(client, logprobs=True, top_logprobs=3, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in (streamed, chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content):
        for entry, token in zip(entries, llm.usage.logprobs, strict=True):
            for found, expected in zip([entry, *entry.top_logprobs], [token, *token.top], strict=True):
                assert (found.token, bytes(found.bytes)) == (expected.text, expected.bytes)
                assert found.logprob == pytest.approx(expected.logprob, abs=1e-3)
    assert (len(streamed) > 1, chat(client).choices[0].logprobs) == (True, None)


def test_log_probabilities_of_a_completion(client, llm):
    list(llm.generate("pay", 12, logprobs=2))
    found = complete(client, logprobs=2).choices[0].logprobs
    assert found.tokens == [token.text for token in llm.usage.logprobs]
    assert found.token_logprobs == pytest.approx([token.logprob for token in llm.usage.logprobs], abs=1e-3)
    assert [top[token] for top, token in zip(found.top_logprobs, found.tokens, strict=True)] == found.token_logprobs
    chunks = complete(client, logprobs=0, stream=True)
    offsets = [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset]
    assert offsets == found.text_offset
    text = complete(client).choices[0].text
    assert all(text.startswith(token, at) for token, at in zip(found.tokens, offsets, strict=True) if token.isascii())


def test_tools_and_variables_reach_the_template(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": " brief"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    options = {"messages": messages, "tools": [{"type": "function", "function": {"name": "weather"}}]}
    options |= {"reasoning_effort": "low", "extra_body": {"chat_template_kwargs": {"mood": "glad"}}}
    turns = "<|im_start|>system\nBe\n brief<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n<|im_start|>tool\nrain"
    for choice, start in {"auto": "weathergladlowOslo", "none": "gladlowOslo"}.items():
        found = chat(client, **options, tool_choice=choice)
        expected = complete(client, prompt=f"{start}{turns}<|im_end|>\n<|im_start|>assistant\n")
        assert found.usage.prompt_tokens == expected.usage.prompt_tokens
        assert found.choices[0].message.content == expected.choices[0].text


def test_a_request_goes_to_the_sequence_that_holds_its_prefix(client):
    def cached(prompt):
        return complete(client, prompt=prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    first, second = [5] + [6] * 130, [5] + [7] * 70
    assert [cached(first), cached(second)] == [0, 0]
    assert [cached([*second, 8, 9]), cached([*first, 8, 9]), cached([*first[:99], 9, 9])] == [64, 128, 64]


@pytest.mark.parametrize(
    ("endpoint", "body", "message"),
    [
        ("chat/", b"{", "the body: Invalid JSON"),
        ("chat/", b"[]", "must be a JSON object"),
        ("chat/", b"[" * 100_000, "Invalid JSON"),
        ("", b'{"prompt": "\\ud800"}', "Invalid JSON"),
        ("", b'{"prompt": "\xff"}', "Invalid JSON"),
        ("", b'{"prompt": "a", "temperature": NaN}', "temperature: "),
        ("chat/", {"messages": None}, "messages: Field required"),
        ("chat/", {"messages": []}, "messages: "),
        ("chat/", {"messages": [{"role": "king", "content": "a"}]}, "messages.0.role: "),
        ("chat/", {"messages": [{"role": "user"}]}, "messages.0: its content must be"),
        ("chat/", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "reads only text"),
        ("chat/", {"chat_template_kwargs": {"messages": []}}, "'messages'"),
        ("chat/", {"n": 0}, "n: "),
        ("chat/", {"response_format": {"type": "json_schema"}}, "response_format: it needs"),
        ("chat/", {"tool_choice": "required"}, "tool_choice: "),
        ("chat/", {"top_logprobs": 2}, "needs logprobs"),
        ("chat/", {"grammar": "root"}, "grammar: this parameter is not supported"),
        ("", {"prompt": ""}, "the prompt is empty"),
        ("", {"prompt": []}, "the prompt is empty"),
        ("", {"prompt": ["a", "b"], "n": 65}, "128 choices in all"),
        ("", {"logit_bias": {"999": 1}}, "logit_bias: token id 999"),
        ("", {"logit_bias": {"a": 1}}, "logit_bias.a"),
        ("", {"response_format": {"type": "json_object", "schema": {"$ref": "#/a"}}}, "cannot be enforced: Pointer"),
        ("chat/", {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "no tool is named"),
        ("chat/", {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ("", {"prompt": CHAT}, "a string or a list of token ids"),
        ("", {"prompt": [tiny.VOCABULARY]}, "not in the model's vocabulary"),
        ("", {"max_tokens": -2}, "max_tokens: "),
        ("", {"max_tokens": "3"}, "max_tokens: "),
        ("", {"top_p": 1.5}, "top_p: "),
        ("", {"stop": [""]}, "stop.0: "),
        ("", {"logprobs": 21}, "logprobs: "),
        ("", {"presence_penalty": 2.5}, "presence_penalty: "),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request(client, endpoint, body, message):
    if isinstance(body, dict):
        body = ({"messages": CHAT} if endpoint else {"prompt": "a"}) | body
    status, answer = fetched(client, f"/v1/{endpoint}completions", body)
    error = json.loads(answer)["error"]
    assert (status, error["type"], set(error)) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert message in error["message"]


@pytest.mark.parametrize(("page", "status"), [("/v1/embeddings", 404), ("/", 404), ("/v1/completions", 405)])
def test_an_unknown_page_or_method(client, page, status):
    found, answer = fetched(client, page)
    assert (found, page in json.loads(answer)["error"]["message"]) == (status, True)


def test_an_oversized_request(client):
    with pytest.raises(openai.APIStatusError, match="larger than") as refused:
        complete(client, prompt="a" * 2**21)
    assert refused.value.status_code == 413
    assert fetched(client, "/v1/completions", b"", {"Content-Length": str(2**40)})[0] == 413  # Before any of it.
    assert fetched(client, "/v1/completions", iter([b" " * 2**16] * 32))[0] == 413  # In chunks, with no length.
    assert complete(client).usage.completion_tokens == 12


def test_requests_wait_in_a_bounded_queue(client, events):
    expected = complete(client).choices[0].text
    with complete(client, seed=ENDLESS, stream=True) as first, complete(client, seed=ENDLESS, stream=True):
        assert [events(), events()] == ["began"] * 2
        waiting = complete(client, stream=True)
        with pytest.raises(openai.RateLimitError, match="queue of 1 is full"):
            complete(client)
        first.close()
        assert "".join(chunk.choices[0].text for chunk in waiting) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(client, events, stream):
    def endless():
        return sent(client, "/v1/completions", {"prompt": "a", "seed": ENDLESS, "stream": stream})

    with closing(endless()), closing(endless()):
        assert [events(), events()] == ["began"] * 2
        with closing(endless()) as one, closing(endless()) as other:
            ready, _, _ = select([one.sock, other.sock], [], [], PATIENCE_S)
            assert ready  # An answer means that the queue's one place is taken.
        waiting = once_admitted(lambda: complete(client, stream=True))
    assert [events(), events()] == ["ended"] * 2
    assert list(waiting)[-1].choices[0].finish_reason == "length"


def test_a_request_that_fails_frees_its_sequence(client, events):
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match="the logits hold nan"):
            complete(client, seed=FAILING)
        with pytest.raises(openai.APIError, match="the logits hold nan"):
            list(complete(client, seed=FAILING, stream=True))
    assert complete(client).usage.completion_tokens == 12


def test_stopping_the_server_ends_its_requests(path, events):
    with served(path) as client:
        connection = sent(client, "/v1/completions", {"prompt": "a", "seed": ENDLESS})
        assert events() == "began"
    with closing(connection), pytest.raises(ConnectionError):
        connection.getresponse()
    assert events() == "ended"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Origin": "http://example.com", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_key_other_sites_are_refused(client, headers, status):
    assert fetched(client, "/v1/completions", {"prompt": "a", "max_tokens": 1}, headers)[0] == status


def test_a_key_guards_the_api_and_the_viewer(path):
    def status(page, authorization, **headers):
        return fetched(client, page, headers={"Authorization": authorization, **headers})[0]

    right, wrong = (f"Basic {base64.b64encode(login).decode()}" for login in (b"me:secret", b"secret:"))
    with served(path, key="secret", scope=True) as client:
        assert complete(client).usage.completion_tokens == 12
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            complete(client.with_options(api_key="secre"))
        for page in ("/v1/models", "/", "/scope/stream"):
            assert {status(page, offer) for offer in ("", "Bearer é", "secret", wrong, "Basic ?x")} == {401}
        assert [status("/", right), status("/", "Bearer secret"), status("/v1/models", right)] == [200, 200, 401]
        assert status("/v1/models", "Bearer secret", Host="example.com") == 200  # As behind a proxy.


def test_the_viewer_shows_the_traffic(path, llm):
    with served(path, scope=True) as client:
        token = f"token={Tokens(client.base_url.port).new_pass()}"
        watching = f"/scope/stream?filter=blk.0.out&{token}"
        assert {fetched(client, page)[0] for page in ("/", "/scope/stream")} == {403}
        assert b"main.js" in fetched(client, f"/?{token}")[1]
        assert fetched(client, watching, headers={"Sec-Fetch-Site": "cross-site"})[0] == 403
        with closing(sent(client, watching)) as connection:
            assert (stream := connection.getresponse()).status == 200
            assert complete(client).choices[0].text == "".join(llm.generate("pay", 12))
            assert b"blk.0.out" in next(line for line in stream if line.startswith(b"data: "))
        for _ in range(PATIENCE_S * 50):
            if (status := (connection := sent(client, watching)).getresponse().status) != 503:
                break
            connection.close()
            time.sleep(0.02)
        assert status == 200  # The reader that left has freed the scope. This one stays, and does not hold up the end.
    connection.close()


def refusal(monkeypatch, *arguments):
    monkeypatch.delenv("GRAPHKILN_API_KEY", raising=False)
    monkeypatch.setattr(sys, "argv", ["graphkiln", "serve", *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


def test_the_command_explains_why_it_cannot_start(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it must not listen"))
        assert "needs an API key" in refusal(monkeypatch, "m.gguf", "--host", "0.0.0.0")
        assert "cannot be empty" in refusal(monkeypatch, "m.gguf", "--api-key", "")
    assert "m.gguf" in refusal(monkeypatch, "m.gguf", "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(monkeypatch, "m.gguf", "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn; run `pip install 'graphkiln[serve]'`" in refusal(monkeypatch, "m.gguf")


def test_the_command_serves_until_it_is_interrupted(path, capfd):
    options = "--context", CONTEXT, "--sequences", 2, "--threads", 1, "--api-key", "secret"
    with launched(path, *options) as (process, url), client_of(url, "secret") as client:
        assert chat(client).model == "tiny"
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 0
    assert capfd.readouterr().err == f"serving tiny, 2 at a time, with a context of {CONTEXT}; Ctrl-C stops\n"


def test_many_clients_of_which_some_hang_up(path, capfd):
    outcome = under_load(path, requests=60, clients=6, sequences=2, threads=1)
    assert (outcome.wrong, outcome.failed, outcome.lost) == (0, 0, 0)
    assert len(capfd.readouterr().err.splitlines()) == 1  # Only the greeting: hanging up is no fault to log.


def test_a_saved_model_keeps_its_sequences(llm, tmp_path, capfd):
    llm.model.save(saved := tmp_path / "saved.kiln")
    with launched(saved, "--threads", 1) as (_, url), client_of(url) as client:
        assert complete(client).choices[0].text == "".join(llm.generate("pay", 12))
    assert f"serving saved, 2 at a time, with a context of {CONTEXT}" in capfd.readouterr().err
