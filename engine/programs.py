"""The set of a model's programs, each under a guard. Saving, tuning and the instruments walk it."""

import copy
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, cast
from weakref import WeakSet

import numpy as np

from graphkiln.base.errors import GraphkilnError, NonFiniteError, NotCompiledError, ScopeTakenError, needs_memory
from graphkiln.base.forks import fork_safe
from graphkiln.engine.cases import Case, Fork
from graphkiln.engine.loading import load, load_cached
from graphkiln.engine.opening import open_source
from graphkiln.engine.recipe import Recipe
from graphkiln.ir.plan.options import Part
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.ir.signature import SharedLengthError, shape_of, unknown_input
from graphkiln.ir.undecided import NoDefaultError, OfInput, UndecidedError
from graphkiln.runtime.executor import Executable, Feeds, Trace

_RECENT = 256  # Calls whose case is remembered. To answer the questions takes as long as a small model's run.

Observer = Callable[[Any, Trace], None]  # It is given the runner after each run, while that is still locked.


@dataclass(frozen=True, eq=False)
class Compiled:
    case: Case
    recipe: Recipe
    executable: Executable
    kernels_compiled: int = 0  # Those that were not in the cache.


class View(NamedTuple):
    """What runners run in the place of each program, and who sees those runs."""

    executable_for: Callable[[Compiled], Executable] = attrgetter("executable")
    observers: tuple[Observer, ...] = ()


class Watcher(Protocol):
    """An instrument that has every runner use plans of its own."""

    closed: bool

    def executable_for(self, program: Compiled) -> Executable: ...
    def observe(self, runner: Any, trace: Trace) -> None: ...
    def close(self) -> None: ...


class _User(Protocol):
    def release(self) -> None: ...


class Programs:
    """A program is compiled when a call first needs it.

    Unless the set `waits`, such a call raises `NotCompiledError` instead, until someone else has called `prepare`.
    """

    def __init__(self, recipe: Recipe, observers: Sequence[Observer] = (), *, waits: bool = True) -> None:
        self.waits = waits
        self._missed: set[Case] = set()  # Those that the cache was asked for in vain.
        self._recipe: Recipe | None = recipe
        self._entries: dict[Case, Compiled | Fork] = {}
        self.observers = tuple(observers)
        self._start()
        self._root: Compiled | Fork | None = self.entry(Case())
        root = self._root
        inputs = root.inputs if isinstance(root, Fork) else root.executable.inputs
        self._required = [spec.name for spec in inputs]
        self._known = {*self._required, *(() if isinstance(root, Fork) else root.executable.defaults)}
        self.fills = {spec: recipe.source.fills[spec.name] for spec in inputs if spec.name in recipe.source.fills}
        self._first_input = inputs[0] if inputs else None
        self.streams_inputs = bool(recipe.options.stream and self.latest().executable.plan.streaming.inputs)
        self.streams_outputs = bool(recipe.options.stream) and not self.streams_inputs
        if self.streams_outputs:
            for part in (Part.HEAD, Part.TAIL):  # Now, so that what cannot stream is refused at the compile.
                self.program(Case(part=part))

    def _start(self) -> None:
        self.view = View(observers=self.observers)
        self.runners: WeakSet[_User] = WeakSet()
        self.lock = fork_safe(threading.RLock())  # Over the runners and the view.
        self._compiling = fork_safe(threading.RLock())  # No run of a program that is there waits for this.
        self._watcher: Watcher | None = None
        self._recent: dict[Hashable, Case] = {}
        self._by_value: frozenset[str] = frozenset()  # The inputs whose values decide a case, as all their shapes do.
        self._last: Case | None = None

    @property
    def recipe(self) -> Recipe:
        """As the model was asked for, with its present tuning."""
        self._check_open()
        return cast(Recipe, self._recipe)

    @property
    def closed(self) -> bool:
        return self._recipe is None

    @property
    def has_run(self) -> bool:
        return self._last is not None

    def _check_open(self) -> None:
        if self._recipe is None:
            raise GraphkilnError("the model is closed")

    @property
    def entries(self) -> dict[Case, Compiled | Fork]:
        return self._entries.copy()

    @property
    def compiled(self) -> list[Compiled]:
        return [entry for entry in self.entries.values() if isinstance(entry, Compiled)]

    def latest(self) -> Compiled:
        """The model's own program, or that of the last call if its ranks or axes depend on its inputs."""
        found = self.entry(self._last or self.usual_case())
        if isinstance(found, Fork):
            raise GraphkilnError(f"{found.undecided}; run it first")
        return found

    def usual_case(self) -> Case:
        """Where the questions that have a usual answer lead. It stands for the model until that is called."""
        case = Case()
        while isinstance(fork := self.entry(case), Fork) and fork.undecided.usual is not None:
            case = case._replace(answers=(*case.answers, fork.undecided.usual))
        return case

    def program(self, case: Case) -> Compiled:
        found = self.entry(case)
        assert isinstance(found, Compiled)
        return found

    def entry(self, case: Case) -> Compiled | Fork:
        return self._entries.get(case) or (self.prepare(case) if self.waits else self._from_cache(case))

    # Choosing

    def filled(self, feeds: Feeds) -> Feeds:
        """With the optional inputs that the call has left out."""
        first = self._first_input
        if not (first and isinstance(feeds, Mapping) and first.name in feeds):
            return feeds  # The program refuses them.
        missing = [spec for spec in self.fills if spec.name not in feeds]
        shape = shape_of(first, feeds[first.name]) if missing else ()
        return {**feeds, **{spec.name: np.full(shape, self.fills[spec], spec.dtype) for spec in missing}}

    def select(self, feeds: Feeds) -> Compiled:
        """The program to try first."""
        has_more = hasattr(feeds, "keys") and len(feeds) > len(self._required)  # The program refuses what is no dict.
        fed = self._overridden(feeds) if has_more else ()
        root = self._overriding(fed) if fed else self._root
        if type(root) is Compiled:
            return root
        asked = self._by_value
        try:
            key = tuple([(n, x if type(x) is int else (x.shape, n in asked and x.tobytes())) for n, x in feeds.items()])
        except AttributeError:  # Not all are arrays.
            key = None
        case = self._recent.get(key) or self._find(feeds, Case(fed=fed))
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        if key and self._by_value == asked:
            self._recent[key] = case
        self._last = case
        return self.program(case)

    def fallback(self, failed: Case, cause: NonFiniteError | SharedLengthError, feeds: Feeds) -> Compiled:
        """The program that serves a call whose run has failed for one of these causes. Any other is raised."""
        if isinstance(cause, SharedLengthError):
            return self.program(self._find_unshared(feeds, failed, cause)._replace(part=failed.part))
        if failed.plain:
            raise cause
        return self.program(failed._replace(plain=True))

    def _overridden(self, feeds: Feeds) -> tuple[str, ...]:
        """The names that a call feeds beyond all the model's inputs, if its source may have defaults for them."""
        recipe = self.recipe
        if not (recipe.source.with_fed and isinstance(feeds, Mapping)) or recipe.options.stream:
            return ()
        extra = feeds.keys() - self._known
        return tuple(sorted(extra)) if all(isinstance(name, str) for name in extra) else ()

    def _overriding(self, fed: tuple[str, ...]) -> Compiled | Fork:
        try:
            return self.entry(Case(fed=fed))
        except NoDefaultError as error:
            raise GraphkilnError(f"{unknown_input(error.name, self._required)}{error.hint}") from None

    def _find(self, feeds: Feeds, case: Case) -> Case:
        try:
            while isinstance(fork := self.entry(case), Fork):
                if isinstance(fork.question, OfInput) and fork.question.wanted == "values":
                    self._by_value |= {fork.question.name}
                case = case._replace(answers=(*case.answers, fork.answer(feeds)))
        except SharedLengthError as mismatch:
            return self._find_unshared(feeds, case, mismatch)
        return case

    def _find_unshared(self, feeds: Feeds, failed: Case, mismatch: SharedLengthError) -> Case:
        """A length's name in an ONNX file is only a hint. In a stream, it says which axes are time."""
        if self.streams_inputs or not self.recipe.source.with_unshared or mismatch.unshared in ((), *failed.unshared):
            raise mismatch
        try:
            return self._find(feeds, Case((*failed.unshared, mismatch.unshared), fed=failed.fed))
        except GraphkilnError as error:
            raise GraphkilnError(f"{mismatch}, and {error}") from None

    # Compiling

    @needs_memory("compile the model")
    def prepare(self, case: Case) -> Compiled | Fork:
        with self._compiling:
            if case not in self._entries:
                self._check_open()
                try:
                    entry = _open(case, self._recipe_for(case))
                except UndecidedError as further:  # The last answer has led to another question.
                    entry = Fork(further, self.entry(case.parent).recipe)
                self._add(case, entry)
            return self._entries[case]

    def _from_cache(self, case: Case) -> Compiled | Fork:
        """A case with answers counts as missing, since only an import can tell its key."""
        if case.answers or case in self._missed:
            raise NotCompiledError(case)
        if found := load_cached(self._recipe_for(case)):
            return self._add(case, Compiled(case, *found))
        self._missed.add(case)
        raise NotCompiledError(case)

    def _add(self, case: Case, entry: Compiled | Fork) -> Compiled | Fork:
        with self.lock:
            self._check_open()
            return self._entries.setdefault(case, entry)

    def _recipe_for(self, case: Case) -> Recipe:
        """Each follows from that of the case with one condition less."""
        if case.plain:
            recipe = self.entry(case._replace(plain=False)).recipe
            return replace(recipe, options=recipe.options.plain(), tuning=replace(recipe.tuning, arithmetic={}))
        if case.part is not Part.WHOLE:
            return replace(self.entry(case._replace(part=Part.WHOLE)).recipe, part=case.part)
        if case.answers:
            fork = self.entry(case.parent)
            assert isinstance(fork, Fork)
            return _answered(fork.recipe, fork.undecided.resume(case.answers[-1]))
        if case.unshared:
            return self.entry(case.parent).recipe.with_unshared(case.unshared[-1])
        if case.fed:
            return self.entry(case.parent).recipe.with_fed(case.fed)
        return self.recipe

    def copy(self, threads: int | None = None) -> "Programs":
        """Code and weights never change, so a copy shares them. Only for other `threads` does it need the source."""
        other: Programs = copy.copy(self)
        other._start()
        other._entries, other._last = self.entries, self._last
        if threads not in (None, self.recipe.threads):
            other._recompile(asked_threads=threads)
        return other

    def adopt(self, tuning: Tuning) -> None:
        """Carries on with every program tuned so."""
        self._recompile(tuning=tuning)

    def _recompile(self, **changes: Any) -> None:
        """The plain programs go, until they are needed again."""
        with self._compiling:
            entries: dict[Case, Compiled | Fork] = {}
            for case, entry in self.entries.items():
                recipe = replace(entry.recipe, **changes)
                if isinstance(entry, Fork):
                    entries[case] = Fork(entry.undecided, recipe)
                elif not case.plain:
                    recipe, executable, _ = load(recipe, first=False)
                    entries[case] = replace(entry, recipe=recipe, executable=executable)
            with self.lock:
                self._recipe, self._entries, self._root = replace(self.recipe, **changes), entries, entries[Case()]
        self._release_runners()

    # Watching

    def attach(self, watcher: Watcher) -> None:
        """Every run from now on is of the watcher's plans, until that closes and calls `detach`."""
        with self._compiling:
            if self._watcher and not self._watcher.closed:
                raise ScopeTakenError("this model already has an open scope; close that one first")
            for program in self.compiled:
                watcher.executable_for(program)
            with self.lock:
                self._check_open()
                self._watcher, self.view = watcher, View(watcher.executable_for, (*self.observers, watcher.observe))

    def detach(self) -> None:
        with self.lock:
            if self._watcher and self._watcher.closed:  # Another may have been attached since.
                self._watcher, self.view = None, View(observers=self.observers)
        self._release_runners()

    def close(self) -> None:
        with self.lock:
            self._recipe, self._root, self._entries = None, None, {}
            watcher = self._watcher
        if watcher:
            watcher.close()
        self._release_runners()

    def _release_runners(self) -> None:
        """It waits for their runs, which may need the locks here, so it must hold none of those."""
        with self.lock:
            runners = list(self.runners)
        for runner in runners:
            runner.release()


def _answered(recipe: Recipe, resumed: object) -> Recipe:
    return replace(recipe, source=open_source(resumed), outputs=None, dependencies=None)


def _open(case: Case, recipe: Recipe) -> Compiled | Fork:
    try:
        return Compiled(case, *load(recipe, first=case == Case()))
    except UndecidedError as undecided:
        if recipe.options.stream and undecided.usual is not None:  # A stream has one graph.
            return _open(case, _answered(recipe, undecided.presume()))
        return Fork(undecided, recipe)
    except SharedLengthError as mismatch:  # The state shows at once that a name is wrong.
        if case.answers or not recipe.source.with_unshared or recipe.source.saved:
            raise
        return _open(case, recipe.with_unshared(mismatch.unshared))
