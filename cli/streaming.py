"""`graphkiln run --stream`: feeds whole inputs in chunks, or takes outputs in pieces, and writes a .wav as it goes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.cli.audio import written_as_they_come
from graphkiln.cli.tensor_files import write_arrays
from graphkiln.engine.pieces import joined, time_axes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.signature import check_feeds
from graphkiln.model import Model

_CHUNKS, _PIECE = 16, 8192  # By default: into how many an input is cut, and the positions in a piece of output.


def run_in_pieces(
    model: Model, feeds: dict[str, Any], size: int | None, seed: int, output: Path | None, sample_rate: int
) -> dict[str, Array]:
    """Returns the outputs whole."""
    programs = model.session.programs
    axes = time_axes(programs)
    if programs.streams_inputs:
        pieces = _by_chunks(model, feeds, size, seed)
    else:
        pieces = model.iterate(feeds, size or _PIECE, seed=seed)
    if output and output.suffix.lower() == ".wav" and axes:
        ((name, axis),) = axes.items()
        if kept := list(written_as_they_come(output, name, (piece[name] for piece in pieces), axis, sample_rate)):
            return {name: np.concatenate(kept, axis)}
    results = joined(list(pieces) or [model.runner(seed).run(feeds)], programs)
    if output:
        write_arrays(output, results, sample_rate)
    return results


def _by_chunks(model: Model, feeds: dict[str, Any], size: int | None, seed: int) -> Iterator[dict[str, Any]]:
    feeds = dict(zip((spec.name for spec in model.inputs), check_feeds(model.inputs, feeds)[0], strict=True))
    streamed, runner = model.session.executable.plan.streaming.inputs, model.runner(seed)
    length = feeds[streamed[0].name].shape[streamed[0].axis]
    size = size or length // _CHUNKS + 1
    parts = {each.name: np.split(feeds[each.name], range(size, length, size), each.axis) for each in streamed}
    for chunks in zip(*parts.values(), strict=True):
        yield runner.run(feeds | dict(zip(parts, chunks, strict=True)))
    yield runner.flush()
