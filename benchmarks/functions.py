"""NumPy functions under `gk.jit`, against `jax.jit` and Inductor."""

from pathlib import Path
from statistics import geometric_mean

from benchmarks.function_engines import COLUMNS, FUNCTIONS, OURS, PEERS, ROWS
from benchmarks.harness import race, race_row


def functions(threads, rounds, workloads):
    """The engines compile the same code. JAX's arguments are already on its device."""
    speedups = []
    for name in FUNCTIONS:
        result = race(Path(name), {}, PEERS, threads, rounds, ours=OURS)
        speedups.append(result["speedup"])
        yield race_row(f"{name} of float32 [{ROWS}, {COLUMNS}], error {result['error']:.1e}", result, OURS)
    yield (
        f"all {len(FUNCTIONS)} functions, geometric mean",
        "",
        "the faster peer",
        f"{geometric_mean(speedups):.2f}x faster",
    )


SUITES = {"functions": functions}
