"""A language model at 3,000 tokens, beside llama.cpp: reading the prompt, decoding after it, and the error there."""

from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics
from statistics import median

import numpy as np

from benchmarks import llm_engines as tasks
from benchmarks.gguf_files import LARGE, SMALL, dequantized, gguf_path
from benchmarks.harness import Engine, alternating
from benchmarks.language import PROSE, mean_kl
from benchmarks.llm_engines import LONG
from benchmarks.models import cached
from graphkiln.base.digest import digest

KIND = "Q4_K_M"
SHORT_PROMPT, LONG_PROMPT = 200, 3000
JUDGED, TURN = 128, 16  # Tokens after each prompt whose logits are compared, and tokens in a turn of decoding.
TEXT = " ".join([PROSE, *topics["types"].split()[:2000]])


def long_context(size, threads, rounds, workloads):
    """Each engine reads the long prompt once, since llama.cpp takes a minute. Each turn of decoding starts after it.

    The KL divergence is from transformers in float32 with the file's own weights, so it is the engine's error alone.
    """
    path, (ours, *peers) = gguf_path(KIND, size=size), LONG
    with Engine(ours, path, threads) as engine:
        (ids,) = engine.run((tasks.tokenize, [TEXT])).output
    expected = _reference_logits(size, ids[: LONG_PROMPT + JUDGED])
    prompts, decodes, divergences = {}, {name: [] for name in LONG}, {length: {} for length in expected}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Engine(name, path, threads)) for name in LONG}
        for name, engine in engines.items():
            for length in SHORT_PROMPT, LONG_PROMPT:  # The first also warms it up.
                prompts[name] = [engine.run((tasks.prefill_rate, ids[:length])).output]
                logits = engine.run((tasks.logits_after_each, ids[length : length + JUDGED])).output
                divergences[length][name] = mean_kl(expected[length], logits)
        request = tasks.decode_rate_after, ids[:LONG_PROMPT], ids[LONG_PROMPT : LONG_PROMPT + TURN]
        for name in alternating(list(engines), rounds):
            decodes[name].append(engines[name].run(request).output)

    title = f"SmolLM2-{size} {KIND}"
    for phase, rates in (f"prompt of {LONG_PROMPT:,}", prompts), (f"decode after {LONG_PROMPT:,}", decodes):
        best = max(peers, key=lambda name, rates=rates: median(rates[name]))
        theirs = ", ".join(f"{LONG[name]} {median(rates[name]):.1f} tokens/s" for name in peers)
        ratio = median(np.divide(rates[ours], rates[best]))
        yield f"{title}, {phase}", f"{median(rates[ours]):.1f} tokens/s", theirs, f"{ratio:.2f}x faster"
    for length, found in divergences.items():
        theirs = ", ".join(f"{LONG[name]} {found[name]:.5f}" for name in peers)
        ratio = found[ours] / min(found[name] for name in peers)
        measure = f"{title}, mean KL divergence from the dequantized model after {length:,}"
        yield measure, f"{found[ours]:.5f}", theirs, f"{ratio:.2f}x as far"


def _reference_logits(size, ids):
    """By the length of the prompt, those after each of the judged tokens."""

    def write(target):
        import torch

        places = torch.cat([torch.arange(JUDGED) + length for length in (SHORT_PROMPT, LONG_PROMPT)])
        logits = dequantized(KIND, size)(torch.tensor([ids]), logits_to_keep=places, use_cache=False).logits
        np.save(target, logits[0].numpy())

    path = gguf_path(KIND, size=size)
    name = digest(str(ids), f"{SHORT_PROMPT} {JUDGED} {path.stat().st_mtime_ns}")[:12]
    short, long = np.split(np.load(cached(f"{path.stem}-logits-{name}.npy", write)), 2)
    return {SHORT_PROMPT: short, LONG_PROMPT: long}


SUITES = {"long_context": partial(long_context, LARGE), "long_context_small": partial(long_context, SMALL)}
