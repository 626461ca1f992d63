"""A model's inputs, from the command line's files and lengths."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.tensor_files import read_arrays
from graphkiln.cli.terminal import note
from graphkiln.instruments.seeding import seeded_input
from graphkiln.ir import dims
from graphkiln.ir.dims import Symbol
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.signature import TensorSpec, as_input
from graphkiln.ir.text.syntax import format_type


def gather_feeds(
    specs: Sequence[TensorSpec], files: Sequence[str], lengths: Sequence[str], seed: int | None
) -> dict[str, Any]:
    """What the files leave out is seeded, but only on request: a forgotten mask must not become noise."""
    feeds: dict[str, Any] = {}
    for argument in files:
        for name, value in _read(specs, argument).items():
            if name in feeds:
                raise GraphkilnError(f"input {name!r} is given twice")
            feeds[name] = value
    given = {spec: as_input(spec, feeds[spec.name]) for spec in specs if spec.name in feeds}
    sizes = choose_sizes(specs, lengths, given)
    if (missing := [spec for spec in specs if spec not in given]) and (not files or lengths or seed is not None):
        rng = np.random.default_rng(seed or 0)
        seeded = {spec.name: seeded_input(rng, spec, sizes) for spec in missing}
        note("seeded " + ", ".join(f"{name}: {format_type(x.dtype, x.shape)}" for name, x in seeded.items()))
        feeds |= seeded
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
        if path.suffix.lower() == ".wav" and name in names:  # A sound has no batch axis of its own.
            spec = specs[names.index(name)]
            content = np.array(content, spec.dtype if kind(spec.dtype) in "fs" else None, ndmin=len(spec.shape))
        return {name: content}
    if name is None:
        return content
    if name not in content and len(content) != 1:
        raise GraphkilnError(f"{path} holds {list(content)}, and none is named {name!r}")
    return {name: content.get(name, next(iter(content.values())))}
