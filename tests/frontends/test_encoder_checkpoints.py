"""Encoders from their checkpoints, small and seeded, beside transformers."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import graphkiln as gk
from benchmarks import checkpoints
from graphkiln.compiler.demand.skip_padding import zero_padding
from graphkiln.compiler.pipeline import optimize
from graphkiln.engine.opening import open_source
from graphkiln.ir.interpreter import interpret
from tests.frontends.torch_support import inference  # noqa: F401
from tests.support import assert_close, python

POSITIONS = 110  # More than MPNet's buckets tell apart.
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
MODELS = [
    *(f"Bert{head}" for head in ("Model", "ForPreTraining", "ForSequenceClassification", "ForQuestionAnswering")),
    *(f"Roberta{head}" for head in ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")),
    *("XLMRobertaModel", "CamembertModel", "MPNetModel", "MPNetForSequenceClassification"),
    *("DistilBertForMaskedLM", "DistilBertForSequenceClassification"),
]


def saved(name, folder, dtype=torch.float32, shard="1GB", **changes):
    """The model as transformers opens it again: with its head, unless that is for pretraining."""
    torch.manual_seed(0)
    kind = getattr(hf, name)
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48} if "Distil" in name else SIZES
    model = kind(kind.config_class(vocab_size=50, max_position_embeddings=POSITIONS, **sizes, **changes))
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    opened = hf.AutoModel if name.endswith(("MaskedLM", "PreTraining")) else kind
    return opened.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def batch(length=9):
    """Padded on the right, on the left, and not at all."""
    rng, places = np.random.default_rng(0), np.arange(length)
    mask = np.int64([places < 4, places > 2, places >= 0])
    ids = np.where(mask, rng.integers(2, 50, mask.shape), 1)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": rng.integers(0, 2, mask.shape)}


def expected(reference, feeds):
    outputs = reference(**{name: torch.tensor(x) for name, x in feeds.items()})
    return {name: y.numpy() for name, y in outputs.items()}


def assert_agrees(folder, reference, length=9):
    graph = open_source(folder).load(None).graph
    feeds = {spec.name: batch(length)[spec.name] for spec in graph.input_specs}
    wanted, found = expected(reference, feeds), interpret(graph, feeds)
    assert list(found) == [name for name in wanted if name != "pooler_output"]
    for name, y in found.items():
        assert_close(y, wanted[name], 1e-4, 1e-5)
    return graph


@pytest.mark.parametrize("name", MODELS)
def test_each_family_and_head_agrees_and_skips_padding(name, tmp_path):
    graph = assert_agrees(tmp_path, saved(name, tmp_path), POSITIONS - 2)
    assert ("token_type_ids" in [spec.name for spec in graph.input_specs]) == name.startswith("Bert")
    assert not optimize(graph if "Sequence" in name else zero_padding(graph)).padding_is_read


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16, "shard": "20KB"}, {"dtype": torch.float16, "hidden_act": "gelu_new"}],
    ids=["shards", "float16"],
)
def test_other_ways_to_save_one(options, tmp_path):
    assert_agrees(tmp_path, saved("BertModel", tmp_path, **options))


def test_the_names_of_old_checkpoints(tmp_path):
    reference, path = saved("BertForPreTraining", tmp_path), tmp_path / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": torch.arange(POSITIONS)[None]}, new := tmp_path / "new")
    new.replace(path)
    assert_agrees(tmp_path, reference)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, saved("BertModel", folder)


def test_inputs_are_optional_in_a_model_its_file_and_its_pickle(bert, tmp_path):
    (folder, reference), feeds = bert, batch()
    model = gk.compile(folder)
    model.save(tmp_path / "bert.kiln")
    assert [spec.name for spec in model.inputs] == list(feeds)
    for each in (model, gk.load(tmp_path / "bert.kiln"), pickle.loads(pickle.dumps(model))):
        for count in (1, 2, 3):
            given = dict(list(feeds.items())[:count])
            assert_close(each(*given.values()), expected(reference, given)["last_hidden_state"], 1e-4, 1e-5)
    for instrument in (model.benchmark, model.profile):
        assert instrument({"input_ids": feeds["input_ids"]}, 0, 1)
    with pytest.raises(gk.GraphkilnError, match="input 'input_ids' is missing"):
        model(attention_mask=feeds["attention_mask"])
    with pytest.raises(gk.GraphkilnError, match=r"unknown input 'attention_masks'.*did you mean"):
        model(feeds["input_ids"], attention_masks=feeds["attention_mask"])
    with pytest.raises(gk.GraphkilnError, match=f"a text of at most {POSITIONS} tokens, not {POSITIONS + 1}"):
        model(**batch(POSITIONS + 1))


def test_the_rare_inputs_and_the_pooler(tmp_path):
    reference, feeds = saved("RobertaModel", tmp_path), batch() | {"position_ids": np.arange(20, 29)[None]}
    source = open_source(tmp_path).with_fed(("position_ids", "token_type_ids"))
    found = interpret(source.load(["pooler_output"]).graph, feeds)
    assert_close(found["pooler_output"], expected(reference, feeds)["pooler_output"], 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["DistilBertModel", "MPNetModel"])
def test_token_types_are_ignored_by_a_family_that_has_none(name, tmp_path):
    reference, feeds = saved(name, tmp_path), batch()
    found = interpret(open_source(tmp_path).with_fed(("token_type_ids",)).load(None).graph, feeds)
    assert_close(found["last_hidden_state"], expected(reference, feeds)["last_hidden_state"], 1e-4, 1e-5)


def test_roberta_keeps_two_positions_for_itself(tmp_path):
    saved("RobertaModel", tmp_path)
    ids = np.full((1, POSITIONS - 1), 5)
    with pytest.raises(gk.GraphkilnError, match=f"a text of at most {POSITIONS - 2} tokens"):
        interpret(open_source(tmp_path).load(None).graph, {"input_ids": ids, "attention_mask": ids})


def test_a_warm_start_imports_no_front_end(bert):
    gk.compile(bert[0])
    loaded = python("import sys, graphkiln; graphkiln.compile(sys.argv[1]); print(*sys.modules)", bert[0]).split()
    heavy = {"torch", "transformers", "huggingface_hub", "gguf", "graphkiln.frontends.builder"}
    assert not heavy & set(loaded)


def test_the_digest_covers_every_file_that_is_read(tmp_path):
    saved("BertModel", tmp_path, shard="20KB")
    for path in sorted(tmp_path.iterdir()):
        before = open_source(tmp_path)
        path.write_bytes(path.read_bytes() + b" ")
        assert open_source(tmp_path).digest != before.digest
        with pytest.raises(gk.GraphkilnError, match=f"{path.name} has changed since the model was opened"):
            before.load(None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "checkpoints of the type 't5' are not supported"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ({"is_decoder": True}, "used as a decoder"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"architectures": ["BertForMultipleChoice"]}, "the head of 'BertForMultipleChoice' is not supported"),
        ({"architectures": ["BertForTokenClassification"]}, "'classifier.weight' is missing"),
        ({"num_hidden_layers": 1}, "'encoder.layer.1.* has no place"),
        ({"num_attention_heads": 5}, "must divide the width"),
    ],
)
def test_a_config_that_is_refused(bert, tmp_path, changes, message):
    config = shutil.copytree(bert[0], tmp_path / "bert") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(gk.GraphkilnError, match=message):
        open_source(config.parent).load(None)


@pytest.mark.models
@pytest.mark.parametrize("repository", [checkpoints.MINILM, checkpoints.CROSS_ENCODER])
def test_a_published_checkpoint(repository):
    assert max(checkpoints.encoder_errors(repository, checkpoints.ENCODERS[repository])) < 1e-4
