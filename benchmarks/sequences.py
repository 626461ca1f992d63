"""A language model as it is served, beside llama.cpp: long contexts, a second turn, several sequences, and drafts."""

from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks import llm_engines as tasks
from benchmarks.gguf_files import LARGE, SMALL, gguf_path
from benchmarks.harness import Engine, alternating
from benchmarks.language import PROSE
from benchmarks.llm_engines import MANY, MOST, OURS, PEERS

KINDS = ("Q8_0", "Q4_K_M")
LONG, SEQUENCES = 2000, (1, 3, 8)
PROMPTS = {
    "text that repeats its prompt": (f"{PROSE[:700]}\n\nHere is the same text again.\n\n{PROSE[:40]}", False),
    "prose, a story": ("Tell me a story about a kiln.", True),
    "prose, an explanation": ("Why is the sky blue?", True),
}


def sequences(threads, rounds, workloads):
    """As `llm`, after a turn that warms up. Each sequence of a batch has a prompt of 32 tokens, and decodes 64."""
    for kind in KINDS:
        with ExitStack() as stack:
            names = (OURS, MANY, *PEERS)
            engines = {name: stack.enter_context(Engine(name, gguf_path(kind), threads)) for name in names}
            (ids,) = engines[OURS].run((tasks.tokenize, [PROSE * 2])).output

            def turns(requests, engines=engines):
                """The figures of each pair of an engine and a label. A first turn, which warms it up, is left out."""
                found = {key: [] for key in requests}
                for key in alternating(list(requests), 1 + rounds):
                    found[key].append(engines[key[0]].run(requests[key]).output)
                return {key: np.array(figures[1:]) for key, figures in found.items()}

            for rows in (_long_context(turns, ids), _batches(turns, ids), _drafts(turns)):
                yield from ((f"{kind}, {title}", *rest) for title, *rest in rows)


def _against_llama_cpp(found, name, label):
    """Of rates."""
    best = max(PEERS, key=lambda peer: median(found[peer, label]))
    ratio = median(found[name, label] / found[best, label])
    return (
        f"{median(found[name, label]):.0f} tokens/s",
        f"{best} {median(found[best, label]):.0f} tokens/s",
        f"{ratio:.2f}x faster",
    )


def _long_context(turns, ids):
    requests = {"turn": (tasks.second_turn, ids[:LONG], ids[LONG : LONG + 32])}
    requests["decode"] = tasks.decode_rate_after, ids[:LONG], ids[LONG : LONG + 40]
    found = turns({(name, label): each for name in (OURS, *PEERS) for label, each in requests.items()})
    ours, best = found[OURS, "turn"], min(PEERS, key=lambda peer: median(found[peer, "turn"]))
    times = f"{median(ours) * 1e3:.0f} ms", f"{best} {median(found[best, 'turn']) * 1e3:.0f} ms"
    title = f"first token of a turn of 32 tokens, after {LONG:,}"
    yield title, *times, f"{median(found[best, 'turn'] / ours):.2f}x sooner"
    yield f"decode after {LONG:,} tokens", *_against_llama_cpp(found, OURS, "decode")


def _batches(turns, ids):
    prompts = [ids[start : start + 32] for start in range(0, 100 * max(SEQUENCES), 100)]
    requests = {count: (tasks.batched_rate, prompts[:count], 64) for count in SEQUENCES}
    found = turns({(name, count): each for name in (MANY, *PEERS) for count, each in requests.items()})
    for count in SEQUENCES[1:]:
        ours, theirs, ratio = _against_llama_cpp(found, MANY, count)
        gain = median(found[MANY, count] / found[MANY, 1])
        yield f"{count} sequences at once", f"{ours}, {gain:.2f}x those of one", theirs, ratio


def _drafts(turns):
    for title, (prompt, chat) in PROMPTS.items():
        found = turns({(OURS, draft): (tasks.generation_rate, prompt, chat, draft) for draft in (True, False)})
        drafted, plain = (f"{median(rates):.0f} tokens/s" for rates in found.values())
        ratio = median(found[OURS, True] / found[OURS, False])
        yield f"{title}, with drafts", drafted, f"without {plain}", f"{ratio:.2f}x faster"


def cache_memory(threads, rounds, workloads):
    """By how much a process's anonymous memory grows when 8 sequences read 3 tokens each. A step's own is included."""
    for size in SMALL, LARGE:
        for name, title in (MANY, "8 of 2,048 tokens"), (MOST, "1,024 of 16,777,216 tokens"):
            for _ in range(2):  # The first process may compile, and would then reuse the memory that this has freed.
                with Engine(name, gguf_path("Q4_K_M", size=size), threads) as engine:
                    grown = engine.run((tasks.bytes_of_sequences, 8, [1, 2, 3])).output
            yield f"{size} Q4_K_M, 8 sequences of 3 tokens, where {title} are allowed", f"{grown / 1e6:.0f} MB", "", ""


SUITES = {"sequences": sequences, "cache_memory": cache_memory}
