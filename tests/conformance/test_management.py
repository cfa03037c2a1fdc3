"""The management API: register, describe, list, scale, set-default and unregister."""

import re
from datetime import datetime

import pytest

from tests.conformance.harness import assert_error, write_mar

HANDLER = """
    def handle(data, context):
        if data is None:
            return None
        if context.get_request_header(0, "describe") == "True":
            return [{"labels": ["cat", "dog"]}]
        return [f"{context.model_name} {context.manifest['model']['modelVersion']}"]
"""


@pytest.fixture(autouse=True)
def empty_server(server):
    """Offer m.mar (m 1.0) and m2.mar (m 2.0), and unregister everything afterwards."""
    write_mar(server.store / "m.mar", {"handler.py": HANDLER})
    write_mar(server.store / "m2.mar", {"handler.py": HANDLER}, name="m", version="2.0")
    yield
    for name in names(server.management.get("/models").json()):
        for entry in server.management.get(f"/models/{name}/all").json():
            server.management.delete(f"/models/{name}/{entry['modelVersion']}")
        server.management.delete(f"/models/{name}")  # the default version has to go last


def names(page):
    return [model["modelName"] for model in page["models"]]


def status(response, code=200):
    assert response.status_code == code, response.text
    return response.json()["status"]


def register_idle(server, *urls, **params):
    for url in urls:
        status(server.register(url, initial_workers=0, **params))


def test_register_is_synchronous_and_starts_the_configured_workers(server):
    assert status(server.register("m.mar")) == 'Model "m" Version: 1.0 registered with 1 initial workers'
    (worker,) = server.describe("m")["workers"]
    assert worker["status"] == "READY"
    assert datetime.fromisoformat(worker["startTime"].replace("Z", "+00:00")).tzinfo
    kinds = {"id": str, "pid": int, "gpu": bool, "memoryUsage": int, "gpuUsage": str}
    assert {key: type(worker[key]) for key in kinds} == kinds
    assert server.predict("m").text == "m 1.0"


def test_register_asynchronously_under_another_name(server):
    response = server.register("m.mar", model_name="alias", initial_workers=1, synchronous="false")
    assert status(response, 202) == "Processing worker updates..."
    server.wait_ready("alias")
    assert server.predict("alias").text == "alias 1.0"
    assert_error(server.predict("m"), 404)


def test_a_model_without_workers_refuses_predictions(server):
    message = status(server.register("m.mar", initial_workers=0))
    assert message.startswith('Model "m" Version: 1.0 registered with 0 initial workers')
    assert_error(server.predict("m"), 503, "ServiceUnavailableException")


def test_describe_shows_the_defaults(server):
    register_idle(server, "m.mar")
    expected = {
        "modelName": "m",
        "modelVersion": "1.0",
        "modelUrl": "m.mar",
        "runtime": "python",
        "minWorkers": 0,
        "maxWorkers": 0,
        "batchSize": 1,
        "maxBatchDelay": 100,
        "responseTimeout": 120,
        "startupTimeout": 120,
        "loadedAtStartup": False,
        "workers": [],
        "jobQueueStatus": {"remainingCapacity": 100, "pendingRequests": 0},
    }
    (description,) = server.management.get("/models/m").json()
    assert {key: description[key] for key in expected} == expected


@pytest.mark.parametrize("carrier", ["params", "json"])
def test_register_takes_settings_from_the_query_or_a_json_body(server, carrier):
    settings = {"batch_size": 8, "max_batch_delay": 50, "response_timeout": 7, "startup_timeout": 9}
    request = {"url": "m.mar", "model_name": "tuned", "initial_workers": 0, **settings}
    status(server.management.post("/models", **{carrier: request}))
    description = server.describe("tuned")
    keys = ["batchSize", "maxBatchDelay", "responseTimeout", "startupTimeout"]
    assert [description[key] for key in keys] == list(settings.values())


def test_registering_a_version_twice_is_a_conflict(server):
    register_idle(server, "m.mar")
    assert_error(server.register("m.mar"), 409, "ConflictStatusException")


def test_register_refuses_what_is_not_an_archive_in_the_store(server):
    (server.store / "junk.mar").write_bytes(b"not a zip file")
    write_mar(server.root / "outside.mar", {"handler.py": HANDLER})
    assert_error(server.management.post("/models"), 400, "BadRequestException")
    assert_error(server.register("absent.mar"), 404, "ModelNotFoundException")
    assert server.register("junk.mar").is_client_error
    assert server.register("../outside.mar").is_client_error
    assert server.management.get("/models").json() == {"models": []}


def test_a_model_that_fails_to_load_gives_a_5xx(server):
    write_mar(server.store / "broken.mar", {"handler.py": "raise RuntimeError('no weights')"})
    assert server.register("broken.mar", initial_workers=1).is_server_error


def test_list_is_sorted_and_paged(server):
    for name in "cab":
        register_idle(server, "m.mar", model_name=name)
    everything = server.management.get("/models").json()
    assert everything == {"models": [{"modelName": name, "modelUrl": "m.mar"} for name in "abc"]}
    first = server.management.get("/models", params={"limit": 2}).json()
    assert (names(first), first["nextPageToken"]) == (["a", "b"], "2")
    last = server.management.get("/models", params={"limit": 2, "next_page_token": "2"}).json()
    assert names(last) == ["c"] and "nextPageToken" not in last


def test_a_trailing_slash_is_served_without_a_redirect(server):
    register_idle(server, "m.mar")
    assert names(server.management.get("/models/").json()) == ["m"]
    assert server.describe("m/")["modelName"] == "m"


def test_customized_describe_asks_the_handler(server):
    status(server.register("m.mar"))
    (description,) = server.management.get("/models/m", params={"customized": "true"}).json()
    assert (description["modelName"], description["customizedMetadata"]) == ("m", {"labels": ["cat", "dog"]})
    assert "customizedMetadata" not in server.describe("m")


def test_scale_up_and_down_synchronously(server):
    register_idle(server, "m.mar")
    response = server.management.put(
        "/models/m", params={"min_worker": 2, "max_worker": 3, "synchronous": "true"}
    )
    assert status(response) == "Workers scaled to 2 for model: m"
    description = server.describe("m")
    assert (description["minWorkers"], description["maxWorkers"]) == (2, 3)
    assert len({worker["id"] for worker in description["workers"] if worker["status"] == "READY"}) == 2

    response = server.management.put("/models/m/1.0", params={"min_worker": 0, "synchronous": "True"})
    assert status(response) == "Workers scaled to 0 for model: m, version: 1.0"
    assert server.describe("m")["workers"] == []


def test_scale_defaults_to_one_worker_asynchronously(server):
    register_idle(server, "m.mar")
    assert status(server.management.put("/models/m"), 202) == "Processing worker updates..."
    description = server.wait_ready("m")
    assert (description["minWorkers"], description["maxWorkers"]) == (1, 1)


def test_scale_refuses_a_maximum_below_the_minimum(server):
    register_idle(server, "m.mar")
    response = server.management.put("/models/m", params={"min_worker": 2, "max_worker": 1})
    assert_error(response, 400, "BadRequestException")


def test_the_first_version_registered_is_the_default_until_set_default(server):
    status(server.register("m.mar"))
    status(server.register("m2.mar"))
    assert [server.predict(path).text for path in ("m", "m/1.0", "m/2.0")] == ["m 1.0", "m 1.0", "m 2.0"]
    message = status(server.management.put("/models/m/2.0/set-default"))
    assert re.fullmatch(r'Default version .* for model "m" to "2\.0"', message)
    assert [server.predict(path).text for path in ("m", "m/1.0")] == ["m 2.0", "m 1.0"]


def test_list_and_describe_show_the_default_version_unless_asked(server):
    register_idle(server, "m2.mar", "m.mar")
    assert server.management.get("/models").json()["models"] == [{"modelName": "m", "modelUrl": "m2.mar"}]
    assert [server.describe(path)["modelVersion"] for path in ("m", "m/1.0")] == ["2.0", "1.0"]
    everything = server.management.get("/models/m/all").json()
    assert sorted(entry["modelVersion"] for entry in everything) == ["1.0", "2.0"]


def test_the_default_version_is_unregistered_last(server):
    register_idle(server, "m.mar", "m2.mar")
    assert_error(server.management.delete("/models/m/1.0"), 403, "InvalidModelVersionException")
    assert status(server.management.delete("/models/m/2.0")) == 'Model "m" unregistered'
    assert status(server.management.delete("/models/m")) == 'Model "m" unregistered'
    assert_error(server.predict("m"), 404, "ModelNotFoundException")
    assert (server.store / "m.mar").exists()


@pytest.mark.parametrize(
    ("model", "kind"), [("absent/1.0", "ModelNotFoundException"), ("m/9.9", "ModelVersionNotFoundException")]
)
def test_every_operation_reports_an_unknown_model_or_version(server, model, kind):
    register_idle(server, "m.mar")
    for method, suffix in ("GET", ""), ("PUT", ""), ("PUT", "/set-default"), ("DELETE", ""):
        assert_error(server.management.request(method, f"/models/{model}{suffix}"), 404, kind)


def test_unknown_routes_and_methods(server):
    assert_error(server.management.post("/predictions/m"), 404, "ResourceNotFoundException")
    assert_error(server.management.put("/models"), 405, "MethodNotAllowedException")


def test_options_gives_openapi(server):
    assert {"/models", "/models/{model_name}"} <= set(server.management.options("/").json()["paths"])
