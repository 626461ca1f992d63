"""The machine's limits, measured with our own kernels and kept in the cache."""

import json
from dataclasses import asdict

import numpy as np

from graphkiln.base.digest import digest
from graphkiln.engine.devices import Device
from graphkiln.engine.loading import load
from graphkiln.engine.recipe import make_recipe
from graphkiln.frontends.builder import Builder
from graphkiln.instruments.profile import Roofline
from graphkiln.ir.plan.options import Options
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.fingerprint import fingerprint

_STREAMED_BYTES = 1 << 28  # Well beyond most last-level caches.


def roofline_of(device: Device, threads: int, again: bool = False) -> Roofline | None:
    """None on the simulator, whose times mean nothing."""
    if device.gpu and device.gpu.simulated:
        return None
    cache, key = Cache(), digest("roofline", fingerprint(device.gpu or device.cpu), str(threads))
    if not again and (entry := cache.get("models", key)):
        return Roofline(**json.loads(entry))
    found = _measure(device, threads)
    cache.put("models", key, json.dumps(asdict(found)).encode())
    return found


def _measure(device: Device, threads: int) -> Roofline:
    """Arithmetic from a product that stays in the cache, and bandwidth from sums of rows that cannot."""
    rows, side = (1 << 15, 3072) if device.gpu else (128 * threads, 384)
    rng, rates = np.random.default_rng(0), []
    weight = rng.random((side, side), np.float32)
    for shape, function, amount, runs in (
        ((rows, side), lambda x: x @ weight, 2 * rows * side * side, 200),
        ((_STREAMED_BYTES >> 14, 4096), lambda x: x.sum(1), _STREAMED_BYTES, 5),
    ):
        builder = Builder("roofline")
        graph = builder.build({"y": function(builder.input("x", "float32", shape))})  # type: ignore[no-untyped-call]
        executor = load(make_recipe(graph, Options(), threads, device=device))[1].executor()
        feeds = {"x": np.full(shape, 0.5, np.float32)}
        rates.append(amount / min(int(np.diff(executor.trace(feeds)[1].steps).sum()) for _ in range(runs)))
    return Roofline(*rates)
