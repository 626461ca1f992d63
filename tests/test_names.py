"""No name or string of a model reaches generated source, so none can run as code."""

import re

import onnx
import pytest
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.engine.building import plan_for
from graphkiln.engine.devices import open_device
from graphkiln.engine.opening import open_source
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.llm import tiny
from tests.support import HOST, onnx_model, random

MARK = "zqmark"


def text(role):
    """It would end a string or a comment, and its letters survive any cleaning."""
    return f"{MARK}_{role}'\"'''\"\"\"\n{MARK}()\r# {{{MARK}}} %s \\"


def built(_):
    builder = gk.Builder(text("graph"))
    x = builder.input(text("input"), "float32", [f"{MARK}_batch", 8, f"2 * {MARK}_n"])
    ids, state = builder.input(text("ids"), "int64", [f"{MARK}_n"]), builder.state(text("state"), random(8))
    with builder.scope(text("scope")):
        y = builder.name(text("value"), gk.ops.conv(x, random(8, 8, 3), padding=1)).swapaxes(1, 2) @ random(8, 8)
        y = gk.ops.attention(y, y, y).cumsum(1) + y.shape[1]
        y = gk.ops.softmax(gk.ops.scatter(y, gk.ops.take(y, ids, axis=1), ids, axis=1))
        builder.update(state, state + y.sum((0, 1)))
    return builder.build({text("output"): y})


def gkir(folder):
    (path := folder / f"{MARK}.gkir").write_text(to_text(built(folder)))
    assert from_text(path.read_text()).name == text("graph")
    return path


def onnx_file(folder):
    nodes = [
        make_node("MatMul", [text("x"), text("w")], [text("h")], text("dense"), text("doc")),
        make_node("NonZero", [text("h")], [text("places")], text("a length from data")),
        make_node("Neg", [text("places")], [text("y")], text("last")),
    ]
    model = onnx_model(nodes, {text("x"): ("float32", [text("rows"), 8])}, [text("y")], {text("w"): random(8, 8)})
    model.graph.name = model.producer_name = model.doc_string = text("model")
    onnx.save(model, path := folder / f"{MARK}.onnx")
    return path


def gguf_file(folder):
    metadata = {"general.name": text("name"), text("key"): text("value"), "tokenizer.chat_template": text("template")}
    return tiny.write(folder / f"{MARK}.gguf", layers=1, metadata=metadata, types={"": "Q8_0"})


@pytest.mark.parametrize("make", [built, gkir, onnx_file, gguf_file])
def test_no_text_of_a_model_is_in_its_kernels(tmp_path, make):
    graph = open_source(make(tmp_path)).load(None).graph
    for device in (HOST, open_device("cuda", arch="sm_90")):
        sources = [source for own in plan_for(graph, device).sources.values() for source in own]
        assert len(sources) > 2
        assert not re.search(f"{MARK}|blk|token|logits", repr(sources), re.IGNORECASE)


@pytest.mark.parametrize(
    "line",
    [
        "y: float32[32] = dequantize(b, format={!r})",
        "y: float32[1, 1] = attention(x, x, zero_rows={!r})",
        "y: float32[1, 1] = reduce(x, combine={!r}, axes=[0])",
        "y: float32[1, 1] = reduce(x, combine=add, axes=[{!r}])",
        "y: float32[{!r}] = reshape(x)",
        "y: float32 = constant(value=[{!r}])",
        "require(1, {!r}, 1, '')",
    ],
)
def test_an_attribute_that_shapes_a_kernel_takes_no_free_text(line):
    head = "gkir(1, '')\nb: uint8[34] = input(name='b')\nx: float32[1, 1] = input(name='x')\n"
    with pytest.raises(gk.GraphkilnError, match=r"^line 4: "):
        from_text(head + line.format(text("attribute")))
