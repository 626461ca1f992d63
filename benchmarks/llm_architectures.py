"""The small, seeded model of each architecture: one GGUF file in graphkiln and in llama.cpp, beside transformers."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.llm_engines import logits_along
from benchmarks.workloads import relative_error

# llama.cpp has no window in `llama` and `phi3` files, no RoPE on part of a Llama's head, and no betas for Qwen's YaRN.
ONLY_TRANSFORMERS = ("mistral", "phi3", "partial", "yarn_betas")
PROMPT, CONTEXT, TOLERANCE = 50, 80, 1e-4
PEER_TOLERANCE = 2e-3  # llama.cpp looks GELU up in a table of float16.


def llm_architectures(threads, rounds, workloads):
    """The logits after a prompt, and after each of 20 more tokens."""
    import graphkiln as gk
    from tests.llm import tiny

    ids = np.random.default_rng(0).integers(0, tiny.VOCABULARY, PROMPT + 20).tolist()
    cases = {variant: {"variant": variant} for variant in tiny.VARIANTS}
    cases["qwen3 in three files"] = {"variant": "qwen3", "split": 10}
    for title, case in cases.items():
        expected = tiny.expected_logits(tiny.reference(case["variant"]), ids)[PROMPT - 1 :]
        with tempfile.TemporaryDirectory() as folder:
            path = tiny.write(Path(folder, "m.gguf"), **case)
            ours = logits_along(gk.LanguageModel(path, threads=threads, context=CONTEXT), ids[:PROMPT], ids[PROMPT:])
            theirs = None if title in ONLY_TRANSFORMERS else _llama_cpp_logits(path, threads, ids)
        if not (error := relative_error(ours, expected)) < TOLERANCE:
            raise SystemExit(f"graphkiln's {title} differs from that of transformers by {error:.1e}")
        if theirs is not None and not (distance := max(map(relative_error, ours, theirs))) < PEER_TOLERANCE:
            raise SystemExit(f"a row of graphkiln's {title} differs from that of llama.cpp by {distance:.1e}")
        peer = "" if theirs is None else f"llama.cpp {relative_error(theirs, expected):.1e}"
        apart = "" if theirs is None else f"{relative_error(ours, theirs):.1e} from llama.cpp"
        yield f"{title}, relative error of the logits from transformers", f"{error:.1e}", peer, apart


def _llama_cpp_logits(path, threads, ids):
    """With a KV cache of float32, as ours is."""
    import llama_cpp

    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
    llama = llama_cpp.Llama(str(path), n_ctx=CONTEXT, n_threads=threads, logits_all=True, verbose=False, **exact)
    for step in (ids[:PROMPT], *([id] for id in ids[PROMPT:])):
        llama.eval(step)
    logits = llama.scores[PROMPT - 1 : len(ids)].copy()
    llama.close()
    return logits


SUITES = {"llm_architectures": llm_architectures}
