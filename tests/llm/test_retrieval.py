"""`/v1/embeddings` and `/v1/rerank`, through OpenAI's own client, against each text alone on the interpreter."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import openai
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import graphkiln as gk
from benchmarks.checkpoints import CROSS_ENCODER, MINILM
from benchmarks.models import PUBLISHED, model_path
from benchmarks.paragraphs import paragraphs
from benchmarks.serving import launched
from graphkiln import ops
from graphkiln.cli.main import main
from graphkiln.compiler.demand.independence import mixer_of_rows
from graphkiln.engine.opening import open_source
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.text.printer import to_text
from graphkiln.llm.encoders.encoder import Embedder, Reranker, Row
from graphkiln.llm.encoders.files import ModelFiles
from graphkiln.llm.encoders.heads import DIMENSIONS, with_head
from graphkiln.llm.encoders.modules import read_modules
from graphkiln.llm.encoders.texts import TextReader, Tokens, first_position
from graphkiln.llm.server.batches import BatchQueue
from graphkiln.llm.server.listening import Server
from tests.llm import tiny
from tests.support import random

WIDTH, POSITIONS, PATIENCE_S = 16, 12, 120
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]
TEXTS = ["a b c", "d", "h g f e d c b a", ""]
LONG = "a b c d e f g h " * 2
MEAN = {"1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}


def tokenizer():
    made = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "[UNK]"))
    made.normalizer = normalizers.BertNormalizer(lowercase=False)
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def network(head=lambda h: {"last_hidden_state": h}, mix=lambda h: h, dtype="int64", shape=("batch", "length")):
    builder = gk.Builder("bert")
    names = "input_ids", "attention_mask", "token_type_ids"
    ids, mask, types = (builder.input(name, dtype, shape) for name in names)
    h = ops.take(builder.constant(random(len(WORDS), WIDTH)), ids) + ops.take(builder.constant(random(2, WIDTH)), types)
    h = mix(h + ops.take(builder.constant(random(POSITIONS, WIDTH, seed=1)), builder.arange(ids.shape[1])))
    q, k, v, o = (random(WIDTH, WIDTH, seed=n) / np.float32(4) for n in range(4))
    scores = ops.where(mask[:, None] == 0, -np.inf, (h @ q) @ (h @ k).swapaxes(1, 2))
    return builder.build(head(h + ops.softmax(scores) @ (h @ v) @ o))


def scoring(h):
    return {"logits": h[:, 0] @ random(WIDTH, 1)}


def written(folder, graph, files=()):
    """As on the hub: the model in `onnx/`, and the rest one folder up."""
    (path := folder / "onnx/model.gkir").parent.mkdir(parents=True)
    path.write_text(to_text(graph))
    own = tokenizer()
    own.enable_truncation(4)  # Published files have such settings, which mean nothing.
    own.enable_padding(length=4)
    own.save(str(folder / "tokenizer.json"))
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(path)


def listing(*modules):
    return [{"path": path, "type": f"sentence_transformers.models.{path.rpartition('_')[2]}"} for path in modules]


def alone(graph, *texts, limit=POSITIONS):
    (own := tokenizer()).enable_truncation(limit)
    tokens = own.encode(*texts)
    feeds = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    (result,) = interpret(graph, {name: np.array([x]) for name, x in feeds.items()}).values()
    return result[0]


def unit(x):
    return x / np.linalg.norm(x)


def expected(texts, dimensions=None, **options):
    return [unit(alone(network(), text, **options).mean(0)[:dimensions]) for text in texts]


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5)


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE_S, http_client=direct)


@contextmanager
def served(*encoders):
    with closing(Server("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, None, "", 8, encoders=encoders)
        try:
            with client_of(f"{server.url}/v1") as client:
                yield client
        finally:
            server.stop()
            running.result(PATIENCE_S)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return Embedder(written(tmp_path_factory.mktemp("models") / "small", network(), MEAN), threads=1)


@pytest.fixture(scope="module")
def client(embedder, tmp_path_factory):
    reranker = Reranker(written(tmp_path_factory.mktemp("models") / "judge", network(scoring)), threads=1)
    with served(embedder, reranker) as client:
        yield client


def embed(client, input, **options):
    return [each.embedding for each in client.embeddings.create(model="any", input=input, **options).data]


def rerank(client, **body):
    return client.post("/rerank", body={"model": "any", "query": "a b", **body}, cast_to=object)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_those_of_each_text_alone(client, options):
    reply = client.embeddings.create(model="any", input=TEXTS, **options)
    assert_close([each.embedding for each in reply.data], expected(TEXTS))
    assert (reply.model, reply.usage.prompt_tokens, [each.index for each in reply.data]) == ("small", 20, [0, 1, 2, 3])
    assert [card.id for card in client.models.list()] == ["small", "judge"]


def test_padding_is_not_computed(embedder):
    assert embedder.shares
    feeds = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.array([[1, 1, 1, 1], [1, 0, 0, 0]]))
    (skipped,) = embedder.model.profile(feeds | {DIMENSIONS: np.array([WIDTH] * 2)}).skipped
    assert (skipped.computed, skipped.total) == (5, 8)


def test_token_ids_and_dimensions(client):
    ids = [tokenizer().encode(text).ids for text in TEXTS]
    assert_close(embed(client, ids), expected(TEXTS))
    assert_close(embed(client, ids[0]), expected(TEXTS[:1]))
    assert_close(embed(client, TEXTS[0], dimensions=5), expected(TEXTS[:1], 5))


def test_a_long_text_is_cut_only_if_that_is_asked_for(client):
    """No file states the limit here, so it is that of the table of positions."""
    with pytest.raises(openai.BadRequestError, match=f"input 1 has 18 tokens, and the model takes {POSITIONS}"):
        embed(client, ["a", LONG])
    for input in (LONG, tokenizer().encode(LONG).ids):
        assert_close(embed(client, input, extra_body={"truncate": True}), expected([LONG]))
        assert_close(embed(client, input, extra_body={"truncate_prompt_tokens": 5}), expected([LONG], limit=5))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"input": []}, "at least 1 item"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": ["a", [4]]}, "a list of either"),
        ({"input": [[4], []]}, "input 1 has no tokens"),
        ({"input": [4, len(WORDS)]}, "outside the model's vocabulary"),
        ({"input": ["a", "a " * 100_000]}, f"input 1 has far more than the {POSITIONS} tokens"),
        ({"input": [-1]}, "outside the model's vocabulary"),
        ({"dimensions": WIDTH + 1}, f"have only {WIDTH}"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 2}, "at least 3"),
        ({"normalize": False}, "not supported"),
    ],
)
def test_a_bad_request_is_explained(client, body, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        embed(client, "a", extra_body=body)


def test_an_endpoint_without_its_model_says_so(client):
    with pytest.raises(openai.NotFoundError, match="started with a language model"):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a"}])


def test_documents_are_ranked(client):
    logits = np.array([alone(network(scoring), "a b", text, limit=POSITIONS)[0] for text in TEXTS[:3]])
    with pytest.raises(openai.BadRequestError, match="document 2 has 13 tokens"):
        rerank(client, documents=TEXTS[:3])
    with pytest.raises(openai.BadRequestError, match="document 1 has far more"):
        rerank(client, documents=["a", "a " * 100_000])
    results = rerank(client, documents=[{"text": text} for text in TEXTS[:3]], truncate=True)["results"]
    order = np.argsort(-logits).tolist()
    assert [(each["index"], each["document"]["text"]) for each in results] == [(n, TEXTS[n]) for n in order]
    assert_close([each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[order])))
    results = rerank(client, documents=TEXTS[:2], top_n=1, raw_scores=True, return_documents=False)["results"]
    assert results == [{"index": logits[:2].argmax(), "relevance_score": pytest.approx(logits[:2].max(), abs=1e-5)}]


@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_are_cut_as_the_tokenizer_would(tmp_path, side):
    files = ModelFiles(written(tmp_path, network(), {"tokenizer_config.json": {"truncation_side": side}}))
    reader, own = TextReader(files, pairs=True), tokenizer()
    for first, second, limit in np.ndindex(8, 8, 8):
        own.enable_truncation(limit + 5, direction=side)
        texts = LONG[: 2 * first], LONG[: 2 * second]
        wanted = own.encode(*texts)
        assert reader.joined(reader.split(texts), limit + 5) == (wanted.ids, wanted.type_ids)
    assert TextReader(files, pairs=False).given(tokenizer().encode(LONG).ids, 12).ids == own.encode(LONG).ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_as_windows_saves_it(tmp_path, encoding):
    files, path = ModelFiles(written(tmp_path, network(), {})), tmp_path / "tokenizer.json"
    path.write_text(path.read_text("utf-8"), encoding)
    assert TextReader(files, pairs=False).split(["a b"]) == [[4, 5]]


def test_the_tokenizers_config_decides_the_case(tmp_path):
    files = ModelFiles(written(tmp_path, network(), {"tokenizer_config.json": {"do_lower_case": True}}))
    assert TextReader(files, pairs=False).split(["A b"]) == [[4, 5]]


def test_positions_start_where_the_family_has_them(tmp_path):
    builder = gk.Builder()
    _, positions = (builder.input(name, "int64", ("batch", "length")) for name in ("input_ids", "position_ids"))
    table = random(POSITIONS, WIDTH)
    source = written(tmp_path, builder.build({"last_hidden_state": ops.take(builder.constant(table), positions)}))
    with pytest.raises(gk.GraphkilnError, match=r"needs config\.json"):
        first_position(ModelFiles(source))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "xlm-roberta", "pad_token_id": 1}))
    embedder = Embedder(source, "mean", threads=1)
    assert_close(embedder.run([Row(Tokens([2, 3], [0, 0]))]), [unit(table[2:4].mean(0))])
    assert embedder.limit == POSITIONS - 2


def test_large_requests_leave_threads_for_a_small_one(client, embedder, monkeypatch):
    begun, go_on, split = threading.Event(), threading.Event(), embedder.texts.split

    def slowly(texts):
        if len(texts) > 1:
            begun.set()
            go_on.wait(PATIENCE_S)
        return split(texts)

    monkeypatch.setattr(embedder.texts, "split", slowly)
    with ThreadPoolExecutor(count := 40) as pool:  # An event loop has at most 32 threads.
        large = [pool.submit(embed, client, ["a", " " * 300_000]) for _ in range(count)]
        begun.wait(PATIENCE_S)
        try:
            for text in TEXTS * 4:
                assert_close(embed(client, text), expected([text]))
        finally:
            go_on.set()
        assert_close([each.result() for each in large], [expected(["a", ""])] * count)


def test_many_clients_get_their_own_results(client):
    def ask(number):
        texts = TEXTS[number % 4 :] * (1 + number)
        return texts, embed(client, texts, dimensions=WIDTH - number % 2)

    with ThreadPoolExecutor(8) as pool:
        for number, (texts, vectors) in enumerate(pool.map(ask, range(16))):
            known = dict(zip(TEXTS, expected(TEXTS, WIDTH - number % 2), strict=True))
            assert_close(vectors, [known[text] for text in texts])


def test_waiting_requests_share_a_batch_and_fail_alone():
    batches, begun, go_on = [], threading.Event(), threading.Event()

    def run(rows):
        begun.set()
        go_on.wait(PATIENCE_S)
        batches.append(ids := [row.tokens.ids[0] for row in rows])
        if 13 in ids:
            raise gk.GraphkilnError("unlucky")
        return ids

    def submit(*ids):
        return queue.submit([Row(Tokens([id] * 512, [])) for id in ids])

    with closing(queue := BatchQueue(SimpleNamespace(run=run, shares=True))):
        submit(0)
        begun.wait(PATIENCE_S)
        large, withdrawn, small, failing = submit(*[1] * 5), submit(2), submit(3), submit(13)
        withdrawn.cancel()
        go_on.set()
        assert (large.result(PATIENCE_S), small.result(PATIENCE_S)) == ([1] * 5, [3])
        assert str(failing.exception(PATIENCE_S)) == "unlucky"
    assert batches == [[0], [1, 3, 13, 1], [1, 1], [3], [13], [1, 1, 1]]


def quantized(h):
    step = abs(h).max() / 127
    return ops.floor(h / step + 0.5) * step


def rarely_scaled(h):
    """No ordinary text shows this."""
    return h / ops.maximum(abs(h).max() / 1000, 1)


def flattened(h, step=0):
    rows, columns = (h.builder.arange(length) for length in h.shape[:2])
    return ops.take(h.reshape(-1, WIDTH), rows[:, None] * (step or h.shape[1]) + columns)


@pytest.mark.parametrize(
    ("mix", "is_apart"),
    [
        (flattened, True),
        (lambda h: flattened(h, step=2), False),
        (quantized, False),
        (lambda h: h + h[:1], False),
        (lambda h: h[::-1], False),
        (lambda h: h.cumsum(0), False),
        (lambda h: h.swapaxes(0, 1).reshape(*h.shape), False),
    ],
)
def test_the_graph_shows_whether_rows_are_apart(mix, is_apart):
    assert (mixer_of_rows(network(mix=mix)) is None) == is_apart


@pytest.mark.parametrize("mix", [rarely_scaled, lambda h: h + h.mean(1, keepdims=True)], ids=["range", "padding"])
def test_texts_that_would_change_each_other_run_alone(tmp_path, mix):
    embedder = Embedder(written(tmp_path, graph := network(mix=mix)), "cls", threads=1)
    assert not embedder.shares
    with served(embedder) as client:
        assert_close(embed(client, TEXTS), [unit(alone(graph, text)[0]) for text in TEXTS])


def test_a_model_of_a_fixed_shape_is_fed_that(tmp_path):
    embedder = Embedder(written(tmp_path, network(dtype="int32", shape=(1, 10)), MEAN), threads=1)
    with served(embedder) as client:
        assert_close(embed(client, TEXTS), expected(TEXTS))
    assert (embedder.limit, embedder.shares) == (10, False)


def test_a_scope_sees_an_encoder_under_its_own_names(embedder):
    with embedder.model.scope("last_hidden_state") as scope:
        embedder.run([Row(Tokens([2, 7, 3], [0] * 3))])
        assert_close(scope.tensor("last_hidden_state")[0], alone(network(), "d"))


POOLED = {
    "cls_token": lambda h: h[0],
    "max_tokens": lambda h: h.max(0),
    "mean_sqrt_len_tokens": lambda h: h.sum(0) / len(h) ** 0.5,
    "weightedmean_tokens": lambda h: np.average(h, 0, np.arange(len(h)) + 1),
    "lasttoken": lambda h: h[-1],
}


def interpreted(source, pooling=None):
    """Two texts in one padded batch, through the head that the files describe."""
    graph = with_head(open_source(source), read_modules(ModelFiles(source), pooling).head).load(None).graph
    assert mixer_of_rows(graph) is None
    ids = np.array([[2, 4, 5, 6, 3], [2, 7, 3, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0, DIMENSIONS: np.full(2, 999)}
    return interpret(graph, feeds)["embedding"]


def test_the_modules_of_sentence_transformers(tmp_path):
    files = {
        "modules.json": listing("Transformer", "1_Pooling", "2_Dense"),
        "1_Pooling/config.json": {f"pooling_mode_{name}": True for name in POOLED},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    source, weight, bias = written(tmp_path, network(), files), random(6, 5 * WIDTH) / np.float32(20), random(6)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    joined = [np.concatenate([pool(alone(network(), text)) for pool in POOLED.values()]) for text in TEXTS[:2]]
    assert_close(interpreted(source), np.tanh(joined @ weight.T + bias))
    weight = weight.astype(ml_dtypes.bfloat16)
    save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    assert_close(interpreted(source), np.tanh(joined @ weight.astype(np.float32).T))


def test_a_graph_may_pool_by_itself_unless_the_option_overrides_that(tmp_path):
    source = written(tmp_path, network(lambda h: {"token_embeddings": h, "sentence_embedding": h[:, 1]}))
    assert_close(interpreted(source), [unit(alone(network(), text)[1]) for text in TEXTS[:2]])
    assert_close(interpreted(source, "mean"), expected(TEXTS[:2]))
    with pytest.raises(gk.GraphkilnError, match="leave out --pooling"):
        interpreted(written(tmp_path / "pooled", network(lambda h: {"sentence_embedding": h[:, 1]})), "mean")


@pytest.mark.parametrize(
    ("flag", "graph", "files", "complaint"),
    [
        ("--embeddings", network(), {}, "pass --pooling"),
        ("--embeddings", network(), {"modules.json": listing("1_LSTM")}, "LSTM"),
        ("--embeddings", network(), {"modules.json": listing("1_Pooling")}, "needs 1_Pooling/config.json"),
        ("--embeddings", network(), {"tokenizer.json": {}}, "is not a tokenizer"),
        ("--embeddings", network(scoring), {}, "no embedding model"),
        ("--embeddings", network(lambda h: {"logits": h}), MEAN, "no embedding model"),
        ("--embeddings", network(), MEAN | {"sentence_bert_config.json": {"max_seq_length": "6"}}, "must be a number"),
        ("--reranker", network(), {}, "no reranker"),
    ],
)
def test_the_command_explains_a_source_that_it_cannot_serve(tmp_path, monkeypatch, flag, graph, files, complaint):
    monkeypatch.setattr("sys.argv", ["graphkiln", "serve", "--port", "0", flag, written(tmp_path, graph, files)])
    with pytest.raises(SystemExit, match=complaint):
        main()


def test_a_saved_encoder_is_served_beside_a_language_model(tmp_path):
    gk.compile(written(tmp_path, network(), {"sentence_bert_config.json": {"max_seq_length": 6.0}})).save(
        saved := tmp_path / "saved.kiln"
    )
    options = "--embeddings", saved, "--pooling", "mean", "--context", 256, "--sequences", 2, "--threads", 1
    with launched(tiny.write(tmp_path / "tiny.gguf"), *options) as (_, url), client_of(url) as client:
        assert [card.id for card in client.models.list()] == ["tiny", "saved"]
        assert_close(embed(client, TEXTS, extra_body={"truncate": True}), expected(TEXTS, limit=6))
        assert client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a"}], max_tokens=1)


@pytest.mark.models
def test_minilm_from_the_hub_agrees_with_onnxruntime():
    import onnxruntime

    source, texts = "hf://" + "/".join(PUBLISHED["minilm"]), paragraphs(6)
    with served(embedder := Embedder(source, "mean")) as client:
        vectors = embed(client, texts)
    assert (embedder.shares, embedder.limit) == (True, 512)
    session = onnxruntime.InferenceSession(model_path("minilm"))
    own = Tokenizer.from_file(str(ModelFiles(source).require("tokenizer.json")))
    own.no_padding()
    own.no_truncation()
    for text, vector in zip(texts, vectors, strict=True):
        ids = np.array([own.encode(text).ids])
        (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        assert_close(vector, unit(hidden[0].mean(0)))


@pytest.mark.models
def test_checkpoints_from_the_hub_are_served_as_their_module_files_say():
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    def first_output(kind, repository, *texts):
        feeds = AutoTokenizer.from_pretrained(repository)(*texts, truncation=True, max_length=256, return_tensors="pt")
        with torch.no_grad():
            return kind.from_pretrained(repository)(**feeds)[0][0].numpy()

    texts = paragraphs(2)
    embedder, reranker = Embedder(f"hf://{MINILM}"), Reranker(f"hf://{CROSS_ENCODER}")
    assert (embedder.name, embedder.shares, embedder.limit, reranker.shares) == (MINILM, True, 256, True)
    for encoder in (embedder, reranker):
        assert not encoder.model.session.executable.plan.padding_is_read
    (scores,) = reranker.run([Row(reranker.texts.joined(reranker.texts.split(texts), reranker.limit))])
    assert abs(scores[0] - first_output(AutoModelForSequenceClassification, CROSS_ENCODER, *texts)[0]) < 1e-4
    with served(embedder) as client:
        assert_close(embed(client, texts), [unit(first_output(AutoModel, MINILM, text).mean(0)) for text in texts])
