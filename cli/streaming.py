"""`graphkiln run --stream`: feeds whole inputs in chunks, or takes outputs in pieces, and writes a .wav as it goes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli.audio import written_as_they_come
from graphkiln.cli.tensor_files import write_arrays
from graphkiln.ir import dims
from graphkiln.ir.dtypes import Array
from graphkiln.ir.signature import check_feeds
from graphkiln.model import Model

_CHUNKS, _PIECE = 16, 8192  # By default: into how many an input is cut, and the positions in a piece of output.


def run_in_pieces(
    model: Model, feeds: dict[str, Any], size: int | None, seed: int, output: Path | None, sample_rate: int
) -> dict[str, Array]:
    """Returns the outputs whole."""
    if model.session.executable.plan.wiring.streamed:
        pieces, axes = _by_chunks(model, feeds, size, seed), _time_axes(model)
    else:
        pieces, axes = model.iterate(feeds, size or _PIECE, seed=seed), dict(model.session.recipe.options.stream or ())
    if output and output.suffix.lower() == ".wav" and axes:
        ((name, axis),) = axes.items()
        try:
            kept = list(written_as_they_come(output, name, (piece[name] for piece in pieces), axis, sample_rate))
        except OSError as error:
            raise GraphkilnError(f"cannot write {output}: {error.strerror}") from None
        return {name: np.concatenate(kept, axis)}
    if not (listed := list(pieces)):
        listed = [model.runner(seed).run(feeds)]
    results = listed[-1] | {name: np.concatenate([each[name] for each in listed], axis) for name, axis in axes.items()}
    if output:
        write_arrays(output, results, sample_rate)
    return results


def _by_chunks(model: Model, feeds: dict[str, Any], size: int | None, seed: int) -> Iterator[dict[str, Any]]:
    feeds = dict(zip((spec.name for spec in model.inputs), check_feeds(model.inputs, feeds)[0], strict=True))
    streamed, runner = model.session.executable.plan.wiring.streamed, model.runner(seed)
    length = feeds[streamed[0].input].shape[streamed[0].axis]
    size = size or length // _CHUNKS + 1
    parts = {each.input: np.split(feeds[each.input], range(size, length, size), each.axis) for each in streamed}
    for chunks in zip(*parts.values(), strict=True):
        yield runner.run(feeds | dict(zip(parts, chunks, strict=True)))
    yield runner.flush()


def _time_axes(model: Model) -> dict[str, int]:
    """Of the outputs: those whose lengths follow from the chunk's."""
    first = model.session.executable.plan.wiring.streamed[0]
    chunk = dims.as_atom(next(spec for spec in model.inputs if spec.name == first.input).shape[first.axis])
    return {s.name: axis for s in model.outputs for axis, dim in enumerate(s.shape) if chunk in dims.variables(dim)}
