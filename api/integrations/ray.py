"""`gk.Predictor`: a model as a class for Ray Data's `map_batches`."""

import os
import sys
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiling import load
from graphkiln.engine.session import Session
from graphkiln.model import Model
from graphkiln.runtime.limits import usable_cores
from graphkiln.runtime.threads import resolve_threads

if TYPE_CHECKING:
    from ray import ObjectRef


class Predictor:
    """Adds a model's outputs to each batch, as columns. Its inputs are the columns with their names.

    `model` is a compiled model, a Ray reference to one, or the path of a `.kiln`, so no actor compiles it again.
    In an actor, `threads` defaults to the CPUs that Ray gave that actor.
    """

    def __init__(self, model: "Model | ObjectRef[Model] | str | os.PathLike[str]", threads: int | None = None) -> None:
        ray = sys.modules.get("ray")  # Whoever runs in Ray has imported it.
        threads = _granted_threads(ray) if threads is None else resolve_threads(threads)
        found: object = ray.get(model) if ray and isinstance(model, ray.ObjectRef) else model
        if isinstance(found, str | os.PathLike):
            found = load(found, threads=threads)
        if not isinstance(found, Model):
            raise GraphkilnError(
                f"a Predictor takes a compiled model, `ray.put` of one, or a .kiln path, not a {type(found).__name__}"
            )
        if found.session.shared:
            raise GraphkilnError("the model has state, so its results would depend on which actor gets each batch")
        if threads not in (None, found.session.programs.recipe.threads):
            found = Model(Session(found.session.programs.copy(threads)))
        self.model, self.threads = found, found.session.programs.recipe.threads

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise GraphkilnError(f"a batch must be a dict, not a {type(batch).__name__}; use batch_format='numpy'")
        feeds = {spec.name: _dense(spec.name, batch[spec.name]) for spec in self.model.inputs if spec.name in batch}
        outputs = self.model.run(feeds)
        rows = [len(column) for column in batch.values() if _has_rows(column)][:1]
        for name, output in outputs.items():
            if name in batch and name not in feeds:
                raise GraphkilnError(f"output {name!r} would replace the column of that name; rename or drop that")
            if rows and output.shape[:1] != tuple(rows):
                raise GraphkilnError(
                    f"output {name!r} has shape {list(output.shape)}, so it is no column for a batch of {rows[0]} rows;"
                    " choose others with `outputs=`, or call `predictor.model` from a subclass"
                )
        return {**batch, **outputs}


def _granted_threads(ray: Any) -> int | None:
    """Ray counts hyperthreads and allows fractions. Outside its workers, it has granted nothing."""
    if not (ray and ray.is_initialized() and (context := ray.get_runtime_context()).worker.mode == ray.WORKER_MODE):
        return None
    return max(1, min(int(context.get_assigned_resources().get("CPU", 0)), usable_cores()))


def _has_rows(column: object) -> bool:
    return isinstance(column, Sized) and not isinstance(column, str | bytes) and getattr(column, "ndim", 1) > 0


def _dense(name: str, column: Any) -> Any:
    """Ray hands over a column of lists as an array of arrays or of lists. Lists stay so, to take the input's dtype."""
    if not isinstance(column, np.ndarray) or column.dtype != object:
        return column
    try:
        stacked = np.stack(list(column))
    except ValueError:
        raise GraphkilnError(f"the rows of column {name!r} differ in shape; pad them to one") from None
    return stacked if isinstance(column[0], np.ndarray | np.generic) else stacked.tolist()
