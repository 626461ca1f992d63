"""The programs in examples/ run. embed_corpus.py does so in api/test_predictor.py, whose Ray keeps to this machine."""

import re
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from examples import speak, stream_codec, transcribe

CONFIG = {
    "phoneme_id_map": {symbol: [number] for number, symbol in enumerate("_^$ab")},
    "inference": {"noise_w": 3, "noise_scale": 1, "length_scale": 2},
    "num_speakers": 1,
}


def test_the_examples_are_those_that_are_run_and_use_only_public_names():
    texts = {path.stem: path.read_text() for path in Path(speak.__file__).parent.glob("*.py")}
    assert set(texts) == {"embed_corpus", "speak", "stream_codec", "transcribe"}
    assert set(re.findall(r"\b(?:gk\.|graphkiln\.|graphkiln import )(\w+)", "".join(texts.values()))) <= {*gk.__all__}


@pytest.mark.models
def test_the_streamed_codec_matches_the_whole_signal(capsys):
    stream_codec.main()
    assert "The 48000 samples match" in capsys.readouterr().out


@pytest.mark.models
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_transcribe_hears_what_was_said(tmp_path, capsys):
    subprocess.run(
        ["espeak-ng", "-s", "140", "-w", path := tmp_path / "said.wav", "One, two, three. Good morning."], check=True
    )
    transcribe.main([str(path)])
    assert "good morning" in capsys.readouterr().out.lower()


@pytest.mark.models
def test_speak_writes_speech(tmp_path):
    speak.main(["-o", str(path := tmp_path / "speech.wav")])
    with wave.open(str(path)) as wav:
        assert (wav.getnchannels(), wav.getframerate()) == (1, 22050)
        samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16) / 32768
    assert 2 < len(samples) / 22050 < 6
    assert samples.std() > 0.02
    assert np.corrcoef(samples[1:], samples[:-1])[0, 1] > 0.5  # Noise would have none.


def test_speak_spells_phonemes_as_piper_does():
    feeds = {name: value.tolist() for name, value in speak.feeds_for("ba", CONFIG).items()}
    assert feeds == {"input": [[1, 0, 4, 0, 3, 0, 2]], "input_lengths": [7], "scales": [1, 2, 3]}
    with pytest.raises(SystemExit, match=r"no phonemes for \['Q'\]"):
        speak.feeds_for("aQ", CONFIG)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_speak_has_the_phonemes_of_its_sentence():
    assert speak.phonemize(speak.SENTENCE, "en") == speak.PHONEMES


def test_speak_says_what_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="needs the espeak-ng program"):
        speak.phonemize("Hello.", "en")
    with pytest.raises(SystemExit, match=r"settings from .*absent\.onnx\.json"):
        speak.main(["--voice", str(tmp_path / "absent.onnx")])
