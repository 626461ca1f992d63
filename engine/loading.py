"""From a recipe to a session. This is the whole of a warm start; only a miss imports building.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphkiln.base.log import log, phase
from graphkiln.engine.opening import open_source
from graphkiln.engine.progress import shown_if_slow
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.session import Session, Sessions
from graphkiln.engine.specialising import Specialiser
from graphkiln.ir import memo
from graphkiln.ir.plan import Program
from graphkiln.ir.signature import Apart, SharedLengthError
from graphkiln.ir.undecided import UndecidedError
from graphkiln.runtime.runner import Observer
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.programs import SharedWeights


def open_sessions(recipe: Recipe, observers: Sequence[Observer]) -> Sessions:
    def for_case(source: object) -> Session:
        return open_session(replace(recipe, source=open_source(source), outputs=None), observers)

    try:
        return open_session(recipe, observers)
    except UndecidedError as undecided:
        return Specialiser(undecided, for_case, recipe.options, _variants(recipe, observers))
    except SharedLengthError as mismatch:
        if variants := _variants(recipe, observers):
            return variants(mismatch.apart)
        raise


def _variants(recipe: Recipe, observers: Sequence[Observer]) -> Callable[[Apart], Sessions] | None:
    if (with_apart := recipe.source.with_apart) is None:
        return None
    return lambda apart: open_sessions(replace(recipe, source=with_apart(apart)), observers)


def open_session(recipe: Recipe, observers: Sequence[Observer] = ()) -> Session:
    with phase("look up"):
        found = recipe.look_up()
    log.debug("the cache %s a plan for this model, its options, tuning and release", "has" if found else "lacks")
    program, dependencies, compiled = (*found, 0) if found else _compile(recipe)
    with phase("load"):
        executable = recipe.device.load(program, recipe.threads)
        variants = None if program.plan.wiring.streamed else _variants(recipe, observers)
        return Session(executable, replace(recipe, dependencies=dependencies), compiled, observers, variants)


def _compile(recipe: Recipe) -> tuple[Program, dict[str, str], int]:
    """The program, its dependencies, and how many kernels were not in the cache."""
    from graphkiln.engine.building import build_program, warm_up

    with shown_if_slow() as progress:
        warm_up(recipe.device, cache := Cache())
        with phase("import"):
            imported = recipe.source.load(recipe.outputs)
        weights = SharedWeights(cache)
        program, compiled = build_program(recipe.plan(recipe.wired(imported.graph), weights.keep), cache, progress)
        with phase("save"):
            program = weights.save(recipe.key(imported.digest), program, imported.dependencies)
    memo.forget()
    return program, imported.dependencies, compiled
