"""Each task on a real hub model, against the library called directly."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
from PIL import Image

from tests.app.cli.commands import Serve, relight

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODELS = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "story": "distilbert/distilgpt2",
    "resnet": "timm/resnet18.a1_in1k",
}
TEXTS = [
    "A delight.",
    "Two hours that I will never get back.",
    "Café ☕ 東京",
    "Neither good nor bad. " * 150,
]


@pytest.fixture(scope="module")
def transformers():
    with import_module("torch").inference_mode():
        yield import_module("transformers")


@pytest.fixture(scope="module")
def server():
    # A strict wait, so that concurrent requests do share a batch.
    options = {"isolation": "thread", "strict_batch_delay": True, "max_batch_delay_ms": 300}
    models = [{"name": name, "url": f"hf:{repository}", **options} for name, repository in MODELS.items()]
    with Serve(settings={"models": models}) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    openai = import_module("openai")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def together(server, model, requests):
    def batches():
        models = server.client.get("/console/state").json()["models"]
        return next(each["totals"]["batches"] for each in models if each["name"] == model)

    before = batches()
    with ThreadPoolExecutor(len(requests)) as threads:
        responses = list(threads.map(lambda request: server.predict(model, **request), requests))
    assert [response.status_code for response in responses] == [200] * len(requests)
    assert batches() - before < len(requests)
    return responses


def scores(results):
    return pytest.approx({each["label"]: each["score"] for each in results}, abs=1e-4)


def test_text_classification(server, transformers):
    direct = transformers.pipeline("text-classification", MODELS["sentiment"], device="cpu")
    responses = together(server, "sentiment", [{"content": text} for text in TEXTS])
    expected = [scores(direct(text, top_k=None, truncation=True)) for text in TEXTS]
    assert [response.json() for response in responses] == expected
    assert server.predict("sentiment", json={"inputs": TEXTS}).json() == expected


@pytest.fixture(scope="module")
def vectors(transformers):
    """As the model's card computes them: the mean of up to 256 tokens, at unit length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["embed"])
    model = transformers.AutoModel.from_pretrained(MODELS["embed"])
    encoded = [tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in TEXTS]
    means = [model(**each).last_hidden_state[0].mean(dim=0) for each in encoded]
    return [pytest.approx((mean / mean.norm()).tolist(), abs=1e-5) for mean in means]


def test_embeddings(server, vectors):
    responses = together(server, "embed", [{"json": {"inputs": text}} for text in TEXTS])
    assert [response.json() for response in responses] == vectors


@pytest.mark.parametrize(
    "options", [{"model": "embed"}, {"model": MODELS["embed"], "encoding_format": "float"}]
)
def test_the_stock_openai_client_gets_the_same_vectors(client, vectors, options):
    reply = client.embeddings.create(input=TEXTS, **options)
    assert [each.embedding for each in reply.data] == vectors
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert 256 < reply.usage.total_tokens < 300


def test_the_openai_client_can_shorten_vectors_and_understands_refusals(client):
    openai = import_module("openai")
    (short,) = client.embeddings.create(model="embed", input="a", dimensions=8).data
    assert (len(short.embedding), sum(x * x for x in short.embedding)) == (8, pytest.approx(1))
    with pytest.raises(openai.NotFoundError, match="Embedding models here: embed"):
        client.embeddings.create(model="text-embedding-3-small", input="a")
    with pytest.raises(openai.BadRequestError, match="send text"):
        client.embeddings.create(model="embed", input=[[1, 2]])


def test_reranking(server, transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["rerank"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS["rerank"])
    queries = ["Was it good?", "Where is the coffee?"]
    responses = together(server, "rerank", [{"json": {"query": q, "documents": TEXTS}} for q in queries])
    for query, response in zip(queries, responses, strict=True):
        pairs = [tokenizer(query, text, truncation=True, return_tensors="pt") for text in TEXTS]
        ranked = sorted(((model(**pair).logits.item(), i) for i, pair in enumerate(pairs)), reverse=True)
        assert response.json() == [{"index": i, "score": pytest.approx(s, abs=1e-3)} for s, i in ranked]


def test_text_generation(server, transformers):
    direct = transformers.pipeline("text-generation", MODELS["story"], device="cpu")
    asked = [("The lighthouse keeper opened the door and", 12), ("Hi", 5), ("東京は日本の", 9)]
    responses = together(server, "story", [{"json": {"prompt": p, "max_new_tokens": n}} for p, n in asked])
    for (prompt, count), response in zip(asked, responses, strict=True):
        (result,) = direct(prompt, max_new_tokens=count, do_sample=False, clean_up_tokenization_spaces=False)
        assert prompt + response.text == result["generated_text"]


def test_generated_text_arrives_in_pieces_unless_asked_for_whole(server):
    request = {"prompt": "Once upon a time", "max_new_tokens": 10}
    with server.client.stream("POST", "/predictions/story", json=request) as response:
        pieces = list(response.iter_text())
    whole = server.predict("story", json=request | {"stream": False})
    assert len(pieces) > 1
    assert "".join(pieces) == whole.text
    assert "content-length" in whole.headers


def test_image_classification(server, transformers):
    direct = transformers.pipeline("image-classification", MODELS["resnet"], device="cpu")
    images = [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50), Image.new("RGBA", (64, 90), "orange")]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    responses = together(server, "resnet", [{"content": file.getvalue()} for file in files])
    assert [response.json() for response in responses] == [scores(direct(image)) for image in images]


@pytest.mark.parametrize(
    ("model", "request_", "message"),
    [
        ("sentiment", {"content": b""}, "inputs"),
        ("sentiment", {"content": b'{"inputs": "a"'}, "not valid"),
        ("sentiment", {"content": b'{"inputs": "\\ud800"}'}, "inputs"),
        ("sentiment", {"json": {"input_s": "a"}}, "input_s"),
        ("embed", {"json": {"inputs": ["a"] * 2049}}, "2048"),
        ("rerank", {"json": {"query": "a"}}, "documents"),
        ("story", {"json": {"prompt": "a", "max_new_tokens": 5000}}, "at most 1023"),
        ("story", {"json": {"prompt": "a " * 2000}}, "1 to 1023"),
        ("story", {"json": {"messages": [{"role": "user", "content": "a"}]}}, "no chat template"),
        ("resnet", {"content": b"not an image"}, "image"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(server, model, request_, message):
    response = server.predict(model, **request_)
    assert (response.status_code, message in response.json()["message"]) == (400, True), response.text


def test_one_bad_request_spoils_no_other_in_its_batch(server):
    with ThreadPoolExecutor(3) as threads:
        responses = threads.map(lambda text: server.predict("sentiment", json=[text]), ["Good", 7, "Bad"])
    assert [response.status_code for response in responses] == [200, 400, 200]


def test_the_printed_curl_lines_work(server):
    assert json.loads(server.run_printed_curl("sentiment"))["POSITIVE"] > 0.9
    assert len(json.loads(server.run_printed_curl("embed"))) == 384
    assert json.loads(server.run_printed_curl("rerank"))[0]["index"] == 1
    assert server.run_printed_curl("story").startswith(" of war")


def test_a_downloaded_model_loads_without_the_hub(server, tmp_path):
    done = relight("check", f"hf:{MODELS['embed']}", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout
    assert "yes, with the same answers" in done.stdout


def test_a_model_for_another_task_is_refused_before_its_weights_are_fetched(tmp_path):
    done = relight("check", "hf:dslim/bert-base-NER", cwd=tmp_path, env={"HF_HUB_CACHE": str(tmp_path)})
    assert done.returncode == 1
    assert "is a model for token-classification" in done.stdout
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_models_own_code_runs_only_when_asked_for(transformers, tmp_path):
    folder, mark = tmp_path / "custom", tmp_path / "ran"
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODELS["embed"]).save_pretrained(folder)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}

    refused = relight("check", "custom", cwd=tmp_path, env=env)
    assert (refused.returncode, mark.exists()) == (1, False)
    assert "--trust-remote-code" in refused.stdout
    trusted = relight("check", "custom", "--trust-remote-code", cwd=tmp_path, env=env)
    assert (trusted.returncode, mark.exists()) == (0, True), trusted.stdout
    assert "in a process" in trusted.stdout
