"""Embedding, reranking and classifying over HTTP, against sentence-transformers."""

import base64
import contextlib
import json
import random
import select
import shutil
import signal
import socket
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
import torch
import transformers
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support import agents, encoders, models
from support.collector import Collector
from support.server import ROOT, Server, wait_for

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants.",
    "Die Hauptstadt Österreichs heißt Wien. 東京 🙂",
]
LONG = "Every word here is read. " * 150 + "But the end differs."
CRASH_ON_77_TOKENS = """
import os, sys
if "shard" in sys.orig_argv:
    from shardline_shard.runner.pooling.runner import PoolingRunner as Runner
    run = Runner.step
    Runner.step = lambda self, step: os._exit(9) if 77 in step.lengths else run(self, step)
"""


def texts(count, longest=60, seed=0):
    rng, words = random.Random(seed), models.english().split()
    return [" ".join(rng.choices(words, k=rng.randint(1, longest))) for _ in range(count)]


def post(server, path, **body):
    status, reply = server.http(path, body)
    assert status == 200, reply
    return reply


def embed(server, input, **fields):
    data = post(server, "/v1/embeddings", input=input, **fields)["data"]
    assert [entry["index"] for entry in data] == list(range(len(data)))
    return [entry["embedding"] for entry in data]


def scores(server, documents, query=QUERY, **fields):
    """In the order of the documents."""
    results = post(server, "/v1/rerank", query=query, documents=documents, **fields)["results"]
    found = [result["relevance_score"] for result in results]
    assert found == sorted(found, reverse=True)
    return [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])]


def oracle(model, kind="SentenceTransformer"):
    import sentence_transformers  # It takes seconds, which collecting the tests should not.

    return getattr(sentence_transformers, kind)(str(model), device="cpu")


def assert_like(vectors, truth):
    vectors, truth = torch.tensor(vectors), torch.tensor(truth)
    cosine = torch.cosine_similarity(vectors.double(), truth.double()).min()
    print(f"the lowest cosine is {cosine:.7f}")
    assert cosine >= 0.9999
    assert torch.allclose(vectors.norm(dim=1), truth.norm(dim=1), rtol=2e-3)


@contextlib.contextmanager
def frozen(*shards):
    """Steps pile up meanwhile, so that a test does not race the model."""
    for shard in shards:
        shard.suspend()
    try:
        yield
    finally:
        for shard in filter(lambda shard: shard.is_running(), shards):
            shard.resume()


def open_calls(server):
    return server.load.running_requests + server.load.waiting_requests


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def embedder(collector):
    flags = "--served-model-name=embedder", f"--otlp-endpoint={collector.url}", "--json-output"
    env = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    with Server.serve(encoders.MINI_LM, *flags, "--heartbeat-timeout=60", env=env) as running:
        yield running


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = encoders.reranker(tmp_path_factory.mktemp("reranker"))
    flags = "--served-model-name=reranker", "--max-concurrent-requests=4", "--heartbeat-timeout=60"
    with Server.serve(folder, *flags, "--max-batch-prefill-tokens=100") as running:
        yield running


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def test_mini_lm_agrees_with_sentence_transformers(embedder):
    model, inputs = oracle(encoders.MINI_LM), [*texts(6), *DOCUMENTS, "", LONG]
    assert_like(embed(embedder, inputs, truncate=True), model.encode(inputs))
    truth = model.encode(DOCUMENTS, truncate_dim=32, normalize_embeddings=True)
    assert_like(embed(embedder, DOCUMENTS, dimensions=32), truth)
    ids = model.tokenizer(DOCUMENTS).input_ids
    reply = post(embedder, "/v1/embeddings", input=DOCUMENTS, model="embedder")
    assert reply["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
    assert (reply["object"], reply["model"]) == ("list", "embedder")
    assert embed(embedder, ids) == embed(embedder, DOCUMENTS)
    assert embed(embedder, ids[0]) == embed(embedder, DOCUMENTS[0])


def test_a_vector_has_the_same_bits_in_any_batch_and_any_form(embedder, threads):
    inputs = texts(24, longest=40)
    alone = [embed(embedder, text)[0] for text in inputs]
    assert embed(embedder, inputs) == alone == post(embedder, "/embed", inputs=inputs)
    parts = threads.map(lambda at: embed(embedder, inputs[at::4]), range(4))
    assert list(parts) == [alone[at::4] for at in range(4)]
    packed = embed(embedder, inputs[:3], encoding_format="base64")
    assert [array("f", base64.b64decode(text)).tolist() for text in packed] == alone[:3]
    (raw,) = torch.tensor(post(embedder, "/embed", inputs=inputs[0], normalize=False))
    assert raw.norm() > 2 and torch.allclose(raw / raw.norm(), torch.tensor(alone[0]), atol=1e-6)


def test_a_long_input_is_refused_with_its_index_unless_it_may_be_cut(embedder):
    status, reply = embedder.http("/v1/embeddings", {"input": ["a", "b", LONG]})
    assert (status, reply["error"]["param"]) == (400, "input")
    assert "`input` at index 2 has 907 tokens, but the limit is 256" in reply["error"]["message"]
    status, reply = embedder.http("/embed", {"inputs": ["a", LONG]})
    assert (status, reply["error_type"]) == (422, "Validation") and "index 1" in reply["error"]
    assert embed(embedder, LONG, truncate_prompt_tokens=5) == embed(embedder, "Every word here")
    end = {"truncate_prompt_tokens": 5, "truncation_direction": "Left"}
    assert post(embedder, "/embed", inputs=LONG, **end) == embed(embedder, "end differs.")
    usage = post(embedder, "/v1/embeddings", input=LONG, truncate_prompt_tokens=-1)["usage"]
    assert usage["prompt_tokens"] == 256


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embeddings", {"input": []}, 400, "`input` must not be empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "at most 2048 entries"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "`encoding_format`"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, 400, "`truncate_prompt"),
        ("/v1/embeddings", {"input": [[101, 10**6, 102]]}, 400, "outside 0 to 30521"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "embedder"),
        ("/embed", {"inputs": []}, 400, '"Empty"'),
        ("/embed", {"inputs": "a", "prompt_name": "x"}, 422, "`prompt_name`"),
        ("/embed", b"{", 400, "not valid JSON"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "can only embed"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 400, "can only embed"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, 400, "cannot generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 400, "embed"),
    ],
)
def test_refusals(embedder, path, body, status, words):
    found, _, text = embedder.fetch(path, body)
    assert found == status and words in text, text


def test_a_model_that_generates_cannot_embed(server):
    status, reply = server.http("/v1/embeddings", {"input": "a"})
    assert status == 400 and "can only generate text" in reply["error"]["message"]


def test_a_call_is_counted_logged_and_traced(embedder, collector):
    before, trace = embedder.metrics(), "ab" * 16
    headers = {"x_request_id": "counted", "traceparent": f"00-{trace}-{'cd' * 8}-01"}
    assert embedder.fetch("/v1/embeddings", {"input": ["a b", "c"]}, **headers)[0] == 200
    line = wait_for(lambda: [line for line in embedder.log.splitlines() if '"counted"' in line])[0]
    assert json.loads(line).items() >= {"outcome": "ok", "inputs": 2, "prompt_tokens": 7}.items()
    after = embedder.metrics()
    expected = {
        "tgi_request_count": 1,
        "tgi_request_success": 1,
        "tgi_request_input_length_count": 2,
        "shardline_prompt_tokens_total": 7,
        'tgi_batch_inference_success{method="prefill"}': 1,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    wait_for(lambda: len(collector.of(trace)) == 3)
    spans = {span.name: span.attributes for span in collector.of(trace)}
    assert spans.keys() == {"POST /v1/embeddings", "queue", "prefill"}
    assert spans["POST /v1/embeddings"]["gen_ai.usage.input_tokens"] == 7


def test_a_query_passes_an_indexing_call_which_stops_when_its_client_leaves(embedder, threads):
    steps, indexing = embedder.load.steps, embedder.connect()
    with frozen(*embedder.shards()):
        indexing.request("POST", "/v1/embeddings", json.dumps({"input": ["word " * 200] * 2048}))
        wait_for(lambda: embedder.load.running_requests == 1)
        query = threads.submit(embed, embedder, QUERY)
        wait_for(lambda: embedder.load.waiting_requests == 1)
        assert embedder.metrics()["shardline_request_memory_usage_ratio"] > 0.05
    assert len(query.result()) == 1 and open_calls(embedder) == 1
    indexing.close()
    embedder.wait_idle()
    assert embed(embedder, QUERY) == query.result() and embedder.load.steps - steps < 100
    assert embedder.metrics()["shardline_request_memory_usage_ratio"] < 0.001


def test_every_form_of_reranking_agrees_with_a_cross_encoder(reranker):
    model, documents = oracle(reranker.model, "CrossEncoder"), [*DOCUMENTS, *texts(5, 12), LONG]
    truth = model.predict([(QUERY, document) for document in documents]).tolist()
    found = scores(reranker, documents, truncate=True)
    assert found == pytest.approx(truth, abs=1e-3) and max(truth) - min(truth) > 0.01
    assert scores(reranker, documents, max_tokens_per_doc=4000) == found
    assert scores(reranker, ["a b c d"], "x y z", max_tokens_per_doc=2, max_tokens_per_query=1) == (
        scores(reranker, ["a b"], "x")
    )
    best = sorted(range(3), key=lambda index: -found[index])
    objects = [{"text": text, "id": index} for index, text in enumerate(DOCUMENTS)]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        assert post(reranker, path, query=QUERY, documents=objects, top_n=2)["results"] == [
            {"index": i, "relevance_score": found[i], "document": objects[i]} for i in best[:2]
        ]
    bare = post(reranker, "/v1/rerank", query=QUERY, documents=DOCUMENTS, return_documents=False)
    assert bare["results"] == [{"index": i, "relevance_score": found[i]} for i in best]
    assert scores(reranker, [{"body": DOCUMENTS[0]}], rank_fields=["body"]) == found[:1]
    assert post(reranker, "/rerank", query=QUERY, texts=DOCUMENTS, return_text=True, top_n=2) == [
        {"index": i, "score": found[i], "text": DOCUMENTS[i]} for i in best[:2]
    ]
    (raw,) = post(reranker, "/rerank", query=QUERY, texts=DOCUMENTS[:1], raw_scores=True)
    assert torch.tensor(raw["score"]).sigmoid().item() == pytest.approx(found[0])
    prediction = [{"label": "LABEL_0", "score": found[0]}]
    assert post(reranker, "/predict", inputs=[QUERY, DOCUMENTS[0]]) == prediction
    assert post(reranker, "/predict", inputs=[[QUERY, DOCUMENTS[0]], ["a"]])[0] == prediction

    for body, words in [
        ({"documents": ["a", LONG]}, "`documents` at index 1 has"),
        ({"documents": ["a"], "query": LONG}, "`query` has more than 128 tokens"),
        ({"documents": ["a", {"title": "b"}]}, "at index 1 needs a string as its 'text'"),
    ]:
        status, reply = reranker.http("/v1/rerank", {"query": "a"} | body)
        assert status == 400 and words in reply["error"]["message"]


def test_calls_fill_the_server_and_keep_their_bits_when_a_shard_dies(reranker, threads):
    documents = texts(40, longest=10)
    truth, (shard,) = scores(reranker, documents), reranker.shards()
    with frozen(shard):
        calls = [threads.submit(scores, reranker, documents) for _ in range(4)]
        wait_for(lambda: open_calls(reranker) == 4)
        status, reply = reranker.http("/rerank", {"query": "a", "texts": ["b"]})
        assert (status, reply["error_type"]) == (429, "Overloaded")
        shard.kill()
        wait_for(lambda: reranker.load.recoveries == 1)
    assert [call.result() for call in calls] == [truth] * 4
    assert reranker.metrics()['tgi_batch_inference_failure{method="prefill"}'] == 2


def test_the_openai_package_langchain_and_litellm(embedder, reranker, stack):
    case = {"embed_url": embedder.url, "rerank_url": reranker.url, "query": QUERY}
    # Whatever a client sends to another host would come here instead.
    trap = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
    printed = agents.run_client(
        agents.CLIENT_PYTHON, ROOT / "tests/clients/embedding_clients.py",
        json.dumps(case | {"documents": DOCUMENTS}), LITELLM_LOCAL_MODEL_COST_MAP="True",
        http_proxy=proxy, https_proxy=proxy, no_proxy="127.0.0.1",
    )  # fmt: skip
    results, vectors = json.loads(printed), embed(embedder, DOCUMENTS)
    best = sorted(map(list, enumerate(scores(reranker, DOCUMENTS))), key=lambda r: -r[1])[:2]
    assert list(results["vectors"].values()) == [vectors] * 6
    assert list(results["rankings"].values()) == [best] * 5
    assert "check_embedding_ctx_length=False" in results["tiktoken ids"]
    assert results["too long"].startswith("ContextWindowExceededError")
    assert not select.select([trap], [], [], 0)[0], trap.accept()[0].recv(200)


@pytest.mark.parametrize("count", [10, pytest.param(400, marks=pytest.mark.full)])
def test_generated_requests_give_no_server_error(embedder, reranker, count):
    texts = st.sampled_from(["", " ", "\0", "[SEP]", "query", "left", "🙂" * 900, "x " * 9000])
    numbers = st.sampled_from([0, -1, -2, 1, 2, 3, 101, 2**31, 2**64, 10**400, 1.5])
    junk = st.recursive(
        texts | numbers | st.booleans() | st.none() | st.just("\ud800"),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("text"), inner),
        max_leaves=4,
    )
    valid = {"input": "a", "inputs": "a", "query": "a", "texts": ["a", "b"]}
    routes = dict.fromkeys(("/v1/embeddings", "/embed"), embedder)
    routes |= dict.fromkeys(("/v1/rerank", "/rerank", "/predict"), reranker)
    document, tally = embedder.http("/openapi.json")[1], Counter()
    shapes, schema = document["components"]["schemas"], schemathesis.openapi.from_dict(document)
    bodies = ("EmbeddingsBody", "TeiEmbedBody", "RerankBody", "TeiRerankBody", "PredictBody")
    schemathesis.checks.load_all_checks()
    checks = schemathesis.checks.CHECKS.get_by_names(["response_schema_conformance"])

    def fuzz(path, server, shape):
        operation = schema[path]["POST"]
        base = valid | ({"documents": ["a", {"text": "b"}]} if shape == "RerankBody" else {})
        fields = st.sampled_from(sorted(shapes[shape]["properties"]))

        @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=[*HealthCheck])
        @given(operation.as_strategy(), st.dictionaries(fields, junk, max_size=3))
        def send(case, changes):
            if isinstance(case.body, dict):
                case.body.pop("model", None)
            reply = case.call(base_url=server.url, timeout=120)
            case.validate_response(reply, checks=checks)
            tally.update([reply.status_code, server.fetch(path, base | changes)[0]])

        send()

    for (path, server), shape in zip(routes.items(), bodies, strict=True):
        fuzz(path, server, shape)
    print(dict(tally))
    assert {200, 400, 422} <= tally.keys() <= {200, 400, 404, 422}
    assert "Traceback" not in embedder.log + reranker.log


@pytest.mark.full
@pytest.mark.parametrize("model", [encoders.MPNET, encoders.E5, encoders.MULTILINGUAL])
def test_other_real_models_agree_with_sentence_transformers(model):
    inputs = [*texts(12), *DOCUMENTS, "", "  spaces  around ", LONG]
    with Server.serve(model) as server:
        vectors = embed(server, inputs, truncate=True)
        assert [embed(server, text, truncate=True)[0] for text in inputs] == vectors
    assert_like(vectors, oracle(model).encode(inputs))


@pytest.mark.full
def test_ms_marco_agrees_with_its_cross_encoder():
    documents = [*DOCUMENTS, *texts(12), LONG]
    truth = oracle(encoders.MS_MARCO, "CrossEncoder").predict([(QUERY, d) for d in documents])
    with Server.serve(encoders.MS_MARCO) as server:
        found = scores(server, documents, truncate=True)
        print(f"the largest error is {abs(truth - found).max():.5f}")
        assert found == pytest.approx(truth.tolist(), abs=0.01)
        assert [scores(server, [text], truncate=True)[0] for text in documents] == found
        # This checkpoint has no activation, and TEI applies a sigmoid all the same.
        best = post(server, "/rerank", query=QUERY, texts=DOCUMENTS)[0]
        assert best == {"index": 1, "score": pytest.approx(torch.tensor(found[1]).sigmoid().item())}


@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen3", "bert"])
def test_prompts_on_two_shards(kind, tmp_path):
    if kind == "qwen3":
        encoders.qwen3_embedder(tmp_path)
    else:
        encoders.embedder(
            tmp_path, changes={"num_attention_heads": 6}, prompts={"query": "the query: "},
            include_prompt=False, normalize=False,
        )  # fmt: skip
    model, inputs = oracle(tmp_path), texts(8, longest=12)
    with Server.serve(tmp_path, "--num-shard=2") as server:
        queries = embed(server, inputs, prompt_name="query")
        assert_like(queries, model.encode_query(inputs))
        assert_like(embed(server, inputs), model.encode(inputs))
        assert embed(server, inputs, input_type="query") == queries != embed(server, inputs)


@pytest.mark.full
def test_a_classifier_with_several_labels(tmp_path):
    folder = encoders.reranker(tmp_path, labels=3)
    with Server.serve(folder) as server:
        found = post(server, "/predict", inputs=DOCUMENTS[0])
        status, reply = server.http("/v1/rerank", {"query": "a", "documents": ["b"]})
    truth = transformers.pipeline("text-classification", str(folder))(DOCUMENTS[0], top_k=None)
    assert found == [entry | {"score": pytest.approx(entry["score"], abs=1e-3)} for entry in truth]
    assert status == 400 and "use /predict" in reply["error"]["message"]


@pytest.mark.full
def test_replicas_share_one_call_and_take_over_from_each_other(tmp_path, threads):
    inputs = texts(200, longest=12)
    flags = "--replicas=2", "--max-batch-prefill-tokens=128", "--heartbeat-timeout=60"
    with Server.serve(encoders.embedder(tmp_path), *flags) as server:
        wait_for(lambda: server.load.ready_replicas == 2)
        truth, shards = embed(server, inputs), server.shards()
        sent = lambda: server.metrics()['tgi_batch_inference_count{method="prefill"}']  # noqa: E731
        before = sent()
        with frozen(*shards):
            call = threads.submit(embed, server, inputs)
            wait_for(lambda: sent() == before + 4)
            shards[0].kill()
            wait_for(lambda: server.load.recoveries == 1)
        assert call.result() == truth


@pytest.mark.full
def test_a_hung_shard_is_replaced_and_a_lost_model_fails_its_calls(tmp_path, threads):
    folder = encoders.embedder(tmp_path / "model")
    with Server.serve(folder, "--heartbeat-timeout=1.5") as server:
        truth = embed(server, DOCUMENTS)
        server.shards()[0].send_signal(signal.SIGSTOP)
        assert embed(server, DOCUMENTS) == truth and server.load.recoveries == 1
        (shard,) = server.shards()
        shard.suspend()
        call = threads.submit(server.http, "/embed", {"inputs": "a"})
        wait_for(lambda: open_calls(server) == 1)
        shutil.rmtree(folder)
        shard.kill()
        status, reply = call.result()
        assert (status, reply["error_type"]) == (503, "Unhealthy")


@pytest.mark.full
def test_a_call_that_keeps_crashing_the_shards_fails_alone(tmp_path, threads):
    folder = encoders.embedder(tmp_path / "model")
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_77_TOKENS)
    with Server.serve(folder, env={"PYTHONPATH": str(tmp_path)}) as server:
        truth = embed(server, DOCUMENTS)
        guilty = threads.submit(server.http, "/embed", {"inputs": ["a", "a " * 75]})
        wait_for(lambda: server.load.recoveries)
        assert embed(server, DOCUMENTS) == truth
        status, reply = guilty.result()
        assert (status, reply["error_type"]) == (424, "Backend") and server.load.recoveries == 4
        assert embed(server, DOCUMENTS) == truth
