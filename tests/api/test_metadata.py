"""An ONNX file's metadata, and models that come as bytes."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.engine.metadata import MAX_FIELDS, read_metadata
from tests.ort_models import METADATA, TABLE, feeds, scaled, unranked, write


@pytest.mark.parametrize("form", ["path", "proto", "bytes", "view"])
def test_metadata_follows_a_model_everywhere(form, tmp_path):
    path = write(tmp_path / "m.onnx", scaled())
    sources = {"path": path, "proto": scaled(), "bytes": path.read_bytes(), "view": memoryview(path.read_bytes())}
    model = gk.compile(sources[form])
    assert model.run(feeds())["rows"].tolist() == TABLE[:2].tolist()
    model.metadata.clear()
    model.save(tmp_path / "m.kiln")
    gk.compile(tmp_path / "m.kiln", winograd=False).save(tmp_path / "again.kiln")
    others = gk.load(tmp_path / "again.kiln"), pickle.loads(pickle.dumps(model))
    model.close()
    path.unlink()
    assert [each.metadata for each in (model, *others)] == [METADATA] * 3


def test_a_model_with_cases_keeps_its_metadata():
    proto = unranked()
    proto.metadata_props.add(key="k", value="v")
    model = gk.compile(proto.SerializeToString())
    assert model(np.float32([1]), np.float32([2])).tolist() == [3]
    assert pickle.loads(pickle.dumps(model)).metadata == {"k": "v"}


def test_an_old_file_has_none():
    assert gk.load(Path(__file__).parents[1] / "fixtures/v1.kiln").metadata == {}


def test_a_truncated_file_gives_only_whole_entries():
    data = scaled().SerializeToString()
    assert all(read_metadata(io.BytesIO(data[:end])).items() <= METADATA.items() for end in range(len(data)))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not an ONNX model"),
        (b"model.onnx", "not an ONNX model"),
        (b"GGUF\3\0\0\0", "only an ONNX model can be passed as bytes"),
        (b"\x08\x01" * (MAX_FIELDS + 1), "more than 200,000 fields"),
    ],
    ids=["empty", "a name", "gguf", "endless"],
)
def test_other_bytes_are_refused(data, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        gk.compile(data)
