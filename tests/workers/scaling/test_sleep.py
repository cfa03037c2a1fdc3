"""Lazy models and idle timeouts, on a real server."""

import functools
import http.server
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty import FAULTY, error_of
from tests.support.server import ECHO, KEY, Server, wait_for, write_mar


@pytest.fixture(scope="module")
def server():
    with Server({"allowed_urls": ["http://127.0.0.1:.*"]}) as running:
        yield running


def unpacked(server, name):
    return list(server.tmp.rglob(name))


def test_many_first_requests_cause_one_load(heavy, tmp_path):
    loads = tmp_path / "loads"
    model = heavy(lazy=True, handler={"loads": str(loads)})
    before = model.describe()
    assert (before["status"], before["workers"], before["lastUsed"]) == ("SLEEPING", [], None)
    assert not loads.exists()
    with ThreadPoolExecutor(20) as clients:
        assert list(clients.map(lambda n: model.answer(n=n)["n"], range(20))) == list(range(20))
    assert loads.read_text() == "load\n"
    assert model.describe()["lastUsed"]
    model.wait_logged("Waking, because a request came")


@pytest.mark.parametrize("kind", ["zip", "tar", "url"])
def test_a_lazy_archive_is_listed_as_it_describes_itself_and_stays_packed(server, tmp_path, kind):
    files = {"handler.py": ECHO, f"{kind}.bin": "weights", "conf/own.yml": "batchSize: 3\nmaxBatchDelay: 0"}
    archive = write_mar(
        server.store / f"{kind}-file.mar", files, name=kind, version="2.5", configFile="conf/own.yml"
    )
    url = archive.name
    if kind == "tar":
        with (
            zipfile.ZipFile(archive) as packed,
            tarfile.open(server.store / (url := "t.tar.gz"), "w:gz") as tar,
        ):
            packed.extractall(tmp_path / "inside")
            tar.add(tmp_path / "inside", "inside")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        if kind == "url":  # It is served once, like a URL whose signature expires.
            archive.rename(tmp_path / url)
            url = f"http://127.0.0.1:{site.server_port}/{url}"
            threading.Thread(target=site.handle_request).start()
        assert "asleep" in server.register(url, lazy="true").json()["status"]
    described = server.describe(kind)
    assert (described["modelVersion"], described["batchSize"], described["lazy"]) == ("2.5", 3, True)
    assert not unpacked(server, f"{kind}.bin")
    assert server.client.get("/openapi.json").status_code == 200
    assert server.predict(kind, content=b"hello").content == b"hello"
    assert len(unpacked(server, f"{kind}.bin")) == 1
    server.admin.delete(f"/models/{kind}")
    assert not unpacked(server, f"{kind}.bin")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_model_stays_awake_until_the_call_that_woke_it_is_answered(heavy, server, workers):
    model = heavy(lazy=True, idleTimeout=1e-9)
    for _ in range(3):
        asked = {"min_worker": workers, "synchronous": "true"}
        assert server.admin.put(f"/models/{model.name}", params=asked, timeout=30).status_code == 200
        model.wait_asleep()
    wait_for(lambda: server.log.count(f"model={model.name}/1.0 Waking") == 3, "one wake-up for each call")


def test_an_idle_model_sleeps_stays_ready_and_wakes_without_a_snapshot(server, heavy):
    model = heavy(60, idleTimeout=0.5)
    pid = model.answer()["pid"]
    snapshots = sorted((server.state / "snapshots").iterdir())[-1]
    model.wait_asleep()
    wait_for(lambda: not psutil.pid_exists(pid), "its process to end")
    asleep = model.describe()
    assert asleep["memoryBytes"] == 0
    assert 60e6 < asleep["awakeMemoryBytes"] < 100e6
    for path in "/ping", "/readyz", f"/v2/models/{model.name}/ready":
        assert server.client.get(path).status_code == 200
    metrics = [line for line in server.admin.get("/metrics").text.splitlines() if f'"{model.name}"' in line]
    assert [line[-3:] for line in metrics if line.startswith("relight_model_sleeping")] == ["1.0"]
    assert any(line.startswith("relight_model_last_used") for line in metrics)
    command = [
        sys.executable,
        "-c",
        "from app.cli.relight import main; main()",
        "models",
        server.url,
        "--key",
        KEY,
    ]
    row = next(
        line for line in subprocess.check_output(command, text=True).splitlines() if model.name in line
    )
    assert "SLEEPING" in row and row.rstrip().endswith("s ago")
    model.wait_logged("Going to sleep, because it was idle for its idle_timeout (0.5 s)")
    assert model.answer()["pid"] != pid
    assert sorted((server.state / "snapshots").iterdir())[-1] == snapshots


def test_a_request_longer_than_the_idle_timeout_keeps_its_worker(heavy):
    model = heavy(idleTimeout=0.4)
    assert model.answer("sleep", seconds=0.8)["pid"] == model.answer()["pid"]


def test_an_open_sequence_keeps_a_model_awake(server, heavy):
    model, clock = heavy(idleTimeout=0.2, sequenceBatching=True), heavy(idleTimeout=0.6)
    ask = functools.partial(server.predict, model.name, json={})
    first = ask(headers={"ts_request_sequence_id": "a"}).json()
    clock.answer()
    clock.wait_asleep()
    last = ask(headers={"ts_request_sequence_id": "a", "ts_request_sequence_end": "true"}).json()
    assert last["instance"] == first["instance"]
    model.wait_asleep()


def test_a_model_that_insists_on_a_thread_gives_its_memory_back_too(server, heavy):
    model = heavy(200, idleTimeout=0.3, isolation="thread", lazy=True)
    process = psutil.Process(model.answer("sleep", seconds=0)["pid"])
    model.wait_asleep()
    assert model.describe()["awakeMemoryBytes"] > 190e6
    wait_for(lambda: process.memory_info().rss < 190e6, "the memory to go back", timeout=30)


def test_a_failed_wake_answers_its_waiters_and_a_later_request_tries_again(server, heavy, gate):
    model = heavy(idleTimeout=0.2, handler={"broken_while": str(gate)})
    model.wait_asleep()
    gate.touch()
    with ThreadPoolExecutor(5) as clients:
        messages = list(clients.map(lambda _: error_of(model.ask(), 503), range(5)))
    assert all("failed to load (OSError)" in message for message in messages)
    assert (model.status(), model.last_failure()["message"]) == ("FAILED", "the weights are not mounted")
    assert server.client.get("/readyz").status_code == 200
    gate.unlink()
    wait_for(lambda: model.ask().status_code == 200, "it to wake")


def test_a_lazy_archive_that_has_gone_or_changed_says_so_and_may_come_back(server, heavy):
    model = heavy(lazy=True)
    archive = server.store / f"{model.name}.mar"
    original = archive.read_bytes()
    archive.unlink()
    assert "ModelNotFound" in error_of(model.ask(), 503)
    write_mar(archive, FAULTY, version="9")
    assert "InvalidModel" in error_of(model.ask(), 503)
    assert "now holds version 9" in model.last_failure()["message"]
    archive.write_bytes(original)
    wait_for(lambda: model.ask().status_code == 200, "it to wake")


def test_zero_workers_is_still_a_503_and_scaling_wakes(server, heavy):
    model = heavy(lazy=True, useJobTicket=True)
    server.admin.put(f"/models/{model.name}", params={"min_worker": 0})
    assert "zero workers" in error_of(model.ask(), 503)
    server.admin.put(f"/models/{model.name}", params={"min_worker": 2, "synchronous": True})
    assert [worker["status"] for worker in model.describe()["workers"]] == ["READY"] * 2
    server.admin.put(f"/models/{model.name}", params={"idle_timeout": 0.1})
    model.wait_asleep()
    assert model.describe()["minWorkers"] == 2
    model.answer()


def test_the_servers_default_and_the_apis_choices_outlive_a_restart():
    server = Server({"lazy": True})
    write_mar(server.store / "stored.mar", ECHO)
    write_mar(server.store / "eager.mar", ECHO, config={"lazy": False})
    write_mar(server.store / "broken.mar", "raise SystemError")
    with server:
        assert server.register("stored.mar", model_name="api", idle_timeout=7).status_code == 200
        server.stop()
        server.start()
        server.wait_ready("eager")
        assert [server.describe(name)["status"] for name in ("stored", "broken", "api")] == ["SLEEPING"] * 3
        assert server.describe("api")["idleTimeout"] == 7
        assert "SystemError" in error_of(server.predict("broken"), 503)
        assert server.client.get("/readyz").status_code == 200
        assert server.predict("api", content=b"hello").content == b"hello"


@pytest.mark.parametrize("params", [{"lazy": "perhaps"}, {"idle_timeout": -1}, {"scale_down_after": 0}])
def test_a_bad_value_is_refused_by_name(server, params):
    assert next(iter(params)) in error_of(server.register("any.mar", **params), 400)


def test_a_model_that_is_unregistered_while_it_wakes_still_answers(server, heavy, gate):
    model = heavy(lazy=True, handler={"loading_while": str(gate)})
    gate.touch()
    with ThreadPoolExecutor() as clients:
        waiting = clients.submit(model.answer, n=1)
        model.wait_queued(1)
        leaving = clients.submit(server.admin.delete, f"/models/{model.name}")
        wait_for(lambda: server.admin.get(f"/models/{model.name}").status_code == 404)
        gate.unlink()
        assert (waiting.result()["n"], leaving.result().status_code) == (1, 200)
