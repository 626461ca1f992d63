"""Turns English speech in a .wav file into text, with Whisper tiny. `state="auto"` keeps the decoder's cache."""

import argparse
import sys

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphkiln as gk

REPOSITORY = "Xenova/whisper-tiny"  # OpenAI's weights, as optimum exports them.
RATE, WINDOW, HOP, BANDS, SECONDS, MAX_TOKENS = 16_000, 400, 160, 80, 30, 224
PROMPT, END = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"], "<|endoftext|>"


def read_sound(path: str) -> np.ndarray:
    """Mono, at Whisper's rate."""
    samples, rate = soundfile.read(path, always_2d=True)
    if not (count := round(len(samples) * RATE / rate)):
        return np.zeros(0)
    return np.fft.irfft(np.fft.rfft(samples.mean(1)), count) * (count / len(samples))


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    corners, hertz = np.lib.stride_tricks.sliding_window_view(edges, 3), np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])
    padded = np.pad(np.pad(samples, (0, SECONDS * RATE - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP] * np.hanning(WINDOW + 1)[:-1]
    power = np.log10(np.maximum(filters @ (abs(np.fft.rfft(frames)) ** 2).T, 1e-10))
    return np.float32((np.maximum(power, power.max() - 8) + 4) / 4)[None]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", help="a .wav file")
    samples = read_sound(parser.parse_args(argv).sound)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    encoder = gk.compile(f"hf://{REPOSITORY}/onnx/encoder_model.onnx", outputs=["last_hidden_state"])
    decoder = gk.compile(f"hf://{REPOSITORY}/onnx/decoder_model_merged.onnx", state="auto")
    for start in range(0, len(samples), SECONDS * RATE):
        runner, encoded = decoder.runner(), encoder(log_mel(samples[start : start + SECONDS * RATE]))
        fed, tokens = list(map(tokenizer.token_to_id, PROMPT)), []
        while len(tokens) < MAX_TOKENS and fed != [tokenizer.token_to_id(END)]:
            logits = runner.run({"input_ids": [fed], "encoder_hidden_states": encoded})["logits"]
            tokens += (fed := [int(logits[0, -1].argmax())])
        print(tokenizer.decode(tokens).strip())


if __name__ == "__main__":
    try:
        main()
    except (gk.GraphkilnError, OSError, soundfile.LibsndfileError) as error:
        sys.exit(str(error))
