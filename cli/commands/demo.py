"""`graphkiln demo`."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.terminal import print_json
from graphkiln.frontends.numpy.trace import record
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options

TOKENS, WIDTH, HEADS = 128, 384, 12
TOLERANCE = 1e-4


def transformer_block(x: Array, w: Mapping[str, Array]) -> Array:
    """Plain NumPy. The demo both runs it and compiles it."""

    def norm(x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)  # type: ignore[no-any-return]

    q, k, v = (norm(x) @ w["qkv"]).reshape(TOKENS, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = q @ k.mT / (WIDTH // HEADS) ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    heads = weights / weights.sum(-1, keepdims=True) @ v
    x = x + heads.transpose(1, 0, 2).reshape(TOKENS, WIDTH) @ w["out"]
    h = norm(x) @ w["up"]
    result: Array = x + (0.5 * h * (1 + np.tanh(0.7978846 * (h + 0.044715 * h * h * h)))) @ w["down"]
    return result


def demo(device: options.Device = None, threads: options.Threads = None, as_json: options.Json = False) -> None:
    """Compile a built-in transformer block, check it against NumPy, and time both."""
    rng = np.random.default_rng(0)
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    weights = {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    x = rng.standard_normal((TOKENS, WIDTH), np.float32)

    graph = record(lambda x: transformer_block(x, weights), (x,), {}, plain=True).graph
    model = options.compile_model(graph, Options(device), threads)
    result, ours = model(x), _median_ms(lambda: model(x))  # Before NumPy, whose threads keep spinning after a product.
    expected, numpy = transformer_block(x, weights), _median_ms(lambda: transformer_block(x, weights))
    error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    if not error <= TOLERANCE:
        raise GraphkilnError(f"the compiled block differs from NumPy by {error:.1e}; please report this")

    stats = model.stats
    if as_json:
        print_json({"graphkiln_ms": ours, "numpy_ms": numpy, "relative_error": error, "stats": asdict(stats)})
        return
    print(f"A transformer block, {TOKENS} tokens by {WIDTH}: {stats.n_nodes} ops fused into {stats.n_steps} steps.")
    print(f"It matches NumPy, with a relative error of {error:.1e}.")
    print(f"  NumPy      {numpy:7.2f} ms")
    print(f"  graphkiln  {ours:7.2f} ms  ({numpy / ours:.1f}x)")


def _median_ms(function: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return float(np.median(times)) * 1e3
