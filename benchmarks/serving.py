"""A suite that loads `graphkiln serve` with clients, some of which hang up, and checks what the others get."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple
from urllib.parse import urlsplit

import graphkiln as gk
from benchmarks.gguf_files import gguf_path

SENTENCES = re.findall(r"[A-Z][^.]{20,80}\.", " ".join(topics["execmodel"].split()))
PROMPTS = 23  # A prime, so that each is asked in every way.
TOKENS = 32
CONTEXT = 256
DROP_EVERY = 5


class Outcome(NamedTuple):
    wrong: int  # Texts that differ from that of their prompt alone. A dropped one must be a start of it.
    failed: int  # Requests with another status than 200.
    lost: int  # Sequences.
    early_mb: float  # After the first fifth of the requests.
    late_mb: float


def serving(threads, rounds, workloads):
    """Half of the chat requests are streamed. Each text is compared with that of the same request alone."""
    requests, clients, sequences = 500, 16, 8
    outcome = under_load(gguf_path("Q8_0"), requests, clients, sequences, threads)
    title = f"{requests} requests from {clients} clients, a fifth dropped"
    yield f"{title}, wrong or mixed texts", str(outcome.wrong), "each prompt alone", ""
    yield f"{title}, refused or failed", str(outcome.failed), "", ""
    yield f"{title}, sequences lost", f"{outcome.lost} of {sequences}", "", ""
    late, early = outcome.late_mb, outcome.early_mb
    yield (
        f"{title}, memory at the end",
        f"{late:.0f} MB",
        f"after a fifth {early:.0f} MB",
        f"{late / early:.2f}x as much",
    )


def under_load(path, requests, clients, sequences, threads):
    chats = [[{"role": "user", "content": sentence}] for sentence in SENTENCES[:PROMPTS]]
    with closing(gk.LanguageModel(path, threads=threads, context=CONTEXT, sequences=sequences)) as llm:
        alone = [_alone(llm, chat) for chat in chats]

    options = "--sequences", sequences, "--queue", 2 * clients, "--context", CONTEXT, "--threads", threads
    with launched(path, *options) as (process, url), ThreadPoolExecutor(clients) as pool:

        def ask(number):
            drop = number % DROP_EVERY == DROP_EVERY - 1
            text = _chat(url, chats[number % len(chats)], stream=number % 2 == 0, drop=drop)
            expected = alone[number % len(chats)]
            return text is not None and text != (expected[: len(text)] if drop else expected), text is None

        results, sizes = [], []
        for number, result in enumerate(pool.map(ask, range(requests)), 1):
            results.append(result)
            if number in (requests // 5, requests):
                sizes.append(_resident_mb(process.pid))
        wrong, failed = map(sum, zip(*results, strict=True))
        return Outcome(wrong, failed, _lost(url, sequences), *sizes)


@contextmanager
def launched(path, *options):
    """`graphkiln serve` in a process of its own, and its URL."""
    command = [sys.executable, "-P", "-c", "from graphkiln.cli.main import main; main()", "serve", path, "--port", 0]
    env = {name: value for name, value in os.environ.items() if name != "GRAPHKILN_API_KEY"}
    with subprocess.Popen(list(map(str, [*command, *options])), stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            if not (url := process.stdout.readline().strip()):
                raise SystemExit("the server did not start")
            yield process, url
        finally:
            process.terminate()


def _alone(llm, chat):
    llm.reset()
    return "".join(llm.generate(chat, TOKENS))


@contextmanager
def _posted(url, path, **body):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=200)) as connection:
        connection.request("POST", f"/v1/{path}", json.dumps({"temperature": 0, **body}))
        yield connection


def _chat(url, messages, stream, drop):
    """The text that arrived, or None if the request failed."""
    with _posted(url, "chat/completions", messages=messages, max_tokens=TOKENS, stream=stream) as connection:
        if drop and not stream:
            time.sleep(0.05)  # So that it is waiting or running by then.
            return ""
        with connection.getresponse() as response:
            if response.status != 200:
                return None
            if not stream:
                return json.load(response)["choices"][0]["message"]["content"]
            events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
            chunks = list(islice(events, TOKENS // 4 if drop else None))
    if any("error" in chunk for chunk in chunks):
        return None
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def _lost(url, sequences):
    """Each sequence that is still in use can keep one prompt. A dropped request may take a moment to give its up."""

    def is_cached(token):
        with _posted(url, "completions", prompt=[token] * 65, max_tokens=1) as connection:
            return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    for attempt in range(10):
        tokens = range(10 + attempt * sequences, 10 + (attempt + 1) * sequences)
        if not (lost := sequences - sum(map(is_cached, [*tokens, *reversed(tokens)]))):
            break
        time.sleep(0.5)
    return lost


def _resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


SUITES = {"serving": serving}
