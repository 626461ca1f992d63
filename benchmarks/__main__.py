"""Runs the suites, and prints a Markdown table."""

import argparse
from importlib.metadata import version

from benchmarks import (
    applications,
    architectures,
    checkpoints,
    compiling,
    deploy,
    embeddings,
    endurance,
    functions,
    gpu_plans,
    instruments,
    integers,
    language,
    llm_architectures,
    long_context,
    many_cores,
    padding,
    products,
    pytorch,
    sequences,
    serving,
    streaming,
    suites,
    sweeps,
    tolerances,
    typed_output,
)
from benchmarks.workloads import BERT, QUANTIZED, SD_UNET, SD_VAE, SMALL_NETWORKS, WORKLOADS
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.targets import host_target

SUITES = suites.SUITES | deploy.SUITES | instruments.SUITES | language.SUITES | endurance.SUITES | pytorch.SUITES
SUITES |= functions.SUITES | compiling.SUITES | integers.SUITES | sweeps.SUITES | architectures.SUITES
SUITES |= many_cores.SUITES | sequences.SUITES | serving.SUITES | streaming.SUITES | tolerances.SUITES
SUITES |= gpu_plans.SUITES | llm_architectures.SUITES | applications.SUITES | typed_output.SUITES
SUITES |= padding.SUITES | embeddings.SUITES | checkpoints.SUITES | products.SUITES
SUITES |= long_context.SUITES
EVERY_WORKLOAD = (*WORKLOADS, *SMALL_NETWORKS, *QUANTIZED, BERT, SD_UNET, SD_VAE)
OWN_PEERS = {("applications",): ["onnxruntime"], ("typed",): ["llguidance"], ("embeddings",): ["torch"]}
OWN_PEERS[("checkpoints",)] = ["torch", "transformers"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11, help="turns for each engine")
    names = [*map(str, EVERY_WORKLOAD), *applications.APPLICATIONS]
    parser.add_argument(
        "--only",
        type=lambda text: text.split(","),
        default=names,
        metavar="WORKLOAD,...",
        help=f"limits the suites that go through workloads to some of {', '.join(names)}",
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if unknown := set(args.only) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}; there are {', '.join(names)}")
    workloads = [workload for workload in EVERY_WORKLOAD if str(workload) in args.only]

    packages = [
        *OWN_PEERS.get(tuple(args.suites), suites.PEERS),
        *["llama-cpp-python"]
        * any(name.startswith(("llm", "sequences", "long_context")) for name in args.suites or SUITES),
    ]
    target, peers = host_target(), ", ".join(f"{name} {version(name)}" for name in packages)
    instructions = (
        ", ".join(row.name.lower() for row in TABLE if row.needs and row.runs_on(target)) or "no integer rows"
    )
    print(f"{target.cpu} ({target.name}; {instructions}), {args.threads} threads, {peers}\n")
    print("| measure | graphkiln | against | ratio |\n|---|---|---|---|")
    for name in args.suites or SUITES:
        chosen = args.only if name in applications.SUITES else workloads
        for row in SUITES[name](args.threads, args.rounds, chosen):
            print(f"| {' | '.join(row)} |", flush=True)


main()
