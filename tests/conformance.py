"""Runs ONNX's node cases on plain tensors: python -m tests.conformance [pattern] [--jobs N] [--interpret] [--write-docs]"""

import argparse
import functools
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graphkiln as gk
from graphkiln import onnx_backend
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.frontends.onnx.functions import op_name
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.undecided import UndecidedError
from graphkiln.specialising import _Fork

BAR = 1700
PAGE = Path(__file__).parents[1] / "docs" / "onnx_ops.md"
FAULTS = ("WRONG", "CRASHED")
_PLAIN_TYPES = {*range(1, 8), *range(9, 14)}
_RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")


class Outcome(NamedTuple):
    verdict: str  # passed, refused, random, or one of FAULTS.
    detail: str = ""


@functools.cache
def cases():
    """By name. onnx generates them, which takes some seconds."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        every = load_model_tests(kind="node")
    types = (
        {value.type.tensor_type.elem_type for value in (*c.model.graph.input, *c.model.graph.output)} for c in every
    )
    return {case.name: case for case, used in zip(every, types, strict=True) if used <= _PLAIN_TYPES}


def judge(name, device="CPU"):
    """With no device, on the interpreter."""
    case = cases()[name]
    try:
        for inputs, outputs in case.data_sets:
            feeds, expected = list(map(_array, inputs)), list(map(_array, outputs))
            actual = onnx_backend.run_model(case.model, feeds, device) if device else _interpreted(case.model, feeds)
            if _RANDOM.match(name):  # Only types and shapes can be compared.
                actual, expected = (list(map(np.zeros_like, arrays)) for arrays in (actual, expected))
            try:
                Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
            except AssertionError as error:
                return Outcome("WRONG", str(error))
    except gk.GraphkilnError as error:
        # The importer wraps what a converter raises on a malformed node, and no case has one.
        return (
            Outcome("CRASHED", traceback.format_exc())
            if " is malformed: " in str(error)
            else Outcome("refused", str(error))
        )
    except Exception:
        return Outcome("CRASHED", traceback.format_exc())
    return Outcome("random" if _RANDOM.match(name) else "passed")


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _interpreted(model, inputs):
    feeds = dict(zip((info.name for info in model.graph.input), inputs, strict=True))
    attempt = functools.partial(import_model, model)
    while True:
        try:
            return list(interpret(attempt(), feeds).values())
        except UndecidedError as undecided:
            attempt = functools.partial(undecided.resume, _Fork(undecided).answer(feeds))


def judge_all(names, device="CPU", jobs=1):
    if jobs == 1:
        return {name: judge(name, device) for name in names}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return dict(zip(names, pool.map(functools.partial(judge, device=device), names, chunksize=16), strict=True))


def subject(name):
    """The op that a case is about. An expanded case belongs to the op whose function body it is."""
    nodes = cases().get(name.partition("_expanded")[0], cases()[name]).model.graph.node
    named = [node for node in nodes if name.replace("_", "").startswith(f"test{node.op_type.lower()}")]
    return op_name((named or nodes)[-1])


def routes():
    """How each op is imported: ours, and those of ONNX's standard domain or with a function body."""
    schemas = {f"{schema.domain}.{schema.name}".removeprefix("."): schema for schema in onnx.defs.get_all_schemas()}
    bodies = [name for name, each in schemas.items() if each.has_function or each.has_context_dependent_function]
    standard = [name for name in schemas if "." not in name]
    return (
        dict.fromkeys(standard, "no") | dict.fromkeys(bodies, "function body") | dict.fromkeys(CONVERTERS, "converter")
    )


def page(outcomes):
    by_op, how = defaultdict(list), routes()
    for name, outcome in outcomes.items():
        by_op[subject(name)].append(outcome)
    rows = []
    for op in sorted({*how, *by_op}, key=lambda op: ("." in op, op.lower())):
        passed = sum(outcome.verdict == "passed" for outcome in by_op[op])
        reasons = sorted({_reason(outcome) for outcome in by_op[op] if outcome.verdict != "passed"})
        score = f"{passed} of {len(by_op[op])}" if by_op[op] else ""
        rows.append(
            f"| `{op}` | {how.get(op, 'no')} | {score} | {'; '.join(reasons) if op in how and how[op] != 'no' else ''} |\n"
        )
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    return f"""# ONNX ops

`python -m tests.conformance --write-docs` generates this page. [frontends.md](frontends.md#details-and-limits) has the limits of single ops.

onnx {".".join(onnx.__version__.split(".")[:2])} has {len(outcomes):,} node cases on plain bool, integer and float tensors. On compiled CPU kernels, and at the suite's own tolerances:

| cases | |
|---|---|
| passed | **{counts["passed"]:,}** |
| refused with an error that names the cause | {counts["refused"]} |
| random, so only their types and shapes are compared | {counts["random"]} |
| wrong, or crashed | {sum(counts[fault] for fault in FAULTS)} |

An op is imported by a converter of ours, or by expanding the function body that ONNX defines for it. Its cases include those
in which ONNX has already expanded it. Converters that have no cases here are tested against onnxruntime.

| op | imported | cases passed | why not the others |
|---|---|---|---|
{"".join(rows)}"""


def _reason(outcome):
    if outcome.verdict != "refused":
        return outcome.verdict
    return re.sub(r"^(node '.*?' \(\w+\): )+|;.*", "", outcome.detail).replace("|", r"\|")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.conformance")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--interpret", action="store_true", help="compile nothing, and use the interpreter")
    parser.add_argument("--write-docs", action="store_true", help=f"write docs/{PAGE.name}")
    options = parser.parse_args(arguments)
    if options.write_docs and (options.pattern or options.interpret):
        parser.error("the docs count all the cases, on compiled kernels")
    if not (names := [name for name in cases() if re.search(options.pattern, name)]):
        parser.error(f"no case matches {options.pattern!r}")
    outcomes = judge_all(names, None if options.interpret else "CPU", options.jobs)
    for name, (verdict, detail) in outcomes.items():
        if verdict != "passed":
            print(f"{verdict:8}{name}  {detail}")
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    print(f"{len(names)} cases:", ", ".join(f"{counts[v]} {v}" for v in ("passed", "refused", "random", *FAULTS)))
    if options.write_docs:
        PAGE.write_text(page(outcomes))
    return int(any(counts[fault] for fault in FAULTS) or (not options.pattern and counts["passed"] < BAR))


if __name__ == "__main__":
    sys.exit(main())
