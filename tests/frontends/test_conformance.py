"""ONNX's own node cases: all on the interpreter, and a sample compiled. `make conformance` compiles them all."""

import functools
import re

import onnx
import pytest

from graphkiln.frontends.onnx import control, noise, sequences
from graphkiln.frontends.onnx.converters import CONVERTERS
from tests import conformance
from tests.conformance import FAULTS, PAGE, cases, judge, judge_all, subject, tally
from tests.frontends import (
    test_onnx_breadth,
    test_onnx_contrib,
    test_onnx_microsoft,
    test_onnx_ops,
    test_onnx_quantized,
)

ON_BOTH = ["gridsample_bilinear", "col2im_pads", "qlinearconv"]
SAMPLE = [
    *ON_BOTH,
    "attention_4d_gqa_with_past_and_present_fp16",
    "bitshift_right_uint8",
    "cumprod_2d_axis_0",
    "deform_conv_with_mask_bias",
    "det_nd",
    "dft_irfft",
    "dynamicquantizelinear",
    "geglu",
    "if",
    "logsoftmax_small_log_probability_float32_axis_1",
    "nonmaxsuppression_two_classes",
    "reduce_log_sum_exp_keepdims_example",
    "resize_downsample_scales_cubic_antialias",
    "rms_normalization_2d_axis0",
    "roialign_aligned_true",
    "scan9_sum",
    "sce_mean_weight",
    "top_k_same_values",
    "unique_sorted_with_axis_3d",
]


@functools.cache
def interpreted():
    return judge_all(cases(), device=None)


def test_every_case_passes_or_is_refused_and_the_docs_say_so():
    outcomes = interpreted()
    assert {name: outcome for name, outcome in outcomes.items() if outcome.verdict in FAULTS} == {}
    assert tally(outcomes)["passed"] >= conformance.BAR
    documented = dict(re.findall(r"^\| `(\S+)` \| ([\w ]+) \|", PAGE.read_text(), re.M))
    assert {op for op, route in documented.items() if route == "converter"} == set(CONVERTERS)
    if f"onnx {onnx.__version__.rpartition('.')[0]} has" in PAGE.read_text():
        assert conformance.routes().items() <= documented.items()


def test_every_converter_is_tested():
    """The random ops, control flow and sequences have files of their own."""
    by_onnx = {subject(name) for name, outcome in interpreted().items() if outcome.verdict == "passed"}
    by_onnxruntime = {
        case.id
        for file in (test_onnx_breadth, test_onnx_contrib, test_onnx_microsoft, test_onnx_ops, test_onnx_quantized)
        for case in file.CASES
    }
    apart = {op for family in (control, noise, sequences) for op in family.CONVERTERS}
    apart |= {"com.microsoft.QLinearConvTranspose", "com.microsoft.QLinearReduceMean"}  # onnxruntime runs neither.
    apart |= {f"com.microsoft.{op}" for op in test_onnx_contrib.ONLY_FOR_GPUS}
    assert set(CONVERTERS) - by_onnx - by_onnxruntime - apart == set()


@pytest.mark.parametrize(("device", "names"), [("CPU", SAMPLE), ("cuda-sim", ON_BOTH)])
def test_a_sample_on_compiled_kernels(device, names):
    outcomes = judge_all([f"test_{name}" for name in names], device)
    assert {name: outcome for name, outcome in outcomes.items() if outcome.verdict != "passed"} == {}


@pytest.mark.parametrize(
    ("converter", "verdict"),
    [
        (lambda call: -call[0], "WRONG"),
        (lambda call: abs(call[0])[None], "WRONG"),
        (lambda call: abs(call[0]).astype("float64"), "WRONG"),
        (lambda call: call[0].shape[9], "CRASHED"),
        (lambda call: call[1], "refused"),
    ],
)
def test_the_runner_tells_faults_from_refusals(converter, verdict, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Abs", converter)
    assert judge("test_abs", None).verdict == verdict
    assert conformance.main(["^test_abs$", "--interpret"]) == (verdict in FAULTS)


def test_no_case_of_four_bits_is_wrong():
    outcomes = judge_all(conformance.four_bit_cases(), device=None)
    assert {name: outcome for name, outcome in outcomes.items() if outcome.verdict in FAULTS} == {}
    assert tally(outcomes)["passed"] >= 22
