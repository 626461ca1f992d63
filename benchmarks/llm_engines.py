"""Language models as engines. A request is a function of this module and its arguments, so all do the same work."""

import time
from functools import partial

import numpy as np

CONTEXT = 2048


class LlamaCpp:
    """The interface of `gk.LanguageModel`, over `llama_decode` itself: the Python class copies and keeps more."""

    def __init__(self, path, threads, flash):
        import llama_cpp

        options = {"n_ctx": CONTEXT, "n_batch": 512, "n_threads": threads, "n_threads_batch": threads}
        self.api, self.llama = llama_cpp, llama_cpp.Llama(path, **options, flash_attn=flash, verbose=False)
        self.context, self.vocabulary = self.llama.ctx, self.llama.n_vocab()

    def eval(self, ids):
        """Such a batch asks for the last token's logits alone. They are llama.cpp's memory, until the next call."""
        tokens = (self.api.llama_token * len(ids))(*ids)
        if status := self.api.llama_decode(self.context, self.api.llama_batch_get_one(tokens, len(ids))):
            raise SystemExit(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), [self.vocabulary])

    def reset(self):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def tokenize(self, text):
        return self.llama.tokenize(text.encode(), special=True)


def language_model(path, threads):
    import graphkiln as gk

    return _engine(gk.LanguageModel(path, threads=threads, context=CONTEXT))


def llama_cpp(path, threads, flash=False):
    return _engine(LlamaCpp(path, threads, flash))


def _engine(llm):
    return lambda request: request[0](llm, *request[1:]), lambda result: result


OURS = "language_model"
PEERS = {"llama.cpp": llama_cpp, "llama.cpp with flash attention": partial(llama_cpp, flash=True)}
ENGINES = {OURS: language_model, **PEERS}


def prefill_rate(llm, ids):
    llm.reset()
    start = time.perf_counter()
    llm.eval(ids)
    return len(ids) / (time.perf_counter() - start)


def decode_rate(llm, prompt, ids):
    llm.reset()
    llm.eval(prompt)
    start = time.perf_counter()
    for id in ids:
        llm.eval([id])
    return len(ids) / (time.perf_counter() - start)


def logits_along(llm, prompt, ids):
    llm.reset()
    return np.stack([llm.eval(step).copy() for step in (prompt, *([id] for id in ids))])


def greedy(llm, prompt, count):
    llm.reset()
    ids = []
    while len(ids) < count:
        ids.append(int(llm.eval(ids[-1:] or prompt).argmax()))
    return ids


def tokenize(llm, texts):
    return [llm.tokenize(text) for text in texts]


def chat(llm, message):
    return "".join(llm.generate(message, chat=True))
