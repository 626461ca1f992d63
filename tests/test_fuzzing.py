"""Seeded edits of sound files. Whatever a parser makes of one, it raises nothing but a `GraphkilnError`."""

import json
import os
import re
from collections import Counter, defaultdict
from random import Random

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.cli.feeds import gather_feeds
from graphkiln.cli.tensor_files import write_arrays
from graphkiln.engine.addresses import Address
from graphkiln.engine.building import plan_for
from graphkiln.engine.tuning_file import hardware_of, load_tuning
from graphkiln.frontends.families.decoders import build_decoder
from graphkiln.frontends.gguf.checkpoint import open_gguf
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.signature import TensorSpec, check_feeds
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from graphkiln.ir.text.syntax import parse_dim
from graphkiln.llm.chat import render_chat
from graphkiln.llm.tokenizer import Tokenizer
from tests.ir.test_text import FORMAT_1
from tests.llm import tiny
from tests.support import HOST, graph_of, random

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))  # A larger one goes on to new cases.
TOKEN = re.compile(r"\w+|\W")
ODD_WORDS = ["0", "-1", "2", "65", str(2**31), str(2**63 - 1), "1e999", "None", "null", "true", "''", '""', "[]", "{}"]
ODD_BYTES = [b"\0", b"\1", b"\x09", b"\x7f", b"\xff", b"\xff" * 4, b"\xff" * 8, bytes(8)]


def edit_text(rng, text):
    """Mostly a word for another, which keeps the syntax and so reaches further."""
    tokens = TOKEN.findall(text)
    words = [place for place, token in enumerate(tokens) if token[0].isalnum()]
    for place in rng.choices(words, k=rng.choice([1, 1, 2])):
        alike = [tokens[other] for other in words if tokens[other][0].isdigit() == tokens[place][0].isdigit()]
        tokens[place] = rng.choice(rng.choice([alike, alike, ODD_WORDS]))
    if rng.random() < 0.2:
        start = rng.randrange(len(tokens))
        tokens[start : start + rng.randrange(4)] = rng.choices(tokens, k=rng.randrange(3))
    return "".join(tokens)


def edit_bytes(rng, data, places=None):
    edited = bytearray(data)
    for place in rng.choices(places or range(len(data)), k=rng.choice([1, 1, 3])):
        patch = rng.choice([*ODD_BYTES, *[rng.randbytes(1)] * 4])
        edited[place : place + len(patch)] = patch
    return bytes(edited[: rng.randrange(len(data))] if rng.random() < 0.05 else edited)


def fuzz(cases, edit, read):
    """Some edits must pass and some fail, or the test would reach nothing."""
    outcomes = Counter()
    for seed in range(cases * SCALE):
        edited = edit(Random(seed))
        try:
            read(edited)
            outcomes["read"] += 1
        except gk.GraphkilnError:
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}: {edited!r:.3000}")
            raise
    assert len(outcomes) == 2


def through(path, read):
    def write_and_read(data):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        read(path)

    return write_and_read


def network(x, ids):
    y = gk.ops.max_pool(gk.ops.conv(x, random(2, 2, 2), stride=2, padding=1), 2).swapaxes(1, 2)
    y = gk.ops.attention(y, y, gk.ops.concat([y, y[:, ::-1]], axis=2)).cumsum(1)
    return gk.ops.scatter(y, gk.ops.take(y, ids, axis=1), ids, axis=1)


@pytest.mark.parametrize("rich", [False, True])
def test_gkir_as_far_as_source(rich):
    text = to_text(graph_of(network, x=[1, 2, "n"], ids=("int64", [3]))) if rich else FORMAT_1
    fuzz(200, lambda rng: edit_text(rng, text), lambda edited: plan_for(from_text(edited), HOST))


def test_formulas():
    def reads_back(text):
        dim, sizes = parse_dim(text), Sizes(defaultdict(lambda: 7))
        assert sizes(parse_dim(str(dim))) == sizes(dim)

    text = "max(min(n, 512) * 3 - m // 2, 0) % (broadcast(n, k) + 1) // -4"
    fuzz(400, lambda rng: edit_text(rng, text), reads_back)


def test_gguf(tmp_path):
    data = tiny.write(path := tmp_path / "m.gguf", layers=1, types={"": "Q8_0"}).read_bytes()
    sizes, tensors = range(data.index(b"tokenizer.")), data.index(b"token_embd")
    places = [*sizes, *range(tensors, data.index(b"output_norm", tensors) + 50)]
    fuzz(80, lambda rng: edit_bytes(rng, data, places), through(path, lambda path: build_decoder(open_gguf(path), 8)))
    places = range(len(sizes), tensors)
    read = through(path, lambda path: Tokenizer(GgufFile(path).section("tokenizer.")))
    fuzz(40, lambda rng: edit_bytes(rng, data, places), read)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_tokenizer_metadata(model):
    keys = {
        "model": model,
        "pre": "qwen2",
        "tokens": ["<s>", "a", "b", "ab", "é", "<0x0A>"],
        "merges": ["a b"],
        "scores": [0, 1, 2, 3, 4, 5],
        "token_type": [3, 1, 1, 1, 4, 6],
        "bos_token_id": 0,
        "add_bos_token": True,
        "add_space_prefix": False,
    }
    odd = [None, -1, 2**40, 1.5, True, "", "a", "a é", "é b", "ab", [], ["a"], [0], [1.5]]

    def edit(rng):
        key, value = rng.choice(list(keys)), rng.choice(odd)
        if isinstance(keys[key], list) and rng.random() < 0.7:
            place = rng.randrange(len(keys[key]))
            value = [*keys[key][:place], value, *keys[key][place + 1 :]]
        return {f"ggml.{name}": each for name, each in (keys | {key: value}).items()}

    def use(metadata):
        tokenizer = Tokenizer(metadata)
        return list(tokenizer.decode([*tokenizer.encode("<s>ab é\n"), *range(8)], special=True))

    fuzz(200, edit, use)


def test_chat_templates():
    messages = [{"role": "user", "content": "hi"}]
    fuzz(100, lambda rng: edit_text(rng, tiny.TEMPLATE), lambda template: render_chat(template, messages))


def test_tuning_files(tmp_path):
    section = {"kernels": {"matmul_1": {"rows": 6, "depth": 256}}, "plain_attention": ["abc"]}
    text = json.dumps({"format": "graphkiln tuning", "version": 1, "hardware": {hardware_of(HOST): section}})
    read = through(tmp_path / "tuning.json", lambda path: load_tuning(path, HOST, "abc"))
    fuzz(300, lambda rng: edit_text(rng, text), read)


@pytest.mark.filterwarnings("ignore:.*(Python 2|invalid escape|deprecated)")  # NumPy's, about odd headers.
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".json", ".wav"])
def test_input_files(tmp_path, suffix):
    specs = [TensorSpec("x", np.dtype("f"), (2, parse_dim("n")))]
    write_arrays(path := tmp_path / f"x{suffix}", {"x": np.full((2, 3), 0.5, "f")})
    data = path.read_bytes()

    def edit(rng):
        return edit_text(rng, data.decode()) if suffix == ".json" else edit_bytes(rng, data)

    fuzz(400, edit, through(path, lambda path: check_feeds(specs, gather_feeds(specs, [str(path)], (), None))))


def test_hub_addresses():
    fuzz(200, lambda rng: edit_text(rng, "hf://owner/repo@refs/pr/1/onnx/../model.onnx"), Address.parse)
