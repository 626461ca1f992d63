"""A compiled model."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.engine.loading import open_sessions
from graphkiln.engine.pieces import Pieces
from graphkiln.engine.recipe import make_recipe
from graphkiln.engine.session import Handle, Stats
from graphkiln.instruments import timing
from graphkiln.instruments.profile import Profile, standing_observers
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options
from graphkiln.ir.signature import TensorSpec
from graphkiln.runtime.runner import Runner

if TYPE_CHECKING:
    from graphkiln.instruments.scope import Scope


class Model(Handle):
    """What `gk.compile` returns. Any number of threads may call it at once.

    If its ranks or axes depend on its inputs, `outputs` and `stats` are those of the last call.
    """

    _in_pieces: Pieces | None = None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype` and a `shape`."""
        return self._sessions.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._sessions.latest().outputs

    @property
    def stats(self) -> Stats:
        return self._sessions.latest().stats

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays, in the order of `outputs`. If the model has state, all calls of `run` share one copy of it."""
        return self._sessions.run(feeds)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """`run`, with inputs by position or by name. Returns one array, or a tuple if there are several outputs."""
        feeds = dict(zip(names := self._sessions.input_names, args, strict=False), **kwargs)
        if len(feeds) < len(args) + len(kwargs):
            raise GraphkilnError(
                f"the model takes {names}, once each, but got {len(args)} arguments and {list(kwargs)}"
            )
        results = tuple(self.run(feeds).values())
        return results[0] if len(results) == 1 else results

    def runner(self, seed: int = 0) -> Runner:
        """A runner with its own state and working memory. `seed` decides what the model's random ops draw."""
        if not isinstance(seed, int | np.integer):
            raise GraphkilnError(f"a seed must be a whole number, not {seed!r:.60}")
        return self._sessions.runner(int(seed))

    @property
    def delay(self) -> int:
        """With `stream` on an input: by how many of its positions the output may lag behind. Otherwise 0."""
        return self._sessions.latest().executable.plan.wiring.delay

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
        if (pieces := self._pieces()) is None:
            raise GraphkilnError("iterate needs a model that was compiled with `stream` on an output")
        return pieces.iterate(feeds, int(size), seed if seed is None else int(seed))

    def _pieces(self) -> Pieces | None:
        session = self._session
        streamed = session.recipe.options.stream and not session.executable.plan.wiring.streamed
        if streamed and self._in_pieces is None:
            self._in_pieces = Pieces(session.recipe, session.observers)
        return self._in_pieces

    @needs_memory("benchmark the model")
    def benchmark(self, feeds: Mapping[str, Any], warmup: int = 3, iterations: int = 20) -> timing.Timing:
        """Times whole runs, on a GPU with its events. The model's state is not touched."""
        return timing.benchmark(self._sessions.serving(feeds), feeds, warmup, iterations)

    @needs_memory("profile the model")
    def profile(self, feeds: Mapping[str, Any], warmup: int = 2, iterations: int = 5) -> Profile:
        """Times each step, and returns the run with the median total. The model's state is not touched."""
        return timing.profile(self._sessions.serving(feeds), feeds, warmup, iterations)

    @needs_memory("open a scope")
    def scope(self, filter: str | None = None, *, mode: str = "values") -> "Scope":
        """Opens the model's one scope: a frame of statistics after each run, of the values whose names match `filter`.

        In the mode "values", the model switches to a plan that computes each of them, even those that fusion removes.
        In "kernels", it keeps its own kernels, and only their results are seen.
        """
        from graphkiln.instruments.scoping import open_scope

        return open_scope(self._session, filter, mode)

    @needs_memory("save the model")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file for `gk.load`, with the initial state. The model's source must still be as it was."""
        from graphkiln.engine.saving import save

        if not isinstance(path, str | os.PathLike):
            raise GraphkilnError(f"save takes a path, not a {type(path).__name__}")
        save(self._sessions, os.fspath(path))

    def close(self) -> None:
        """Frees the weights, the code and every runner's memory, once the runs in progress have ended."""
        self._sessions.close()
        if self._in_pieces:
            self._in_pieces.close()

    @needs_memory("pickle the model")
    def __reduce__(self) -> tuple[Any, ...]:
        """As the bytes of a `.kiln`, and the state. Pickle's protocol 5 can pass an array without copying it."""
        from graphkiln.engine.saving import pack

        import_module(restore.__module__)  # cloudpickle names a function only if it finds that module loaded.
        data = np.frombuffer(b"".join(pack(self._sessions)), np.uint8)
        return restore, (data, self._sessions.latest().recipe.asked_threads, self._sessions.state())

    @needs_memory("copy the model")
    def __deepcopy__(self, memo: object = None) -> "Model":
        return Model(self._session.copy())

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<Model {self._sessions}>"


@needs_memory("unpickle the model")
def restore(data: Array, threads: int | None, state: Mapping[str, Array]) -> Model:
    from graphkiln.engine.kiln import kiln_in_memory

    recipe = make_recipe(kiln_in_memory(data, "the pickled model"), Options(), threads)
    return Model(open_sessions(recipe, standing_observers()).with_state(state))


restore.__module__ = "graphkiln.pickling"  # The name that pickles of every release give it.
