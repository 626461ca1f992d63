"""WAV files of 16-bit samples."""

import io
import wave

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.terminal import note
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.text.syntax import format_type

SAMPLE_RATE = 24_000  # Of most neural codecs and voices.
_FULL_SCALE = 1 << 15
_MAX_CHANNELS = 8
_MAX_BYTES = (1 << 32) - 44  # The header counts in 32 bits, itself included.


def encode_wav(name: str, array: Array, sample_rate: int) -> bytes:
    signal = np.atleast_2d(array.squeeze())
    is_signal = array.ndim > 0 and signal.ndim == 2 and 0 < len(signal) <= _MAX_CHANNELS
    if not is_signal or (kind(array.dtype) not in "fs" and array.dtype != np.int16):
        raise GraphkilnError(
            f"output {name!r} is a {format_type(array.dtype, array.shape)}, which is no signal; a .wav holds floats or"
            f" int16, as [samples] or as [channels, samples] with up to {_MAX_CHANNELS} channels"
        )
    if 2 * signal.size > _MAX_BYTES:
        raise GraphkilnError(f"output {name!r} is longer than the 4 GiB that a .wav can hold; use .npy")
    if bad := np.count_nonzero(~np.isfinite(signal)):
        raise GraphkilnError(f"output {name!r} has {bad} NaN or infinite samples; `graphkiln check` finds their source")
    if signal.dtype != np.int16:
        if loud := np.count_nonzero(abs(signal) > 1):
            note(f"clipped {loud} of {signal.size} samples to [-1, 1]")
        signal = np.rint(signal.astype(np.float64).clip(-1, 1 - 1 / _FULL_SCALE) * _FULL_SCALE)
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((len(signal), 2, sample_rate, signal.shape[1], "NONE", ""))
        wav.writeframes(signal.T.astype(np.int16).tobytes())
    return file.getvalue()


def decode_wav(data: bytes) -> Array:
    """Floats in [-1, 1), as [samples] or as [channels, samples]."""
    try:
        opened = wave.open(io.BytesIO(data))  # noqa: SIM115
    except wave.Error as error:
        raise ValueError(f"{error}; only 16-bit PCM is supported") from None
    with opened as wav:
        if wav.getsampwidth() != 2:
            raise ValueError(f"its samples have {8 * wav.getsampwidth()} bits, and only 16 are supported")
        channels, frames = wav.getnchannels(), wav.getnframes()
        streamed = frames >= 0x7FFF0000 // (2 * channels)  # A writer to a pipe cannot go back to put in the length.
        codes = np.frombuffer(wav.readframes(min(frames, len(data))), np.int16)
        samples = codes.reshape(-1 if streamed else frames, channels).T / np.float32(_FULL_SCALE)
    return samples[0] if channels == 1 else samples
