"""Placement: gives each kernel to the device's back end, or else to the fallback.

It comes after fusion, so that a refused node takes its cheap neighbours along, and only whole buffers cross a split.
"""

from dataclasses import dataclass

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.fusion.lower import KernelCall
from graphkiln.ir.plan.backend import Backend


@dataclass(frozen=True)
class Placed:
    call: KernelCall
    backend: Backend
    refusal: str | None  # Why it is on the fallback.

    @property
    def on_gpu(self) -> bool:
        return self.backend.capabilities.has_device_memory


def place(calls: list[KernelCall], backend: Backend, fallback: Backend | None) -> list[Placed]:
    refusals = [_refusal(call, backend) for call in calls]
    if fallback is None and any(refusals):
        reasons = "; ".join(dict.fromkeys(filter(None, refusals)))
        raise GraphkilnError(f"part of the model needs the CPU, and the fallback to it is off: {reasons}")
    spare = fallback or backend
    return [Placed(call, spare if why else backend, why) for call, why in zip(calls, refusals, strict=True)]


def _refusal(call: KernelCall, backend: Backend) -> str | None:
    return next((f"node {node.label!r}: {why}" for node in call.group.nodes if (why := backend.refusal(node))), None)
