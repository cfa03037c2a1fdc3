import functools
import http.server
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, wait_for, write_mar

HELLO = """
def handle(data, context):
    if data is None:
        return None
    if context.get_request_header(0, "describe") == "True":
        return [{"rows": data}]
    return [context.manifest["model"]["modelVersion"]]
"""
BROKEN = "\n\nraise RuntimeError('no weights')\n"
# Says when it reaches the gate, while loading or while handling, and waits there until the test opens it.
GATED = """
import pathlib, time

def handle(data, context):
    gate = context.model_yaml_config["handler"]
    if (data is None) == (gate["at"] == "load"):
        pathlib.Path(gate["reached"]).touch()
        while not pathlib.Path(gate["open"]).exists():
            time.sleep(0.01)
    return data and ["through"]
"""


@pytest.fixture(scope="module")
def server():
    with Server({"allowed_urls": [r"http://127\.0\.0\.1:\d+/.*"]}, env={"no_proxy": "*"}) as running:
        yield running


@pytest.fixture(autouse=True)
def leaves_no_files(server):
    yield
    for name in names(server):
        versions = server.client.get(f"/models/{name}/all").json()
        for entry in sorted(versions, key=lambda entry: entry["defaultVersion"]):
            assert server.admin.delete(f"/models/{name}/{entry['modelVersion']}").status_code == 200
    assert list(server.tmp.glob("relight-models-*/*")) == []


class Gate:
    def __init__(self, folder, at):
        self.reached, self.open = folder / "reached", folder / "open"
        self.config = {"handler": {"at": at, "reached": str(self.reached), "open": str(self.open)}}


def archive(server, source=HELLO, version="1.0", **options):
    name = f"m-{version}.mar"
    write_mar(server.store / name, {"handler.py": source}, name="m", version=version, **options)
    return name


def names(server, **params):
    return [model["modelName"] for model in server.client.get("/models", params=params).json()["models"]]


def error(response):
    return response.status_code, response.json()["type"]


def test_a_registration_without_a_count_gets_the_default_workers_and_is_described(server):
    response = server.admin.post("/models", json={"url": archive(server), "batch_size": 4})
    assert response.json() == {"status": 'Model "m" Version: 1.0 registered with 1 initial workers'}
    (model,) = server.client.get("/models/m?customized=TRUE").json()
    keys = "status", "batchSize", "maxBatchDelay", "restarts", "failures", "customizedMetadata"
    assert [model[key] for key in keys] == ["READY", 4, 100, 0, [], {"rows": [{}]}]
    assert type(model["responseTimeout"]) is int
    (worker,) = model["workers"]
    assert worker["status"] == worker["state"] == "READY" and worker["memoryUsage"] > 0
    assert worker["placement"] == ("process" if worker["gpu"] else "thread") and worker["placementReason"]


def test_a_failed_synchronous_registration_gives_the_cause_and_is_undone(server):
    response = server.register(archive(server, BROKEN))
    assert response.status_code == 500
    assert all(part in response.json()["message"] for part in ("RuntimeError: no weights", "handler.py:3"))
    assert names(server) == []
    assert server.register(archive(server)).status_code == 200


def test_a_failed_asynchronous_registration_stays_listed_and_only_the_key_shows_the_cause(server):
    assert server.register(archive(server, BROKEN), synchronous="false").status_code == 202
    wait_for(lambda: server.describe("m")["status"] == "FAILED")
    assert server.client.get("/models/m").json()[0]["failures"][-1].keys() == {"time", "kind", "type"}
    failure = server.admin.get("/models/m").json()[0]["failures"][-1]
    assert (failure["type"], failure["message"], failure["line"]) == ("RuntimeError", "no weights", 3)
    assert failure["file"].endswith("handler.py") and "no weights" in failure["traceback"]
    assert server.predict("m").status_code == 503


def test_a_second_version_that_fails_to_load_changes_nothing(server):
    server.register(archive(server))
    assert server.register(archive(server, BROKEN, "2.0")).status_code == 500
    assert error(server.client.get("/models/m/2.0")) == (404, "ModelVersionNotFoundException")
    server.register("m-2.0.mar", synchronous="false")
    refusal = server.admin.put("/models/m/2.0/set-default")
    assert refusal.is_error and "no weights" in refusal.text
    assert server.predict("m").text == "1.0"


def test_the_default_version_moves_on_request_and_goes_last(server):
    server.register(archive(server))
    server.register(archive(server, version="2.0"), synchronous="false")
    assert error(server.admin.delete("/models/m")) == (403, "InvalidModelVersionException")
    assert server.admin.put("/models/m/2.0/set-default").status_code == 200
    assert server.admin.delete("/models/m/1.0").json() == {"status": 'Model "m" unregistered'}
    assert server.predict("m").text == "2.0"


def test_of_concurrent_registrations_of_one_version_exactly_one_wins(server):
    url = archive(server)
    with ThreadPoolExecutor(6) as pool:
        registered = pool.map(lambda _: server.register(url).status_code, range(6))
        assert sorted(registered) == [200, *[409] * 5]
        removed = pool.map(lambda _: server.admin.delete("/models/m").status_code, range(6))
        assert sorted(removed) == [200, *[404] * 5]


def test_a_registration_whose_client_hangs_up_is_finished(server, tmp_path):
    gate = Gate(tmp_path, "load")
    url, address = archive(server, GATED, config=gate.config), server.admin.base_url
    head = f"POST /models?url={url} HTTP/1.1\r\nHost: {address.host}\r\n"
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(f"{head}Authorization: {server.admin.headers['authorization']}\r\n\r\n".encode())
        wait_for(gate.reached.exists)
    assert (names(server), server.register(url).status_code) == ([], 409)
    gate.open.touch()
    wait_for(lambda: names(server))
    assert server.predict("m").text == "through"


def test_unregistering_frees_the_name_first_and_then_answers_accepted_requests(server, tmp_path):
    gate = Gate(tmp_path, "request")
    server.register(archive(server, GATED, config=gate.config))
    with ThreadPoolExecutor(3) as pool:
        predictions = [pool.submit(server.predict, "m") for _ in range(2)]
        wait_for(lambda: gate.reached.exists() and server.describe("m")["jobQueueStatus"]["pendingRequests"])
        removal = pool.submit(server.admin.delete, "/models/m")
        wait_for(lambda: not names(server))
        assert server.predict("m").status_code == 404 and not removal.done()
        gate.open.touch()
        assert [prediction.result().text for prediction in predictions] == ["through"] * 2
        assert removal.result().status_code == 200


def test_scaling_up_and_down(server):
    server.register(archive(server), initial_workers=0)
    for count in 2, 0:
        response = server.admin.put(f"/models/m/1.0?min_worker={count}&synchronous=True")
        assert response.json() == {"status": f"Workers scaled to {count} for model: m, version: 1.0"}
        assert [worker["status"] for worker in server.describe("m")["workers"]] == ["READY"] * count
    assert server.admin.put("/models/m").status_code == 202


def test_a_full_last_page_has_no_token(server):
    for name in "dcba":
        server.register(archive(server), model_name=name, initial_workers=0)
    assert server.client.get("/models?limit=2").json()["nextPageToken"] == "2"
    assert names(server, limit=2, next_page_token=2) == ["c", "d"]
    assert "nextPageToken" not in server.client.get("/models?limit=2&next_page_token=2").json()


@pytest.mark.parametrize(
    ("call", "body", "cause"),
    [
        ("POST /models", b"", "Parameter url"),
        ("POST /models", b'{"url": ', "not valid JSON"),
        ("POST /models", b'{"url": "\\ud800"}', "url"),
        ("POST /models?url=a%00b", b"", "printable"),
        ("POST /models?url=http://[", b"", "no valid host"),
        ("POST /models?url=m-1.0.mar&batch_size=many", b"", "Parameter batch_size"),
        ("POST /models?url=m-1.0.mar&response_timeout=nan", b"", "Parameter response_timeout"),
        ("POST /models?url=m-1.0.mar&initial_workers=257", b"", "256"),
        ("POST /models?url=m-1.0.mar&model_name=a%0Ab", b"", "cannot be a model's name"),
        ("POST /models?url=m-1.0.mar&runtime=LSP", b"", "C++ backend"),
        ("POST /models?url=m-1.0.mar&s3_sse_kms=true", b"", "presigned"),
        ("PUT /models/m?min_worker=2&max_worker=1", b"", "below the minimum"),
        ("PUT /models/m?min_worker=-1", b"", "Parameter min_worker"),
        ("GET /models?next_page_token=x", b"", "Parameter next_page_token"),
    ],
)
def test_a_bad_parameter_is_a_400_that_names_it(server, call, body, cause):
    server.register(archive(server), initial_workers=0)
    response = server.admin.request(*call.split(), content=body)
    assert response.status_code == 400 and cause in response.json()["message"]


def test_changes_need_the_key_and_stay_within_the_store(server, tmp_path):
    server.register(archive(server), initial_workers=0)
    calls = "POST /models?url=m-1.0.mar", "PUT /models/m", "PUT /models/m/1.0/set-default", "DELETE /models/m"
    assert {server.client.request(*call.split()).json()["type"] for call in calls} == {"InvalidKeyException"}
    outside = write_mar(tmp_path / "outside.mar", {"handler.py": HELLO})
    assert "allowed_urls" in server.register(str(outside)).json()["message"]
    assert names(server) == ["m"]


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def test_a_signature_is_shown_to_nobody(server, tmp_path):
    write_mar(tmp_path / "remote.mar", {"handler.py": HELLO}, name="m")
    files = functools.partial(QuietFiles, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/remote.mar"
        assert server.register(f"{url}?sig=s3cret").status_code == 200
        web.shutdown()
    assert server.admin.get("/models/m").json()[0]["modelUrl"] == url
    assert server.client.get("/models/m").json()[0]["modelUrl"] == url
    assert "s3cret" not in server.admin.get("/models").text
    assert (server.store / "remote.mar").exists()
    server.admin.delete("/models/m")
    assert not list(server.store.glob("*remote*"))
    server.wait_log("Unregistered m/1.0")
    assert "s3cret" not in server.log


@pytest.mark.parametrize(
    ("call", "body", "cause"),
    [
        ("POST /models?url=m-1.0.mar&model_name=n&batchsize=4", b"", "did you mean batch_size?"),
        ("POST /models?url=m-1.0.mar&model_name=n", b"batch_size=4", "not valid JSON"),
        ("POST /models?url=m-1.0.mar&model_name=n", b"[4]", "must be a JSON object"),
        ("POST /models?url=m-1.0.mar&model_name=n", b'{"model_name": "o"}', "more than once"),
        ("POST /models?url=m-1.0.mar", b'{"model_name": "n", "model_name": "o"}', "more than once"),
        ("POST /models?url=m-1.0.mar&model_name=n", b'{"batch_size": true}', "Parameter batch_size"),
        ("PUT /models/m?min_workers=4", b"", "did you mean min_worker?"),
        ("PUT /models/m?min_workers", b"", "did you mean min_worker?"),
        ("PUT /models/m", b'{"min_worker": 4}', "takes no body"),
        ("PUT /models/m?min_worker=", b"", "min_worker is empty"),
        ("PUT /models/m?min_worker=2&min_worker=3", b"", "more than once"),
        ("PUT /models/m?synchronous=yes", b"", "expected true or false"),
        ("PUT /models/m?model_name=other", b"", "contradicts the path"),
        ("PUT /models/m/1.0?model_version=2.0", b"", "contradicts the path"),
        ("PUT /models/m/2.0/set-default?force=true", b"", "Unknown parameter 'force'"),
        ("PUT /models/m/2.0/set-default", b'{"force": true}', "takes no body"),
        ("DELETE /models/m/2.0?version=3.0", b"", "did you mean model_version?"),
        ("DELETE /models/m/2.0?model_version=", b"", "model_version is empty"),
        ("DELETE /models/m/2.0", b'{"model_version": "3.0"}', "takes no body"),
        ("PUT /traffic/m?shadow=2.0", b'{"weights": {"1.0": 1}}', "Unknown parameter 'shadow'"),
        ("PUT /traffic/m", b'{"weights": {"1.0": 9, "1.0": 1}}', "more than once"),
        ("DELETE /traffic/m?only=shadow", b"", "Unknown parameter 'only'"),
        ("POST /workflows?url=w.war&name=n", b"", "Unknown parameter 'name'"),
        ("DELETE /workflows/w", b'{"keep_models": true}', "takes no body"),
        ("GET /token?type=inference&minutes=5", b"", "Unknown parameter 'minutes'"),
    ],
)
def test_a_change_that_is_not_wholly_understood_changes_nothing(server, call, body, cause):
    for version in "1.0", "2.0":
        server.register(archive(server, version=version), initial_workers=0)
    before = server.admin.get("/models/m/all").json()
    response = server.admin.request(*call.split(), content=body)
    assert response.status_code == 400 and cause in response.json()["message"]
    assert (names(server), server.admin.get("/models/m/all").json()) == (["m"], before)


def test_torchserves_parameters_and_harmless_repeats_are_taken(server):
    for version in "1.0", "2.0":
        body = {"url": archive(server, version=version), "initial_workers": 0, "handler": None}
        server.admin.post("/models?initial_workers=0&model_name=", json=body).raise_for_status()
    server.admin.put("/models/m?min_worker=0&number_gpu=1&timeout=-1", json={}).raise_for_status()
    assert error(server.admin.delete("/models/m?model_version=3.0")) == (404, "ModelVersionNotFoundException")
    server.admin.delete("/models/m?model_version=2.0&synchronous=True&timeout=5").raise_for_status()
    assert [each["modelVersion"] for each in server.client.get("/models/m/all?_=1").json()] == ["1.0"]


def test_a_refused_url_gets_torchserves_first_words(server):
    message = server.register("file:///elsewhere/m.mar").json()["message"]
    assert message.startswith("Given URL file:///elsewhere/m.mar does not match any allowed URL(s)")
