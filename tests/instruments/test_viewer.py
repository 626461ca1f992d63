"""The viewer, in headless Chromium, against the real server."""

import queue
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from playwright.sync_api import expect, sync_playwright

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import Workload
from graphkiln.engine.session import Handle
from graphkiln.instruments import scoping
from graphkiln.instruments.server import serve_scope
from graphkiln.ir.plan import Place
from graphkiln.llm.server.listening import Server
from tests.llm import tiny
from tests.support import dense_model, onnx_model, random

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
expect.set_options(timeout=30_000)

SOFTMAX = "/encoder/layer.2/attention/self/Softmax_output_0"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def view(browser, monkeypatch):
    """Opens the viewer on a model. The test fails if a script does, or if the page breaks its security policy."""
    errors = []
    with ExitStack() as stack:

        def open_page(model):
            if isinstance(model, Recording):
                monkeypatch.setattr("graphkiln.instruments.server.open_scope", lambda session, *_: session)
            server = stack.enter_context(serve_scope(model))
            page = stack.enter_context(browser.new_page(viewport={"width": 1400, "height": 800}))
            page.on("pageerror", lambda error: errors.append(error.stack))
            page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
            page.goto(server.url)
            wait_for_scope(page)
            return page

        yield open_page
    assert not errors


@pytest.fixture(scope="module")
def minilm():
    return gk.compile(model_path("minilm"))


@pytest.fixture(scope="module")
def feeds():
    return Workload("minilm", 1, 16).feeds()


class Recording(Handle):
    """Stands in for a model, its session and its scope, and plays whatever frames a test gives it."""

    closed = False

    def __init__(self):
        self.frames = queue.Queue()

    def play(self, seq, nodes):
        self.frames.put({"seq": seq, "n_nodes": len(nodes), "n_leafs": 0, "t_capture_ms": 1.0, "nodes": nodes})

    @property
    def session(self):
        return self

    programs = session

    def next_frame(self, timeout):
        with suppress(queue.Empty):
            return self.frames.get(timeout=timeout)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


def node(name, src=(), plumbing=False, rms=1.0, n_nan=0):
    stats = {"n": 8, "n_nan": n_nan, "n_inf": 0, "n_zero": 0, "min": -rms, "max": rms, "mean": 0.0, "rms": rms}
    tensor = {"type": "float32", "shape": [8], "buffer": "cpu"}
    return {"name": name, "op": "Add", **tensor, "src": list(src), "plumbing": plumbing, "ms": 0.01, "stats": stats}


def wait_for_scope(page):
    expect(page.locator("#notice")).to_contain_text("Waiting for the model", timeout=240_000)


def wait_for_run(page, seq):
    expect(page.locator("#status")).to_contain_text(f"run {seq} ")


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


def box(page, kind, label):
    return page.locator(f".box.{kind}:has(> .label:text-matches('^(. )?{label}$'))")


@pytest.mark.models
def test_minilm_opens_readable_and_grouped_by_layer(view, minilm, feeds):
    page = view(minilm)
    minilm.run(feeds)
    wait_for_run(page, 0)
    for layer in range(6):
        expect(box(page, "open", f"layer.{layer}")).to_be_in_viewport(ratio=0.99)
    assert min(label.bounding_box()["height"] for label in page.locator(".label").all()) >= 10
    expect(page.locator("#alarm")).to_be_hidden()

    box(page, "open", "layer.0").locator("> .handle").click()
    box(page, "closed", "layer.0").click()
    expect(box(page, "open", "layer.0")).to_be_visible()

    page.select_option("#metric", "time")
    expect(page.locator("#legend")).to_contain_text(re.compile("time .* [µm]s"))


@pytest.mark.models
def test_a_found_node_updates_in_place(view, minilm, feeds):
    page = view(minilm)
    minilm.run(feeds)
    wait_for_run(page, 0)
    enter(page, "#search", "layer.2/attention/self/softmax")
    expect(page.locator("#details .name")).to_have_text(SOFTMAX)
    expect(page.locator("#details")).to_contain_text("float32 1×12×16×16")  # noqa: RUF001
    expect(page.locator(".node.selected")).to_be_in_viewport()

    drawn = page.locator(".node.selected").element_handle()
    minilm.run({name: array[:, :8] for name, array in feeds.items()})
    expect(page.locator(".node.selected")).to_contain_text("1×12×8×8")  # noqa: RUF001
    expect(page.locator(".sparkline path").first).to_have_attribute("d", re.compile("^M[^L]+L[^L]+$"))
    assert drawn.evaluate("element => element.isConnected")


@pytest.mark.models
def test_a_nan_in_one_weight_is_marked_at_its_first_node(view, feeds):
    source = onnx.load(model_path("minilm"))
    (weight,) = (w for w in source.graph.initializer if w.name == "encoder.layer.3.intermediate.dense.bias")
    values = onnx.numpy_helper.to_array(weight).copy()
    values[5] = np.nan
    weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    model = gk.compile(source)
    page = view(model)
    model.run(feeds)

    first = "/encoder/layer.3/intermediate/dense/Add_output_0"
    expect(page.locator("#alarm code")).to_have_text(first)
    expect(page.locator(".first-nan")).to_have_count(1)
    page.click("#alarm")
    expect(page.locator(".node.first-nan.selected")).to_be_in_viewport()
    expect(page.locator("#details .name")).to_have_text(first)
    expect(page.locator("#details dd.bad")).to_have_text("16")


def test_markup_in_a_name_stays_text(view):
    name, x = "<img src=x><b id=injected>", -1 - random(4) ** 2
    model = gk.compile(onnx_model([make_node("Sqrt", ["x"], [name])], {"x": x}, [name]))
    page = view(model)
    model.run({"x": x})
    page.click("#alarm")
    page.fill("#search", "<img")
    for place in ("#alarm code", "#details .name", "#matches .link span"):
        expect(page.locator(place)).to_have_text(name)
    expect(page.locator(".node .label")).to_contain_text("<img src")
    expect(page.locator("img, #injected")).to_have_count(0)


def test_the_filter_and_the_mode_reopen_the_stream(view):
    x, nodes = random(4), [make_node("Tanh", ["x"], ["squashed"]), make_node("Exp", ["squashed"], ["y"])]
    model = gk.compile(onnx_model(nodes, {"x": x}, ["y"]))
    page = view(model)

    def expect_nodes(*labels):
        wait_for_scope(page)
        model.run({"x": x})
        wait_for_run(page, 0)
        assert page.locator(".node .label").all_text_contents() == list(labels)

    expect_nodes("squashed", "y")
    enter(page, "#filter", "a(b")
    expect(page.locator("#notice")).to_contain_text("a(b")
    enter(page, "#filter", "nothing")
    expect_nodes()
    enter(page, "#filter", "^s")
    expect_nodes("squashed")
    page.fill("#filter", "")
    page.select_option("#mode", "kernels")
    expect_nodes("y")


def test_plumbing_is_an_edge_until_it_is_the_first_nan(view):
    recording = Recording()
    page = view(recording)
    recording.play(0, [node("a"), node("lookup", [0], plumbing=True, n_nan=1), node("b", [1], n_nan=8)])
    expect(page.locator(".node .label")).to_have_text(["a", "lookup", "b"])
    expect(page.locator(".first-nan .label")).to_have_text("lookup")

    page = view(recording := Recording())
    recording.play(0, [node("a"), node("lookup", [0], plumbing=True), node("b", [1])])
    expect(page.locator(".node .label")).to_have_text(["a", "b"])
    expect(page.locator(".edge.plumbing")).to_have_count(1)


def test_gaps_are_counted_and_a_passing_nan_is_remembered(view):
    recording = Recording()
    page = view(recording)
    for seq, n_nan in [(0, 0), (4, 1), (6, 0)]:
        recording.play(seq, [node("a", n_nan=n_nan)])
    expect(page.locator("#status")).to_have_text("run 6 · 4 dropped")
    expect(page.locator("#alarm")).to_contain_text("First NaN of run 4")


def test_dragging_pans_and_the_wheel_zooms(view):
    recording = Recording()
    page = view(recording)
    recording.play(0, [node("a")])
    body = page.locator(".node .body")
    body.hover()
    before = body.bounding_box()
    page.mouse.down()
    page.mouse.move(200, 200, steps=3)
    page.mouse.up()
    assert body.bounding_box()["x"] < before["x"] - 100
    expect(page.locator(".selected")).to_have_count(0)
    page.mouse.wheel(0, -10_000)
    expect(page.locator("#scene")).to_have_attribute("transform", re.compile(r"scale\(3\)"))


@pytest.mark.parametrize(
    "name", [lambda i: f"add_{i}", lambda i: f"/model/layers.{i // 50}/part{i // 10 % 5}/Add_{i}"], ids=["flat", "deep"]
)
def test_5000_nodes_are_drawn_a_few_at_a_time(view, name):
    recording = Recording()
    page = view(recording)
    nodes = [node(name(i), [j for j in (i - 1, i - 7, 0) if 0 <= j < i], n_nan=int(i >= 4321)) for i in range(5000)]
    for seq in range(3):
        recording.play(seq, nodes)
    wait_for_run(page, 2)
    assert 1 < page.locator(".box").count() <= 150

    page.click("#alarm")
    expect(page.locator(".node.first-nan")).to_be_in_viewport()
    expect(page.locator("#details .name")).to_have_text(name(4321))
    enter(page, "#search", "add_1234")
    expect(page.locator("#details .name")).to_have_text(name(1234))
    assert page.locator(".box").count() <= 300


def top_level(page):
    return {label.lstrip("▸▾ ") for label in page.locator("#scene > .box > .label").all_text_contents()}


@pytest.mark.models
def test_a_voice_opens_as_its_parts(view):
    page = view(model := gk.compile(model_path("piper")))
    model.run(Workload("piper", 1, 30).feeds())
    wait_for_run(page, 0)
    assert {"enc_p", "dp", "flow", "dec"} <= top_level(page)
    expect(page.locator("#details")).to_contain_text("unfused plan")


def test_a_language_model_opens_as_its_layers(view, tmp_path):
    tiny.write(path := tmp_path / "m.gguf")
    page = view(llm := gk.LanguageModel(path))
    "".join(llm.generate("a", max_tokens=1))
    wait_for_run(page, 0)
    assert {"blk.0", "blk.1"} <= top_level(page)


def test_a_search_takes_words_and_the_background_brings_the_ranking_back(view):
    page = view(recording := Recording())
    recording.play(0, [node(f"/layer.{n}/{op}") for n in (3, 13) for op in ("Softmax", "Add_3")])
    enter(page, "#search", "layer 3 softmax")
    expect(page.locator("#matches")).to_contain_text("Matches: 1")
    expect(page.locator("#details .name")).to_have_text("/layer.3/Softmax")
    page.locator("#graph").click(position={"x": 5, "y": 5})
    expect(page.locator("#details")).to_contain_text("Highest rms")


def test_no_click_on_a_live_ranking_is_lost(view):
    page = view(recording := Recording())
    recording.play(0, [node("a", rms=2), node("b")])
    page.locator("#details .link").first.hover()
    page.mouse.down()
    for seq in range(1, 12):
        recording.play(seq, [node("a"), node("b", rms=seq + 2)])
    page.wait_for_timeout(300)
    page.mouse.up()
    expect(page.locator("#details .name")).to_have_text("a")


def test_an_infinity_raises_the_banner_which_minds_a_filter(view):
    page = view(model := gk.compile(onnx_model([make_node("Exp", ["x"], ["y"])], {"x": random(1)}, ["y"])))
    enter(page, "#filter", "y")
    wait_for_scope(page)
    model([1000.0])
    expect(page.locator("#alarm")).to_contain_text("First infinity among the filtered values")
    model.close()
    expect(page.locator("#status")).to_contain_text("closed")


def test_the_page_finds_a_restarted_server_and_a_view_is_planned_once(browser, monkeypatch):
    model, plans, instrument = gk.compile(dense_model(random(4, 4))), [], scoping.instrument
    monkeypatch.setattr(scoping, "instrument", lambda *args: plans.append(1) or instrument(*args))
    with browser.new_page() as page:
        with serve_scope(model) as server:
            for _ in range(2):
                page.goto(server.url)
                wait_for_scope(page)
        assert len(plans) == 1
        expect(page.locator("#notice")).to_contain_text("Trying again")
        with serve_scope(model, urlsplit(server.url).port):
            wait_for_scope(page)


def test_the_banner_goes_when_a_healthy_model_takes_the_port(browser):
    x = -1 - random(4) ** 2
    broken, healthy = (gk.compile(onnx_model([make_node(op, ["x"], ["y"])], {"x": x}, ["y"])) for op in ("Sqrt", "Exp"))
    with browser.new_page() as page:
        with serve_scope(broken) as server:
            page.goto(server.url)
            wait_for_scope(page)
            broken(x)
            expect(page.locator("#alarm")).to_contain_text("First NaN")
        with serve_scope(healthy, urlsplit(server.url).port):
            expect(page.locator("#status")).to_contain_text("Waiting for the model")
            healthy(x)
            wait_for_run(page, 0)
            expect(page.locator("#alarm")).to_be_hidden()
            expect(page.locator(".first-nan")).to_have_count(0)


def test_a_page_keeps_its_token_from_another_users_server(browser, monkeypatch, tmp_path):
    model, asked = gk.compile(dense_model(random(4, 4))), []
    with browser.new_page() as page:
        with serve_scope(model) as server:
            assert page.goto(server.url.partition("?")[0]).status == 403
            page.goto(server.url)
            wait_for_scope(page)
        monkeypatch.setattr("graphkiln.instruments.tokens.user_state_path", lambda _: tmp_path)
        page.on("request", lambda request: asked.append(f"{request.url} {request.headers}"))
        with serve_scope(model, urlsplit(server.url).port):
            expect(page.locator("#notice")).to_contain_text("does not know the page's token")
    assert asked
    assert "token=" not in " ".join(asked)


def test_a_pause_holds_the_history_and_the_ranking(view):
    page = view(recording := Recording())
    recording.play(0, [node("a", rms=2), node("b")])
    wait_for_run(page, 0)
    page.click("#pause")
    for seq in range(1, 12):
        recording.play(seq, [node("a", rms=3), node("b", rms=9)])
    page.wait_for_timeout(500)
    page.keyboard.press("Escape")  # It paints again.
    expect(page.locator("#details .link small")).to_have_text(["2", "1"])
    enter(page, "#search", "b")
    expect(page.locator("#details")).to_contain_text("1 to 1")
    page.click("#pause")
    expect(page.locator("#details")).to_contain_text("1 to 9")


def test_a_reloaded_tab_keeps_the_scope(view, browser, monkeypatch):
    monkeypatch.setattr("graphkiln.instruments.turns._GRACE_S", 60)
    page = view(gk.compile(dense_model(random(4, 4))))
    url = page.url
    with browser.new_page() as waiting:
        waiting.goto(url)
        expect(waiting.locator("#notice")).to_contain_text("Another reader")
        page.goto(url.replace("/?", "/viewer.css?"))  # A slow reload.
        waiting.wait_for_timeout(1000)
        page.goto(url)
        wait_for_scope(page)
        expect(waiting.locator("#notice")).to_contain_text("Another reader")
        monkeypatch.setattr("graphkiln.instruments.turns._GRACE_S", 0)
        page.goto("about:blank")
        wait_for_scope(waiting)


@pytest.mark.parametrize("layer", ["blk.{}.out", "/h.{}/Add", "layers.{}.Add", "/blocks_{}/Add"])
def test_a_layer_is_found_under_any_name(view, layer):
    page = view(recording := Recording())
    recording.play(0, [node(name) for name in ("width.3", layer.format(13), layer.format(30), layer.format(3))])
    wait_for_run(page, 0)
    enter(page, "#search", "layer 3")
    expect(page.locator("#matches")).to_contain_text("Matches: 1")
    expect(page.locator("#details .name")).to_have_text(layer.format(3))


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("viewed") / "m.gguf", types={"token_embd": "Q8_0"})


@pytest.fixture
def quantized(gguf):
    with closing(gk.LanguageModel(gguf, threads=1, context=4096, sequences=2)) as llm:
        yield llm


def one_step(llm):
    llm.reset()
    "".join(llm.generate("a", max_tokens=1))


def test_a_kernels_result_is_shown_under_its_own_name(view, quantized):
    with quantized.model.scope() as scope:
        one_step(quantized)
        values = {each["name"]: each["stats"]["rms"] for each in scope.next_frame()["nodes"] if each.get("stats")}
    page = view(quantized)
    page.select_option("#mode", "kernels")
    wait_for_scope(page)
    one_step(quantized)
    wait_for_run(page, 0)
    page.fill("#search", "blk 1")
    shown = [name for name in page.locator("#matches .link span").all_text_contents() if name in values]
    assert "blk.1.out" in shown
    assert "blk.1.ffn_down" not in shown  # It is that kernel's main node, before the residual is added.
    for name in shown:
        page.locator(f"#matches .link:has(bdi:text-is('{name}'))").click()
        expect(page.locator("#details .name").first).to_have_text(name)
        assert float(page.locator("#details dd").nth(3).text_content()) == pytest.approx(values[name], rel=1e-3)
    page.fill("#search", "token_embd")
    for link in page.locator("#matches .link").all():
        link.click()
        assert "uint8" not in (details := page.locator("#details").text_content()) or "Statistics" not in details


@pytest.mark.parametrize("mode", ["values", "kernels"])
def test_no_scope_copies_the_kv_cache(view, quantized, mode):
    def caches():
        state = quantized.model.session.shared._state
        return {name: (held.array.ctypes.data, held.array.size) for name, held in state.items() if "cache" in name}

    quantized.eval([5] * 1000)  # The cache grows, and keeps that room.
    one_step(quantized)
    before = caches()
    page = view(quantized)
    page.select_option("#mode", mode)
    wait_for_scope(page)
    "".join(quantized.generate("b", max_tokens=1))
    wait_for_run(page, 0)
    assert caches() == before
    executor, trace = quantized.model.session.shared.observed
    made = [each for each in executor.plan.buffers if each.place in (Place.KEPT, Place.SUMMARY)]
    assert max(np.prod(trace.sizes.shape(each.shape)) for each in made) < min(size for _, size in before.values())


@pytest.mark.parametrize("way_in", ["token", "key"])
def test_a_served_model_asks_for_a_request(browser, quantized, way_in):
    with closing(Server("127.0.0.1", 0, "secret")) as server, ThreadPoolExecutor(1) as thread:
        url = server.viewer_url if way_in == "token" else server.url.replace("//", "//me:secret@")
        running = thread.submit(server.run, quantized, "tiny", 1, True)
        try:
            with browser.new_page() as page:
                page.goto(url)
                expect(page.locator("#notice")).to_contain_text("Send the server a request", timeout=240_000)
                body, key = {"prompt": "a", "max_tokens": 1}, {"Authorization": "Bearer secret"}
                assert page.request.post(f"{server.url}/v1/completions", data=body, headers=key).ok
                wait_for_run(page, 0)
        finally:
            server.stop()
            running.result(120)
