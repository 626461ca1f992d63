"""Suites for quantized weights: a language model beside llama.cpp, and MiniLM beside its own float32."""

import math
import re
from contextlib import ExitStack
from pydoc_data.topics import topics
from statistics import geometric_mean, median

import numpy as np

from benchmarks import llm_engines as tasks
from benchmarks.gguf_files import GRID_TYPES, OTHER_TYPES, QUANTIZED, gguf_path, greedy_ids, reference
from benchmarks.harness import OURS as FLOAT32
from benchmarks.harness import Engine, alternating, race
from benchmarks.llm_engines import CONTEXT, OURS, PEERS
from benchmarks.models import PUBLISHED, model_path
from benchmarks.workloads import MINILM, among
from graphkiln.engine.devices import open_device
from graphkiln.frontends.gguf.checkpoint import open_gguf
from graphkiln.frontends.gguf.file import GgufFile
from graphkiln.instruments.roofline import roofline_of

PROSE = " ".join(topics["execmodel"].split())  # A chapter of Python's reference, which comes with Python.
HARD_TEXTS = [
    "In 1969, 3.14159 was 22/7 to within 0.04%; call +44 20 7946 0958 or pay $1,234,567.89.",
    "Crème brûlée, São Paulo, Ångström, İstanbul, cafe\u0301, Straße; I'VE said we'll see.",
    "你好，世界！今日は2024年です。안녕하세요. Привет, мир. ٣ مرحبا",  # noqa: RUF001
    "🦙 👩‍👩‍👧 🇯🇵 ❤️ 👍🏽 ½ ² ①",
    "  two spaces,   3 spaces  4\tand a tab\r\n\r\n\n    indented  ",
    "<|im_start|>user\nHello<|im_end|>\n",
]
PHASES = {
    "decode": lambda ids: (tasks.decode_rate, ids[:8], ids[8:136]),
    "prefill of 256": lambda ids: (tasks.prefill_rate, ids[:256]),
}


def llm(threads, rounds, workloads):
    """llama.cpp is a native build, driven through `llama_decode`, with or without flash attention, whichever is faster.

    Decode is 128 tokens after a prompt of 8. The KL divergence is from transformers in float32, on English prose. The
    roofline is our own streaming sum, which is measured apart from the decoding and is noisy.
    """
    network, tokenizer = reference()
    speedups, (ids, expected) = {phase: [] for phase in PHASES}, _prose(network, tokenizer)
    for kind in QUANTIZED:
        rates = yield from _race(kind, gguf_path(kind), ids, expected, threads, rounds, speedups)
        yield from _memory(kind, threads, median(rates["decode"][OURS]))
    yield from _means(speedups)
    yield from _agreement(network, tokenizer, threads)


def llm_types(threads, rounds, workloads):
    """As `llm`, but every matrix has the one type, so the errors are larger than in a usual mix.

    Zeros pad the model to a width of 768, which is whole blocks of each type.
    """
    speedups, (ids, expected) = {"decode": []}, _prose(*reference())
    for kind in (*OTHER_TYPES, *GRID_TYPES):
        yield from _race(kind, gguf_path(kind, pure=True), ids, expected, threads, rounds, speedups)
    yield from _means(speedups)


def _prose(network, tokenizer):
    """Tokens, and the float32 logits after the 64th and each later one."""
    import torch

    ids = tokenizer(PROSE[:4000]).input_ids[:320]
    return ids, network(torch.tensor([ids])).logits[0, 63:].numpy()


def _race(kind, path, ids, expected, threads, rounds, speedups):
    """Times the phases that `speedups` has, and adds to those. It returns each turn's rate."""
    timed = {phase: PHASES[phase](ids) for phase in speedups}
    with ExitStack() as stack:
        engines, divergence = {}, {}
        for name in (OURS, *PEERS):
            engines[name] = stack.enter_context(Engine(name, path, threads))
            logits = engines[name].run((tasks.logits_along, ids[:64], ids[64:])).output
            divergence[name] = mean_kl(expected, logits)
            engines[name].run((tasks.prefill_rate, ids[:256]))
        rates = {phase: {name: [] for name in engines} for phase in timed}
        for name in alternating(list(engines), rounds):
            for phase, request in timed.items():
                rates[phase][name].append(engines[name].run(request).output)
    for phase, turns in rates.items():
        best = max(PEERS, key=lambda name, turns=turns: median(turns[name]))
        speedups[phase].append(median(np.divide(turns[OURS], turns[best])))
        ours, theirs = (f"{median(turns[name]):.0f} tokens/s" for name in (OURS, best))
        yield f"{kind}, {phase}", ours, f"{best} {theirs}", f"{speedups[phase][-1]:.2f}x faster"
    ours, best = divergence[OURS], min(PEERS, key=divergence.get)
    title = f"{kind}, mean KL divergence from float32 at {len(expected)} positions"
    yield title, f"{ours:.5f}", f"{best} {divergence[best]:.5f}", f"{ours / divergence[best]:.2f}x as far"
    return rates


def _means(speedups):
    for phase, found in speedups.items():
        yield f"{phase}, geometric mean", "", "the faster llama.cpp", f"{geometric_mean(found):.2f}x faster"


def mean_kl(expected, actual):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def _memory(kind, threads, tokens_a_second):
    """A decode step reads every tensor, but only one row of an embedding that is not also the output's weight."""
    file = GgufFile(path := gguf_path(kind))
    config, sizes = open_gguf(path).config, {name: tensor.n_bytes for name, tensor in file.unread.items()}
    read = (sum(sizes.values()) - sizes["token_embd.weight"] * ("output.weight" in sizes)) * tokens_a_second / 1e9
    limit = roofline_of(open_device("cpu"), threads, again=True).gbps
    yield f"{kind}, weights read in decode", f"{read:.1f} GB/s", f"the roofline {limit:.1f} GB/s", f"{read / limit:.0%}"

    with Engine(OURS, path, threads) as engine:
        peak = engine.run((tasks.chat, "Why is the sky blue?")).peak_bytes
    keys = config.size("hidden_size") // config.size("num_attention_heads") * config.size("num_key_value_heads")
    bar = path.stat().st_size + 2 * config.size("num_hidden_layers") * keys * CONTEXT * 4 + 150e6
    against = f"file + KV cache + 150 MB = {bar / 1e6:.0f} MB"
    yield f"{kind}, warm start and chat, peak memory", f"{peak / 1e6:.0f} MB", against, f"{peak / bar:.2f}x the size"


def _agreement(network, tokenizer, threads):
    prompt, request = tokenizer("Once upon a time").input_ids, (tasks.tokenize, [*HARD_TEXTS, PROSE])
    with Engine(OURS, gguf_path("F16"), threads) as ours, Engine("llama.cpp", gguf_path("F16"), threads) as peer:
        cases = [
            ("F16, greedy tokens", "transformers", (tasks.greedy, prompt, 32), greedy_ids(network, prompt, 32)),
            ("texts with digits, accents, CJK and emoji, ids", "llama.cpp", request, peer.run(request).output),
        ]
        for title, against, request, expected in cases:
            same = sum(a == b for a, b in zip(ours.run(request).output, expected, strict=True))
            yield title, f"{same} of {len(expected)} the same", against, ""


def quantize(threads, rounds, workloads):
    """Against our own float32. The cosine is of mean-pooled embeddings."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = model_path("minilm")
    for workload in among(workloads, *MINILM):
        result = race(path, workload.feeds(), ["q8_0"], threads, rounds, math.inf)
        plain, ours = (f"{seconds * 1e3:.2f} ms" for seconds in result["seconds"].values())
        yield f"{workload}, q8_0", ours, f"float32 {plain}", f"{1 / result['speedup']:.2f}x faster"

    tokenizer = Tokenizer.from_file(hf_hub_download(PUBLISHED["minilm"][0], "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(re.findall(r"[A-Z][^.]{20,200}\.", PROSE)[:64])
    ids, mask = np.array([each.ids for each in batch]), np.array([each.attention_mask for each in batch])
    embeddings = []
    for name in (FLOAT32, "q8_0"):
        with Engine(name, path, threads) as engine:
            hidden = engine.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}).output
        pooled = (hidden * mask[..., None]).sum(1)
        embeddings.append(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    least = (embeddings[0] * embeddings[1]).sum(1).min()
    yield f"minilm, q8_0, least cosine of {len(batch)} sentences' embeddings", f"{least:.5f}", "float32", ""


SUITES = {"llm": llm, "llm_types": llm_types, "quantize": quantize}
