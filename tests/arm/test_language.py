"""A tiny language model on this CPU, which under `--arm` is an emulated one."""

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.workloads import relative_error
from tests.llm import tiny

IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 40).tolist()


# In Q8_0, both the weights and the activations are rounded to 8 bits.
@pytest.mark.parametrize(("weights", "bound"), [("F16", 1e-4), ("Q8_0", 0.05)])
def test_prefill_and_decode_match_transformers(tmp_path, weights, bound):
    llm = gk.LanguageModel(tiny.write(tmp_path / "model.gguf", "qwen2", types={"": weights}), context=48, threads=2)
    expected = tiny.expected_logits(tiny.reference("qwen2"), IDS)
    for end in (37, 38, 39, 40):
        assert relative_error(llm.eval(IDS[llm.position : end]), expected[end - 1]) < bound
