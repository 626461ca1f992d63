"""Files of each released format open, and broken ones are refused. The files in tests/fixtures/ never change."""

import json
import math
import pickle
import struct
from pathlib import Path
from random import Random

import numpy as np
import pytest
import xxhash

import graphkiln as gk
from graphkiln.engine.opening import open_source
from graphkiln.engine.recipe import make_recipe
from graphkiln.engine.tuning_file import load_tuning
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.tuning import Tuning
from tests.support import SIMULATOR, assert_close, dense_model, f32, random

FIXTURES = Path(__file__).parents[1] / "fixtures"
W, X = random(256, 128) / 10, random(3, 256)
Y = np.maximum(X @ W, 0)


@pytest.mark.parametrize("name", ["v1.kiln", "v1.gkir"])
def test_files_of_format_1_give_the_right_values(name):
    model = gk.compile(FIXTURES / name, tuning=FIXTURES / "v1.tuning.json", winograd=False)
    for expected in json.loads((FIXTURES / "v1.outputs.json").read_text()):  # Of two runs, by the interpreter.
        actual = model.run({"x": np.linspace(-1, 1, 96, dtype="f").reshape(3, 32), "extra": 1})
        assert list(actual) == list(expected)
        for output, value in actual.items():
            tolerance = 1e-3 if value.dtype == np.float16 else 1e-5
            assert_close(value, np.array(expected[output], value.dtype), rtol=tolerance)


def test_files_of_format_1_give_their_names_options_and_tuning():
    recipe = gk.load(FIXTURES / "v1.kiln").session.recipe
    assert (list(recipe.graph().names), recipe.graph().source_ops) == (["hidden"], {"dense": "Gemm"})
    assert recipe.options == Options("cpu", "float32", True, False, None, skip_padding=False)
    key = "matmul-869ba2e02258df91"
    assert recipe.source.saved.tunings == {"icelake-server avx512": Tuning({key: {"rows": 2}})}
    assert load_tuning(FIXTURES / "v1.tuning.json", SIMULATOR, "0" * 32) == Tuning({key: {"warps": 2}}, True)


@pytest.mark.parametrize(("version", "advice"), [(3, "upgrade graphkiln"), ("1", "mend"), (None, "mend")])
def test_only_a_later_tuning_file_calls_for_an_upgrade(version, advice, tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps({"format": "graphkiln tuning", "version": version}))
    with pytest.raises(gk.GraphkilnError, match=f"not 1 or 2; {advice}"):
        load_tuning(path, SIMULATOR, "")


def test_a_file_of_format_3_keeps_skip_padding():
    model = gk.load(FIXTURES / "v3.padding.kiln")  # Attention with equal scores gives the mean of the real positions.
    y = model(x=f32([[2, 4], [4, 8], [9, 9]]).reshape(1, 3, 2), mask=np.array([[1, 1, 0]]))
    assert y.tolist() == [[[3, 6], [3, 6], [0, 0]]]


def graph_in(name):
    return open_source(FIXTURES / name).load(None).graph


def test_every_op_is_in_a_fixture():
    """A new op needs a new fixture, so that no later release can change what it means."""
    assert {node.op for path in FIXTURES.glob("*.gkir") for node in graph_in(path.name).nodes} == set(Op)


def test_the_integer_ops_keep_their_meaning():
    feeds, graph = {"x": f32([0.25, 0.75, -9, 200], [1, -1.25, 3.1, 0])}, graph_in("v1.integers.gkir")
    codes = np.uint8([[10, 12, 0, 255], [12, 8, 16, 10]])  # Ties go to even, and the ends saturate.
    expected = {"quantize": codes, "dequantize_linear": f32([0, 1, -5, 122.5], [1, -1, 3, 0])}
    expected["matmul"] = np.int32([[-986, 1519], [36, -470]])
    expected["conv"] = np.int32([[[12, 50], [-986, 1519], [514, 32425], [36, -470]]])
    for actual in (interpret(graph, feeds), gk.compile(graph).run(feeds)):
        assert_close(actual["rounded"], f32([118.5, 0], [3, 0]), rtol=1e-3)
        for name, value in expected.items():
            assert_close(actual[name], value)


def test_bitcast_and_a_range_of_ranks_keep_their_meaning():
    feeds, graph = {"x": f32(1, -2, 0, 0.5)}, graph_in("v1.bits.gkir")
    for actual in (interpret(graph, feeds), gk.compile(graph).run(feeds)):
        assert actual["bitcast"].tolist() == [0x3F800000, 0xC0000000, 0, 0x3F000000]
        assert actual["argsort"].tolist() == [3, 2]


def test_a_sort_keeps_its_meaning():
    feeds, graph = {"x": f32(1, -2, 0, 0.5)}, graph_in("v1.sort.gkir")
    for actual in (interpret(graph, feeds), gk.compile(graph).run(feeds)):
        assert actual["sort"].tolist() == [0, 0.5]


def test_format_2_holds_the_cases_of_a_model():
    model, x = gk.load(FIXTURES / "v2.cases.kiln"), f32([1, 2, 3], [4, 5, 6])
    assert (model(x, [0]).tolist(), model(x, [1]).tolist()) == ([5, 7, 9], [6, 15])


def test_format_2_holds_state_and_stream():
    """The model gives the steps from each value to the next, times the run's number."""
    runner = gk.load(FIXTURES / "v2.stream.kiln").runner()
    assert [runner.run({"x": x})["y"].tolist() for x in ([1.0, 3.0], [7.0])] == [[2], [8]]


def test_the_ops_of_format_1_keep_their_meaning():
    x, i = f32(2.5, -1.25, 0.75), np.array([-7, 2, 5])
    expected = {name: getattr(np, name)(x) for name in ("abs", "floor", "ceil", "round", "sin", "cos", "argsort")}
    expected |= {"neg": -x, "erf": f32(*map(math.erf, x)), "log": np.log(abs(x)), "pow": abs(x) ** 0.5}
    expected |= {"min": x.clip(max=0.5), "max": x.clip(min=0.5), "where": np.where(i < 2, x, 0.5)}
    expected |= {"floor_div": [-4, 1, 2], "trunc_div": [-3, 1, 2], "rem": [-1, 0, 1], "shl": i << 2, "shr": i >> 2}
    expected |= {"invert": ~i, "bit_and": i & 2, "bit_or": i | 2, "bit_xor": i ^ 2}
    expected |= {"eq": i == 2, "ne": i != 2, "lt": i < 2, "le": i <= 2}
    expected |= {"dim": 7, "broadcast": [x, x], "scatter": x[[2, 0, 1]], "either": x, "final": 4 * x}
    expected |= {"attention": f32([0], [np.average(x[:2], weights=np.exp(x[:2]))])}
    actual = interpret(graph_in("v1.ops.gkir"), {"x": x, "i": i})
    assert set(actual) == set(expected)
    for name, value in actual.items():
        assert_close(value, np.asarray(expected[name]))


def test_a_language_model_of_format_1_gives_the_right_logits():
    """The file's program was taken out, to keep it small. The logits are those of transformers."""
    llm = gk.LanguageModel(FIXTURES / "v1.language.kiln")
    first, *rest = llm.tokenize("we'LL pay")
    assert [first, *rest] == [286, 9, 272, 314]
    llm.eval([first])
    assert_close(llm.eval(rest)[:4], f32(-0.3355918, -0.0196849, -0.0431354, -0.0975979))


def test_a_language_model_of_format_2_has_several_sequences_a_window_and_a_cache_of_float16():
    """As above, but the cache's rounding shows."""
    llm = gk.LanguageModel(FIXTURES / "v2.language.kiln")
    assert (llm.context, llm.sequences) == (32, 2)
    llm.eval([7, 8])
    logits = llm.sequence().eval([286, 9, 272, 314, 5])
    assert_close(logits[:4], f32(0.204568, 0.586250, -1.653424, -0.965449), atol=1e-3)


def test_a_language_model_of_format_3_has_pools_and_a_checkpoint_s_tokenizer():
    """It is a Gemma 2, whose window has slid by the end."""
    llm = gk.LanguageModel(FIXTURES / "v3.language.kiln")
    ids = llm.tokenize("we'LL pay")
    assert (llm.context, llm.sequences, ids) == (1000, 2, [286, 9, 272, 314])
    llm.eval(ids * 99)
    assert_close(llm.eval(ids)[:4], f32(1.5844223, -0.7098266, -1.1634197, -1.9525268))


def test_a_pickle_of_format_1_opens_with_its_state():
    state = {"total": np.arange(10, 18, dtype="<f4").view(np.uint8)}
    arguments = pickle.dumps((np.fromfile(FIXTURES / "v1.kiln", np.uint8), 3, state), 2)
    model = pickle.loads(b"cgraphkiln.pickling\nrestore\n" + arguments[2:-1] + b"R.")
    attended = model(np.linspace(-1, 1, 96, dtype="f").reshape(3, 32), 1)[0]
    expected = json.loads((FIXTURES / "v1.outputs.json").read_text())[0]["attended"]
    assert_close(attended, np.array(expected, "f") + 10)


# The container as docs/deploy.md gives it, written apart from the reader.


def taken_apart(data):
    end = 40 + struct.unpack_from("<Q", data, 16)[0]
    index, parts = json.loads(data[40:end]), {}
    for name, nbytes in index["parts"].items():
        end += -end % 128 + nbytes
        parts[name] = data[end - nbytes : end]
    return index, parts


def sealed(index, parts=(), version=1):
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    data = b"\x89KILN\r\n\x1a" + struct.pack("<QQ", version, len(text)) + xxhash.xxh3_128_digest(text) + text
    for part in dict(parts).values():
        data += bytes(-len(data) % 128) + part
    return data


def edited(data, key, change, **manifest):
    """With a part changed, and checksums to match."""
    index, parts = taken_apart(data)
    part = change(parts[index["manifest"][key]])
    parts[name := xxhash.xxh3_128_hexdigest(part)], index["parts"][name] = part, len(part)
    index["manifest"] |= {key: name, **manifest}
    return sealed(index, parts)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    gk.compile(dense_model(W)).save(path := tmp_path_factory.mktemp("kiln") / "m.kiln")
    return path.read_bytes()


@pytest.fixture
def written(tmp_path):
    def write(data):
        (path := tmp_path / "m.kiln").unlink(missing_ok=True)  # A model may still map the last one.
        path.write_bytes(data)
        return path

    return write


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_broken_files_are_refused_by_name(whole, written):
    index, parts = taken_apart(whole)
    assert_close(gk.load(written(sealed(index, parts)))(X), Y)
    later = {"release": "9.0", "program": {"code": "of a later release"}}
    for data, message in [
        (b"", "not a .kiln file"),
        (whole.replace(b"\r\n", b"\n"), "not a .kiln file"),
        (whole[:20], "stops inside its header"),
        (whole[:200], "stops inside its index"),
        (whole[:-1], f"it has {len(whole) - 1} bytes, not {len(whole)}"),
        (flipped(whole, 100), "index fails its checksum"),
        (flipped(whole, whole.index(b"\x7fELF" if b"\x7fELF" in whole else b'{"plan"')), "part at byte .* fails"),
        (whole[:16] + b"\xff" * 8 + whole[24:], "header is impossible"),
        (sealed(index, parts, version=4), "format 4, not 3; upgrade graphkiln"),
        (sealed(b"[" * 100_000), "index is malformed"),
        (sealed({**index, "parts": {"a": 1 << 80, "b": -1 << 80}}), "index is malformed"),
        (sealed({**index, "parts": {}}), "it has no part"),
        (sealed({"manifest": [], "parts": {}}), "manifest is malformed"),
        (edited(whole, "graph", bytes, options={"quantize": "q3_9"}), "quantize must be .* not 'q3_9'"),
        (edited(whole, "graph", lambda text: text.replace(b"matmul", b"fft"), **later), "not an op .graphkiln 9.0"),
    ]:
        with pytest.raises(gk.GraphkilnError, match=rf"m\.kiln: .*{message}"):
            gk.load(written(data))


def test_a_later_release_may_add_to_the_manifest_and_change_the_program(whole, written):
    index, parts = taken_apart(whole)
    index["manifest"] |= {"release": "9.0", "program": {"code": "of a later release"}, "more": 1}
    index["manifest"]["options"] |= {"device": "unheard of", "more": 1}
    assert_close(gk.load(written(sealed(index, parts)))(X), Y)


def test_plain_attention_holds_under_any_digest(whole, written):
    data = edited(whole, "graph", bytes, tuning={"a CPU": {"plain_attention": ["as another release hashed it"]}})
    assert open_source(written(data)).saved.tunings == {"a CPU": Tuning({}, True)}


def test_only_what_is_used_is_checked(whole, written):
    model = gk.load(written(flipped(whole, whole.index(W.tobytes()))))  # The plan has these weights packed.
    assert_close(model(X), Y)
    with pytest.raises(gk.GraphkilnError, match="fails its checksum"):
        model.scope()


def scrambled(value, rng):
    """With one value somewhere inside replaced or removed."""
    if not isinstance(value, dict) or not value or rng.random() < 0.1:
        return rng.choice([None, True, -1, 1 << 70, 0.5, "", "cpu", "\ud800", [], [[]], {}, {"": {}}])
    key = rng.choice(list(value))
    return {k: scrambled(v, rng) if k == key else v for k, v in value.items() if k != key or rng.random() < 0.8}


def test_fuzzed_files_are_refused_or_right(whole, written):
    rng, (index, parts), refused = Random(0), taken_apart(whole), 0

    def spliced(data):
        start = rng.randrange(min(len(data), rng.choice([40, 2000, len(data)])))
        count = rng.randint(1, 8)
        return data[:start] + rng.randbytes(rng.choice([count, count, 0])) + data[start + count :]

    for number in range(600):
        match number % 4:
            case 0:
                data = spliced(whole)
            case 1 | 2:
                data = sealed(scrambled(index, rng), parts)
            case 3:
                data = edited(whole, rng.choice(["graph", "source_ops"]), spliced)
        try:
            recipe = make_recipe(written(data), Options())
            if recipe.source.saved.program(recipe.identity):
                assert_close(gk.load(written(data))(X), Y)
            recipe.source.load(None)
        except gk.GraphkilnError:
            refused += 1
    assert 300 < refused < 600
