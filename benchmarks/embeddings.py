"""MiniLM's embeddings of real paragraphs from `graphkiln serve`, beside sentence-transformers in one process."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from benchmarks.models import cached, model_path
from benchmarks.paragraphs import paragraphs

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
FILES = (
    *("modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config.json"),
    *("tokenizer.json", "tokenizer_config.json", "model.safetensors"),
)
PEER, OWN = "sentence-transformers", "graphkiln in one process"
TEXTS, CLIENTS, BATCH = 256, 8, 32  # The last is sentence-transformers' default.
REQUEST_SIZES = (1, 16)
MOST_ROUNDS = 7


def batched(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def embeddings(threads, rounds, workloads):
    """Every engine starts from the texts, and ends with an array. The clients share the machine with the server."""
    from benchmarks.applications import installed
    from benchmarks.harness import race_in_process
    from benchmarks.serving import launched
    from graphkiln.llm.encoders.encoder import Embedder

    folder, texts = cached("minilm-sentences", _assemble), paragraphs(TEXTS)
    source = str(folder / "onnx/model.onnx")
    with (
        closing(Embedder(source, threads=threads)) as embedder,
        launched(f"--embeddings={source}", "--threads", threads) as (_, url),
        _peer(folder, installed(), threads) as peer,
    ):
        calls = {PEER: partial(peer, texts), OWN: partial(_in_process, embedder, texts)}
        calls |= {size: partial(_from_clients, url, texts, size) for size in REQUEST_SIZES}
        expected = calls[PEER]()
        error = max(abs(call() - expected).max() for name, call in calls.items() if name != PEER)
        if not error <= 1e-5:
            raise SystemExit(f"the embeddings differ from those of {PEER} by {error}")
        seconds, ratio = race_in_process(calls, min(rounds, MOST_ROUNDS))
    rates = {name: f"{TEXTS / each:.0f} texts/s" for name, each in seconds.items()}
    yield f"MiniLM, {TEXTS} paragraphs, greatest difference", f"{error:.1e}", PEER, ""
    for size in REQUEST_SIZES:
        title = f"MiniLM served to {CLIENTS} clients, requests of {size}"
        for other in (PEER, OWN):
            yield title, rates[size], f"{other} {rates[other]}", f"{ratio(other, size):.2f}x as fast"


def _in_process(embedder, texts):
    from graphkiln.llm.encoders.encoder import Row

    rows = [Row(embedder.texts.joined([ids], embedder.limit)) for ids in embedder.texts.split(texts)]
    order = sorted(range(len(rows)), key=lambda number: len(rows[number].tokens.ids))
    vectors = np.concatenate([embedder.run([rows[number] for number in batch]) for batch in batched(order, BATCH)])
    return vectors[np.argsort(order)]


def _from_clients(url, texts, size):
    def client(own):
        vectors = []
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=200)) as connection:
            for batch in batched(own, size):
                body = {"input": batch, "encoding_format": "base64", "truncate": True}
                connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
                data = json.load(connection.getresponse())["data"]
                vectors += [np.frombuffer(b64decode(each["embedding"]), "<f4") for each in data]
        return vectors

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.concatenate(list(pool.map(client, batched(texts, len(texts) // CLIENTS))))


@contextmanager
def _peer(folder, packages, threads):
    command = [sys.executable, "-m", "benchmarks.embeddings", folder, packages, str(threads)]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env, **pipes) as process:

        def encode(texts):
            pickle.dump(texts, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield encode


def _be_the_peer(folder, packages, threads):
    sys.path[:] = [f"{packages}/older", *sys.path, f"{packages}/site"]
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(int(threads))
    model = SentenceTransformer(folder, device="cpu", local_files_only=True)
    while sys.stdin.buffer.peek():
        pickle.dump(model.encode(pickle.load(sys.stdin.buffer), batch_size=BATCH), sys.stdout.buffer)
        sys.stdout.flush()


def _assemble(folder):
    from huggingface_hub import hf_hub_download

    files = {name: hf_hub_download(REPOSITORY, name) for name in FILES} | {"onnx/model.onnx": model_path("minilm")}
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)


SUITES = {"embeddings": embeddings}

if __name__ == "__main__":
    _be_the_peer(*sys.argv[1:])
