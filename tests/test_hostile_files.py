"""Files that are made to hurt. Each must be refused clearly, by a process with little memory and little time."""

import io
import json
import re
import struct
import sys
import zipfile

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, parser

from graphkiln.ir.interpreter import interpret
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import graph_of, onnx_model, python, random

READER = """
    import json, resource, signal, sys
    from pathlib import Path
    import gguf, graphkiln as gk, graphkiln.engine.building, graphkiln.frontends.onnx.importer
    from graphkiln.llm.chat import render_chat
    from graphkiln.llm.tokenizer import Tokenizer
    from graphkiln.cli.tensor_files import read_arrays
    from graphkiln.engine.tuning_file import read_file

    READ = {
        ".gkir": lambda path: gk.compile(path, threads=1)(),
        ".onnx": lambda path: gk.compile(path, threads=1)(),
        ".gguf": gk.LanguageModel,
        ".tuning": lambda path: read_file(path, must_exist=True),
        ".jinja": lambda path: render_chat(path.read_text(), [{"role": "user", "content": "hi"}]),
        ".tokens": lambda path: Tokenizer(json.loads(path.read_text())),
    }
    graphkiln.engine.devices.open_device("cpu")
    graphkiln.engine.building.warm_up = lambda *_: None
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30),) * 2)
    signal.signal(signal.SIGPROF, lambda *_: sys.exit("it took too long"))
    messages = {}
    for path in Path(sys.argv[1]).iterdir():
        signal.setitimer(signal.ITIMER_PROF, 20)  # Of CPU time, which a busy machine does not stretch.
        try:
            READ.get(path.suffix, read_arrays)(path)
            messages[path.name] = "accepted"
        except BaseException as error:
            messages[path.name] = f"{type(error).__name__}: {error}"
    print(json.dumps(messages))
"""


def gkir(*lines):
    return "\n".join(["gkir(1, 'g')", *lines, "output('y', y)", "end()"]).encode()


def of_length(formula):
    return gkir(f"y: int8[{formula}] = input(name='x')")


def nested(form, times):
    text = "x"
    for _ in range(times):
        text = form.format(text)
    return text


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def gguf(*parts, tensors=0, keys=1, zeros=0):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + b"".join(parts) + bytes(zeros)


def array_of(kind, count):
    return string("k") + struct.pack("<IIQ", 9, kind, count)


def tensor(name, *shape, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)


def npy(shape, descr="'<f4'"):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header + bytes(16)


def npz(method, claimed=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", npy((4,)))
        archive.infolist()[0].file_size = claimed or len(npy((4,)))
    return file.getvalue()


def safetensors(header):
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text


def wav(channels, nbytes):
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, channels, 8000, 16000, 2, 16)
    return b"RIFF\xff\xff\xff\xffWAVE" + form + b"data" + struct.pack("<I", nbytes) + bytes(8)


def pieces(**keys):
    return json.dumps({f"ggml.{key}": value for key, value in {"model": "llama", "scores": [0], **keys}.items()})


MINS = " + ".join(f"min({', '.join(f'a{i}_{j}' for j in range(8))})" for i in range(8))
DOUBLING = "{%% set n = namespace(s='ab') %%}{%% for _ in range(99) %%}{%% set n.s = n.s %s n.s %%}{%% endfor %%}"


def onnx_of(body, inputs="", constants="", functions=""):
    header = '<ir_version: 10, opset_import: ["": 20, "my": 1]>'
    return parser.parse_model(
        f"{header} g ({inputs}) => (y) <{constants}> {{ {body} }} {functions}"
    ).SerializeToString()


def functions(count, calls):
    """Each calls the next, and the last one itself if `calls` is 1."""
    body = " ".join(f"v{n + 1} = my.F{{0}} (v{n})" for n in range(calls))
    bodies = [*(body.format(n + 1) for n in range(count)), body.format(count) if calls == 1 else "v2 = Neg (v0)"]
    header = '<domain: "my", opset_import: ["": 20, "my": 1]>'
    return " ".join(f"{header} F{n} (v0) => (v{calls}) {{ {text} }}" for n, text in enumerate(bodies))


def loops(depth):
    node = helper.make_node("Identity", ["c"], ["y"])
    for _ in range(depth):
        inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in ("icv", "cy"))
        node = helper.make_node("Loop", ["", "c", "c"], ["y"], body=helper.make_graph([node], "g", inputs, outputs))
    return onnx_model([node], {"c": ("bool", [])}, ["y"]).SerializeToString()


def nested_graphs(depth):
    """As bytes, since protobuf would not go so deep. The fields are AttributeProto.g, .attribute and .node."""
    data = b""
    for field in [6, 5, 1] * depth + [7]:
        size, length = len(data), bytearray()
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        data = bytes([field << 3 | 2, *length, size]) + data
    return data + onnx_of("y = Neg (x)", "float x")


def weight(*shape, **external):
    model = onnx_model([helper.make_node("Neg", ["w"], ["y"])], {}, ["y"])
    entries = [{"key": key, "value": value} for key, value in external.items()]
    model.graph.initializer.add(
        name="w", data_type=1, dims=shape, external_data=entries, data_location=int(bool(entries))
    )
    return model.SerializeToString()


# name: the content, and what the refusal must say
FILES = {
    "parentheses.gkir": (of_length(nested("({})", 500)), "line 2: cannot read"),
    "signs.gkir": (of_length("-" * 100_000 + "1"), "line 2: cannot read"),
    "sum.gkir": (of_length("n" + " + 1" * 100_000), "line 2: cannot read"),
    "product.gkir": (of_length(" * ".join(f"(a{n} + b{n})" for n in range(40))), "line 2: .* more than 4096 terms"),
    "doubling.gkir": (of_length(nested("max({} * (a + b), c)", 50)), "line 2: .* more than 65536 characters"),
    "wide.gkir": (of_length(f"min({', '.join(f'a{n}' for n in range(9999))})"), "line 2: .* more than 64 arguments"),
    "proof.gkir": (of_length(f"max(1, {MINS} - z)"), "which is no axis of any input"),
    "axes.gkir": (
        gkir(f"x: int8[{', '.join(f'a{n} + 1' for n in range(60))}] = input(name='x')", "y: int8 = reshape(x)"),
        "line 3: .* more than 4096 terms",
    ),
    "rank.gkir": (of_length("1, " * 1000), "line 2: a value can have 64 axes, not 1000"),
    "digits.gkir": (of_length(f"max(m, n * {'9' * 400})"), "line 2: cannot read"),
    "wrapping.gkir": (of_length(f"n // {2**64}"), "line 2: .* does not fit 64 bits"),
    "long.gkir": (gkir(f"y: int8[2] = constant(value=[{'1,' * 3_000_000}])"), "line 2: .* more than 2097152 char"),
    "disguised.gkir": (gkir(f"y: int8 = input(name=\"value='{'A' * 3_000_000}'\")"), "more than 2097152 char"),
    "constant.gkir": (gkir(f"y: int8[{2**50}] = constant(value=[1])"), "line 2: y has 1 values"),
    "elements.gkir": (of_length(f"{2**40}, {2**40}"), "no machine can address"),
    "cycle.gkir": (gkir("y: int8 = neg(y)"), "line 2: y is not a value defined above"),
    "binary.gkir": (bytes(range(256)), "not UTF-8"),
    "cycle.onnx": (onnx_of("a = Neg (y) y = Neg (a)"), "depends on itself"),
    "recursion.onnx": (onnx_of("y = my.F0 (x)", "float x", functions=functions(0, 1)), "or a function calls itself"),
    "laughs.onnx": (onnx_of("y = my.F0 (x)", "float x", functions=functions(30, 2)), "more than 1,000,000 nodes"),
    "loops.onnx": (loops(20), "more than 1024 times"),
    "nesting.onnx": (nested_graphs(500), "not an ONNX model"),
    "weight.onnx": (weight(2**31, 2**31), "cannot read tensor 'w'"),
    "parent.onnx": (weight(1, location="../secret"), "outside the model's folder"),
    "absolute.onnx": (weight(1, location="/dev/zero"), "outside the model's folder"),
    "short.onnx": (weight(2**40, location="cycle.onnx"), "is truncated"),
    "elements.onnx": (onnx_of("y = ConstantOfShape (s)", "", f"int64[2] s = {{{2**40}, {2**40}}}"), "no machine can"),
    "axes.onnx": (onnx_of("y = ConstantOfShape (s)", "", f"int64[99] s = {{{'1, ' * 98}1}}"), "more than 64 axes"),
    "indices.onnx": (onnx_of("y = GatherND (x, i)", f"float[2] x, int64[{2**40}] i"), "a fixed length that suits"),
    "scales.onnx": (onnx_of('y = Resize (x, "", s)', f"float[2] x, float[{2**40}] s"), "must be short vectors"),
    "strides.onnx": (onnx_of(f"y = ConvTranspose <strides = [{2**40}]> (x, x)", "float[1, 1, 1] x"), "may multiply to"),
    "keys.gguf": (gguf(keys=2**60, zeros=1000), "claims 1152921504606846976 metadata keys"),
    "tensors.gguf": (gguf(tensors=2**40, keys=0, zeros=1000), "claims 1099511627776 tensors"),
    "name.gguf": (gguf(struct.pack("<Q", 2**63), zeros=99), "truncated or damaged"),
    "bytes.gguf": (gguf(array_of(0, 9_000_000), zeros=9_000_000), "claims 9000000 items"),
    "numbers.gguf": (gguf(array_of(0, 2_000_000), zeros=2_000_000), "architecture 'None' is not supported"),
    "strings.gguf": (gguf(array_of(8, 2_200_000), zeros=8 * 2_200_000), "claims 2200000 items"),
    "nesting.gguf": (gguf(array_of(9, 1), struct.pack("<IQ", 9, 1) * 9999), "array of arrays"),
    "shape.gguf": (gguf(tensor("a", 2**40, 2**40), tensors=1, keys=0, zeros=999), "cannot be parsed"),
    "offset.gguf": (gguf(tensor("a", 4, offset=2**64 - 8), tensors=1, keys=0, zeros=999), "cannot be parsed"),
    "aliases.gguf": (gguf(*(tensor(str(n), 999) for n in range(9)), tensors=9, keys=0, zeros=5000), "overlap"),
    "piece.tokens": (pieces(tokens=["a" * 2_000_000]), "a token of 2000000 characters"),
    "kinds.tokens": (pieces(tokens=["a"], token_type=2**32), "tokenizer is damaged: .* not a list of numbers"),
    "loops.jinja": ("{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "more than 1048576 steps"),
    "recursion.jinja": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    "repeat.jinja": ("{{ 'a' * 10 ** 12 }}", "items in a value"),
    "power.jinja": ("{{ 9 ** (9 ** 9) }}", "bits in a number"),
    "plus.jinja": (DOUBLING % "+", "items in a value"),
    "tilde.jinja": (DOUBLING % "~", "items in a value"),
    "output.jinja": ("{% for _ in range(99999) %}" + "a" * 99999 + "{% endfor %}", "characters of output"),
    "filter.jinja": ("{{ 'a' | center(10 ** 12) }}", "template failed: MemoryError"),
    "nesting.tuning": ("[" * 100_000, "is damaged"),
    "digits.tuning": ("9" * 100_000, "is damaged"),
    "version.tuning": (json.dumps({"format": "graphkiln tuning", "version": [0] * 9999}), "has format"),
    "nesting.json": ("[" * 100_000, "not a valid .json file"),
    "digits.json": ("9" * 100_000, "not a valid .json file"),
    "shape.npy": (npy((2**20, 2**20)), "does not fit in memory"),
    "wrapping.npy": (npy((2**70,)), "not a valid .npy file"),
    "pickle.npy": (npy((1,), "'O'"), "not a valid .npy file"),
    "nesting.npy": (npy("(" * 4000 + ")" * 4000), "not a valid .npy file"),
    "bomb.npz": (npz(zipfile.ZIP_DEFLATED, claimed=2**31), "unpacks to 2147483648 bytes"),
    "bzip2.npz": (npz(zipfile.ZIP_BZIP2), "not compressed as NumPy does it"),
    "header.safetensors": (struct.pack("<Q", 2**62) + b"{}", "not a valid .safetensors file"),
    "shape.safetensors": (
        safetensors({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        "not a valid .safetensors file",
    ),
    "length.wav": (wav(1, 2**30), "not a valid .wav file"),
    "channels.wav": (wav(0, 8), "not a valid .wav file"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_each_is_refused_in_one_short_line(tmp_path, subtests):
    for name, (content, _) in FILES.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    messages = json.loads(python(READER, tmp_path))
    for name, (_, expected) in FILES.items():
        with subtests.test(name):
            assert re.match(f"GraphkilnError: .*{expected}", messages[name]), messages[name][:500]
            assert len(messages[name].replace(str(tmp_path), "")) < 800


def test_a_weight_may_be_longer_than_the_limit_on_a_line():
    weight = random(700, 700)
    graph = from_text(to_text(graph_of(lambda x: x + weight, x=[])))
    np.testing.assert_array_equal(interpret(graph, {"x": 0})["y0"], weight)
