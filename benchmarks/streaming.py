"""Decoders that keep their cache, codecs in chunks, and speech in pieces. The files are unchanged."""

import time
from functools import partial
from statistics import median

import numpy as np

import graphkiln as gk
from benchmarks.endurance import resident_mb
from benchmarks.harness import race_in_process
from benchmarks.models import model_path
from benchmarks.workloads import Workload, relative_error

PEER = "onnxruntime"
TOKENS, PROMPT = 48, [50258, 50259, 50359, 50363]  # Start, English, transcribe, no timestamps.
MINUTES, MIMI_RATE = 10, 12.5  # Frames in a second.


def _peer(name, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model_path(name), options)


def greedy(step, count=TOKENS):
    tokens = list(PROMPT)
    for number in range(count):
        tokens.append(int(step(np.array([tokens[-1:] if number else tokens]))[0, -1].argmax()))
    return tokens


def decode(runner, encoded, count=TOKENS):
    runner.reset()
    return greedy(lambda ids: runner.run({"input_ids": ids, "encoder_hidden_states": encoded})["logits"], count)


def decode_by_hand(session, encoded, count=TOKENS):
    """onnxruntime's usual loop: each present is the next past, but for cross-attention, which keeps the first."""
    names = [output.name.replace("present", "past_key_values") for output in session.get_outputs()[1:]]
    feeds = {name: np.zeros((1, 6, 0, 64), np.float32) for name in names} | {"use_cache_branch": np.array([False])}

    def step(ids):
        logits, *presents = session.run(None, {**feeds, "input_ids": ids, "encoder_hidden_states": encoded})
        kept = ".encoder." if feeds["use_cache_branch"][0] else None
        feeds.update((name, x) for name, x in zip(names, presents, strict=True) if not (kept and kept in name))
        feeds["use_cache_branch"] = np.array([True])
        return logits

    return greedy(step, count)


def decoding(threads, rounds, workloads):
    encoded = np.random.default_rng(0).standard_normal((1, 1500, 384), np.float32)
    for name, precision in ("whisper_dec", "float32"), ("whisper_dec", "fast"), ("whisper_dec_int8", "float32"):
        runner = gk.compile(model_path(name), threads=threads, state="auto", precision=precision).runner()
        calls = {"ours": partial(decode, runner, encoded), PEER: partial(decode_by_hand, _peer(name, threads), encoded)}
        same = calls["ours"]() == calls[PEER]()
        seconds, ratio = race_in_process(calls, rounds)
        yield (
            f"{name}, {precision}, {TOKENS} tokens, {'the same' if same else 'other'} tokens",
            f"{seconds['ours'] * 1e3:.0f} ms",
            f"{PEER} {seconds[PEER] * 1e3:.0f} ms",
            f"{ratio(PEER, 'ours'):.2f}x faster",
        )


def growing_past(threads, rounds, workloads):
    """What a new length costs: a token whose past is one longer, against one whose past is as long as the last."""
    model = gk.compile(model_path("whisper_dec"), threads=threads)
    lengths = {"batch_size": 1, "decoder_sequence_length": 1, "encoder_sequence_length": 8}

    def feeds(past):
        shapes = {
            s.name: [d if isinstance(d, int) else lengths.get(str(d), past) for d in s.shape] for s in model.inputs
        }
        return {spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in model.inputs}

    fresh, again = [], []
    for past in range(1, 40 * rounds):
        fed = feeds(past % 400 + 1)
        for times in fresh, again:
            start = time.perf_counter()
            model.run(fed)
            times.append(time.perf_counter() - start)
    extra = median(np.subtract(fresh, again)) * 1e3
    yield (
        "whisper_dec, a new length",
        f"{median(fresh) * 1e3:.2f} ms",
        f"the same length {median(again) * 1e3:.2f} ms",
        f"{extra:+.2f} ms",
    )


def in_chunks(runner, name, chunks):
    outputs = [*(runner.run({name: chunk}) for chunk in chunks), runner.flush()]
    return np.concatenate([array for each in outputs for array in each.values()], axis=-1)


def codecs(threads, rounds, workloads):
    for workload, frames, precisions in (
        (Workload("mimi_dec", 1, 150), 1, ("float32", "fast")),
        (Workload("dac", 1, 250), 25, ("float32",)),
    ):
        compile = partial(gk.compile, model_path(workload.model), threads=threads)
        ((name, signal),) = workload.feeds().items()
        chunks = np.split(signal, range(frames, signal.shape[2], frames), axis=2)
        calls = {"whole": partial(compile(), signal)}
        for precision in precisions:
            calls[precision] = partial(in_chunks, compile(stream={name: 2}, precision=precision).runner(), name, chunks)
        seconds, ratio = race_in_process(calls, rounds)
        for precision, against in zip(precisions, ("whole", "float32"), strict=False):
            error = relative_error(calls[precision](), calls["whole"]())
            yield (
                f"{workload.model}, {precision}, {frames} frames at a time, error {error:.1e}",
                f"{seconds[precision] / len(chunks) * 1e3:.2f} ms a chunk",
                f"{against} {seconds[against] / len(chunks) * 1e3:.2f} ms",
                f"{ratio(precision, against):.2f}x the time",
            )


def speech(threads, rounds, workloads):
    feeds = Workload("piper", 1, 200).feeds()
    model = gk.compile(model_path("piper"), threads=threads, stream={"output": -1})
    calls = {
        "whole": partial(model.run, feeds),
        "the first piece": lambda: next(model.iterate(feeds)),
        "every piece": lambda: np.concatenate([piece["output"] for piece in model.iterate(feeds)], axis=-1),
    }
    error = relative_error(calls["every piece"](), calls["whole"]()["output"])
    seconds, ratio = race_in_process(calls, rounds)
    for name in list(calls)[1:]:
        yield (
            f"piper-200 in pieces of 8192, {name}, error {error:.1e}",
            f"{seconds[name] * 1e3:.0f} ms",
            f"whole {seconds['whole'] * 1e3:.0f} ms",
            f"{ratio(name, 'whole'):.2f}x the time",
        )


def long_stream(threads, rounds, workloads):
    """The second minute, by when the window is full, against the last. It reads Linux's /proc."""
    runner = gk.compile(model_path("mimi_dec"), threads=threads, stream={"codes": 2}).runner()
    frames, minutes = Workload("mimi_dec", 1, int(60 * MIMI_RATE)).feeds()["codes"], []
    for _ in range(MINUTES):
        times = []
        for frame in np.split(frames, frames.shape[2], axis=2):
            start = time.perf_counter()
            runner.run({"codes": frame})
            times.append(time.perf_counter() - start)
        minutes.append((median(times) * 1e3, resident_mb()))
    for unit, last, second in zip(("ms a frame", "MB"), minutes[-1], minutes[1], strict=True):
        yield f"mimi_dec, minute {MINUTES}", f"{last:.1f} {unit}", f"minute 2, {second:.1f}", f"{last / second:.2f}x"


def voice_activity(threads, rounds, workloads):
    """A minute of Silero VAD, with its state chained."""
    session, model = _peer("silero", threads), gk.compile(model_path("silero"), threads=threads, state="auto")
    for rate, size in (np.array(16_000), 576), (np.array(8_000), 288):
        chunks = np.random.default_rng(0).standard_normal((60 * 16_000 // 512, 1, size), np.float32) * 0.1

        def ours(chunks=chunks, rate=rate):
            runner = model.runner()
            return [runner.run({"input": chunk, "sr": rate})["output"] for chunk in chunks]

        def theirs(chunks=chunks, rate=rate):
            outputs = [(None, np.zeros((2, 1, 128), np.float32))]
            outputs.extend(session.run(None, {"input": x, "sr": rate, "state": outputs[-1][1]}) for x in chunks)
            return [output for output, _ in outputs[1:]]

        error = relative_error(np.array(ours()), np.array(theirs()))
        seconds, ratio = race_in_process({"ours": ours, PEER: theirs}, rounds)
        yield (
            f"silero at {rate} Hz, error {error:.1e}",
            f"{seconds['ours'] / len(chunks) * 1e6:.0f} us a chunk",
            f"{PEER} {seconds[PEER] / len(chunks) * 1e6:.0f} us",
            f"{ratio(PEER, 'ours'):.2f}x faster",
        )


SUITES = {suite.__name__: suite for suite in (decoding, growing_past, codecs, speech, long_stream, voice_activity)}
