"""WAV files. Any kind is read, and they are written with 16-bit samples."""

import contextlib
import io
import re
import wave
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.terminal import note
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.text.syntax import format_type
from graphkiln.runtime.storage.atomic import writing

SAMPLE_RATE = 24_000  # Of most neural codecs and voices.
_FULL_SCALE = 1 << 15
_MAX_CHANNELS = 8
_MAX_BYTES = (1 << 32) - 44  # The header counts in 32 bits, itself included.
_UNKNOWN_SIZE = 0x7FFF0000  # A writer to a pipe cannot go back to put in the length. It leaves this or more, or 0.


class Sound(NamedTuple):
    samples: Array  # [channels, samples], in [-1, 1].
    rate: int


def decode_wav(data: bytes) -> Sound:
    import soundfile  # type: ignore[import-untyped]

    data = re.sub(rb"(?s)\A(RIFF.{4}WAVE.{0,4096}?data)\0{4}(?!\Z|LIST|id3 )", b"\\1\xff\xff\xff\xff", data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            chunk = "data" if file.frames else "(?:RIFF|data)"
            cut = re.search(rf"^{chunk} : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            if cut and int(cut[2]) < int(cut[1]) < _UNKNOWN_SIZE:
                raise ValueError(f"it has {cut[2]} of its {cut[1]} bytes")
            exact = "float64" if file.subtype in ("DOUBLE", "PCM_32") else "float32"
            return Sound(file.read(min(file.frames, 8 * len(data)), exact, always_2d=True).T, file.samplerate)
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from None


def encode_wav(name: str, array: Array, sample_rate: int) -> bytes:
    codes, loud = _codes(name, _as_signal(name, array))
    _note_clipping(loud, codes.size)
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((codes.shape[1], 2, sample_rate, len(codes), "NONE", ""))
        wav.writeframes(codes.tobytes())
    return file.getvalue()


def written_as_they_come(
    path: Path, name: str, pieces: Iterable[Array], axis: int, sample_rate: int
) -> Iterator[Array]:
    """Passes pieces on once they are written. A pipe gets each at once, and a file appears when it is whole."""
    loud = total = 0
    with contextlib.ExitStack() as stack:
        wav = None
        for piece in pieces:
            codes, clipped = _codes(name, _as_signal(name, piece, axis), total)
            loud, total = loud + clipped, total + codes.size
            if wav is None:
                file = stack.enter_context(writing(path))
                stack.callback(_finish, wav := wave.open(file, "wb"), file.seekable())  # noqa: SIM115
                wav.setparams((codes.shape[1], 2, sample_rate, _UNKNOWN_SIZE // codes.shape[1] // 2 + 1, "NONE", ""))
            wav.writeframesraw(codes.tobytes())
            file.flush()
            yield piece
    _note_clipping(loud, total)


def _finish(wav: wave.Wave_write, seekable: bool) -> None:
    """The true length goes into the header, but for a pipe."""
    with contextlib.nullcontext() if seekable else contextlib.suppress(OSError):
        wav.close()


def _as_signal(name: str, array: Array, time: int | None = None) -> Array:
    """[channels, samples]. Without `time`, the samples lie along the last axis that is longer than 1."""
    moved = array if time is None else np.moveaxis(array, time, -1)
    signal = np.atleast_2d(
        moved.squeeze() if time is None else moved.squeeze(tuple(a for a, n in enumerate(moved.shape[:-1]) if n == 1))
    )
    is_signal = array.ndim > 0 and signal.ndim == 2 and 0 < len(signal) <= _MAX_CHANNELS
    if not is_signal or (kind(array.dtype) not in "fs" and array.dtype != np.int16):
        raise GraphkilnError(
            f"output {name!r} is a {format_type(array.dtype, array.shape)}, which is no signal; a .wav holds floats or"
            f" int16, as [samples] or as [channels, samples] with up to {_MAX_CHANNELS} channels"
        )
    return signal


def _codes(name: str, signal: Array, before: int = 0) -> tuple[Array, int]:
    """[samples, channels] of int16, and how many were clipped."""
    if 2 * (before + signal.size) > _MAX_BYTES:
        raise GraphkilnError(f"output {name!r} is longer than the 4 GiB that a .wav can hold; use .npy")
    if signal.dtype == np.int16:
        return signal.T, 0
    if bad := np.count_nonzero(~np.isfinite(signal := signal.astype(np.float64))):
        raise GraphkilnError(f"output {name!r} has {bad} NaN or infinite samples; `graphkiln check` finds their source")
    codes = np.rint(signal.clip(-1, 1 - 1 / _FULL_SCALE) * _FULL_SCALE)
    return codes.T.astype(np.int16), int(np.count_nonzero(abs(signal) > 1))


def _note_clipping(loud: int, total: int) -> None:
    if loud:
        note(f"clipped {loud} of {total} samples to [-1, 1]")
