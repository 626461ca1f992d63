"""A model's inputs, from the command line's files and lengths."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.audio import Sound
from graphkiln.cli.tensor_files import read_arrays
from graphkiln.cli.terminal import note
from graphkiln.instruments.seeding import seeded_input
from graphkiln.ir import dims
from graphkiln.ir.dims import Symbol
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.signature import TensorSpec, as_input
from graphkiln.ir.text.syntax import format_type


class Feeds(dict[str, Any]):
    sample_rate: int | None = None  # Of the first sound among them.


def gather_feeds(specs: Sequence[TensorSpec], files: Sequence[str], lengths: Sequence[str], seed: int | None) -> Feeds:
    """What the files leave out is seeded, but only on request: a forgotten mask must not become noise."""
    feeds, by_name = Feeds(), {spec.name: spec for spec in specs}
    for argument in files:
        for name, value in _read(specs, argument).items():
            if name in feeds:
                raise GraphkilnError(f"input {name!r} is given twice")
            if isinstance(value, Sound):
                feeds.sample_rate = feeds.sample_rate or value.rate
            feeds[name] = _fitted(by_name[name], value) if name in by_name else value
    given = {spec: as_input(spec, feeds[spec.name]) for spec in specs if spec.name in feeds}
    sizes = choose_sizes(specs, lengths, given)
    if (missing := [spec for spec in specs if spec not in given]) and (not files or lengths or seed is not None):
        rng = np.random.default_rng(seed or 0)
        seeded = {spec.name: seeded_input(rng, spec, sizes) for spec in missing}
        note("seeded " + ", ".join(f"{name}: {format_type(x.dtype, x.shape)}" for name, x in seeded.items()))
        feeds.update(seeded)
    return feeds


def input_path(argument: str) -> Path:
    """The file in `FILE` or `NAME=FILE`."""
    return Path(argument if os.path.exists(argument) else argument.split("=", 1)[-1])  # noqa: PTH110 (Path.exists can raise)


def choose_sizes(specs: Sequence[TensorSpec], lengths: Sequence[str], given: dict[TensorSpec, Array]) -> Sizes:
    """Each symbol's length: from the arrays, else from `--dim`, else 1."""
    names = list(dict.fromkeys(v.name for spec in specs for dim in spec.shape for v in dims.variables(dim)))
    found = {
        atom.name: length
        for spec, array in given.items()
        for dim, length in zip(spec.shape, array.shape, strict=False)
        if isinstance(atom := dims.as_atom(dim), Symbol)
    }
    for argument in lengths:
        name, length = _parse_length(argument, names)
        if found.setdefault(name, length) != length:
            raise GraphkilnError(f"--dim {argument} conflicts with {name} = {found[name]}, which is already given")
    return Sizes({name: found.get(name, 1) for name in names})


def _parse_length(argument: str, names: list[str]) -> tuple[str, int]:
    start, _, length = (part.strip() for part in argument.partition("="))
    if not length.isdecimal():
        raise GraphkilnError(f"--dim takes NAME=LENGTH, such as seq=128, not {argument!r}")
    matches = [start] if start in names else [name for name in names if name.startswith(start)]
    if len(matches) != 1:
        raise GraphkilnError(f"--dim {start!r} must be, or start, exactly one of the model's lengths: {names}")
    return matches[0], int(length)


def _read(specs: Sequence[TensorSpec], argument: str) -> dict[str, Any]:
    path, names = input_path(argument), [spec.name for spec in specs]
    name = argument.split("=", 1)[0] if path != Path(argument) else None
    content = read_arrays(path)
    if not isinstance(content, dict):
        name = name or (names[0] if len(names) == 1 else path.stem if path.stem in names else None)
        if name is None:
            raise GraphkilnError(f"{path} does not say which of {names} it holds; pass --input NAME={path}")
        return {name: content}
    if name is None:
        return content
    if name not in content and len(content) != 1:
        raise GraphkilnError(f"{path} holds {list(content)}, and none is named {name!r}")
    return {name: content.get(name, next(iter(content.values())))}


def _fitted(spec: TensorSpec, value: Any) -> Any:
    """An array takes the input's dtype if its values fit, as Python's numbers do."""
    if isinstance(value, Sound):
        samples = _laid_out(spec, value.samples)
        return samples.astype(spec.dtype) if kind(spec.dtype) in "fs" else samples
    if (
        not isinstance(value, np.ndarray)
        or value.dtype.kind not in "iuf"
        or value.dtype.newbyteorder("=") == spec.dtype
    ):
        return value
    with np.errstate(all="ignore"):
        fitted = value.astype(spec.dtype)
    floats = kind(spec.dtype) in "fs"
    fits = np.isfinite(fitted) == np.isfinite(value) if floats else (fitted == value) & (value.dtype.kind != "f")
    if not np.all(fits) or kind(spec.dtype) == "b":
        raise GraphkilnError(
            f"input {spec.name!r} has dtype {value.dtype}, whose values do not fit the model's {spec.dtype}"
        )
    return fitted


def _laid_out(spec: TensorSpec, samples: Array) -> Array:
    """A sound has no batch axis of its own. Its channels come last only if the input has just that many there."""
    channels, rank = len(samples), len(spec.shape)
    if rank > 1 and spec.shape[-1] == channels != samples.shape[1] and spec.shape[-2] != channels:
        return np.array(samples.T, ndmin=rank)
    if channels > 1 and rank > 1 and spec.shape[-2] == 1:
        samples = samples[:, None]
    if channels > 1 and samples.ndim == rank and spec.shape[0] != channels:
        note(f"the {channels} channels of the sound for {spec.name!r} are read as a batch of {channels}")
    return np.array(samples[0] if channels == 1 else samples, ndmin=rank)
