"""Published checkpoints, opened by their addresses: the errors beside transformers, and the speed beside an export."""

from functools import partial

import numpy as np

import graphkiln as gk
from benchmarks.models import CROSS_ENCODER, model_path
from benchmarks.paragraphs import paragraphs
from graphkiln.instruments.checking import relative_error

MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# With the class that transformers opens each as.
ENCODERS = {
    MINILM: "AutoModel",
    CROSS_ENCODER: "AutoModelForSequenceClassification",
    "FacebookAI/roberta-base": "AutoModel",
}
TEXTS = 8


def tokenized(repository, count=TEXTS):
    """A padded batch of paragraphs, or for the cross-encoder of pairs of them."""
    from transformers import AutoTokenizer

    texts = paragraphs(count)
    pairs = texts[::-1] if repository == CROSS_ENCODER else None
    tokenizer = AutoTokenizer.from_pretrained(repository)
    return dict(tokenizer(texts, pairs, padding=True, truncation=True, max_length=128, return_tensors="np"))


def encoder_errors(repository, kind, threads=None):
    """The relative error and the greatest difference, over all of the first output."""
    import torch
    import transformers

    feeds, network = tokenized(repository), getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    with torch.no_grad():
        expected = network(**{name: torch.tensor(x) for name, x in feeds.items()})[0].numpy()
    found, *_ = gk.compile(f"hf://{repository}", threads=threads).run(feeds).values()
    return _errors(found, expected)


def language_errors(repository, threads=None):
    """Over the logits of a chat, whose tokens must be those of transformers: half is a prompt, and then come steps."""
    import torch
    import transformers

    chat = [{"role": "user", "content": " ".join(paragraphs(2))}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    llm = gk.LanguageModel(f"hf://{repository}", threads=threads)
    ids = llm.prompt_ids(chat)
    if ids != tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False):
        raise SystemExit(f"the tokens of a chat with {repository} differ from those of transformers")
    network = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    with torch.no_grad():
        expected = network(torch.tensor([ids])).logits[0].numpy()
    half = len(ids) // 2
    rows = [llm.eval(ids[:half]), *(llm.eval([id]) for id in ids[half:])]
    return _errors(np.stack(rows), expected[half - 1 :])


def _errors(found, expected):
    return relative_error(found, expected), float(np.abs(found - expected).max())


def checkpoints(threads, rounds, workloads):
    from benchmarks.harness import race_in_process

    measures = {name: partial(encoder_errors, name, kind) for name, kind in ENCODERS.items()}
    for name, measure in (measures | {SMOLLM2: partial(language_errors, SMOLLM2)}).items():
        relative, greatest = measure(threads)
        yield f"{name}: relative error, greatest difference", f"{relative:.1e}, {greatest:.1e}", "transformers", ""

    for repository, export, skips in (
        (MINILM, "minilm", False),
        (MINILM, "minilm", True),
        (CROSS_ENCODER, "cross_encoder", False),
    ):
        feeds = tokenized(repository)
        sources = {"checkpoint": f"hf://{repository}", "export": model_path(export)}
        models = {name: gk.compile(source, threads=threads, skip_padding=skips) for name, source in sources.items()}
        seconds, ratio = race_in_process({name: partial(model.run, feeds) for name, model in models.items()}, rounds)
        own, exported = (f"{seconds[name] * 1e3:.1f} ms" for name in sources)
        title = f"{repository}, {TEXTS} padded texts{', with skip_padding' if skips else ''}"
        yield title, own, f"its ONNX export in graphkiln {exported}", f"{ratio('export', 'checkpoint'):.2f}x as fast"


SUITES = {"checkpoints": checkpoints}
