"""A model in several GGUF files."""

import shutil

import huggingface_hub
import numpy as np
import pytest

import graphkiln as gk
from benchmarks.workloads import relative_error
from graphkiln.engine import building
from tests.llm import tiny

IDS, COMMIT = [5, 6, 7, 8], "c0" * 20
DOUBLED = {"output.weight": 2 * np.ones((tiny.VOCABULARY, tiny.WIDTH), np.float32)}


def write(folder, name="m", split=10, **changes):
    """The paths of the parts. With 27 tensors there are three, and the last has `output.weight`."""
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write(folder / f"{name}.gguf", "qwen2", split=split, **changes)
    return sorted(folder.glob(f"{name}-*"))


def logits(source):
    return gk.LanguageModel(source, context=80).eval(IDS)


def expected():
    return tiny.expected_logits(tiny.reference("qwen2"), IDS)[-1]


def test_the_first_part_brings_the_others_and_a_saved_model_needs_none(tmp_path):
    parts = write(tmp_path)
    assert [part.name for part in parts] == [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    llm = gk.LanguageModel(parts[0], context=80)
    assert relative_error(llm.eval(IDS), expected()) < 1e-4
    assert llm.detokenize(llm.tokenize("we pay")) == "we pay"
    llm.model.save(saved := tmp_path / "m.kiln")
    for part in parts:
        part.unlink()
    assert relative_error(logits(saved), expected()) < 1e-4


def test_the_cache_tells_models_apart_by_their_later_parts(tmp_path):
    parts, others = write(tmp_path), write(tmp_path, "other", tensors=DOUBLED)
    assert parts[0].read_bytes() == others[0].read_bytes()
    assert relative_error(logits(parts[0]), expected()) < 1e-4
    assert np.ptp(logits(others[0])) == 0
    others[2].replace(parts[2])
    assert np.ptp(logits(parts[0])) == 0


def test_the_hub_gives_the_later_parts_from_the_same_commit(tmp_path, monkeypatch):
    parts, requests = write(tmp_path / "repo/q"), []

    def download(repo, file, revision):
        requests.append((file, revision))
        (copy := tmp_path / "snapshots" / COMMIT / file).parent.mkdir(parents=True, exist_ok=True)
        return str(copy if copy.exists() else shutil.copy(tmp_path / "repo" / file, copy))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for _ in range(2):
        assert relative_error(logits(f"hf://owner/repo/q/{parts[0].name}"), expected()) < 1e-4
    first, *later = (f"q/{part.name}" for part in parts)
    assert requests == [(first, None), *((name, COMMIT) for name in later), (first, None)]


def test_a_part_may_not_link_out_of_the_folder_unless_the_first_does_so_too(tmp_path):
    parts, elsewhere = write(tmp_path / "model"), tmp_path / "elsewhere"
    elsewhere.mkdir()
    logits(parts[0])
    parts[2].symlink_to(parts[2].rename(elsewhere / "3"))
    with pytest.raises(gk.GraphkilnError, match=f"{parts[2].name}' links out of the model's folder"):
        logits(parts[0])
    parts[0].symlink_to(parts[0].rename(elsewhere / "1"))
    assert relative_error(logits(parts[0]), expected()) < 1e-4


@pytest.mark.parametrize("number", [0, 2])
def test_a_part_that_is_truncated_during_the_compile_is_an_error(tmp_path, monkeypatch, number):
    parts, make_plan = write(tmp_path, f"cut{number}"), building.make_plan

    def truncate_and_plan(*args):
        parts[number].write_bytes(b"")
        return make_plan(*args)

    monkeypatch.setattr(building, "make_plan", truncate_and_plan)
    with pytest.raises(gk.GraphkilnError, match=f"{parts[number].name} was overwritten"):
        logits(parts[0])


def test_parts_that_are_missing_or_misplaced(tmp_path):
    def refused(path, message):
        with pytest.raises(gk.GraphkilnError, match=message):
            logits(path)

    first, second, third = write(tmp_path)
    refused(second, "this is part 2 of 3 .*; open the first, whose name ends in -00001-of-00003.gguf")
    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "found by its name, which must end in -00001-of-00003.gguf")
    shutil.copy(second, third)
    refused(first, f"{third.name}: this should be part 3 of 3 of a model with 27 tensors, but it is part 2 of 3")
    write(tmp_path, "shorter", tensors={"output.weight": None})[2].replace(third)
    refused(first, "but it is part 3 of 3 of a model with 26 tensors")
    write(tmp_path, "earlier", split=9)[2].replace(third)
    refused(first, "a part of another model: an earlier one has 'blk.1.* too")
    write(tmp_path, "later", split=11)[2].replace(third)
    refused(first, "3 parts are not of one model: they have 25 tensors, not 27")
    third.write_bytes(b"<html>")
    refused(first, f"{third.name}: this is not a GGUF file")
    third.unlink()
    refused(first, f"cannot read .*{third.name}: No such file")
