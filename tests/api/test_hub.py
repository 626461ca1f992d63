"""Models by hf:// address. Only the test marked `models` uses the real hub."""

import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import errors

import graphkiln as gk
from graphkiln.engine import hub as client
from graphkiln.engine.addresses import Address
from tests.support import assert_close, dense_model, python, random

WEIGHT, X, COMMIT = random(4, 8), random(3, 4), "c0" * 20
ADDRESS = "hf://owner/repo/onnx/m.onnx"


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    """A repository in a folder, and a client that copies files from it as the real one lays them out."""

    def download(repo, file, revision):
        if not (original := tmp_path / "repo" / file).exists():
            raise errors.EntryNotFoundError(file)
        (copy := tmp_path / "snapshots" / COMMIT / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(original, copy))

    (folder := tmp_path / "repo/onnx").mkdir(parents=True)
    onnx.save(dense_model(WEIGHT), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", client := Mock(side_effect=download))
    return client


def requests(client):
    return [(*call.args, call.kwargs["revision"]) for call in client.call_args_list]


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        (ADDRESS, None),
        (Path(ADDRESS), None),
        ("hf://owner/repo@v1.0/onnx/m.onnx", "v1.0"),
        ("hf://owner/repo@refs/pr/3/onnx/m.onnx", "refs/pr/3"),
        ("hf://owner/repo@my%2Fbranch/onnx/m.onnx", "my/branch"),
    ],
)
def test_external_data_comes_from_the_same_commit(hub, address, revision):
    assert_close(gk.compile(address)(X), np.maximum(X @ WEIGHT, 0))
    assert requests(hub) == [("owner/repo", "onnx/m.onnx", revision), ("owner/repo", "onnx/m.data", COMMIT)]


def test_a_warm_start_fetches_external_data_only_if_it_is_gone(hub, tmp_path):
    gk.compile(ADDRESS), gk.compile(ADDRESS)
    assert hub.call_count == 3
    shutil.rmtree(tmp_path / "snapshots")
    assert_close(gk.compile(ADDRESS)(X), np.maximum(X @ WEIGHT, 0))
    assert hub.call_count == 5


def test_missing_external_data_is_named(hub, tmp_path):
    (tmp_path / "repo/onnx/m.data").unlink()
    with pytest.raises(gk.GraphkilnError, match=rf"^{ADDRESS}: .*onnx/m\.data: the repository has no such file"):
        gk.compile(ADDRESS)


def test_external_data_outside_the_folder_is_not_fetched(hub, tmp_path):
    model = onnx.load(path := tmp_path / "repo/onnx/m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(gk.GraphkilnError, match="outside the model's folder"):
        gk.compile(ADDRESS)
    assert hub.call_count == 1


@pytest.mark.parametrize("rest", ["", "owner", "owner/repo:", "models/repo", "owner/repo@/m", "a b/c/m", "a/b/../m"])
def test_a_malformed_address_asks_for_nothing(hub, rest):
    with pytest.raises(gk.GraphkilnError, match="write hf://owner/repo/file"):
        gk.compile(f"hf://{rest}")
    hub.assert_not_called()


def answer(error, status):
    return error("", response=Mock(status_code=status, headers={}))


def not_cached(cause):
    error = errors.LocalEntryNotFoundError("")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (answer(errors.RepositoryNotFoundError, 401), "there is no such repository"),
        (answer(errors.GatedRepoError, 403), "the repository is gated"),
        (answer(errors.RevisionNotFoundError, 404), "the repository has no such branch"),
        (answer(errors.RemoteEntryNotFoundError, 404), "the repository has no such file"),
        (not_cached(answer(errors.HfHubHTTPError, 503)), "the hub answered with status 503"),
        (not_cached(ConnectionError()), "the hub cannot be reached"),
        (OSError(28, "No space left\non device"), "[Errno 28] No space left on device"),
    ],
)
def test_a_failed_download_names_its_cause(hub, error, message):
    hub.side_effect = error
    with pytest.raises(gk.GraphkilnError, match=re.escape(f"cannot download {ADDRESS}: {message}")):
        gk.compile(ADDRESS)


def test_a_path_does_not_load_the_client(tmp_path):
    onnx.save(dense_model(WEIGHT), path := tmp_path / "m.onnx")
    script = "import sys, graphkiln; graphkiln.compile(sys.argv[1]); print('huggingface_hub' in sys.modules)"
    assert python(script, path) == "False"


@pytest.mark.models
def test_a_published_model_works_offline_once_downloaded(monkeypatch):
    address = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    output = str(gk.compile(address).outputs[0])
    copy = client.download(remote := Address.parse(address))
    assert client.download(client.pinned(remote, copy)) == copy

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = """
        import sys, graphkiln as gk
        for address in sys.argv[1:]:
            try:
                print(gk.compile(address).outputs[0])
            except gk.GraphkilnError as error:
                print(error)
    """
    found, absent = python(script, address, f"{address}.absent").splitlines()
    assert found == output
    assert "the hub cannot be reached" in absent
