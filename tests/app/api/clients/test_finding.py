"""Client routes find their model as every other route does, whether it is asleep, split or unnamed."""

import pytest

from app.service.finding import MAX_WOKEN
from tests.support.server import Server

EMBED = """
    import relight

    @relight.task("embeddings")
    def predict(texts: list[str]) -> list[list[float]]:
        return [[%s, 0.0] for _ in texts]
"""
OPTIONS = """
    import relight

    @relight.task("embeddings")
    def predict(texts: list[str], normalize: bool = False, truncate: bool = False) -> list[list[float]]:
        return [[2.0 + normalize, 2.0 + truncate] for _ in texts]
"""
LAZY = {"lazy": True}


@pytest.fixture(scope="module")
def shared():
    with Server({"isolation": "thread"}) as server:
        yield server


@pytest.fixture
def server(shared):
    """It has no models at the start of each test."""
    yield shared
    for name in shared.client.get("/v1/models").json()["models"]:
        shared.admin.delete(f"/traffic/{name}")
        for model in sorted(
            shared.admin.get(f"/models/{name}/all").json(), key=lambda m: m["defaultVersion"]
        ):
            shared.admin.delete(f"/models/{name}/{model['modelVersion']}").raise_for_status()


def embed(server, inputs="a", **more):
    return server.client.post("/embed", json={"inputs": inputs, **more})


def test_listing_wakes_nothing_and_a_request_wakes_only_its_own_model(server):
    server.deploy("asleep", EMBED % 1, config=LAZY)
    server.deploy("broken", "raise ValueError", config=LAZY)
    for path in (
        "/v1/models",
        "/models",
        "/openapi.json",
        "/console/state?model=asleep/1.0",
        "/hf/asleep/health",
    ):
        assert server.admin.get(path).status_code == 200
    assert server.describe("asleep")["status"] == "SLEEPING"
    reply = server.client.post("/v1/embeddings", json={"model": "asleep", "input": "a"})
    assert reply.json()["data"][0]["embedding"] == [1, 0]
    assert server.describe("broken")["status"] == "SLEEPING"
    assert embed(server, model="broken").status_code == 503
    assert [model["task"] for model in server.client.get("/v1/models").json()["data"]] == ["embeddings", None]


def test_a_model_that_is_known_to_have_another_task_is_left_asleep(server):
    server.deploy("ranks", "def predict(query, documents): ...", config=LAZY | {"task": "reranking"})
    assert "its task is reranking" in embed(server, model="ranks").json()["error"]
    assert embed(server).status_code == 404
    assert server.describe("ranks")["status"] == "SLEEPING"


def test_a_request_with_no_name_finds_a_lazy_model_past_one_that_cannot_load(server):
    server.deploy("broken", "raise ValueError", config=LAZY)
    server.deploy("asleep", EMBED % 1, config=LAZY)
    assert embed(server).json() == [[1, 0]]


def test_a_request_with_no_name_does_not_wake_a_crowd(server):
    for number in range(MAX_WOKEN + 1):
        server.deploy(f"m{number}", EMBED % 1, config=LAZY)
    refusal = embed(server)
    assert refusal.status_code == 400 and "name one" in refusal.json()["error"]
    assert server.describe("m0")["status"] == "SLEEPING"


def test_a_split_holds_with_no_name_and_for_every_part_of_a_long_request(server):
    server.deploy("e", EMBED % 1)
    server.deploy("e", EMBED % -1, version="2.0", config=LAZY)
    server.admin.put("/traffic/e", json={"weights": {"2.0": 100}}).raise_for_status()
    reply = embed(server)
    assert (reply.json(), reply.headers["x-model-version"]) == ([[-1, 0]], "2.0")
    server.admin.put("/traffic/e", json={"weights": {"1.0": 50, "2.0": 50}}).raise_for_status()
    for _ in range(5):
        reply = embed(server, ["a"] * 200)
        assert reply.json() == [[1 if reply.headers["x-model-version"] == "1.0" else -1, 0]] * 200


def test_a_handler_is_given_the_options_that_it_names_and_refuses_others_with_a_400(server):
    server.deploy("e", OPTIONS)
    assert embed(server).json() == [[3, 3]]
    assert embed(server, normalize=False, truncate=False).json() == [[2, 2]]
    refusal = embed(server, prompt_name="query")
    assert refusal.status_code == 400 and "prompt_name" in refusal.json()["error"]


def test_the_name_that_chooses_a_sagemaker_model_is_not_one_of_its_inputs(server):
    server.deploy("typed", "def predict(n: int) -> int: return n")
    assert server.client.post("/invocations?model_name=typed", json={"n": 3}).json() == 3
    assert server.client.post("/invocations", data={"model_name": "typed", "n": 3}).json() == 3
