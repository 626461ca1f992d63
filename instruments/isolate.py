"""A plan of one kernel on fixed data, for timing it alone."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from graphkiln.compiler.fusion.groups import View
from graphkiln.compiler.fusion.views import base_of
from graphkiln.compiler.planning.place import Placed
from graphkiln.compiler.planning.schedule import launch_of, shared_bytes
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Buffer, Place, Plan, State
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.tuning import Choices, Knobs


def isolate(
    placed: Placed, choices: Choices, sizes: Sizes, values: Mapping[Node, Array]
) -> tuple[Plan, dict[int, Array], list[Source]]:
    """The arguments are weights, and the result is a state that starts poisoned, so a run copies nothing."""
    call, backend, root = placed.call, placed.backend, placed.call.group.root
    schedule = backend.schedule(call.kernel, Knobs(choices))
    data = [
        backend.pack(call.kernel, schedule, number, values[arg])
        if param.packable
        else _in_buffer(values[arg], call.views.get(arg), sizes)
        for number, (arg, param) in enumerate(zip(call.args, call.kernel.params, strict=True))
    ]
    launches = backend.emit(call.kernel, schedule)
    if (shared := shared_bytes(placed, launches)) != 0:
        data.append(np.zeros(sizes(shared), np.uint8))
    poison = np.full(sizes(base_of(call.views, root).size) * root.dtype.itemsize, 0xFF, np.uint8).view(root.dtype)
    data.append(values[root.args[0]] if root.op is Op.SCATTER else poison)
    places = [*[Place.WEIGHT] * len(call.args), *[Place.STATE] * (len(data) - len(call.args))]
    buffers = [Buffer(str(n), data[n].dtype, data[n].shape, place, placed.on_gpu) for n, place in enumerate(places)]

    steps = [launch_of(placed, emitted, tuple(range(len(data)))) for emitted in launches]
    fixed = [
        replace(
            step,
            lengths=sizes.shape(step.lengths),
            tasks=sizes(step.tasks),
            work=sizes(step.work),
            finest_cut=sizes(step.finest_cut),
            scratch_bytes=sizes(step.scratch_bytes),
            reach=sizes(step.reach),
            checks=tuple(replace(check, length=sizes(check.length)) for check in step.checks),
        )
        for step in steps
        if sizes(step.tasks)
    ]
    sources = [emitted.source for emitted, step in zip(launches, steps, strict=True) if sizes(step.tasks)]
    states = tuple(State(b.name, b.dtype, b.shape, b.shape, b.shape) for b in buffers[len(call.args) :])
    return Plan(root.label, 0, 0, (), tuple(buffers), tuple(fixed), (), states=states), dict(enumerate(data)), sources


def _in_buffer(value: Array, view: View | None, sizes: Sizes) -> Array:
    """A value where its kernels look for it."""
    if view is None or not value.size:
        return value
    start, run, pitch = sizes.shape((view.start, view.run, view.pitch))
    whole = np.zeros((value.size // run, pitch), value.dtype)
    whole[:, start : start + run] = value.reshape(-1, run)
    return whole
