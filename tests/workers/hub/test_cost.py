"""Inputs made to be costly, at their usual size and ten times it, sent to a server whose memory is capped."""

import json

import psutil
import pytest

from tests.app.http.test_memory import peak_bytes, reset_peak
from tests.support.server import Server
from tests.workers.handling.native.test_pictures import text
from tests.workers.hub import tiny
from tests.workers.hub.test_cuts import ENTAILMENT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not psutil.LINUX, reason="only Linux can cap another process"),
]

RESERVED = 2**30
CUT = {"truncate": True}
NAMES = {"id2label": {0: "O", 1: "B-NAME"}}


def prose(chars):
    return ("the cat sat on the mat. " * chars)[:chars]


def numbers(count):
    return list(map(str, range(count)))


# Each gives a model and a body, from a number of characters.
ANSWERED = {
    "a long text": lambda n: ("embed", {"inputs": prose(n)} | CUT),
    "a long text for sentence-transformers": lambda n: ("sentences", {"inputs": prose(n)} | CUT),
    "a long text for a static model": lambda n: ("static", {"inputs": prose(n)}),
    "no spaces": lambda n: ("embed", {"inputs": "." * n, "truncation_direction": "left"} | CUT),
    "wide characters": lambda n: ("embed", {"inputs": "\N{IDEOGRAPHIC FULL STOP}" * n} | CUT),
    "nearly all spaces": lambda n: ("embed", {"inputs": " " * (n // 2) + "." * (n // 2)} | CUT),
    "many texts": lambda n: ("label", {"inputs": ["." * (n // 2048)] * 2048} | CUT),
    "a long query and document": lambda n: ("rank", {"query": prose(10_000), "documents": [prose(n)]} | CUT),
    "a query for many documents": lambda n: (
        "rank",
        {"query": "." * (n // 100), "documents": numbers(2048)} | CUT,
    ),
    "a long pair": lambda n: ("label", {"inputs": prose(n), "text_pair": "." * n} | CUT),
    "many labels": lambda n: ("zero", {"inputs": "." * (n // 250), "candidate_labels": numbers(2048)} | CUT),
    "a long context": lambda n: (
        "ask",
        {"question": "a", "context": prose(n // 15), "doc_stride": 1, "top_k": 100},
    ),
    "many short texts to tag": lambda n: ("tag", {"inputs": ["a"] * (n // 500)}),
}
REFUSED = {
    "a long text": (lambda n: ("sentences", {"inputs": prose(n)}), "has more than 64 tokens"),
    "a long pair": (lambda n: ("label", {"inputs": prose(n), "text_pair": "." * n}), "more than 64 tokens"),
    "a long question": (lambda n: ("ask", {"question": "." * n, "context": "a"}), "more than 64 tokens"),
    "a long context": (lambda n: ("ask", {"question": "a", "context": "." * n}), "at most 2048 of the"),
    "a long text to tag": (lambda n: ("tag", {"inputs": "." * n, "stride": 32}), "at most 2048 of the"),
    "a repeated query": (
        lambda n: ("wide", {"query": "." * (2000 + n // 200), "documents": ["a"] * 2048}),
        "The query's tokens times the number of documents may be at most 2097152",
    ),
}
SIZES = [100_000, 1_000_000]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def model(name, task, architecture, **settings):
        return {"name": name, "task": task, "url": tiny.save(folder / name, architecture, **settings)}

    def sentence_model(name, *layers):
        SentenceTransformer(modules=layers, device="cpu").save(str(folder / name), create_model_card=False)
        return {"name": name, "task": "embeddings", "url": str(folder / name)}

    folder, classifier = tmp_path_factory.mktemp("models"), "BertForSequenceClassification"
    base = modules.Transformer(tiny.save(folder / "base"))
    models = [
        model("embed", "embeddings", "BertModel"),
        sentence_model("sentences", base, modules.Pooling(16)),
        sentence_model("static", modules.StaticEmbedding(base.tokenizer, embedding_dim=16)),
        model("rank", "reranking", classifier, num_labels=1),
        model("wide", "reranking", classifier, num_labels=1, max_position_embeddings=2048),
        model("label", "text-classification", classifier),
        model("zero", "zero-shot-classification", classifier, **ENTAILMENT),
        model("ask", "question-answering", "BertForQuestionAnswering"),
        model("tag", "token-classification", "BertForTokenClassification", **NAMES),
        {"name": "see", "task": "image-classification", "url": str(folder / "see")},
    ]
    sizes = transformers.ViTConfig(**tiny.SIZES, image_size=512, patch_size=128)
    transformers.ViTForImageClassification(sizes).save_pretrained(folder / "see")
    transformers.ViTImageProcessor(size={"height": 512, "width": 512}).save_pretrained(folder / "see")
    tiny.change_json(folder / "wide/tokenizer_config.json", model_max_length=2048)
    with Server({"models": [each | {"isolation": "thread"} for each in models]}) as server:
        for each in models:
            server.wait_ready(each["name"])
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + RESERVED, psutil.RLIM_INFINITY))
        yield server


def send_within_the_bound(server, model, body):
    content = json.dumps(body, ensure_ascii=False).encode()
    before = reset_peak(server)
    response = server.predict(model, content=content, timeout=120)
    assert peak_bytes(server) - before < 100 * len(content) + 32 * 2**20
    return response


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("chars", SIZES)
def test_a_refusal_takes_memory_in_proportion_to_the_body(server, name, chars):
    request, message = REFUSED[name]
    response = send_within_the_bound(server, *request(chars))
    assert (response.status_code, message in response.text) == (400, True), response.text


@pytest.mark.parametrize("name", ANSWERED)
@pytest.mark.parametrize("chars", SIZES)
def test_an_answer_takes_memory_in_proportion_to_the_body(server, name, chars):
    response = send_within_the_bound(server, *ANSWERED[name](chars))
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("model", "instances", "shared", "message"),
    [
        ("embed", [{"inputs": ["a"] * 1500}] * 2, {}, "2048 texts"),
        ("label", ["a"] * 2049, {}, "2048 texts"),
        ("rank", [{"documents": ["a"] * 1000}] * 50, {"query": "a"}, "2048 texts, pairs"),
        ("zero", [{"inputs": ["a"] * 40}] * 100, {"candidate_labels": numbers(40)}, "2048 texts, pairs"),
        ("ask", [{"question": "a"}] * 10, {"context": "." * 20_000}, "or windows"),
        ("tag", ["." * 20_000] * 10, {}, "or windows"),
        ("wide", [{"documents": ["a"] * 550}] * 2, {"query": "." * 2000}, "2097152 tokens in all"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_count_all_of_a_requests_instances(server, model, instances, shared, message):
    path = f"/v1/models/{model}:predict"
    response = server.client.post(path, json={"instances": instances, "parameters": shared}, timeout=120)
    assert (response.status_code, message in response.text) == (400, True), response.text


@pytest.mark.parametrize(
    ("count", "side", "message"), [(2, 7000, "pixels in all"), (2000, 1, "bytes as the model's inputs")]
)
def test_the_limit_on_pixels_counts_all_instances_as_sent_and_as_resized(server, count, side, message):
    def post(count, side):
        return server.client.post("/v1/models/see:predict", json={"instances": [text(side)] * count})

    assert len(post(20, 8).json()["predictions"]) == 20
    response = post(count, side)
    assert response.is_client_error and message in response.text, response.text
