"""A language model's checkpoint wherever a path is taken."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

import graphkiln as gk
from graphkiln.compiler.passes.quantized import block_weights, quantize_weights
from graphkiln.engine.opening import open_source
from graphkiln.instruments.checking import relative_error
from graphkiln.ir.interpreter import interpret
from tests.cli.conftest import cli  # noqa: F401
from tests.frontends.torch_support import inference  # noqa: F401
from tests.llm import tiny
from tests.support import python

CHAT = [{"role": "user", "content": "Hello"}]
IDS = [5, 300, 17, 80]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and what transformers makes of it."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=tiny.VOCABULARY, initializer_range=0.1, max_position_embeddings=64, **sizes)
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tiny.byte_level(), eos_token="<|im_end|>")
    tokenizer.chat_template = tiny.TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder, hf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer


def test_a_chat_is_that_of_transformers_also_from_a_saved_file(saved, tmp_path, cli):  # noqa: F811
    folder, network, tokenizer = saved
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids = prompt["input_ids"][0].tolist()
    written = network.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    expected = tokenizer.decode(written, skip_special_tokens=True)

    llm = gk.LanguageModel(copy := shutil.copytree(folder, tmp_path / "copy"))
    assert llm.prompt_ids(CHAT) == ids
    assert "".join(llm.generate(CHAT, 6)) == expected
    llm.model.save(path := tmp_path / "llama.kiln")
    shutil.rmtree(copy)
    assert "".join(gk.LanguageModel(path).generate(CHAT, 6)) == expected
    assert json.loads(cli(f"generate {folder} Hello --chat --max-tokens=6 --json"))["text"] == expected


def test_compile_and_pickle(saved):
    model = pickle.loads(pickle.dumps(gk.compile(saved[0])))
    assert relative_error(model(IDS, 0), tiny.expected_logits(saved[1], IDS)[-1]) < 1e-4


def test_a_warm_start_imports_no_front_end(saved):
    gk.LanguageModel(saved[0])
    script = "import sys, graphkiln; graphkiln.LanguageModel(sys.argv[1]).tokenize('a'); print(*sys.modules)"
    heavy = {"torch", "transformers", "huggingface_hub", "gguf", "graphkiln.frontends.builder"}
    assert not heavy & set(python(script, saved[0]).split())


def test_quantize_takes_the_large_matrices_of_16_bit_floats(saved):
    graph = quantize_weights(open_source(saved[0]).load(None).graph, "q8_0")
    products = [rows for node in graph.nodes if (rows := block_weights(node))]
    assert {(rows.attrs["format"], rows.size >= 1 << 15) for rows in products} == {("q8_0", True), ("bf16", False)}
    logits = interpret(graph, {"tokens": np.array(IDS), "start": 0}, {})["logits"]
    assert 1e-4 < relative_error(logits, tiny.expected_logits(saved[1], IDS)[-1]) < 0.05
    with pytest.raises(gk.GraphkilnError, match="quantize must be 'q8_0' or None"):
        gk.LanguageModel("absent", quantize="q4_0")


def test_a_command_does_not_overwrite_the_weights(saved, cli):  # noqa: F811
    assert "is also read by this command" in cli(f"dump {saved[0]} -o {saved[0]}/model.safetensors", fails=True)
