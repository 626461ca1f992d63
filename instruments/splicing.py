"""Mixes the steps of programs that differ only in their arithmetic, which is far quicker than to plan each mixture."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from graphkiln.compiler.passes.rounding import layers
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.ir.plan import Launch, Place, Plan, Program, Step


class Variant(NamedTuple):
    program: Program
    steps: Mapping[str, list[int]]  # Of each layer.

    @staticmethod
    def of(scheduled: Scheduled, program: Program) -> "Variant":
        names, steps = layers(scheduled.fused.graph), dict[str, list[int]]()
        for number, placed in scheduled.steps.items():
            if (anchor := (group := placed.call.group).attention or group.conv or group.matmul) in names:
                steps.setdefault(names[anchor], []).append(number)
        return Variant(program, steps)

    def kernels(self, layer: str) -> tuple[str, ...]:
        steps = (self.program.plan.steps[number] for number in self.steps[layer])
        return tuple(step.kernel for step in steps if isinstance(step, Launch))

    def fits(self, other: "Variant") -> bool:
        plans = self.program.plan, other.program.plan
        own, theirs = ([plan.buffers[number] for number in _values(plan)] for plan in plans)
        return self.steps == other.steps and own == theirs


def splice(base: Variant, donors: Mapping[str, Variant]) -> Program:
    """`base`, with some layers as other variants have them."""
    plan = base.program.plan
    steps: list[Step] = list(plan.steps)
    buffers, data, binaries = list(plan.buffers), dict(base.program.data), dict(base.program.binaries)
    for layer, donor in donors.items():
        program = donor.program
        places = dict(zip(_values(program.plan), _values(plan), strict=True))
        binaries |= program.binaries
        for number in donor.steps[layer]:
            launch = program.plan.steps[number]
            assert isinstance(launch, Launch)
            for weight in (each for each in launch.buffers if each not in places):
                places[weight], data[len(buffers)] = len(buffers), program.data[weight]
                buffers.append(program.plan.buffers[weight])
            steps[number] = replace(launch, buffers=tuple(places[each] for each in launch.buffers))
    return Program(replace(plan, steps=tuple(steps), buffers=tuple(buffers)), data, binaries)


def _values(plan: Plan) -> list[int]:
    return [number for number, buffer in enumerate(plan.buffers) if buffer.place is not Place.WEIGHT]
