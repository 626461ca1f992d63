"""From a recipe to a loaded program. This is the whole of a warm start; only a miss imports building.py."""

from dataclasses import replace

from graphkiln.base.log import log, phase
from graphkiln.engine.progress import shown_if_slow
from graphkiln.engine.recipe import Recipe
from graphkiln.ir import memo
from graphkiln.ir.plan import Program
from graphkiln.runtime.executor import Executable
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.programs import SharedWeights


def load(recipe: Recipe, first: bool = True) -> tuple[Recipe, Executable, int]:
    """The recipe with its dependencies, the program, and how many kernels were not in the cache.

    A model's `first` program is made of its source as that is now. For any other, the source must not have changed.
    """
    return load_cached(recipe) or _loaded(recipe, *_compile(recipe, first))


def load_cached(recipe: Recipe) -> tuple[Recipe, Executable, int] | None:
    """`load`, if that needs neither an import nor a compile."""
    with phase("look up"):
        found = recipe.look_up()
    log.debug("the cache %s a plan for this model, its options, tuning and release", "has" if found else "lacks")
    return _loaded(recipe, *found, 0) if found else None


def _loaded(
    recipe: Recipe, program: Program, dependencies: dict[str, str], compiled: int
) -> tuple[Recipe, Executable, int]:
    with phase("load"):
        return replace(recipe, dependencies=dependencies), recipe.device.load(program, recipe.threads), compiled


def _compile(recipe: Recipe, first: bool) -> tuple[Program, dict[str, str], int]:
    from graphkiln.engine.building import build_program, warm_up

    cache = Cache()
    with shown_if_slow() as progress:
        warm_up(recipe.device, cache)
        with phase("import"):
            imported = recipe.source.load(recipe.outputs) if first else recipe.imported()
        weights = SharedWeights(cache)
        scheduled = recipe.plan(recipe.applied_to(imported.graph), weights.keep)
        program, compiled = build_program(scheduled, cache, progress)
        with phase("save"):
            program = recipe.store(program, imported, weights)
    memo.forget()
    return program, imported.dependencies, compiled
