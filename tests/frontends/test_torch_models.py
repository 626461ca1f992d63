"""transformers' models, in small seeded configurations, match eager PyTorch."""

import torch
import transformers as hf
from torch.export import Dim

import graphkiln as gk
from graphkiln.ir.plan import Repeat
from tests.frontends import torch_support
from tests.frontends.torch_support import Function, assert_matches, export, inference, interpreted  # noqa: F401

built = torch_support.built
WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}


def make(model, config, **options):
    """Fresh biases, norms and codebooks are all 0 or 1, which would hide a fault in their use."""
    module = model(config(**options)).eval()
    for name, x in module.state_dict().items():
        if x.is_floating_point():
            x.add_(torch.rand_like(x) if "running_var" in name else torch.randn_like(x) * 0.1)
    return module


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length - 2 :] = 0
    return torch.randint(100, (batch, length)), mask


def assert_compiles(function, *args):
    torch.testing.assert_close(
        torch.compile(function, backend="graphkiln")(*args), function(*args), rtol=1e-4, atol=1e-4
    )


def attentions(model):
    return sum(step.kernel.startswith("attention") for step in model.session.executable.plan.steps)


def test_bert_compiles_once_for_every_size(built):
    bert = make(hf.BertModel, hf.BertConfig, vocab_size=100, **WIDTHS)
    compiled = torch.compile(bert, backend="graphkiln", dynamic=True, options={"freeze": True})
    for args in (tokens(3, 9), tokens(2, 21)):
        torch.testing.assert_close(compiled(*args).to_tuple(), bert(*args).to_tuple(), rtol=1e-4, atol=1e-4)
    (model,) = built
    assert (len(model.inputs), attentions(model)) == (2, 2)
    assert model.stats.n_steps <= 2 * 9 + 5  # As from ONNX: six products, attention and two norms in a layer.


def test_gpt2_from_export():
    gpt2 = make(hf.GPT2LMHeadModel, hf.GPT2Config, vocab_size=100, n_embd=32, n_layer=2, n_head=4, use_cache=False)
    logits = Function(lambda gpt2, ids, mask: gpt2(ids, attention_mask=mask).logits, gpt2)
    axes = {0: Dim("batch"), 1: Dim("length", max=1024)}
    model = gk.compile(export(logits, *tokens(3, 9), dynamic=[axes, axes]))
    assert attentions(model) == 2
    for args in (tokens(3, 9), tokens(1, 40)):
        assert_matches(model, logits, *args, tolerance=1e-4)


def test_llama_decodes_with_its_cache(built):
    llama = make(hf.LlamaForCausalLM, hf.LlamaConfig, vocab_size=100, num_key_value_heads=2, **WIDTHS)
    compiled, (ids, _) = torch.compile(llama, backend="graphkiln"), tokens(1, 9)
    expected, cache = llama(ids).logits, None
    for part in (slice(0, 5), *(slice(at, at + 1) for at in range(5, 9))):
        output = compiled(ids[:, part], past_key_values=cache)
        torch.testing.assert_close(output.logits, expected[:, part], rtol=1e-4, atol=1e-4)
        cache = output.past_key_values
    assert [attentions(model) for model in built] == [2] * len(built) and len(built) <= 3


def test_a_mixture_of_experts():
    options = {**WIDTHS, "num_hidden_layers": 1, "num_key_value_heads": 2, "num_local_experts": 4}
    mixtral = make(hf.MixtralModel, hf.MixtralConfig, vocab_size=100, **options)
    block = Function(lambda block, x: block(x), mixtral.layers[0].mlp)
    model = interpreted(export(block, torch.randn(1, 9, 32), dynamic=[{1: Dim("length")}]))
    for length in (9, 1):  # One token leaves two experts idle.
        assert_matches(model, block, torch.randn(1, length, 32))


def test_vit():
    vit = make(hf.ViTForImageClassification, hf.ViTConfig, image_size=16, patch_size=4, **WIDTHS)
    assert_compiles(lambda x: vit(x).logits, torch.randn(2, 3, 16, 16))


def test_resnet():
    options = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    resnet = make(hf.ResNetForImageClassification, hf.ResNetConfig, **options)
    assert_compiles(lambda x: resnet(x).logits, torch.randn(2, 3, 32, 32))


def test_whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    options = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    options |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    options |= {"vocab_size": 100, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10}
    whisper = make(hf.WhisperForConditionalGeneration, hf.WhisperConfig, **options)
    assert_compiles(lambda x, ids: whisper(x, decoder_input_ids=ids).logits, torch.randn(2, 8, 20), tokens(2, 10)[0])


def encodec():
    options = {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": [2], "codebook_size": 16, "num_lstm_layers": 1}
    codec = make(hf.EncodecModel, hf.EncodecConfig, sampling_rate=400, target_bandwidths=[1.6], **options)
    return Function(lambda codec, x: codec(x).to_tuple(), codec)


def test_encodec_across_its_graph_breaks(built):
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_compiles(encodec(), torch.randn(1, 1, 41))
    assert any(isinstance(step, Repeat) for model in built for step in model.session.executable.plan.steps)
