"""/hf/MODEL, through `huggingface_hub.InferenceClient`."""

import json

import pytest
from huggingface_hub import InferenceClient, errors

from tests.app.api.clients import handlers


@pytest.fixture(scope="module")
def server():
    with handlers.serving(
        talk=("text-generation", handlers.TALK),
        embed=("embeddings", handlers.EMBED),
        mood=("text-classification", handlers.LABEL),
        topic=("zero-shot-classification", handlers.LABEL),
        picture=("image-classification", handlers.LABEL),
        detect=("object-detection", handlers.DETECT),
        hear=("automatic-speech-recognition", handlers.HEAR),
        summary=("summarization", handlers.MIRROR),
        translate=("translation", handlers.MIRROR),
    ) as server:
        yield server


@pytest.fixture
def client(server):
    return lambda name: InferenceClient(f"{server.url}/hf/{name}", provider="hf-inference", token="unused")


def test_labels_come_as_a_list_with_the_best_first(client):
    for labels in (
        client("mood").text_classification("a"),
        client("topic").zero_shot_classification("a", ["dull", "good"]),
        client("picture").image_classification(b"pixels"),
    ):
        assert [(each.label, each.score) for each in labels] == [("good", 0.75), ("dull", 0.25)]


def test_vectors_and_their_similarity(client):
    assert client("embed").feature_extraction("ab").tolist() == [3, 4]
    assert client("embed").feature_extraction(["a", "b"], normalize=True).tolist() == [[1, 0], [0, 1]]
    assert client("embed").sentence_similarity("a", ["ab", "b"]) == pytest.approx([0.6, 0])


def test_a_file_arrives_alike_with_and_without_parameters(client):
    (plain,), (strict,) = (
        client("detect").object_detection(b"12345", threshold=each) for each in (None, 0.5)
    )
    assert (plain.box.xmax, plain.score, strict.box.xmax, strict.score) == (5, 1, 5, 0.5)
    heard = client("hear").automatic_speech_recognition(b"hello", extra_body={"language": "en"})
    assert heard.text == "hello en"


def test_a_handler_gets_its_parameters_beside_its_inputs(client):
    summary = client("summary").summarization(
        "a", truncation="do_not_truncate", generate_parameters={"top_k": 2}
    )
    assert json.loads(summary.summary_text) == {"inputs": "a", "top_k": 2, "truncate": False}
    translation = client("translate").translation("a", src_lang="en", tgt_lang="de")
    assert json.loads(translation.translation_text) == {"inputs": "a", "src_lang": "en", "tgt_lang": "de"}


def test_text_generation_whole_and_streamed(client):
    talk = client("talk")
    assert talk.text_generation("one two", return_full_text=True) == "one twoONE TWO "
    details = talk.text_generation("one two", max_new_tokens=1, details=True).details
    assert (details.finish_reason, details.generated_tokens) == ("length", 1)
    *pieces, last = talk.text_generation("one two", stream=True, details=True)
    assert [piece.token.text for piece in pieces] == ["ONE ", "TWO "]
    assert (last.generated_text, last.details.finish_reason) == ("ONE TWO ", "eos_token")


def test_chat_whole_and_streamed(client):
    messages = [{"role": "user", "content": "one two"}]
    assert client("talk").chat_completion(messages).choices[0].message.content == "ONE TWO "
    chunks = client("talk").chat_completion(messages, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ONE TWO "


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(errors.ValidationError, match="best_of: this server"):
        client("talk").text_generation("a", best_of=2)
    with pytest.raises(errors.GenerationError, match="ValueError"):
        list(client("talk").text_generation("one fail", stream=True))
    with pytest.raises(errors.HfHubHTTPError, match="There is no model 'org/absent'"):
        client("org/absent").text_classification("a")


def test_any_unknown_name_gets_the_clients_form_of_error(server):
    response = server.client.post("/hf/two%0Alines", json={"inputs": "a"})
    assert (response.status_code, response.json()["error_type"]) == (404, "validation")


def test_each_model_reports_itself_and_its_health(client):
    assert (client("mood").get_endpoint_info()["model_id"], client("mood").health_check()) == ("mood", True)
    assert not client("absent").health_check()


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("picture", {"inputs": "not base64!"}, "inputs: "),
        ("picture", {}, "inputs: "),
        ("summary", {"inputs": "a", "truncation": "only_second"}, "truncation: "),
        ("embed", {"inputs": {"source_sentence": "a"}}, "inputs: "),
    ],
)
def test_bad_input_is_a_400_that_names_it(server, model, body, message):
    response = server.client.post(f"/hf/{model}", json=body)
    assert (response.status_code, response.json()["error"][: len(message)]) == (400, message)
