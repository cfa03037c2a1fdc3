"""A hub model on the client routes, when it is lazy and when it is asked for by its name on the hub."""

import threading

import pytest

from tests.app.sources.hub import local_hub
from tests.support.server import Server
from tests.workers.hub import tiny

pytestmark = pytest.mark.slow

OWN = (
    "import relight\n@relight.task('embeddings')\ndef predict(texts: list[str]): return [[1.0]] * len(texts)"
)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save(folder)
    with local_hub.Hub(tmp_path_factory.mktemp("hf")) as server:
        server.publish("org/tiny", {file.name: file.read_bytes() for file in folder.iterdir()})
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_lazy_hub_model_is_listed_asleep_and_its_hub_name_follows_a_split(hub):
    with Server({"models": [{"name": "e", "url": "hf:org/tiny", "lazy": True}]}, env=hub.env) as server:

        def answering():
            reply = server.client.post("/v1/embeddings", json={"model": "org/tiny", "input": "a"})
            return reply.raise_for_status().headers["x-model-version"]

        assert server.client.get("/v1/models").json()["models"] == ["e"]
        assert hub.fetched == []
        first = answering()
        server.deploy("e", OWN, version="canary")
        server.admin.put("/traffic/e", json={"weights": {"canary": 100}}).raise_for_status()
        assert answering() == "canary"
        server.admin.delete("/traffic/e").raise_for_status()
        server.admin.put("/models/e/canary/set-default").raise_for_status()
        assert answering() == first  # The default version is now another model altogether.
