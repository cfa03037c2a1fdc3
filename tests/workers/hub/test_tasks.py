"""Each task on a real hub model, against the library called directly."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import cohere
import jsonschema
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from PIL import ExifTags, Image

from tests.app.cli.commands import Serve, relight
from tests.workers.hub.sounds import recording, samples_of, speech
from tests.workers.hub.tiny import Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODELS = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "entities": "dslim/bert-base-NER",
    "questions": "distilbert/distilbert-base-cased-distilled-squad",
    "translate": "google-t5/t5-small",
    "summary": "google-t5/t5-small",
    "speech": "openai/whisper-tiny",
    "objects": "facebook/detr-resnet-50",
    "features": "facebook/dinov2-small",
    "resnet": "timm/resnet18.a1_in1k",
    "enveloped": "sentence-transformers/all-MiniLM-L6-v2",
}
OPTIONS = {"summary": {"task": "summarization"}, "enveloped": {"envelope": "kservev2"}}
OPTIONS |= {name: {"config": {"hub": {"truncate": True}}} for name in ("sentiment", "embed", "rerank")}
JSON = {"Content-Type": "application/json"}
ADA = "Ada Lovelace lived in London."
TOWER = "The tower is 330 metres tall. It was finished in 1889, and was the tallest in the world until 1930."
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
    models = [
        {"name": name, "url": f"hf:{repository}", **options, **OPTIONS.get(name, {})}
        for name, repository in MODELS.items()
    ]
    with Serve(settings={"models": models}) as server:
        yield server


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


def close(entity):
    return entity | {"score": pytest.approx(entity["score"], abs=1e-4)}


def photo():
    """A public-domain portrait by the US Navy, which matplotlib ships."""
    return Image.open(
        distribution("matplotlib").locate_file("matplotlib/mpl-data/sample_data/grace_hopper.jpg")
    )


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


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


def test_the_most_texts_that_a_request_may_hold_are_answered_or_refused_first(server):
    assert len(server.predict("embed", json=["a"] * 700).json()) == 700
    response = server.predict("embed", json=["a"] * 2048)
    assert response.is_success or (response.status_code, "max_response_size" in response.text) == (400, True)


def test_vectors_are_plain_numbers_inside_an_envelope(server, vectors):
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": TEXTS[:1]}
    (output,) = server.client.post("/v2/models/enveloped/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert (output["datatype"], output["shape"], output["data"]) == ("FP32", [384], vectors[0])


def test_reranking(server, transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["rerank"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS["rerank"])
    queries = ["Was it good?", "Where is the coffee?"]
    responses = together(server, "rerank", [{"json": {"query": q, "documents": TEXTS}} for q in queries])
    for query, response in zip(queries, responses, strict=True):
        pairs = [tokenizer(query, text, truncation=True, return_tensors="pt") for text in TEXTS]
        ranked = sorted(((model(**pair).logits.item(), i) for i, pair in enumerate(pairs)), reverse=True)
        assert response.json() == [{"index": i, "score": pytest.approx(s, abs=1e-3)} for s, i in ranked]


@pytest.mark.parametrize("strategy", ["simple", "none", "max"])
def test_token_classification(server, transformers, strategy):
    direct = transformers.pipeline("token-classification", MODELS["entities"], device="cpu")
    texts, options = (
        [ADA, "Nothing here.", "Café Müller is in Wuppertal."],
        {"aggregation_strategy": strategy},
    )
    responses = together(server, "entities", [{"json": {"inputs": t, "parameters": options}} for t in texts])
    expected = [[close(entity) for entity in direct(text, **options)] for text in texts]
    assert [response.json() for response in responses] == expected


def test_entities_are_found_past_the_models_window(server):
    text = "It rained all day. " * 110 + ADA
    found = [text[each["start"] : each["end"]] for each in server.predict("entities", content=text).json()]
    assert found == ["Ada Lovelace", "London"]


def test_question_answering(server, transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["questions"])
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(MODELS["questions"])
    asked = [
        {"question": "Where did Ada live?", "context": ADA},
        {"question": "How tall is it?", "context": TOWER},
    ]
    responses = together(server, "questions", [{"json": asked[0]}, {"json": {"inputs": asked[1]}}])
    for each, response in zip(asked, responses, strict=True):
        tokens = tokenizer(each["question"], each["context"], return_tensors="pt")
        output = model(**tokens)
        (first, start), (last, end) = (
            row[0].softmax(0).max(0) for row in (output.start_logits, output.end_logits)
        )
        start, end = tokens.token_to_chars(int(start)).start, tokens.token_to_chars(int(end)).end
        expected = {
            "answer": each["context"][start:end],
            "score": float(first * last),
            "start": start,
            "end": end,
        }
        assert response.json() == pytest.approx(expected, abs=1e-3)


def test_an_answer_is_found_past_the_models_window(server):
    request = {"question": "Where did Ada live?", "context": "It rained all day. " * 110 + ADA, "top_k": 3}
    answers = server.predict("questions", json=request).json()
    assert len(answers) == 3
    assert answers[0]["answer"] == request["context"][answers[0]["start"] : answers[0]["end"]] == "London"


@pytest.mark.parametrize(
    ("model", "preset", "parameters", "key"),
    [
        ("summary", "summarization", {"max_new_tokens": 12, "min_length": 0}, "summary_text"),
        ("translate", "translation_en_to_fr", {"max_new_tokens": 12, "tgt_lang": "fr"}, "translation_text"),
    ],
)
def test_summarization_and_translation(server, transformers, model, preset, parameters, key):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[model])
    direct = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODELS[model])
    settings = direct.config.task_specific_params[preset] | parameters | {"max_length": None}
    prefix, _ = settings.pop("prefix"), settings.pop("tgt_lang", None)
    responses = together(
        server, model, [{"json": {"inputs": t, "parameters": parameters}} for t in (TOWER, ADA)]
    )
    for text, response in zip((TOWER, ADA), responses, strict=True):
        (tokens,) = direct.generate(**tokenizer(prefix + text, return_tensors="pt"), **settings)
        expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert response.json() == {key: expected, "finish_reason": "stop" if tokens[-1] == 1 else "length"}


def test_speech_in_each_format_and_at_any_rate(server, transformers):
    direct = transformers.pipeline("automatic-speech-recognition", MODELS["speech"], device="cpu")
    expected = direct(speech())["text"].strip()
    assert "going to the park" in expected
    files = [
        recording(speech(), "wav", rate=44_100, layout="stereo"),
        recording(speech(), "flac"),
        recording(speech(), "mp3", rate=24_000),
    ]
    responses = together(server, "speech", [{"content": file} for file in files])
    # MP3 changes the sound, so the library hears that file's own samples.
    lossy = direct(samples_of(files[2]))["text"].strip()
    assert [response.json()["text"] for response in responses] == [expected, expected, lossy]
    assert "going to the park" in lossy
    assert {response.json()["finish_reason"] for response in responses} == {"stop"}


def test_speech_longer_than_whispers_window(server, transformers):
    direct = transformers.pipeline("automatic-speech-recognition", MODELS["speech"], device="cpu")
    samples = np.concatenate([speech(), np.zeros(27 * 16_000, np.float32), speech()])
    expected = direct(samples, return_timestamps=True, generate_kwargs={"language": "en"})
    parameters = json.dumps({"return_timestamps": True, "language": "en"})
    answer = server.predict(
        "speech", files={"data": recording(samples, "wav")}, data={"parameters": parameters}
    ).json()
    assert answer["text"] == expected["text"].strip()
    assert answer["text"].count("going to the park") == 2
    assert answer["chunks"][-1]["timestamp"][1] > 31


def test_whisper_says_whether_its_limit_ended_the_transcript(transformers):
    folder = import_module("huggingface_hub").snapshot_download(MODELS["speech"], local_files_only=True)
    served = Served(Path(folder), hub={"max_new_tokens": 3})
    asked = {
        "inputs": base64.b64encode(recording(speech(), "wav")).decode(),
        "language": "en",
        "num_beams": 1,
    }
    for timed in False, True:
        (reply,) = served.send(asked | {"return_timestamps": timed})
        assert json.loads(reply.body)["finish_reason"] == "length"
        assert (b"x-finish-reason", b"length") in reply.headers


def test_whispers_prompt_is_cut_only_when_asked_or_on_openais_route(server):
    file, prompt = recording(speech(), "wav"), "word " * 200 + "end"
    refused = server.predict("speech", files={"data": file}, data={"prompt": prompt})
    assert (refused.status_code, "201 tokens, and this model takes 180" in refused.text) == (400, True)
    form = {"model": "speech", "prompt": prompt, "response_format": "text"}
    heard = server.client.post("/v1/audio/transcriptions", files={"file": file}, data=form)
    assert (heard.status_code, heard.headers["x-truncated"]) == (200, "true")


def test_image_classification(server, transformers):
    direct = transformers.pipeline("image-classification", MODELS["resnet"], device="cpu")
    images = [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50), Image.new("RGBA", (64, 90), "orange")]
    responses = together(server, "resnet", [{"content": png(image)} for image in images])
    assert [response.json() for response in responses] == [scores(direct(image)) for image in images]
    request = {"inputs": base64.b64encode(png(images[0])).decode(), "parameters": {"top_k": 2}}
    assert server.predict("resnet", json=request).json() == scores(direct(images[0], top_k=2))


def test_object_detection_sees_a_picture_as_a_viewer_shows_it(server, transformers):
    direct = transformers.pipeline("object-detection", MODELS["objects"], device="cpu")
    expected = sorted(direct(photo()), key=lambda each: -each["score"])
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    found = server.predict("objects", content=png(photo().rotate(90, expand=True), exif=exif)).json()
    assert found == [
        each | {"score": pytest.approx(each["score"], abs=1e-3), "box": pytest.approx(each["box"], abs=1)}
        for each in expected
    ]
    assert "person" in [each["label"] for each in found]


def test_image_features(server, transformers):
    direct = transformers.pipeline("image-feature-extraction", MODELS["features"], device="cpu", pool=True)
    images = [photo(), Image.new("RGB", (64, 90), "orange")]
    responses = together(server, "features", [{"content": png(image)} for image in images])
    assert [each.json() for each in responses] == [
        pytest.approx(direct(image)[0], abs=1e-3) for image in images
    ]


@pytest.mark.parametrize(
    ("model", "request_", "status", "message"),
    [
        ("sentiment", {"content": b""}, 422, "inputs"),
        ("sentiment", {"content": b'{"inputs": "a"', "headers": JSON}, 422, "Invalid JSON"),
        ("sentiment", {"content": b'{"inputs": "\\ud800"}'}, 422, "inputs: Input should be unicode"),
        ("sentiment", {"json": {"input_s": "a"}}, 422, "input_s"),
        ("embed", {"json": {"inputs": ["a"] * 2049}}, 422, "2048"),
        ("rerank", {"json": {"query": "a"}}, 422, "documents"),
        ("entities", {"json": {"inputs": "a", "parameters": {"stride": 500}}}, 400, "stride: at most 256"),
        (
            "questions",
            {"json": {"question": "a " * 300, "context": "b"}},
            400,
            "it takes 303 tokens",
        ),
        ("questions", {"json": {"question": "a", "context": " "}}, 400, "context: it has no words"),
        ("summary", {"json": {"inputs": "a", "parameters": {"max_new_tokens": 5000}}}, 400, "at most 1024"),
        ("translate", {"json": {"inputs": "a", "parameters": {"tgt_lang": "xx"}}}, 400, "en to de, en to fr"),
        ("translate", {"content": "word " * 600}, 400, "this model takes 512"),
        ("speech", {"content": b"not a recording"}, 400, "not a WAV, FLAC, MP3, "),
        ("speech", {"json": {"inputs": "QQ==", "parameters": {"language": "xx"}}}, 400, "language"),
        ("objects", {"content": png(Image.new("RGB", (8, 8))), "params": {"threshold": 2}}, 422, "threshold"),
        ("resnet", {"content": b"not an image"}, 422, "image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(server, model, request_, status, message):
    response = server.predict(model, **request_)
    assert (response.status_code, message in response.json()["message"]) == (status, True), response.text


def test_inference_client_reads_each_tasks_answer(server):
    def client(model):
        return InferenceClient(f"{server.url}/hf/{model}")

    assert [each.word for each in client("entities").token_classification(ADA)] == ["Ada Lovelace", "London"]
    assert client(MODELS["questions"]).question_answering("Where did Ada live?", ADA).answer == "London"
    assert [each.label for each in client("sentiment").text_classification("Good", top_k=1)] == ["POSITIVE"]
    french = client("translate").translation("Thank you.", src_lang="en", tgt_lang="fr")
    assert "merci" in french.translation_text.lower()
    short = {"max_new_tokens": 8, "min_length": 0, "num_beams": 1}
    summary = client("summary").summarization(TOWER, generate_parameters=short).summary_text
    assert summary == server.predict("summary", json={"inputs": TOWER} | short).json()["summary_text"]
    labels = client("resnet").image_classification(png(photo()), top_k=2)
    assert [each.label for each in labels] == list(server.predict("resnet", content=png(photo())).json())[:2]


def test_openais_client_gets_embeddings_and_a_timed_transcript(server, vectors):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        embedded = client.embeddings.create(model="embed", input=TEXTS)
        file = ("talk.flac", recording(speech(), "flac"))
        heard = client.audio.transcriptions.create(
            model=MODELS["speech"], file=file, language="en", response_format="verbose_json"
        )
    assert ([each.embedding for each in embedded.data], embedded.usage.total_tokens > 256) == (vectors, True)
    assert ("going to the park" in heard.text, heard.language) == (True, "english")
    assert type(heard).model_validate(heard.model_dump()).segments[0].no_speech_prob < 0.1
    assert 0 < heard.segments[-1].end <= heard.duration == pytest.approx(len(speech()) / 16_000, abs=1e-3)


def test_rerank_routes_give_the_sigmoid_of_the_models_raw_scores(server):
    asked = {"query": "Was it good?", "documents": TEXTS}
    raw = server.predict("rerank", json=asked).json()
    expected = [(each["index"], pytest.approx(1 / (1 + np.exp(-each["score"])), rel=1e-3)) for each in raw]
    ranked = cohere.ClientV2(base_url=server.url, api_key="unused").rerank(model="rerank", **asked).results
    assert [(each.index, each.relevance_score) for each in ranked] == expected
    tei = server.client.post("/rerank", json={"query": asked["query"], "texts": TEXTS}).json()
    assert [(each["index"], each["score"]) for each in tei] == expected


def test_embed_refuses_to_truncate_and_leaves_out_normalising_when_asked(server):
    refused = server.client.post("/embed?model=embed", json={"inputs": TEXTS, "truncate": False})
    assert (refused.status_code, "this model takes 256" in refused.json()["error"]) == (400, True)
    (unit,), (raw,) = (
        server.client.post("/embed?model=embed", json={"inputs": ADA, "normalize": each}).json()
        for each in (True, False)
    )
    assert (np.linalg.norm(raw) > 2, unit) == (True, pytest.approx(raw / np.linalg.norm(raw), abs=1e-5))


def test_one_bad_request_spoils_no_other_in_its_batch(server):
    with ThreadPoolExecutor(3) as threads:
        responses = threads.map(lambda text: server.predict("sentiment", json=[text]), ["Good", 7, "Bad"])
    assert [response.status_code for response in responses] == [200, 422, 200]


@pytest.mark.parametrize(
    "model", ["sentiment", "embed", "rerank", "entities", "questions", "translate", "resnet"]
)
def test_a_models_example_and_its_answer_fit_its_schemas(server, model):
    document = server.client.get("/openapi.json").json()
    operation = document["paths"][f"/predictions/{model}"]["post"]
    takes, gives = (
        each["content"]["application/json"]
        for each in (operation["requestBody"], operation["responses"]["200"])
    )
    answer = server.predict(model, json=takes["example"]).raise_for_status().json()
    for value, schema in (takes["example"], takes["schema"]), (answer, gives["schema"]):
        jsonschema.validate(value, schema | {"components": document["components"]})


def test_the_printed_curl_lines_work(server):
    assert json.loads(server.run_printed_curl("sentiment"))["POSITIVE"] > 0.9
    assert len(json.loads(server.run_printed_curl("embed"))) == 384
    assert json.loads(server.run_printed_curl("rerank"))[0]["index"] == 1
    assert json.loads(server.run_printed_curl("questions"))["answer"] == "London"


def test_a_downloaded_model_loads_without_the_hub(server, tmp_path):
    done = relight("check", f"hf:{MODELS['embed']}", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout
    assert "yes, with the same answers" in done.stdout
