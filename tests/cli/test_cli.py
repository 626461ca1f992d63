"""Each command, on a small model."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.cli.main import main
from tests.cli.lookup import EXPECTED, IDS, TABLE
from tests.llm import tiny
from tests.support import assert_close, dense_model, onnx_model, random


def test_seeded_inputs_repeat(cli):
    first, again, other = (
        json.loads(cli(f"run m.onnx --dim seq=7 --json --seed {seed}"))["outputs"] for seed in (1, 1, 2)
    )
    assert first["y"]["shape"] == [1, 7, 20]
    assert first == again != other


def test_the_seed_reaches_random_ops(cli):
    onnx.save(onnx_model([make_node("RandomNormalLike", ["x"], ["y"])], {"x": TABLE}, ["y"]), "noise.onnx")
    np.save("x.npy", TABLE)
    default, zero, other = (cli(f"run noise.onnx -i x.npy {seed}") for seed in ("", "--seed 0", "--seed 1"))
    assert default == zero != other


@pytest.mark.parametrize("command", ["run", "bench", "dump", "check", "profile", "tune --budget 0.01"])
def test_a_model_from_the_hub(cli, monkeypatch, command):
    files = {("owner/repo", "onnx/model.onnx", "v2"): "m.onnx"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file, revision: files[repo, file, revision])
    assert json.loads(cli(f"{command} hf://owner/repo@v2/onnx/model.onnx --no-winograd --json"))


def test_bench(cli):
    report = json.loads(cli("bench m.onnx --dim batch=2 --iterations 3 --threads 1 --json"))
    assert (report["threads"], report["stats"]["n_steps"]) == (1, 2)
    assert 0 < report["min_ms"] <= report["median_ms"]
    assert "4 nodes in 2 steps" in cli("bench m.onnx")


@pytest.mark.parametrize(
    ("stage", "shown"),
    [
        ("graph", "constant(value=..., names=['table'])"),
        ("optimized", "float32[batch * sequence, 20] = matmul("),
        ("fused", "stored because: matmul 'project' reads it from memory"),
        ("memory", "0          160       0-1  ##"),
        ("source", "store(out + col + row * 20, tanh("),
        ("asm", ".globl"),
    ],
)
def test_dump(cli, stage, shown):
    text = cli(f"dump m.onnx --stage {stage} --dim seq=5")
    assert shown in text
    assert "\x1b" not in text
    assert json.loads(cli(f"dump m.onnx --stage {stage} --json"))


def test_dump_for_a_gpu_needs_none(cli):
    assert "tl.dot(" in cli("dump m.onnx --device cuda --arch sm_90 --stage source")
    assert "tl.float16" in cli("dump m.onnx --device cuda --precision float16 --stage source")
    listing = cli("dump m.onnx --device cuda --arch sm_80 --stage asm")
    assert re.search(r"// \d+ registers, 0 bytes spilled, \d+ bytes of shared memory", listing)
    assert ".target sm_80" in listing
    assert "arena 128 B" in cli("dump m.onnx --device cuda --stage memory --dim seq=4")


def test_dump_counts_the_programs_of_each_launch(cli):
    assert re.search(r"programs: .*seq", cli("dump m.onnx --device cuda --stage fused"))
    few, many = (
        json.loads(cli(f"dump m.onnx --device cuda --stage launches --dim seq={seq} --json"))["launches"]
        for seq in (1, 100_000)
    )
    assert all(launch["programs"] == 1 for launch in few)
    assert all(launch["programs"] > 132 and 0 < launch["occupancy"] <= 1 for launch in many)
    assert re.search(
        r"sequence = 1\nstep +programs.*occupancy.*\n +0 +1 .*%", cli("dump m.onnx --device cuda --stage launches")
    )
    assert "is for a GPU" in cli("dump m.onnx --stage launches", fails=True)


def test_dump_shows_the_splits(cli):
    square = [make_node("Abs", ["x"], ["a"]), make_node("MatMul", ["a", "a"], ["y"], "square")]
    onnx.save(onnx_model(square, {"x": np.eye(2)}, ["y"]), "double.onnx")
    text = cli("dump double.onnx --device cuda --stage fused")
    assert re.search(r"(?s)copy 'a' to the CPU.*on cpu because: node 'square'.*copy 'y' to the GPU", text)
    assert "needs the CPU" in cli("run double.onnx --device cuda-sim --no-cpu-fallback", fails=True)


@pytest.mark.parametrize("stage", ["graph", "optimized", "fused"])
def test_dump_for_graphviz(cli, stage):
    text = cli(f"dump m.onnx --stage {stage} --format dot")
    assert (text.count("subgraph"), "[red]embed" in text) == (2 * (stage == "fused"), True)
    if shutil.which("dot"):
        assert (
            "squash" in subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, text=True, check=True).stdout
        )


def test_profile(cli):
    assert re.search(r"(?s)2 steps.*by op.*of roofline.*project", cli("profile m.onnx --dim seq=9 --trace t.json"))
    assert json.loads(Path("t.json").read_text())["traceEvents"]
    assert json.loads(cli("profile m.onnx --json --device cuda-sim"))["steps"][0]["nodes"] == ["[red]embed"]


def test_tune(cli):
    assert "the whole model" in cli("tune m.onnx --budget 0.2 --tuning t.json")
    assert json.loads(cli("tune m.onnx --budget 0.2 --device cuda-sim --json"))["path"] is None


def test_doctor(cli):
    report = json.loads(cli("doctor --json"))
    assert report["cpu_roofline"]["gflops"] > 0 < report["cpu_roofline"]["gbps"]
    assert {"cpu", "threads", "gpu", "cache"} < set(report)


class TestCheck:
    @pytest.fixture
    def finding(self, cli, capsys):
        return lambda line: cli(f"check {line} --json", fails=True) and json.loads(capsys.readouterr().out)

    @pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
    def test_traces_a_nan_in_a_weight_to_its_first_node(self, cli, finding, device):
        assert "all 2 kernel results agree" in cli(f"check m.onnx --dim seq=5 --device {device}")
        model = onnx.load("m.onnx")
        model.graph.initializer[1].CopyFrom(
            onnx.numpy_helper.from_array(np.where(np.eye(8, 20, 19), np.nan, TABLE.T), "head")
        )
        onnx.save(model, "m.onnx")
        first = {"node": "project", "op": "MatMul", "value": "logits", "n_nan": 3, "n_inf": 0, "inherited_from": "head"}
        assert finding(f"m.onnx -i all.npz --device {device}") == {"diverges": None, "non_finite": first}

    def test_blames_no_mask_but_what_goes_wrong_after_one(self, cli, finding):
        nodes = [
            make_node("Where", ["keep", "p", "never"], ["masked"], "mask"),
            make_node("Softmax", ["masked"], ["y"], "softmax"),
        ]
        nodes += [make_node("Log", ["p"], ["logs"], "log"), make_node("Mul", ["logs", "p"], ["terms"], "entropy")]
        inputs = {"keep": ("bool", [2]), "p": ("float32", [2])}
        onnx.save(onnx_model(nodes, inputs, ["masked", "y", "terms"], {"never": np.float32(-np.inf)}), "mask.onnx")
        for name, (keep, p) in {
            "healthy": ([0, 1], [1, 2]),
            "none": ([0, 0], [1, 2]),
            "zero": ([0, 1], [0, 2]),
        }.items():
            Path(f"{name}.json").write_text(json.dumps({"keep": keep, "p": p}))
        assert "no node makes a NaN" in cli("check mask.onnx -i healthy.json")
        blamed = [finding(f"mask.onnx -i {name}.json")["non_finite"]["node"] for name in ("none", "zero")]
        assert blamed == ["softmax", "log"]

    def test_names_the_first_kernel_that_diverges(self, finding, monkeypatch, empty_cache):
        pack = CpuBackend.pack
        monkeypatch.setattr(CpuBackend, "pack", lambda *args: pack(*args) * np.float32(1.01))
        wrong = finding("m.onnx -i all.npz")["diverges"]
        assert (wrong["step"], wrong["value"], wrong["nodes"][0]) == (1, "y", "project")


def test_run_on_the_simulator(cli):
    cli("run m.onnx -i all.npz -o y.npy --device cuda-sim")
    assert_close(np.load("y.npy"), EXPECTED)


@pytest.mark.parametrize("stage", ["graph", "optimized"])
def test_a_dumped_graph_runs(cli, stage):
    cli(f"dump m.onnx --stage {stage} -o m.gkir")
    cli("run m.gkir -i all.npz -o y.npy")
    assert_close(np.load("y.npy"), EXPECTED)


def test_cache_clears_only_its_own_files(cli, empty_cache):
    cli("run m.onnx")
    (notes := empty_cache / "models" / "notes.txt").write_text("mine")
    assert json.loads(cli("cache --json"))["models"]["entries"] == 1
    assert "capped at 20.0 GiB" in cli("cache")
    assert "cleared" in cli("cache clear")
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == [notes]


def test_demo(cli):
    assert json.loads(cli("demo --json"))["relative_error"] < 1e-5
    assert "It matches NumPy" in cli("demo")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "cannot read absent.onnx"),
        ("dump all.npz", "all.npz: this is not an ONNX model"),
        ("run m.onnx -i ids.npy", "input 'scale' is missing"),
        ("run m.onnx -i two.npy", "two.npy does not say which"),
        ("run m.onnx -i all.npz -i ids.npy", "input 'ids' is given twice"),
        ("run m.onnx -i ids=two.npy --seed 0", "input 'ids' has dtype float32"),
        ("run m.onnx -i m.onnx", "m.onnx is not a file of arrays"),
        ("run m.onnx -i far.json", "node '[red]embed': index 20 is out of range"),
        ("run m.onnx -i half.json", "1.5 at [0, 0] does not fit int64"),
        (f"run m.onnx -i {'long' * 99}.npy -o {'long' * 99}.npy", "too long"),
        ("run m.onnx --dim width=3", "['batch', 'sequence']"),
        ("run m.onnx --dim seq", "NAME=LENGTH"),
        ("run m.onnx -i all.npz --dim seq=9", "conflicts with sequence = 3"),
        ("run m.onnx --value logit", "did you mean 'logits'"),
        ("run m.onnx --value y --value logits -o y.npy", "can hold one array"),
        ("run m.onnx --value y --value logits -o y.wav", "choose with --value"),
        ("scope hf://owner", "write hf://owner/repo/file"),
        ("run m.onnx -i all.npz -o all.npz", "is also read by this command"),
        ("run m.onnx -o absent/y.npy", "cannot write absent/y.npy"),
        ("dump m.onnx --device cuda --arch hopper", "write it as sm_80"),
        ("run m.onnx --precision half", "precision must be one of"),
        ("bench m.onnx --threads 0", "threads must be"),
    ],
)
def test_errors_are_one_line(cli, line, message):
    Path("far.json").write_text('{"ids": [[20]], "scale": [1]}')
    Path("half.json").write_text('{"ids": [[1.5]], "scale": [1]}')
    error = cli(line, fails=True)
    assert message in error
    assert "\n" not in error


def test_the_installed_command():
    done = subprocess.run(
        [Path(sys.executable).with_name("graphkiln"), "run", "absent.onnx"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_generate_streams_text_and_reports_its_speed(cli, capsys, monkeypatch):
    text = "".join(gk.LanguageModel(tiny.write("m.gguf")).generate("Hi", 9, 1.5, 0.9, 3, chat=True))
    line = "generate m.gguf Hi --max-tokens 9 --temperature 1.5 --top-p 0.9 --seed 3 --chat"
    assert json.loads(cli(f"{line} --json")).items() >= {"text": text, "tokens": 9}.items()
    assert "context is full" in cli(f"{line} --context 4", fails=True)
    assert "not a GGUF file" in cli("generate m.onnx Hi", fails=True)

    monkeypatch.setattr("graphkiln.llm.tokenizer.Tokenizer.spelling", lambda *_: "é\x1b[2J\r\x9b\t\n".encode())
    monkeypatch.setattr(sys, "argv", ["graphkiln", *line.split()])
    with pytest.raises(SystemExit):
        main()
    printed = capsys.readouterr()
    assert printed.out == "é\\x1b[2J\\r\\x9b\t\n" * 9 + "\n"
    assert re.fullmatch(r"read \d+ tokens at [\d.]+ tokens/s, generated 9 at [\d.]+ tokens/s\n", printed.err)


def test_the_instruments_take_a_gguf_file(cli):
    tiny.write("m.gguf", layers=1)
    assert "blk.0.attn_qkv" in cli("dump m.gguf --stage fused")
    assert "agree with the interpreter" in cli("check m.gguf --dim n=5")


def test_quantize_is_opt_in(cli):
    onnx.save(dense_model(random(256, 512)), "dense.onnx")
    cli("run dense.onnx -o exact.npy")
    cli("run dense.onnx -o rounded.npy --quantize q8_0")
    exact, rounded = np.load("exact.npy"), np.load("rounded.npy")
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.02
    assert "dequantize" in cli("dump dense.onnx --stage optimized --quantize q8_0")
    assert "quantize must be 'q8_0'" in cli("bench dense.onnx --quantize q1", fails=True)


def test_compile_writes_a_file_that_the_other_commands_take(cli):
    assert "wrote m.KILN" in cli("compile m.onnx -o m.KILN")
    report = json.loads(cli("compile m.KILN -o logits.kiln --value logits --json"))
    assert report["bytes"] == Path("logits.kiln").stat().st_size
    assert "must end in .kiln" in cli("compile m.onnx -o m.onnx", fails=True)
    assert "is for language models" in cli("compile m.onnx -o m.kiln --context 8", fails=True)
    graph = cli("dump m.onnx")
    Path("m.onnx").unlink()
    for name, expected in (("m.KILN", EXPECTED), ("logits.kiln", TABLE[IDS] @ TABLE.T)):
        cli(f"run {name} -i all.npz -o y.npy")
        assert_close(np.load("y.npy"), expected)
    assert cli("dump m.KILN") == graph
    assert "agree with the interpreter" in cli("check m.KILN -i all.npz")
    assert "with 0 kernels compiled" in cli("bench m.KILN")
    assert "not a GGUF file" in cli("generate m.KILN Hi", fails=True)


def test_a_kiln_keeps_the_options_that_are_not_given(cli):
    onnx.save(dense_model(random(256, 512)), "dense.onnx")
    cli("compile dense.onnx -o gpu.kiln --quantize q8_0 --device cuda-sim")
    assert "dequantize" in cli("dump gpu.kiln --stage optimized --device cpu")
    assert ["tl." in cli(f"dump gpu.kiln --stage source {flag}") for flag in ("", "--device cpu")] == [True, False]


def test_generate_takes_a_kiln(cli):
    tiny.write("m.gguf")
    cli("compile m.gguf -o m.kiln --context 80")
    expected = json.loads(cli("generate m.gguf Hi --max-tokens 9 --chat --context 80 --json"))["text"]
    Path("m.gguf").unlink()
    cli("compile m.kiln -o again.kiln")
    assert json.loads(cli("generate again.kiln Hi --max-tokens 9 --chat --json"))["text"] == expected
    assert "saved with a context of 80, not 99" in cli("generate m.kiln Hi --context 99", fails=True)
