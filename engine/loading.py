"""From a recipe to a loaded program. This is the whole of a warm start; only a miss imports building.py."""

from dataclasses import replace

from graphkiln.base.log import log, phase
from graphkiln.engine.progress import shown_if_slow
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.sources import Imported
from graphkiln.ir import memo
from graphkiln.ir.plan import Program
from graphkiln.runtime.executor import Executable
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.programs import SharedWeights


def load(recipe: Recipe, first: bool = True) -> tuple[Recipe, Executable, int]:
    """The recipe with its dependencies, the program, and how many kernels were not in the cache.

    A model's `first` program is made of its source as that is now. Any other needs a snapshot, or the same source.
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
    if recipe.options.skip_padding and program.plan.padding_is_read:
        log.warning("skip_padding saves no work in %r: %s", program.plan.name, program.plan.padding_is_read)
    snapshot = program.snapshot if recipe.snapshot is None else recipe.snapshot
    with phase("load"):
        executable = recipe.device.load(program, recipe.threads)
    return replace(recipe, dependencies=dependencies, snapshot=snapshot), executable, compiled


def _compile(recipe: Recipe, first: bool) -> tuple[Program, dict[str, str], int]:
    from graphkiln.engine.building import build_program, warm_up
    from graphkiln.engine.snapshot import graph_in, take_snapshot

    cache = Cache()
    with shown_if_slow() as progress:
        warm_up(recipe.device, cache)
        with phase("import"):
            if recipe.snapshot is not None:
                imported = Imported(graph_in(recipe.snapshot), recipe.source.digest, recipe.dependencies or {})
            else:
                imported = recipe.source.load(recipe.outputs) if first else recipe.imported()
        weights = SharedWeights(cache)
        scheduled = recipe.plan(recipe.applied_to(imported.graph), weights.keep)
        program, compiled = build_program(scheduled, cache, progress)
        with phase("save"):
            gives_way = any(source.gives_way for sources in scheduled.sources.values() for source in sources)
            if gives_way and recipe.source.may_change:
                program = replace(program, snapshot=take_snapshot(imported.graph))
            program = recipe.store(program, imported, weights)
    memo.forget()
    return program, imported.dependencies, compiled
