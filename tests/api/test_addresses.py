"""Repositories, tags and web pages as addresses, on a hub that is a folder."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

import graphkiln as gk
from graphkiln.engine.addresses import Address
from graphkiln.engine.locations import locate, model_name
from graphkiln.engine.opening import is_saved, open_source

COMMIT = "c0" * 20
BERT = json.dumps({"model_type": "bert"})
GGUF_FILES = [
    *(f"m-{tag}.gguf" for tag in ("BF16", "F16", "Q4_K", "Q4_K_M", "UD-Q4_K_M", "UD-Q2_K_XL", "q5_0")),
    *("m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("large.IQ3_M.gguf", "small.IQ3_M.gguf", "mmproj-F16.gguf", "mmproj-m-F32.gguf", "imatrix.gguf", "README.md"),
]


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    """Its `files` are the repository's texts, and `downloads` lists what has been fetched."""
    hub, snapshot = SimpleNamespace(files={}, downloads=[], online=True, dropped=()), tmp_path / "snapshots" / COMMIT

    def download(repo, file, revision):
        if file in hub.dropped or (not hub.online and not (snapshot / file).is_file()):
            raise errors.LocalEntryNotFoundError(file)
        if file not in hub.files:
            raise errors.EntryNotFoundError(file)
        hub.downloads.append((file, revision))
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / file).write_text(hub.files[file])
        return str(snapshot / file)

    def model_info(repo, revision, timeout):
        if not hub.online:
            raise errors.OfflineModeIsEnabled
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in hub.files])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *args, **options: str(snapshot))
    return hub


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("hf://o/r/", "hf://o/r"),
        ("hf://models/o/r@v2/sub/", "hf://o/r@v2/sub"),
        ("hf://o/r@refs/pr/3:Q4_K_M", "hf://o/r@refs/pr/3:Q4_K_M"),
        ("hf://o/r:Q4_K_M@v2", "hf://o/r@v2:Q4_K_M"),
        ("https://huggingface.co/o/r", "hf://o/r"),
        ("https://www.huggingface.co/o/r/?library=transformers#usage", "hf://o/r"),
        ("https://huggingface.co/o/r/tree/v2/sub", "hf://o/r@v2/sub"),
        ("https://huggingface.co/o/r/blob/refs%2Fpr%2F3/my%20m.gguf", "hf://o/r@refs/pr/3/my m.gguf"),
        ("https://hf.co/o/r/resolve/main/onnx/m.onnx?download=true", "hf://o/r@main/onnx/m.onnx"),
        ("hf.co/o/r:q8_0", "hf://o/r:q8_0"),
    ],
)
def test_the_forms_of_an_address(text, meant):
    assert str(Address.parse(text)) == str(Address.parse(str(Path(text)))) == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://example.com/o/r/m.onnx", "is not the address of a model on the Hugging Face Hub"),
        ("https://huggingface.co.example.com/o/r", "is not the address"),
        ("https://huggingface.co/o/r/discussions/3", "is not the address"),
        ("https://huggingface.co/o/r/blob/main/%2E%2E/m.onnx", "is not the address"),
        ("hf://datasets/o/r", "among the hub's datasets"),
        ("https://huggingface.co/spaces/o/r", "among the hub's spaces"),
        ("hf://o/r/sub/model.safetensors", "holds only weights; name its folder, hf://o/r/sub,"),
        ("some/where/model.safetensors", "holds only weights; name its folder, some/where,"),
        ("https://hf.co/o/r/blob/v2/config.json", "part of a checkpoint; name its folder, hf://o/r@v2$"),
        ("owner/repo-1.5b", "for a repository on the hub, write hf://owner/repo-1.5b"),
    ],
)
def test_what_is_no_address_asks_for_nothing(hub, text, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.compile(text)
    assert not hub.downloads


def test_a_query_does_not_hide_a_saved_model():
    assert is_saved("https://huggingface.co/o/r/resolve/main/m.kiln?download=true")


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q4_K", "m-Q4_K.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("small.IQ3_M", "small.IQ3_M.gguf"),
    ],
)
def test_a_tag_means_one_file_also_offline(hub, tag, file):
    hub.files = dict.fromkeys(GGUF_FILES, "")
    found = locate(f"hf://o/r@v2:{tag}")
    assert (str(found.given), hub.downloads) == (f"hf://o/r@v2/{file}", [(file, "v2")])
    hub.online = False
    assert locate(f"hf://o/r@v2:{tag}") == found
    with pytest.raises(gk.GraphkilnError, match="the hub cannot be reached"):
        locate("hf://o/r@v2:BF16")


@pytest.mark.parametrize(
    ("files", "rest", "message"),
    [
        (GGUF_FILES, ":F32", "fits no file; the repository has Q8_0, IQ3_M, BF16, F16, Q4_K, Q4_K_M, UD-Q2_K_XL,"),
        (GGUF_FILES, ":IQ3_M", "fits several files; name one, as in hf://o/r/large.IQ3_M.gguf: large.IQ3_M.gguf, sm"),
        (GGUF_FILES, "", "has no config.json; choose a GGUF file, as in hf://o/r:Q4_K_M"),
        (["config.json", "m.gguf"], "", "has no model.safetensors; name a GGUF file, as in hf://o/r/m.gguf"),
        (["config.json", "onnx/model_int8.onnx", "onnx/model.onnx"], "", "as in hf://o/r/onnx/model.onnx"),
        (["config.json", "pytorch_model.bin"], "", "pytorch_model.bin is not read; load the model in transformers"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "it holds an adapter"),
        (["text/config.json", "text/model.safetensors"], "", "name a folder that has one, as in hf://o/r/text"),
        (["config.json", "model.safetensors"], ":Q8_0", "has no GGUF model; leave out :Q8_0"),
        (["README.md"], "/sub", "hf://o/r/sub: there is no such file"),
    ],
)
def test_a_repository_says_what_it_has_instead(hub, files, rest, message):
    hub.files = dict.fromkeys(files, BERT)
    with pytest.raises(gk.GraphkilnError, match=re.escape(message)):
        gk.compile(f"hf://o/r{rest}")
    assert {file for file, _ in hub.downloads} <= {"config.json"}


def test_a_folder_says_what_it_has_instead(tmp_path):
    (tmp_path / "m-Q8_0.gguf").touch()
    with pytest.raises(gk.GraphkilnError, match=re.escape(f"name a GGUF file, as in {tmp_path}/m-Q8_0.gguf")):
        gk.compile(tmp_path)


def test_only_what_is_needed_comes_and_all_from_one_commit(hub, tmp_path):
    index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})
    needed = {"config.json": BERT, "model.safetensors.index.json": index, "a.safetensors": "a", "b.safetensors": "b"}
    others = dict.fromkeys(("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx"), "")
    hub.files = {f"sub/{name}": text for name, text in (needed | others).items()}
    online = open_source("hf://o/r@v2/sub").digest
    assert hub.downloads == [(f"sub/{name}", "v2" if name == "config.json" else COMMIT) for name in needed]
    hub.online = False
    assert open_source("hf://o/r@v2/sub").digest == online
    (tmp_path / "snapshots" / COMMIT / "sub/b.safetensors").unlink()
    with pytest.raises(gk.GraphkilnError, match=r"sub/b\.safetensors: the hub cannot be reached"):
        open_source("hf://o/r@v2/sub")
    shutil.rmtree(tmp_path / "snapshots")
    with pytest.raises(gk.GraphkilnError, match="cannot download hf://o/r@v2/sub: the hub cannot be reached"):
        open_source("hf://o/r@v2/sub")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "rwkv"}, "checkpoints of the type 'rwkv' are not supported"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantized by 'awq'"),
    ],
)
def test_the_weights_of_a_model_that_is_refused_stay_on_the_hub(hub, config, message):
    hub.files = {"config.json": json.dumps(config), "model.safetensors": ""}
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.LanguageModel("hf://o/r")
    assert hub.downloads == [("config.json", None)]


def test_a_file_whose_request_fails_is_not_taken_to_be_absent(hub):
    hub.files = {"config.json": BERT, "generation_config.json": "{}"}
    hub.dropped, location = ("generation_config.json", "chat_template.jinja"), locate("hf://o/r")
    assert location.find("chat_template.jinja") is None
    with pytest.raises(gk.GraphkilnError, match=r"cannot download .*generation_config\.json"):
        location.find("generation_config.json")


def test_what_a_server_calls_a_model(tmp_path):
    sources = "hf://o/r-1.7B", "hf.co/o/r:Q8_0", "https://hf.co/o/r/blob/main/m.gguf?x=1", f"{tmp_path}/r-1.7B/"
    assert list(map(model_name, sources)) == ["o/r-1.7B", "o/r:Q8_0", "m", "r-1.7B"]
