"""Plain NumPy functions, and the engines that compile that same code: `gk.jit`, `jax.jit` and Inductor."""

import inspect
import math
import os
import re
from pathlib import Path
from types import FunctionType

import numpy as np

ROWS, COLUMNS = 4096, 1024
OURS, PEERS = "gk.jit", ["jax.jit", "Inductor"]


def bias_gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    weights = np.exp(x - np.amax(x, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def layer_norm(x, scale, bias):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * scale + bias


def snake(x, alpha):
    return x + np.sin(alpha * x) ** 2 / alpha


FUNCTIONS = {function.__name__: function for function in (bias_gelu, softmax, layer_norm, snake)}


def arguments(name, rows=ROWS):
    rng, (_, *vectors) = np.random.default_rng(0), inspect.signature(FUNCTIONS[name]).parameters
    return rng.standard_normal((rows, COLUMNS), "f"), *(rng.uniform(0.5, 2, COLUMNS).astype("f") for _ in vectors)


# An engine takes a function's name for a model. It makes the arguments itself, so that they are on its device.


def _with_module(name, module):
    """The function, with another array library for its `np`."""
    return FunctionType(FUNCTIONS[name].__code__, globals() | {"np": module})


def graphkiln(name, threads):
    import graphkiln as gk

    function, args = gk.jit(FUNCTIONS[name], threads=threads), arguments(name)
    return lambda _: function(*args), np.asarray


def jax(name, threads):
    # XLA has no setting for its threads: it starts one for each core that the process may use.
    os.sched_setaffinity(0, _cores(threads))
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    function, args = jax.jit(_with_module(name, jax.numpy)), jax.device_put(arguments(name))
    return lambda _: function(*args).block_until_ready(), np.asarray


def _cores(count):
    """One CPU of each physical core first."""

    def rank(cpu):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.exists() and re.match(r"\d+", siblings.read_text())[0] != str(cpu), cpu

    return sorted(os.sched_getaffinity(0), key=rank)[:count]


def inductor(name, threads):
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    function = torch.compile(_with_module(name, torch), fullgraph=True, dynamic=False)
    args = list(map(torch.from_numpy, arguments(name)))
    return lambda _: function(*args), np.asarray


ENGINES = dict(zip((OURS, *PEERS), (graphkiln, jax, inductor), strict=True))
