"""Sound files as people save them, and as `run` writes them."""

import os
import threading

import numpy as np
import pytest
import soundfile

import graphkiln as gk
from graphkiln import ops
from graphkiln.cli.feeds import gather_feeds
from graphkiln.ir.text.printer import to_text
from tests.support import assert_close, graph_of

SAMPLES = np.sin(np.arange(300) / 9, dtype="f") / 2


def read(path, *shape, dtype="float32"):
    return gather_feeds(gk.compile(graph_of(lambda x: x, x=(dtype, shape))).inputs, [str(path)], (), None)["x"]


def run(cli, tmp_path, function, *flags):
    (model := tmp_path / "m.gkir").write_text(to_text(graph_of(function, x=[1, 1, "n"])))
    soundfile.write(tmp_path / "in.wav", SAMPLES, 16_000, "FLOAT")
    cli(f"run {model} -i in.wav -o out.wav {' '.join(flags)}")


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_kind_of_sample(tmp_path, container, subtype):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES, 8000, subtype, format=container)
    assert_close(read(path, "n"), SAMPLES, atol=1e-2 if subtype == "PCM_U8" else 1e-4)


@pytest.mark.parametrize(("riff", "data"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000)])
def test_a_header_that_was_written_before_the_samples(tmp_path, riff, data):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES, 8000)
    whole = path.read_bytes()
    path.write_bytes(whole[:4] + riff.to_bytes(4, "little") + whole[8:40] + data.to_bytes(4, "little") + whole[44:])
    assert_close(read(path, "n"), SAMPLES, atol=1e-4)


def test_channels_go_where_the_input_has_room(tmp_path, capsys):
    soundfile.write(mono := tmp_path / "mono.wav", SAMPLES, 8000)
    soundfile.write(stereo := tmp_path / "stereo.wav", np.stack([SAMPLES, -SAMPLES], 1), 8000)
    assert read(mono, "b", "n", 1).shape == (1, 300, 1)
    assert read(stereo, "b", 2, "n").shape == (1, 2, 300)
    assert not capsys.readouterr().err
    for shape, found in (["b", "n"], (2, 300)), (["b", 1, "n"], (2, 1, 300)):
        assert read(stereo, *shape).shape == found
        assert "as a batch of 2" in capsys.readouterr().err


def test_an_array_takes_the_dtype_if_it_fits(tmp_path):
    for values, dtype in ([0.1, 2], "float32"), (np.int32([1, -2]), "int64"), ([1, 255], "uint8"):
        np.save(path := tmp_path / "x.npy", values)
        assert_close(read(path, 2, dtype=dtype), np.array(values, dtype))
    for values, dtype in ([1e300, 2], "float32"), ([1, -2], "uint8"), ([0.5, 1], "int64"):
        np.save(path, values)
        with pytest.raises(gk.GraphkilnError, match="do not fit"):
            read(path, 2, dtype=dtype)


def smooth(x):
    return ops.conv(x, np.full((1, 1, 5), 0.2, "f"), padding=2)


@pytest.mark.parametrize("flags", ["", "--stream x=2 --chunk 7", "--stream x=-1", "--stream y0=2 --chunk 50"])
def test_a_sound_keeps_its_rate_whole_or_streamed(cli, tmp_path, flags):
    run(cli, tmp_path, smooth, *flags.split())
    samples, rate = soundfile.read(tmp_path / "out.wav")
    assert rate == 16_000
    assert_close(samples, np.convolve(SAMPLES, [0.2] * 5, "same"), atol=1e-4)


def test_a_stream_is_written_to_a_pipe(cli, tmp_path):
    os.mkfifo(pipe := tmp_path / "out.wav")
    reader = threading.Thread(target=lambda: (tmp_path / "heard.wav").write_bytes(pipe.read_bytes()), daemon=True)
    reader.start()
    run(cli, tmp_path, smooth, "--stream", "x=2")
    reader.join()
    assert_close(read(tmp_path / "heard.wav", "n"), np.convolve(SAMPLES, np.float32([0.2] * 5), "same"), atol=1e-4)


@pytest.mark.parametrize("old", [b"an earlier take", None])
@pytest.mark.parametrize("flags", ["", "--stream x=2 --chunk 7", "--stream y0=2 --chunk 7"])
def test_a_stream_that_fails_half_way_leaves_what_was_there(cli, tmp_path, old, flags):
    (tmp_path / "m.gkir").write_text(to_text(graph_of(smooth, x=[1, 1, "n"])))
    np.save("in.npy", np.float32([[[*SAMPLES, np.nan]]]))
    if old:
        (tmp_path / "out.wav").write_bytes(old)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "NaN or infinite" in cli(f"run m.gkir -i in.npy -o out.wav {flags}", fails=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("flags", ["", "--stream x=2"])
def test_a_link_is_written_through(cli, tmp_path, flags):
    (take := tmp_path / "take.wav").write_bytes(b"an earlier take")
    (tmp_path / "out.wav").symlink_to(take)
    run(cli, tmp_path, smooth, *flags.split())
    assert (tmp_path / "out.wav").is_symlink()
    assert soundfile.info(take).frames == len(SAMPLES)
