import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from importlib.resources import files
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.base.errors import GraphkilnError, ScopeTakenError
from graphkiln.instruments.server import serve_scope
from graphkiln.instruments.tokens import Tokens
from tests.support import onnx_model, random

X = random(3, 4)
SOURCE = onnx_model([make_node("Tanh", ["x"], ["squashed"]), make_node("Exp", ["squashed"], ["y"])], {"x": X}, ["y"])
STREAM = "/scope/stream"


@pytest.fixture
def model():
    return gk.compile(SOURCE)


@pytest.fixture
def server(model):
    with serve_scope(model) as server:
        yield server


def get(url, path, headers=None):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=120)
    token = urlsplit(url).query
    connection.request("GET", f"{path}{'&' if '?' in path else '?'}{token}", headers=headers or {})
    return connection.getresponse()


def answer(url, path, headers=None):
    with closing(get(url, path, headers)) as response:
        return response.status, response.read().decode()


def next_frame(response):
    event, blank = response.readline(), response.readline()
    assert (event[:6], blank) == (b"data: ", b"\n")
    return json.loads(event[6:])


def captured(frame):
    return {node["name"]: node for node in frame["nodes"] if "stats" in node}


def test_each_run_is_one_event(model, server):
    with closing(get(server.url, f"{STREAM}?filter=%5Esqua")) as response:
        assert response.headers.get_content_type() == "text/event-stream"
        for seq in range(3):
            model.run({"x": X})
            frame = next_frame(response)
            assert frame["seq"] == seq
            assert list(captured(frame)) == ["squashed"]
            assert captured(frame)["squashed"]["stats"]["max"] == pytest.approx(np.tanh(X).max(), rel=1e-5)


def test_kernels_mode_leaves_fused_values_out(model, server):
    with closing(get(server.url, f"{STREAM}?filter=&mode=kernels")) as response:
        model.run({"x": X})
        assert list(captured(next_frame(response))) == ["y"]


@pytest.mark.parametrize(("query", "culprit"), [("filter=a(b", "a(b"), ("mode=loud", "loud")])
def test_a_bad_query_is_explained_and_takes_nothing(model, server, query, culprit):
    status, message = answer(server.url, f"{STREAM}?{query}")
    assert status == 400
    assert culprit in message
    model.scope().close()


def test_a_taken_scope_is_unavailable(model, server):
    with model.scope():
        assert answer(server.url, STREAM)[0] == 503
    with closing(get(server.url, STREAM)) as first:
        assert first.status == 200
        assert answer(server.url, STREAM)[0] == 503


def test_disconnecting_frees_the_scope_of_an_idle_model(model, server):
    get(server.url, STREAM).close()
    for _ in range(600):
        try:
            return model.scope().close()
        except ScopeTakenError:
            time.sleep(0.05)
    pytest.fail("the scope is still taken")


def test_closing_ends_the_stream_and_frees_the_scope_and_the_port(model, server):
    with closing(get(server.url, STREAM)) as response:
        server.close()
        model.scope().close()
        assert response.read() == b""
    serve_scope(model, urlsplit(server.url).port).close()


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/", {"Host": "example.com"}, 403),
        ("/", {"Host": "localhost.example.com:80"}, 403),
        ("/", {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # Through a tunnel.
        ("/", {"Sec-Fetch-Site": "cross-site"}, 200),  # By a link.
        (STREAM, {"Host": "example.com"}, 403),
        (STREAM, {"Origin": "http://example.com"}, 403),
        (STREAM, {"Origin": "null"}, 403),
        (STREAM, {"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        (STREAM, {"Sec-Fetch-Site": "cross-site"}, 403),
        (STREAM, {"Sec-Fetch-Site": "same-site"}, 403),
        ("/../server.py", {}, 404),
    ],
)
def test_only_the_viewer_is_answered(server, path, headers, status):
    assert answer(server.url, path, headers)[0] == status


def test_the_tensors_need_the_token(model, server):
    bare, _, token = server.url.partition("?token=")
    with serve_scope(model) as other:
        for wrong in ("", token[:-1], token[:16] + "0" * 32, "%C3%A9", other.url.partition("?token=")[2]):
            assert {answer(f"{bare}?token={wrong}", path)[0] for path in ("/", STREAM, "/scope/pass")} == {403}


def test_only_a_pass_outlives_its_server_and_only_while_the_secret_is_private(monkeypatch, tmp_path):
    monkeypatch.setattr("graphkiln.instruments.tokens.user_state_path", lambda _: tmp_path)
    token = Tokens(8000).new_pass()
    assert not Tokens(8000).accepts(Tokens(8000).current)
    assert Tokens(8000).accepts(token)
    assert not Tokens(8000, "a key").accepts(token)
    (tmp_path / "viewer-secret").chmod(0o644)
    assert not Tokens(8000).accepts(token)


def test_a_pass_ends_with_its_server_if_no_secret_can_be_stored(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr("graphkiln.instruments.tokens.user_state_path", lambda _: tmp_path / "file/graphkiln")
    tokens = Tokens(8000)
    assert tokens.accepts(tokens.new_pass())
    assert not Tokens(8000).accepts(tokens.new_pass())


def test_every_file_of_the_viewer_is_served_under_a_strict_policy(server):
    for file in (files("graphkiln.instruments") / "viewer").iterdir():
        if file.name != "dagre.LICENSE":
            with closing(get(server.url, "/" + file.name.removesuffix("index.html"))) as response:
                assert response.read() == file.read_bytes()
                assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_a_port_that_cannot_be_had_is_named(model, server):
    for port in (urlsplit(server.url).port, 70_000):
        with pytest.raises(GraphkilnError, match=f"port {port}"):
            serve_scope(model, port)


def test_the_command_runs_the_model_until_interrupted(tmp_path):
    onnx.save(SOURCE, tmp_path / "m.onnx")
    # A test run in the background inherits an ignored SIGINT.
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from graphkiln.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "scope", tmp_path / "m.onnx", "--interval", "0.01"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip() or pytest.fail(process.stderr.read())
            with closing(get(url, STREAM)) as response:
                assert next_frame(response)["seq"] < next_frame(response)["seq"]
                process.send_signal(signal.SIGINT)
                _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Traceback" not in errors
