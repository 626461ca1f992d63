"""Padded batches: real paragraphs, of which about a quarter of the positions are tokens."""

from statistics import geometric_mean

from benchmarks.applications import race_application
from benchmarks.harness import OURS, Engine, race, race_row
from benchmarks.models import CROSS_ENCODER, PUBLISHED, model_path
from benchmarks.paragraphs import paragraphs
from benchmarks.suites import PEERS
from benchmarks.workloads import BERT, BERT_INT8, MINILM

SKIPPING = "skip_padding"
QUERY = "When is a class's namespace saved?"


def _tokenized(repository, *texts):
    from transformers import AutoTokenizer

    options = {"padding": "max_length", "max_length": 256, "truncation": True, "return_token_type_ids": True}
    return dict(AutoTokenizer.from_pretrained(repository)(*texts, **options, return_tensors="np"))


def _share(feeds):
    return f"{feeds['attention_mask'].mean():.0%} real"


def padding(threads, rounds, workloads):
    """Differences are the largest absolute ones from onnxruntime, at the real positions."""
    path, feeds = model_path("minilm"), _tokenized(PUBLISHED["minilm"][0], paragraphs(32))
    with Engine(SKIPPING, path, threads) as ours, Engine(PEERS[0], path, threads) as peer:
        difference = abs(ours.run(feeds).output - peer.run(feeds).output * feeds["attention_mask"][..., None]).max()
    result = race(path, feeds, PEERS, threads, rounds, None, SKIPPING)
    yield race_row(f"minilm-32x256, {_share(feeds)}, with the option, within {difference:.1e}", result, SKIPPING)

    feeds = _tokenized(CROSS_ENCODER, [QUERY] * 32, paragraphs(32))
    result = race(model_path("cross_encoder"), feeds, PEERS, threads, rounds)
    yield race_row(f"cross-encoder-32x256, {_share(feeds)}, no option, error {result['error']:.1e}", result)

    for workload in (BERT, BERT_INT8, *MINILM):
        feeds = workload.feeds()
        result = race(model_path(workload.model), feeds, [OURS], threads, rounds, None, SKIPPING)
        yield race_row(f"{workload}, {_share(feeds)}, with the option", result, SKIPPING)


def padded_applications(threads, rounds, workloads):
    speedups = []
    for name in ("chromadb", "fastembed"):
        seconds, speedup = race_application(name, threads, rounds, ["--skip-padding"])
        speedups.append(speedup)
        yield race_row(f"{name}, `exec --skip-padding`", {"seconds": seconds, "speedup": speedup})
    yield "geometric mean", "", PEERS[0], f"{geometric_mean(speedups):.2f}x faster"


SUITES = {suite.__name__: suite for suite in (padding, padded_applications)}
