"""transformers' encoders, small and seeded, as each exporter and optimiser writes them, with random masks."""

import functools
import io

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_by_fusion
from torch.export import Dim

import graphkiln as gk
from graphkiln.compiler.demand.skip_padding import zero_padding
from graphkiln.compiler.pipeline import optimize
from graphkiln.engine.opening import open_source
from graphkiln.ir.interpreter import interpret
from tests.encoders import padded
from tests.frontends.torch_support import inference  # noqa: F401
from tests.support import assert_close

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
TOKENS = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
FAMILIES = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**SIZES)),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**SIZES)),
    "distilbert": lambda: hf.DistilBertModel(hf.DistilBertConfig(vocab_size=50, dim=32, n_layers=2, n_heads=4)),
    "mpnet": lambda: hf.MPNetModel(hf.MPNetConfig(**SIZES)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)),
    "modernbert": lambda: hf.ModernBertModel(hf.ModernBertConfig(**SIZES, **TOKENS, local_attention=6)),
    "deberta": lambda: hf.DebertaV2Model(
        hf.DebertaV2Config(**SIZES, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=16)
    ),
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False)),
}
INPUTS, OUTPUTS = ["ids", "mask"], ["hidden", "first", "pooled", "last"]
AXES = {0: Dim("batch"), 1: Dim("length", max=500)}


class Heads(torch.nn.Module):
    def __init__(self, family):
        super().__init__()
        self.encoder = FAMILIES[family]()
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) * 0.1

    def forward(self, ids, mask):
        h = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        kept = mask[..., None].expand(h.size()).float()
        last = h[torch.arange(h.shape[0]), (mask.sum(1) - 1).clamp(min=0)]
        return h, h[:, 0].tanh(), (h * kept).sum(1) / kept.sum(1).clamp(min=1e-9), last


def example():
    return tuple(map(torch.from_numpy, padded(0, empty_rows=False).values()))


@functools.cache
def traced(family):
    names = {
        "input_names": INPUTS,
        "output_names": OUTPUTS,
        "dynamic_axes": {name: {0: "batch", 1: "length"} for name in INPUTS},
    }
    torch.onnx.export(Heads(family).eval(), example(), file := io.BytesIO(), dynamo=False, opset_version=17, **names)
    return file.getvalue()


def assert_skips_padding(source, tolerance=1e-5):
    whole = open_source(source).load(None).graph
    hidden, *pooled = whole.outputs
    forms = {name: optimize(whole.with_outputs([name])) for name in pooled}
    forms[hidden] = optimize(zero_padding(whole.with_outputs([hidden])))
    assert [graph.padding_is_read for graph in forms.values()] == [""] * len(forms)
    for feeds in map(padded, range(2)):
        expected = interpret(whole, feeds)
        expected[hidden] = np.where(feeds["mask"][..., None], expected[hidden], 0)
        for name, graph in forms.items():
            assert_close(interpret(graph, feeds)[name], expected[name], tolerance, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_the_tracing_exporter(family):
    assert_skips_padding(onnx.load_from_string(traced(family)))


def test_from_torch_export_and_its_onnx_exporter():
    program = torch.export.export(Heads("mpnet").eval(), example(), dynamic_shapes=[AXES, AXES])
    assert_skips_padding(program)
    assert_skips_padding(torch.onnx.export(program, verbose=False).model_proto)


def test_with_four_bit_weights():
    quantizer = MatMulNBitsQuantizer(onnx.load_from_string(traced("bert")), block_size=32, is_symmetric=True)
    quantizer.process()
    assert_skips_padding(quantizer.model.model)


def test_a_dynamic_quantizer_reads_padding_unless_the_option_is_given(tmp_path):
    quantization.quantize_dynamic(onnx.load_from_string(traced("bert")), path := tmp_path / "int8.onnx")
    graph, feeds = open_source(path).load(["hidden"]).graph, padded(0, batch=1, empty_rows=False)
    assert "reads every position" in optimize(open_source(path).load(["pooled"]).graph).padding_is_read
    feeds["mask"][:] = np.arange(11) < 4
    optimized = optimize(zero_padding(graph))
    assert not optimized.padding_is_read
    alone = interpret(graph, {name: x[:, :4] for name, x in feeds.items()})["hidden"]
    assert_close(interpret(optimized, feeds)["hidden"], np.pad(alone, [(0, 0), (0, 7), (0, 0)]), 1e-4, 1e-4)


@pytest.mark.models
def test_minilm_from_onnxruntimes_optimiser():
    """Without the attribute, its attention masks with only -10,000, which the weights must show to be enough."""
    from benchmarks.models import model_path
    from benchmarks.workloads import Workload

    fused = optimize_by_fusion(onnx.load(model_path("minilm")), "bert", 12, 384).model
    for node in (node for node in fused.graph.node if node.op_type == "Attention"):
        node.attribute.remove(next(each for each in node.attribute if each.name == "mask_filter_value"))
    fused.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "zero"))
    fused.graph.node.append(onnx.helper.make_node("Gather", ["last_hidden_state", "zero"], ["first"], axis=1))
    model, feeds = gk.compile(fused, outputs=["first"]), Workload("minilm", 5, 23).feeds(padded=True)
    assert_close(model(**feeds), gk.compile(model_path("minilm"))(**feeds)[:, 0])
    assert [each.computed for each in model.profile(feeds, 0, 1).skipped] == [1, feeds["attention_mask"].sum()]
