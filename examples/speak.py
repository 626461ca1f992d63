"""Speaks a sentence through a Piper voice, into a .wav file, piece by piece. Your own text needs espeak-ng."""

import argparse
import io
import json
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from huggingface_hub import hf_hub_download

import graphkiln as gk

VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "A graph goes into the kiln, and fast code comes out."
PHONEMES = "ɐ ɡɹˈaf ɡəʊz ˌɪntʊ ðə kˈɪln, and fˈast kˈəʊd kˈʌmz ˈaʊt."  # noqa: RUF001


def read_config(voice: str) -> dict:
    name = f"{voice}.json"
    hub = re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/(.+)", name)
    try:
        path = hf_hub_download(hub[1], hub[3], revision=hub[2] and unquote(hub[2])) if hub else name
        config = json.loads(Path(path).read_bytes())
        return {key: config[key] for key in ("audio", "espeak", "inference", "num_speakers", "phoneme_id_map")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read the voice's settings from {name}: {error!r}")


def phonemize(text: str, language: str) -> str:
    """espeak-ng drops the punctuation, which tells a voice where to pause. So it gets one clause at a time."""
    if not shutil.which("espeak-ng"):
        sys.exit("text needs the espeak-ng program; install it (`apt install espeak-ng`), or pass --phonemes")
    clauses = []
    for clause, mark in re.findall(r"(.+?)([.,;:!?]*)(?:(?<=[.,;:!?])\s+|$)", text.strip(), re.S):
        command = ["espeak-ng", "-q", "--ipa", "--stdin", "-v", language]
        done = subprocess.run(command, input=clause, capture_output=True, encoding="utf-8")
        if done.returncode:
            sys.exit(f"espeak-ng failed: {done.stderr.strip()}")
        clauses.append(" ".join(re.sub(r"\([\w-]+\)", "", done.stdout).split()) + mark)  # "(fr)" switches language.
    return " ".join(clauses)


def feeds_for(phonemes: str, config: dict) -> dict:
    table, phonemes = config["phoneme_id_map"], unicodedata.normalize("NFD", phonemes)
    if not phonemes.strip():
        sys.exit("there is nothing to say")
    if unknown := set(phonemes) - table.keys():
        sys.exit(f"the voice has no phonemes for {sorted(unknown)}")
    # "^" starts and "$" ends an utterance, and a blank, "_", lies between any two symbols.
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in table[symbol]]
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    speaker = {"sid": np.array([0])} if config["num_speakers"] > 1 else {}
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32(scales), **speaker}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    words = parser.add_mutually_exclusive_group()
    words.add_argument("text", nargs="?", help=f"default: {SENTENCE}")
    words.add_argument("--phonemes", default=PHONEMES, help="IPA, as espeak-ng writes it, in place of text")
    parser.add_argument("--voice", default=VOICE, help="a path or hf:// address of an .onnx, beside its .onnx.json")
    parser.add_argument("--seed", type=int, default=0, help="each gives another reading")
    parser.add_argument("-o", "--output", type=Path, default="speech.wav")
    args = parser.parse_args(argv)

    config = read_config(args.voice)
    feeds = feeds_for(args.phonemes if args.text is None else phonemize(args.text, config["espeak"]["voice"]), config)
    pieces = gk.compile(args.voice, stream={"output": -1}).iterate(feeds, seed=args.seed)

    rate = config["audio"]["sample_rate"]
    sound = io.BytesIO()  # An older file is spared if the speech fails.
    with wave.open(sound, "wb") as wav:
        wav.setparams((1, 2, rate, 0, "NONE", ""))
        for piece in pieces:  # A player could start on the first.
            wav.writeframes(np.rint(piece["output"].ravel().clip(-1, 1) * 32767).astype(np.int16))
    args.output.write_bytes(sound.getvalue())
    print(f"wrote {wav.getnframes() / rate:.1f} s of speech to {args.output}")


if __name__ == "__main__":
    try:
        main()
    except (gk.GraphkilnError, OSError) as error:
        sys.exit(str(error))
