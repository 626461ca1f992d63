"""`torch.compile` of MiniLM, against eager PyTorch and Inductor."""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import Engine, alternating, race, race_row
from benchmarks.torch_engines import OURS, OURS_FROZEN
from benchmarks.workloads import MINILM, among

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INDUCTORS = ["inductor", "inductor_frozen"]
COLD_ROUNDS = 3  # Each of Inductor's takes long.


def torch_speed(threads, rounds, workloads):
    for workload in among(workloads, MINILM[1]):
        for ours, label in (OURS, "torch.compile"), (OURS_FROZEN, "torch.compile with freeze"):
            result = race(downloaded(), workload.feeds(), ["eager", *INDUCTORS], threads, rounds, ours=ours)
            yield race_row(f"{workload}, {label}, error {result['error']:.1e}", result, ours)


def torch_first_call(threads, rounds, workloads):
    """From empty caches, with the model loaded. It is compared with the Inductor that is ready sooner."""
    for workload in among(workloads, MINILM[1]):
        folder, samples = downloaded(), {name: [] for name in (OURS, *INDUCTORS)}
        for name in alternating(list(samples), min(rounds, COLD_ROUNDS)):
            samples[name].append(first_call(name, folder, workload.feeds(), threads))
        seconds = {name: median(times) for name, times in samples.items()}
        ours = seconds.pop(OURS)
        yield (
            f"{workload}, torch.compile, first call",
            f"{ours:.1f} s",
            ", ".join(f"{name} {time:.1f} s" for name, time in seconds.items()),
            f"{min(seconds.values()) / ours:.2f}x sooner",
        )


def first_call(engine, folder, feeds, threads):
    """Inductor keeps its precompiled headers in the temporary folder, whatever its cache is."""
    with tempfile.TemporaryDirectory() as cache:
        caches = {"GRAPHKILN_CACHE_DIR": f"{cache}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/theirs", "TMPDIR": cache}
        with Engine(engine, folder, threads, **caches) as process:
            return process.run(feeds).times[0]


def downloaded():
    from huggingface_hub import hf_hub_download

    hf_hub_download(MODEL, "config.json")
    return Path(hf_hub_download(MODEL, "model.safetensors")).parent


SUITES = {suite.__name__: suite for suite in (torch_speed, torch_first_call)}
