"""The formats in which `graphkiln run` reads and writes arrays."""

import json
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx.helper import make_node

from tests.cli.lookup import EXPECTED, IDS, TABLE
from tests.support import assert_close, onnx_model, random


@pytest.mark.parametrize("inputs", ["-i ids.npy -i scale=two.npy", "-i all.npz", "-i all.safetensors", "-i all.JSON"])
def test_run_reads_every_format(cli, inputs):
    assert "float32[1, 3, 20]" in cli(f"run m.onnx {inputs} -o y.npy")
    assert_close(np.load("y.npy"), EXPECTED)


@pytest.mark.parametrize(
    ("suffix", "load"),
    [
        ("npz", np.load),
        ("safetensors", safetensors.numpy.load_file),
        ("json", lambda p: json.loads(Path(p).read_text())),
    ],
)
def test_run_writes_every_format(cli, suffix, load):
    cli(f"run m.onnx -i all.npz --value y --value embedded -o out.{suffix}")
    written = load(f"out.{suffix}")
    assert_close(np.float32(written["y"]), EXPECTED)
    assert_close(np.float32(written["embedded"]), TABLE[IDS])


@pytest.mark.parametrize("name", ["ids.npy", "all.npz", "all.safetensors", "all.JSON"])
def test_a_truncated_input_file_is_named(cli, name):
    whole = Path(name).read_bytes()
    for end in range(0, len(whole), 17):
        Path(name).write_bytes(whole[:end])
        assert f"{name} is truncated" in cli(f"run m.onnx -i {name}", fails=True)


class TestWav:
    @pytest.fixture
    def echo(self, cli):
        """Runs a model that returns its input."""

        def call(x, options="", fails=False):
            onnx.save(onnx_model([make_node("Identity", ["x"], ["y"])], {"x": x}, ["y"]), "echo.onnx")
            np.save("x.npy", x)
            return cli(f"run echo.onnx -i x.npy -o y.wav {options}", fails)

        return call

    def written(self):
        with wave.open("y.wav") as wav:
            samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
            return wav.getframerate(), samples.reshape(-1, wav.getnchannels()).T.tolist()

    @pytest.mark.parametrize("dtype", ["float32", "float16"])
    def test_mono_is_squeezed_and_clipped(self, echo, dtype):
        echo(np.array([[[0, 0.5, -1, 1, 7, -6e4]]], dtype))
        assert self.written() == (24000, [[0, 16384, -32768, 32767, 32767, -32768]])

    @pytest.mark.parametrize("x", [[[1, 2, 3], [4, 5, 6]], [[7]], [[]]])
    def test_int16_is_kept(self, echo, x):
        echo(np.int16([x]), "--sample-rate 8000")
        assert self.written() == (8000, x)

    @pytest.mark.parametrize(
        ("x", "message"),
        [
            (np.float32([0, np.nan, np.inf]), "output 'y' has 2 NaN or infinite samples"),
            (random(1, 80, 30), "float32[1, 80, 30], which is no signal"),
            (random(2, 2, 30), "no signal"),
            (random(), "no signal"),
            (np.arange(9), "int64[9], which is no signal"),
        ],
    )
    def test_what_is_no_sound_leaves_the_old_file(self, echo, x, message):
        Path("y.wav").write_text("old")
        assert message in echo(x, fails=True)
        assert Path("y.wav").read_text() == "old"

    @pytest.mark.parametrize("shape", [(20,), (1, 1, 20), (1, 2, 20)])
    def test_is_read_back_at_the_rank_of_the_input(self, cli, echo, shape):
        echo(x := np.tanh(random(*shape)))
        cli("run echo.onnx -i y.wav -o y.npy")
        assert_close(np.load("y.npy"), x, atol=2**-15)

    def test_a_file_that_was_written_to_a_pipe_is_read_to_its_end(self, cli, echo):
        echo(x := np.tanh(random(6)))
        whole, unknown = Path("y.wav").read_bytes(), b"\xff" * 4
        Path("y.wav").write_bytes(whole[:4] + unknown + whole[8:40] + unknown + whole[44:])
        cli("run echo.onnx -i y.wav -o y.npy")
        assert_close(np.load("y.npy"), x, atol=2**-15)

    def test_a_truncated_file_is_named(self, cli, echo):
        echo(random(6))
        whole = Path("y.wav").read_bytes()
        for end in range(len(whole)):
            Path("y.wav").write_bytes(whole[:end])
            assert "y.wav is truncated" in cli("run echo.onnx -i y.wav", fails=True)
