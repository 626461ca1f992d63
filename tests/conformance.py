"""Runs ONNX's node cases on plain tensors, and writes the page of the docs that counts them.

python -m tests.conformance [pattern] [--jobs N] [--interpret] [--write-docs]
"""

import argparse
import copy
import dataclasses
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
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import graphkiln as gk
from graphkiln import onnx_backend
from graphkiln.engine.specialising import Fork
from graphkiln.frontends.onnx.converters import CONVERTERS
from graphkiln.frontends.onnx.functions import op_name
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.undecided import UndecidedError

BAR = 1925
PAGE = Path(__file__).parents[1] / "docs" / "onnx_ops.md"
FAULTS = ("WRONG", "CRASHED")
_PLAIN_TYPES = {*range(1, 8), *range(9, 14)}
_FOUR_BITS = {onnx.TensorProto.INT4, onnx.TensorProto.UINT4}
_RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")


class Outcome(NamedTuple):
    verdict: str  # passed, refused, random, disputed, or one of FAULTS.
    detail: str = ""


@functools.cache
def _every_case():
    """With the types of its inputs and outputs. onnx generates them, which takes some seconds."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        every = load_model_tests(kind="node")
    return [(c, {v.type.tensor_type.elem_type for v in (*c.model.graph.input, *c.model.graph.output)}) for c in every]


@functools.cache
def cases():
    return {case.name: case for case, types in _every_case() if types <= _PLAIN_TYPES}


@functools.cache
def four_bit_cases():
    """A model's own inputs and outputs cannot have 4 bits. So such an input is made a weight, and an output is cast."""
    found = {}
    for case in (case for case, types in _every_case() if types & _FOUR_BITS and types <= _PLAIN_TYPES | _FOUR_BITS):
        ((inputs, outputs),), graph = case.data_sets, (model := copy.deepcopy(case.model)).graph
        inputs, outputs = list(inputs), list(map(_array, outputs))
        for place, info in reversed(list(enumerate(graph.input))):
            if info.type.tensor_type.elem_type in _FOUR_BITS:
                graph.initializer.append(numpy_helper.from_array(_array(inputs.pop(place)), info.name))
                del graph.input[place]
        for place, info in enumerate(graph.output):
            if info.type.tensor_type.elem_type in _FOUR_BITS:
                graph.node.append(helper.make_node("Cast", [info.name], [f"{info.name}8"], to=onnx.TensorProto.INT8))
                info.name, info.type.tensor_type.elem_type = f"{info.name}8", onnx.TensorProto.INT8
                outputs[place] = outputs[place].astype("int8")
        found[case.name] = dataclasses.replace(case, model=model, data_sets=[(inputs, outputs)])
    return found


def _in_float64(name, feeds):
    """ONNX's reference evaluator, without its rounding errors."""
    model = cases()[name.partition("_expanded")[0]].model
    wide = {key: x.astype(np.float64) if x.dtype.kind == "f" else x for key, x in feeds.items()}
    return [y.astype(next(iter(feeds.values())).dtype) for y in ReferenceEvaluator(model).run(None, wide)]


def _by_onnxruntime(name, feeds):
    return onnxruntime.InferenceSession(cases()[name].model.SerializeToString()).run(None, feeds)


def _wrapped_by_onnxruntime(name, feeds):
    """It has CastLike only as the Cast that the case of that name is."""
    plain = four_bit_cases()[name.replace("castlike", "cast").removesuffix("_expanded")].model
    (model := copy.deepcopy(plain)).ir_version, model.opset_import[0].version = 10, 21
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


# Where the expected output is itself in doubt. These are held to a second source, and do not count as passed.
_NOISY_ZERO = "it expects a rounding error of 1.9e-7 where the exact result is 0", _in_float64
_DISPUTED = {
    "test_attention_4d_causal_fp16_expanded": (
        "it expects the roundings of a softmax done wholly in float16",
        _in_float64,
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what hangs over the end, which onnxruntime and PyTorch do not",
        _by_onnxruntime,
    ),
    **{
        f"test_{op}_{source}_to_{target}{form}": (
            "the standard leaves a float out of range open",
            _wrapped_by_onnxruntime,
        )
        for op, form in (("cast", ""), ("castlike", ""), ("castlike", "_expanded"))
        for source in ("FLOAT", "FLOAT16")
        for target in ("INT4", "UINT4")
    },
    "test_dft_inverse": _NOISY_ZERO,
    "test_dft_inverse_opset19": _NOISY_ZERO,
}


def judge(name, device="CPU"):
    """With no device, on the interpreter."""
    case = cases().get(name) or four_bit_cases()[name]
    ((inputs, outputs),) = case.data_sets
    feeds = {info.name: _array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
    try:
        actual = onnx_backend.run_model(case.model, feeds, device) if device else _interpreted(case.model, feeds)
    except Exception as error:
        # The importer wraps what a converter raises on a malformed node, and no case has one.
        clear = isinstance(error, gk.GraphkilnError) and " could not be converted " not in str(error)
        return Outcome("refused", str(error)) if clear else Outcome("CRASHED", traceback.format_exc())
    verdict, expected = Outcome("passed"), list(map(_array, outputs))
    if _RANDOM.match(name):  # Only types and shapes can be compared.
        verdict, actual, expected = Outcome("random"), *(list(map(np.zeros_like, xs)) for xs in (actual, expected))
    elif name in _DISPUTED and _difference(case, actual, expected):
        reason, source = _DISPUTED[name]
        verdict, expected = Outcome("disputed", reason), source(name, feeds)
    return Outcome("WRONG", difference) if (difference := _difference(case, actual, expected)) else verdict


def _difference(case, actual, expected):
    """By the suite's own comparison, of dtypes, shapes and values."""
    try:
        return Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    except AssertionError as error:
        return f"differs:{error}"


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _interpreted(model, feeds):
    attempt = functools.partial(import_model, model)
    while True:
        try:
            return list(interpret(attempt(), feeds).values())
        except UndecidedError as undecided:
            attempt = functools.partial(undecided.resume, Fork(undecided, ()).answer(feeds))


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


_INTRODUCTION = """# ONNX ops

`make conformance ARGS=--write-docs` generates this page. [onnx.md](onnx.md#details-and-limits) has the
limits of single ops.

onnx {version} has {total:,} node cases on plain bool, integer and float tensors. On compiled CPU kernels, and at the
suite's own tolerances:

| cases | |
|---|---|
| passed | **{passed:,}** |
| refused, with an error that names the cause | {refused} |
| random, so that only types and shapes are compared | {random} |
| disputed: the result misses the expected one, and matches onnxruntime or ONNX's reference in float64 | {disputed} |
| wrong | {WRONG} |
| crashed | {CRASHED} |

Another {narrow_total} cases have inputs or outputs of 4-bit integers. With those inputs as weights, and those
outputs cast to bytes, {narrow[passed]} of them pass. In {narrow[disputed]} a float is out of range, which the standard
leaves open, and the result is onnxruntime's.

An op is imported by a converter of ours, or by expanding the function body that ONNX defines for it. Its cases include
those in which ONNX has already expanded it.

| op | imported | cases passed | why not the others |
|---|---|---|---|
"""


def page(outcomes):
    by_op, how = defaultdict(list), routes()
    for name, outcome in outcomes.items():
        by_op[subject(name)].append(outcome)
    version = ".".join(onnx.__version__.split(".")[:2])
    narrow = {"narrow_total": len(four_bit_cases()), "narrow": tally(judge_all(four_bit_cases()))}
    text = _INTRODUCTION.format(version=version, total=len(outcomes), **tally(outcomes), **narrow)
    for op in sorted({*how, *by_op}, key=lambda op: ("." in op, op.lower())):
        route, others = how.get(op, "no"), [outcome for outcome in by_op[op] if outcome.verdict != "passed"]
        score = f"{len(by_op[op]) - len(others)} of {len(by_op[op])}" if by_op[op] else ""
        text += (
            f"| `{op}` | {route} | {score} | {'' if route == 'no' else '; '.join(sorted({*map(_reason, others)}))} |\n"
        )
    return text


def tally(outcomes):
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    return {verdict: counts[verdict] for verdict in ("passed", "refused", "random", "disputed", *FAULTS)}


def _reason(outcome):
    if outcome.verdict == "refused":
        return re.sub(r"^(node '.*?' \(\w+\): )+|;.*", "", outcome.detail)
    return f"disputed: {outcome.detail}" if outcome.verdict == "disputed" else outcome.verdict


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
            print(f"{verdict:9}{name}  {detail}")
    counts = tally(outcomes)
    print(f"{len(names)} cases:", ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    if options.write_docs:
        PAGE.write_text(page(outcomes))
    return int(any(counts[fault] for fault in FAULTS) or (not options.pattern and counts["passed"] < BAR))


if __name__ == "__main__":
    sys.exit(main())
