"""`gk.Predictor`, alone and on a real Ray that keeps to this machine."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.models import PUBLISHED, model_path
from graphkiln.runtime.limits import usable_cores
from tests.support import assert_close, dense_model, f32, graph_of, python, random

W, X = random(256, 128) / 10, random(40, 256)
EXAMPLE = Path(__file__).parents[2] / "examples/embed_corpus.py"
TEXTS = ["A cat sat on the mat.", "A kitten rests on a rug.", "Bond yields rose again.", "Café " * 300, "Hi"]

# Ray's CPUs are only numbers: this is enough for two actors of two, and for the tasks around them.
ON_RAY = """
    import json, os, runpy, sys, time
    from pathlib import Path

    import numpy as np, ray
    import graphkiln as gk

    folder = Path(sys.argv[1])
    ray.init(
        "local", num_cpus=5, num_gpus=0, resources={"TPU": 0}, object_store_memory=1 << 29, include_dashboard=False,
        _node_ip_address="127.0.0.1", _temp_dir=str(folder), log_to_driver=False,
    )
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]

    class Witness(gk.Predictor):
        def __call__(self, batch):
            (folder / f"actor {os.getpid()}").touch()
            deadline = time.monotonic() + 100
            while len(list(folder.glob("actor *"))) < 2 and time.monotonic() < deadline:  # Lest one do it all.
                time.sleep(0.05)
            threads = self.model.session.executable.code.threads
            facts = json.dumps([os.getpid(), threads, "graphkiln.engine.building" in sys.modules])
            return super().__call__(batch) | {"facts": np.full(len(batch["x"]), facts)}

    model, x = gk.compile(folder / "dense.kiln", threads=7), np.load(folder / "x.npy")
    rows = ray.data.from_numpy(np.split(x, 10)).rename_columns({"data": "x"}).map_batches(
        Witness, fn_constructor_args=[model], compute=ray.data.ActorPoolStrategy(size=2), num_cpus=2, batch_size=4
    ).take_all()
    np.savez(folder / "rows.npz", **{name: [row[name] for row in rows] for name in rows[0]})

    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
    ray.shutdown()
"""


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    return model_path("minilm"), hf_hub_download(PUBLISHED["minilm"][0], "tokenizer.json")


@pytest.fixture(scope="module")
def ray_results(minilm):
    """Ray is slow to start, so one run serves both tests. The path of a socket must be short."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        gk.compile(dense_model(W)).save(folder / "dense.kiln")
        np.save(folder / "x.npy", X)
        (folder / "corpus.txt").write_text("\n".join(TEXTS), "utf-8-sig")
        # Without this file in its home, Ray asks the clouds' metadata services where it is, even with reporting off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", name)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On Linux too, this keeps it to loopback.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        patch.setenv("RAY_worker_niceness", "0")  # Other tests would starve the actors.
        patch.setenv("no_proxy", "*")
        options = "--batch-size", 2, "--model", minilm[0], "--tokenizer", minilm[1]
        python(ON_RAY, folder, EXAMPLE, folder / "corpus.txt", "-o", folder / "embeddings", *options)
        patch.undo()
        yield folder


@pytest.mark.models
def test_on_ray(ray_results, minilm):
    import pyarrow.parquet

    from examples.embed_corpus import Embedder, read_tokenizer

    rows = np.load(ray_results / "rows.npz")
    order = np.argsort(rows["x"][:, 0])[np.argsort(np.argsort(X[:, 0]))]
    np.testing.assert_array_equal(rows["x"][order], X)
    np.testing.assert_array_equal(rows["y"][order], gk.compile(dense_model(W))(X))
    assert [json.loads(facts)[1:] for facts in set(rows["facts"])] == [[min(2, usable_cores()), False]] * 2

    table = pyarrow.parquet.read_table(ray_results / "embeddings").to_pylist()
    found = np.array([{row["text"]: row["embedding"] for row in table}[text] for text in TEXTS], "f")
    alone = Embedder(gk.compile(minilm[0]), read_tokenizer(minilm[1]))
    assert_close(found, np.concatenate([alone({"text": [text]})["embedding"] for text in TEXTS]))
    assert (len(table), found[0] @ found[1] > 0.5 > 0.2 > found[0] @ found[2]) == (len(TEXTS), True)


def test_a_predictor_adds_columns(tmp_path):
    (model := gk.compile(dense_model(W), threads=2)).save(path := tmp_path / "m.kiln")
    lists = np.fromiter(X, object)
    for predictor, threads in ((gk.Predictor(model), 2), (gk.Predictor(model, 3), 3), (gk.Predictor(path, 1), 1)):
        batch = predictor({"id": np.arange(40), "x": lists})
        assert (list(batch), predictor.model.session.executable.code.threads) == (["id", "x", "y"], threads)
        np.testing.assert_array_equal(batch["y"], model(X))
    batch = predictor({"tags": [["a"], ["b", "c"]], "x": np.fromiter(X[:2].tolist(), object)})
    np.testing.assert_array_equal(batch["y"], model(X[:2]))


def test_a_predictor_refuses_what_it_cannot_map():
    builder = gk.Builder()
    builder.update(total := builder.state("total", f32(0)), total + 1)
    dense, summing = gk.Predictor(gk.compile(dense_model(W))), gk.compile(graph_of(lambda x: x.sum(), x=["n"]))
    for call, argument, message in [
        (gk.Predictor, dense_model(W), "takes a compiled model"),
        (gk.Predictor, __file__, "not a .kiln file"),
        (gk.Predictor, gk.compile(builder.build({"y": total})), "has state"),
        (gk.Predictor(summing), {"x": f32(1, 2)}, "no column for a batch of 2 rows"),
        (dense, [X], "batch_format='numpy'"),
        (dense, {"x": X, "y": np.arange(40)}, "'y' would replace the column"),
        (dense, {"data": X}, "input 'x' is missing"),
        (dense, {"x": np.fromiter([X[0], X[0, 1:]], object)}, "differ in shape"),
    ]:
        with pytest.raises(gk.GraphkilnError, match=message):
            call(argument)
