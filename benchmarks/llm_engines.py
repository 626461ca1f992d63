"""Language models as engines. A request is a function of this module and its arguments, so all do the same work."""

import re
import time
from contextlib import ExitStack
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

CONTEXT, LONG_CONTEXT, SEQUENCES = 2048, 4096, 8
_SETTLING = 16  # Pieces. Those sequences that start first run ahead of their consumers, up to a limit.


class LlamaCpp:
    """The interface of `gk.LanguageModel`, over `llama_decode` itself: the Python class copies and keeps more."""

    def __init__(self, path, threads, flash, context):
        import llama_cpp

        options = {"n_ctx": context, "n_batch": context, "n_threads": threads, "n_threads_batch": threads}
        self.api, self.llama = llama_cpp, llama_cpp.Llama(path, **options, flash_attn=flash, verbose=False)
        self.context, self.vocabulary = self.llama.ctx, self.llama.n_vocab()
        self.held = []

    def eval(self, ids):
        """Such a batch asks for the last token's logits alone. They are llama.cpp's memory, until the next call."""
        tokens = (self.api.llama_token * len(ids))(*ids)
        if status := self.api.llama_decode(self.context, self.api.llama_batch_get_one(tokens, len(ids))):
            raise SystemExit(f"llama_decode returned {status}")
        self.held += ids
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), [self.vocabulary])

    def reset(self):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        self.held = []

    def generate(self, ids, max_tokens):
        """One greedy token. Like llama.cpp's server, it keeps the prefix that it holds."""
        assert max_tokens == 1
        self.held = [id for id, _ in takewhile(lambda pair: pair[0] == pair[1], zip(self.held, ids[:-1], strict=False))]
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), 0, len(self.held), -1)
        yield self.eval(ids[len(self.held) :]).argmax()

    def batched_rate(self, prompts, count):
        """Greedy, in a context of its own with a sequence for each prompt."""
        api, options = self.api, type(self.llama.context_params).from_buffer_copy(self.llama.context_params)
        options.n_seq_max, options.n_ctx = len(prompts), CONTEXT * len(prompts)
        context, batch = api.llama_init_from_model(self.llama.model, options), api.llama_batch_init(512, 0, 1)

        def step(runs, start):
            rows = [(number, start + place, id) for number, run in enumerate(runs) for place, id in enumerate(run)]
            batch.n_tokens, length = len(rows), len(runs[0])
            for row, (number, position, id) in enumerate(rows):
                batch.token[row], batch.pos[row], batch.logits[row] = id, position, (row + 1) % length == 0
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
            if status := api.llama_decode(context, batch):
                raise SystemExit(f"llama_decode returned {status}")
            logits = np.ctypeslib.as_array(api.llama_get_logits(context), [len(runs), self.vocabulary])
            return logits.argmax(1)[:, None].tolist()

        runs, start = step(prompts, 0), time.perf_counter()
        for position in range(len(prompts[0]), len(prompts[0]) + count):
            runs = step(runs, position)
        seconds = time.perf_counter() - start
        api.llama_batch_free(batch)
        api.llama_free(context)
        return len(prompts) * count / seconds

    def tokenize(self, text):
        return self.llama.tokenize(text.encode(), special=True)


def language_model(path, threads, **options):
    import graphkiln as gk

    return _engine(gk.LanguageModel(path, threads=threads, **{"context": CONTEXT} | options))


def llama_cpp(path, threads, flash=False, context=CONTEXT):
    return _engine(LlamaCpp(path, threads, flash, context))


def _engine(llm):
    return lambda request: request[0](llm, *request[1:]), lambda result: result


OURS, MANY, MOST = "language_model", "language_model of many sequences", "language_model with the highest limits"
PEERS = {"llama.cpp": llama_cpp, "llama.cpp with flash attention": partial(llama_cpp, flash=True)}
ENGINES = {
    OURS: language_model,
    MOST: partial(language_model, context=1 << 24, sequences=1024),
    MANY: partial(language_model, sequences=SEQUENCES),
    **PEERS,
}
LONG = {f"{name}, long": name for name in (OURS, *PEERS)}  # The same engines, with a longer context.
ENGINES |= {name: partial(ENGINES[usual], context=LONG_CONTEXT) for name, usual in LONG.items()}


def prefill_rate(llm, ids):
    llm.reset()
    start = time.perf_counter()
    llm.eval(ids)
    return len(ids) / (time.perf_counter() - start)


def decode_rate(llm, prompt, ids):
    llm.reset()
    return decode_rate_after(llm, prompt, ids)


def decode_rate_after(llm, prompt, ids):
    list(llm.generate(prompt, 1))
    start = time.perf_counter()
    for id in ids:
        llm.eval([id])
    return len(ids) / (time.perf_counter() - start)


def second_turn(llm, earlier, ids):
    """The seconds until the first token, of a prompt that starts with an earlier one."""
    list(llm.generate(earlier, 1))
    start = time.perf_counter()
    list(llm.generate(earlier + ids, 1))
    return time.perf_counter() - start


def batched_rate(llm, prompts, count):
    """Of all sequences together, without drafts, over steps in which all of them decode."""
    if isinstance(llm, LlamaCpp):
        return llm.batched_rate(prompts, count)
    with ExitStack() as stack:
        sequences = [llm, *(stack.enter_context(llm.sequence()) for _ in prompts[1:])]
        texts = [each.generate(ids, 2 * count, draft=False) for each, ids in zip(sequences, prompts, strict=True)]
        list(islice(pieces := zip(*texts, strict=False), _SETTLING))
        before, start = sum(each.usage.tokens for each in sequences), time.perf_counter()
        list(islice(pieces, count))
        return (sum(each.usage.tokens for each in sequences) - before) / (time.perf_counter() - start)


def generation_rate(llm, prompt, chat, draft):
    next(pieces := llm.generate(prompt, 128, chat=chat, draft=draft))
    before, start = llm.usage.tokens, time.perf_counter()
    list(pieces)
    return (llm.usage.tokens - before) / (time.perf_counter() - start)


def bytes_of_sequences(llm, count, ids):
    def anonymous():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    before, sequences = anonymous(), [llm, *(llm.sequence() for _ in range(count - 1))]
    for sequence in sequences:
        sequence.eval(ids)
    return anonymous() - before


def logits_along(llm, prompt, ids):
    llm.reset()
    return np.stack([llm.eval(step).copy() for step in (prompt, *([id] for id in ids))])


def logits_after_each(llm, ids):
    return np.stack([llm.eval([id]).copy() for id in ids])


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
