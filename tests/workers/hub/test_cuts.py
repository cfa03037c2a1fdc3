"""No input is cut unasked, and a reply says if its input was cut or a limit ended it. On every route."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.server import Server
from tests.workers.hub import tiny
from tests.workers.hub.test_tiny_tasks import SEQ2SEQ, SPECIAL
from workers.hub.generation import EVENTS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LONG = "a " * 100
NEW_TOKENS = 150
ENDLESS = {"eos_token_id": None, "max_position_embeddings": 256}
ENTAILMENT = {
    "id2label": {0: "contradiction", 1: "entailment"},
    "label2id": {"contradiction": 0, "entailment": 1},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def model(name, task, architecture, hub=None, **settings):
        url = tiny.save(tmp_path_factory.mktemp(name), architecture, **settings)
        batching = (
            {} if task == "text-generation" else {"strict_batch_delay": True, "max_batch_delay_ms": 100}
        )
        return {"name": name, "url": url, "task": task, "config": {"hub": hub or {}}, **batching}

    ranker = ("reranking", "BertForSequenceClassification")
    models = [
        model("embed", "embeddings", "BertModel"),
        model("cuts", "embeddings", "BertModel", {"truncate": True}),
        model("never", *ranker, {"truncate": False}, num_labels=1),
        model("rank", *ranker, num_labels=1),
        model("label", "text-classification", "BertForSequenceClassification"),
        model("zero", "zero-shot-classification", "BertForSequenceClassification", **ENTAILMENT),
        model("summary", "summarization", "BartForConditionalGeneration", **SEQ2SEQ, **SPECIAL),
        model("write", "text-generation", "LlamaForCausalLM", {"max_new_tokens": NEW_TOKENS}, **ENDLESS),
    ]
    tiny.change_json(Path(models[-1]["url"], "tokenizer_config.json"), model_max_length=256)
    models.append(models[-1] | {"name": "rows", "envelope": "json"})
    with Server({"models": [each | {"isolation": "thread"} for each in models]}) as server:
        for each in models:
            server.wait_ready(each["name"])
        yield server


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        ("/predictions/embed", {"inputs": ["a", LONG]}, 102),
        ("/predictions/label", {"inputs": LONG}, 102),
        ("/predictions/label", {"inputs": "a", "text_pair": LONG}, 104),
        ("/predictions/zero", {"inputs": LONG, "candidate_labels": ["b"], "hypothesis_template": "{}"}, 104),
        ("/predictions/rank", {"query": "a", "documents": ["a", LONG]}, 104),
        ("/predictions/summary", {"inputs": LONG, "max_new_tokens": 2}, 102),
        ("/v1/models/label:predict", {"inputs": LONG}, 102),
        ("/v1/embeddings", {"model": "embed", "input": [LONG] + ["a"] * 300}, 102),  # It is sent in parts.
        ("/hf/embed", {"inputs": LONG}, 102),
        ("/hf/embed", {"inputs": {"source_sentence": "a", "sentences": [LONG]}}, 102),
        ("/hf/label", {"inputs": LONG}, 102),
        ("/hf/summary", {"inputs": LONG, "max_new_tokens": 2}, 102),
    ],
)
def test_a_long_text_is_refused_unless_the_request_asks_to_cut_it(server, path, body, tokens):
    refused = server.client.post(path, json=body)
    assert refused.status_code == 400
    assert f"has {tokens} tokens, and this model takes 64; shorten it, or set truncate" in refused.text
    cut = server.client.post(path, json=body | {"truncate": True})
    assert (cut.status_code, cut.headers["x-truncated"]) == (200, "true")


def test_a_query_or_a_form_is_honoured_and_anything_unread_is_refused(server):
    def post(path, **request):
        return server.client.post(f"/predictions/{path}", **request)

    assert post("cuts?truncate=false", content=LONG).status_code == 400
    assert len(post("embed?dimensions=4", content="a").json()) == 4
    assert len(post("label", data={"data": "a", "top_k": "1"}).json()) == 1
    events = post("write?max_new_tokens=3", content="a", headers={"Accept": EVENTS})
    assert json.loads(events.text.splitlines()[-1])["completion_tokens"] == 3
    broken = {"content": str({"inputs": "a"}), "headers": {"Content-Type": "application/json"}}
    for model in "embed", "summary", "write":
        assert post(model, **broken).status_code == 422
        unknown = post(f"{model}?colour=red", content="a")
        assert (unknown.status_code, "colour" in unknown.text) == (422, True)


def test_kserves_protocols_need_no_envelope_and_count_every_text(server):
    texts = ["a", "b c"]
    plain = server.predict("label", json={"inputs": texts, "top_k": 1})
    expected = [pytest.approx(each, abs=1e-5) for each in plain.json()]
    v1 = server.client.post("/v1/models/label:predict", json={"instances": texts, "parameters": {"top_k": 1}})
    tensor = {"name": "inputs", "datatype": "BYTES", "shape": [2], "data": texts}
    v2 = server.client.post("/v2/models/label/infer", json={"inputs": [tensor], "parameters": {"top_k": 1}})
    assert v1.json()["predictions"] == expected
    assert list(map(json.loads, v2.json()["outputs"][0]["data"])) == expected
    assert {each.headers["x-input-tokens"] for each in (plain, v1, v2)} == {"7"}


def test_a_text_that_just_fits_is_not_marked(server):
    fits, over = (server.predict("cuts", json=["a " * count]) for count in (62, 63))
    assert ("x-truncated" in fits.headers, over.headers["x-truncated"]) == (False, "true")
    assert over.json() == fits.json()
    assert server.predict("cuts", json={"inputs": LONG, "truncate": False}).status_code == 400


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embed", {"model": "embed", "inputs": LONG}),
        ("/rerank", {"model": "rank", "query": "a", "texts": [LONG]}),
        ("/v1/rerank", {"model": "rank", "query": "a", "documents": [LONG]}),
        ("/v2/rerank", {"model": "rank", "query": "a", "documents": [LONG]}),
    ],
)
def test_a_protocol_whose_default_is_to_cut_does_and_says_so(server, path, body):
    assert server.client.post(path, json=body).headers["x-truncated"] == "true"
    short = server.client.post(path, content=json.dumps(body).replace(LONG, "a"))
    assert (short.status_code, "x-truncated" in short.headers) == (200, False)
    if body["model"] == "rank":
        assert server.client.post(path, json=body | {"model": "never"}).status_code == 400


def test_a_long_text_fails_no_other_in_its_batch(server):
    with ThreadPoolExecutor(3) as threads:
        responses = threads.map(lambda text: server.predict("label", content=text), ["a", LONG, "b"])
    assert [response.status_code for response in responses] == [200, 400, 200]


def test_every_form_of_reply_has_one_default_length_and_says_what_ended_it(server):
    whole = server.predict("write", json={"prompt": "a", "stream": False})
    streamed = server.predict("write", content="a")
    events = server.predict("write", content="a", headers={"Accept": EVENTS})
    last = json.loads(events.text.splitlines()[-1])
    (choice,) = server.client.post("/v1/completions", json={"model": "write", "prompt": "a"}).json()[
        "choices"
    ]
    hugging_face = server.client.post("/hf/write", json={"inputs": "a"})
    assert last["completion_tokens"] == NEW_TOKENS
    assert whole.text == streamed.text == choice["text"] == hugging_face.json()[0]["generated_text"]
    assert {last["finish_reason"], choice["finish_reason"]} == {"length"}
    assert {each.headers["x-finish-reason"] for each in (whole, hugging_face)} == {"length"}


def test_the_header_tells_of_any_row_of_an_envelope_that_was_cut(server):
    first = server.predict("write", json={"prompt": "a", "max_new_tokens": 5, "stream": False}).text[:1]
    stops, runs_on = {"prompt": "a", "stop": first}, {"prompt": "a", "max_new_tokens": 2}
    for rows, reason in ([stops], "stop"), ([runs_on, stops], "length"):
        response = server.predict("rows", json={"instances": rows})
        assert response.headers["x-finish-reason"] == reason


@pytest.mark.parametrize("path", ["/predictions/summary", "/hf/summary"])
def test_a_summary_that_the_limit_ended_says_so(server, path):
    response = server.client.post(path, json={"inputs": ["a b"], "max_new_tokens": 4, "min_length": 9})
    assert (response.json()[0]["finish_reason"], response.headers["x-finish-reason"]) == ("length", "length")


@pytest.mark.parametrize("holder", ["generate_parameters", "generation_parameters"])
def test_hugging_faces_client_gives_lengths_under_transformers_names(server, holder):
    def summarize(**settings):
        return server.client.post("/hf/summary", json={"inputs": "a b", "parameters": {holder: settings}})

    theirs, ours = summarize(max_length=4, min_new_tokens=9), summarize(max_new_tokens=4, min_length=9)
    assert (theirs.status_code, theirs.json()) == (200, ours.json())
    assert "max_new_tokens can be at most" in summarize(max_length=10**6).text
    assert summarize(max_length=4, max_new_tokens=5).status_code == 400


@pytest.mark.parametrize(
    ("row", "forced", "reason"),
    [
        ([2, 5, 6, 7], None, "length"),
        ([2, 5, 6, 2], None, "stop"),
        ([2, 5, 6, 2], 2, "length"),
        ([2, 5, 2, 0], 2, "stop"),
    ],
)
def test_an_end_token_that_was_forced_at_the_limit_is_no_stop(row, forced, reason):
    config = import_module("transformers").GenerationConfig(eos_token_id=2, forced_eos_token_id=forced)
    assert import_module("workers.hub.generating").finish_of(row, config, max_new_tokens=3) == reason
