"""A compiled model."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.engine.programs import Programs
from graphkiln.engine.recipe import make_recipe
from graphkiln.engine.runner import Runner
from graphkiln.engine.session import Handle, Session, Stats
from graphkiln.instruments import timing
from graphkiln.instruments.profile import Profile, standing_observers
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options
from graphkiln.ir.signature import TensorSpec

if TYPE_CHECKING:
    from graphkiln.instruments.scope import Scope


class Model(Handle):
    """What `gk.compile` returns. Any number of threads may call it at once.

    If its ranks or axes depend on its inputs, `outputs` and `stats` are those of the last call.
    """

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype` and a `shape`."""
        return self.session.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.session.interface.outputs

    @property
    def stats(self) -> Stats:
        return self.session.interface.stats

    @property
    def metadata(self) -> dict[str, str]:
        """An ONNX file's `metadata_props`. A `.kiln` keeps them."""
        return dict(self.session.metadata)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays, in the order of `outputs`. If the model has state, all calls of `run` share one copy of it."""
        return self.session.run(feeds)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """`run`, with inputs by position or by name. Returns one array, or a tuple if there are several outputs."""
        names = self.session.input_names
        feeds = dict(zip(names, args, strict=False), **kwargs)
        if len(feeds) < len(args) + len(kwargs):
            raise GraphkilnError(
                f"the model takes {names}, once each, but got {len(args)} arguments and {list(kwargs)}"
            )
        results = tuple(self.run(feeds).values())
        return results[0] if len(results) == 1 else results

    @needs_memory("start a runner")
    def runner(self, seed: int = 0) -> Runner:
        """A runner with its own state and working memory. `seed` decides what the model's random ops draw."""
        if not isinstance(seed, int | np.integer):
            raise GraphkilnError(f"a seed must be a whole number, not {seed!r:.60}")
        return Runner(self.session.programs, int(seed))

    @property
    def delay(self) -> int:
        """With `stream` on an input: by how many of its positions the output may lag behind. Otherwise 0."""
        return self.session.executable.plan.streaming.delay

    @needs_memory("run the model")
    def iterate(
        self, feeds: Mapping[str, Any], size: int = 8192, *, seed: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """With `stream` on an output: what `run` would return, in pieces of about `size` positions as they are made.

        With a `seed`, its random ops draw what those of `runner(seed)` would.
        """
        if not isinstance(size, int | np.integer) or size < 1 or not isinstance(seed, int | np.integer | None):
            raise GraphkilnError(
                f"size must be a positive whole number, and seed a whole one, not {size!r} and {seed!r}"
            )
        if not self.session.programs.streams_outputs:
            raise GraphkilnError("iterate needs a model that was compiled with `stream` on an output")
        return self.session.iterate(feeds, int(size), seed if seed is None else int(seed))

    @needs_memory("benchmark the model")
    def benchmark(self, feeds: Mapping[str, Any], warmup: int = 3, iterations: int = 20) -> timing.Timing:
        """Times whole runs, on a GPU with its events. The model's state is not touched."""
        return timing.benchmark(self.session, feeds, warmup, iterations)

    @needs_memory("profile the model")
    def profile(self, feeds: Mapping[str, Any], warmup: int = 2, iterations: int = 5) -> Profile:
        """Times each step, and returns the run with the median total. The model's state is not touched."""
        return timing.profile(self.session, feeds, warmup, iterations)

    @needs_memory("open a scope")
    def scope(self, filter: str | None = None, *, mode: str = "values") -> "Scope":
        """Opens the model's one scope: a frame of statistics after each run, of the values whose names match `filter`.

        In the mode "values", the model switches to a plan that computes each of them, even those that fusion removes.
        In "kernels", it keeps its own kernels, and only their results are seen.
        """
        from graphkiln.instruments.scoping import open_scope

        return open_scope(self.session.programs, filter, mode)

    @needs_memory("save the model")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file for `gk.load`, with the initial state. The model's source must still be as it was."""
        from graphkiln.engine.saving import save

        if not isinstance(path, str | os.PathLike):
            raise GraphkilnError(f"save takes a path, not a {type(path).__name__}")
        save(self.session.programs, os.fspath(path))

    def close(self) -> None:
        """Frees the weights, the code and every runner's memory, once the runs in progress have ended."""
        self.session.close()

    @needs_memory("pickle the model")
    def __reduce__(self) -> tuple[Any, ...]:
        """As the bytes of a `.kiln`, and the state. Pickle's protocol 5 can pass an array without copying it."""
        from graphkiln.engine.saving import pack

        import_module(restore.__module__)  # cloudpickle names a function only if it finds that module loaded.
        data = np.frombuffer(b"".join(pack(self.session.programs)), np.uint8)
        return restore, (data, self.session.programs.recipe.asked_threads, self.session.state(), 2)

    @needs_memory("copy the model")
    def __deepcopy__(self, memo: object = None) -> "Model":
        return Model(Session(self.session.programs.copy(), self.session.state()))

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<Model {self.session}>"


@needs_memory("unpickle the model")
def restore(data: Array, threads: int | None, state: Mapping[str, Array], state_format: int = 1) -> Model:
    from graphkiln.engine.kiln import kiln_in_memory

    programs = Programs(
        make_recipe(kiln_in_memory(data, "the pickled model"), Options(), threads), standing_observers()
    )
    if state and state_format == 1:
        from graphkiln.engine.old_state import migrate

        state = migrate(state, programs)
    return Model(Session(programs, state))


restore.__module__ = "graphkiln.pickling"  # The name that pickles of every release give it.
