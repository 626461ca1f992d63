"""`python -m benchmarks.gpu`: checks results on a GPU, then races torch eager and torch.compile. It downloads nothing.

It needs the `gpu` extra and a CUDA build of PyTorch. All engines take and return device arrays, and a run is timed
until the device is idle. We replay CUDA graphs, so torch.compile also runs with `mode="reduce-overhead"`, in which it
does too. `--device cuda-sim` only checks results, at small sizes, with PyTorch on the CPU.
"""

import argparse
import time
from functools import partial
from statistics import geometric_mean, median

import numpy as np
import torch
from torch.nn import functional

import graphkiln as gk
from benchmarks.conv_nets import SeededWeights, conv, dac, piper, resnet50
from benchmarks.workloads import relative_error
from graphkiln import ops

TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "float16": 5e-3}
PEERS = {
    "torch eager": lambda function: function,
    "torch.compile": torch.compile,
    "reduce-overhead": partial(torch.compile, mode="reduce-overhead"),
}


class Graphkiln:
    """The few functions that the workloads need beyond operators. `Torch` has the same."""

    gelu, softmax, layer_norm, attention = map(staticmethod, (ops.gelu, ops.softmax, ops.layer_norm, ops.attention))
    relu, sin, tanh, maximum = map(staticmethod, (ops.relu, ops.sin, ops.tanh, ops.maximum))
    conv, conv_transpose = map(staticmethod, (ops.conv, ops.conv_transpose))


class Torch:
    gelu, attention = map(staticmethod, (functional.gelu, functional.scaled_dot_product_attention))
    relu, sin, tanh, maximum = map(staticmethod, (torch.relu, torch.sin, torch.tanh, torch.maximum))
    conv = staticmethod(lambda x, *args, **kw: (functional.conv1d, functional.conv2d)[x.ndim - 3](x, *args, **kw))
    conv_transpose = staticmethod(functional.conv_transpose1d)
    softmax = staticmethod(lambda x: x.softmax(-1))
    layer_norm = staticmethod(lambda x, scale, bias: functional.layer_norm(x, x.shape[-1:], scale, bias))


def encoder(lib, x, w, layers=6, n_heads=12):
    """By default, with the sizes of MiniLM."""
    batch, tokens, width = x.shape
    for layer in range(layers):
        q, k, v = ((x @ w[name][layer]).reshape(batch, tokens, n_heads, -1).swapaxes(1, 2) for name in "qkv")
        heads = lib.attention(q, k, v).swapaxes(1, 2).reshape(batch, tokens, width)
        x = lib.layer_norm(x + heads @ w["out"][layer], w["scale"], w["bias"])
        x = lib.layer_norm(x + lib.gelu(x @ w["up"][layer]) @ w["down"][layer] + w["bias"], w["scale"], w["bias"])
    return x


def whisper(lib, x, w):
    """With the sizes of whisper-tiny's encoder."""
    x = lib.gelu(conv(lib, lib.gelu(conv(lib, x, w, "first", 384, 3)), w, "second", 384, 3, stride=2))
    return encoder(lib, x.swapaxes(1, 2), w, layers=4, n_heads=6)


ROW = {"scale": (1024,), "bias": (1024,)}
LAYERS = dict.fromkeys((*"qkv", "out"), (6, 384, 384))
LAYERS |= {"up": (6, 384, 1536), "down": (6, 1536, 384), "scale": (384,), "bias": (384,)}

# name: the function, the shape of its input, and those of its weights
WORKLOADS = {
    "bias + GELU": (lambda lib, x, w: lib.gelu(x + w["bias"]), (16384, 1024), ROW),
    "softmax": (lambda lib, x, w: lib.softmax(x), (16384, 1024), {}),
    "layer norm": (lambda lib, x, w: lib.layer_norm(x, w["scale"], w["bias"]), (16384, 1024), ROW),
    "column sums": (lambda lib, x, w: x.sum(0), (16384, 1024), {}),
    "dense": (lambda lib, x, w: lib.gelu(x @ w["w"] + w["bias"]), (8192, 1024), {"w": (1024, 1024), **ROW}),
    "dense, thin": (lambda lib, x, w: x @ w["w"] + w["bias"], (4, 4096), {"w": (4096, 1024), **ROW}),
    "attention": (lambda lib, x, w: lib.attention(x, x, x), (8, 16, 1024, 64), {}),
    "encoder 1x16": (encoder, (1, 16, 384), LAYERS),
    "encoder 1x128": (encoder, (1, 128, 384), LAYERS),
    "encoder 64x128": (encoder, (64, 128, 384), LAYERS),
}
# These have their channels first, and their convs ask for their weights as they go.
CONVOLUTIONAL = {
    "whisper-30s": (whisper, (1, 80, 3000), LAYERS),
    "resnet50-1": (resnet50, (1, 64, 56, 56), {}),
    "dac-1s": (dac, (1, 1024, 75), {}),
    "piper-100": (piper, (1, 192, 216), {}),
}
WORKLOADS |= CONVOLUTIONAL


def seeded(shapes, rng):
    return SeededWeights(
        (key, rng.standard_normal(s, np.float32) / (s[-2] ** 0.5 if s[1:] else 1)) for key, s in shapes.items()
    )


def prepare(name, device, precision):
    """Our model and PyTorch's function, with their input, once ours is known to be right."""
    function, shape, weight_shapes = WORKLOADS[name]
    simulated, channel_axis = device == "cuda-sim", 1 if name in CONVOLUTIONAL else len(shape) - 1
    if simulated and name in CONVOLUTIONAL:
        shape = (1, shape[1] // 32, *[3] * (len(shape) - 2))
    elif simulated:
        shape = (*[1] * (len(shape) - 2), min(shape[-2], 8), shape[-1])
    rng, where = np.random.default_rng(0), "cpu" if simulated else device
    weights = seeded(weight_shapes, rng)
    x = torch.from_numpy(rng.standard_normal(shape, np.float32)).to(where)

    builder = gk.Builder(name)
    declared = builder.input(
        "x", "float32", [n if axis == channel_axis else f"n{axis}" for axis, n in enumerate(shape)]
    )
    graph = builder.build({"y": function(Graphkiln, declared, weights)})
    model = gk.compile(graph, device, precision=precision, cpu_fallback=False)

    tensors = {key: torch.from_numpy(value).to(where) for key, value in weights.items()}
    expected = function(Torch, x.double(), {key: value.double() for key, value in tensors.items()}).cpu().numpy()
    # The first run launches, the second captures a graph, and the third replays it.
    error = max(
        relative_error(torch.from_dlpack(model(x)).cpu().numpy(), expected) for _ in range(1 if simulated else 3)
    )
    if not error <= TOLERANCES[precision]:
        raise SystemExit(f"{name}: graphkiln is off by {error:.1e}")
    for tensor in (x, *tensors.values()):  # Or each replay of PyTorch's CUDA graphs would start by copying them.
        torch._dynamo.mark_static_address(tensor)
    return model, lambda x: function(Torch, x, tensors), x, error


def race(engines, x, rounds):
    """Each engine's median seconds, and our median speed-up on the fastest of the others."""

    def turn(engine):
        times = []
        for _ in range(30):
            start = time.perf_counter()
            engine(x)
            torch.cuda.synchronize(x.device)
            times.append(time.perf_counter() - start)
        return median(times[5:])

    turns = {name: [] for name in engines}
    for number in range(rounds):
        for name in list(engines)[:: -1 if number % 2 else 1]:
            turns[name].append(turn(engines[name]))
    ours, *peers = turns.values()
    return [median(times) for times in turns.values()], median(np.divide(min(peers, key=median), ours))


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help="default: all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=list(TOLERANCES), default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--list", action="store_true", help="name the workloads, and stop")
    args = parser.parse_args(argv)
    if args.list:
        print(*(f"workload: {name}" for name in WORKLOADS), sep="\n")
        return
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    if args.device == "cuda-sim":
        for name in args.workloads:
            print(f"{name}: relative error {prepare(name, args.device, args.precision)[3]:.1e}, not timed")
        return
    if not torch.cuda.is_available():
        raise SystemExit(
            "this needs an NVIDIA GPU and a CUDA build of PyTorch; --device cuda-sim checks results without"
        )

    print(f"{torch.cuda.get_device_name(args.device)}, torch {torch.__version__}, {args.precision}\n")
    print(f"| workload | error | graphkiln | {' | '.join(PEERS)} | speed-up |\n|{'---|' * (len(PEERS) + 4)}")
    torch.set_float32_matmul_precision("highest" if args.precision == "float32" else "high")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = args.precision != "float32", True
    speedups = []
    for name in args.workloads:
        model, eager, x, error = prepare(name, args.device, args.precision)
        torch.compiler.reset()
        engines = {"ours": model} | {peer: wrap(eager) for peer, wrap in PEERS.items()}
        with torch.autocast("cuda", torch.float16, enabled=args.precision == "float16"):
            seconds, speedup = race(engines, x, args.rounds)
        speedups.append(speedup)
        print(
            f"| {name} | {error:.1e} | {' | '.join(f'{s * 1e6:.0f} us' for s in seconds)} | {speedup:.2f}x |",
            flush=True,
        )
    if len(speedups) > 1:
        print(f"| geometric mean |{' |' * (len(PEERS) + 2)} {geometric_mean(speedups):.2f}x |")


if __name__ == "__main__":
    main()
