import signal

import httpx
import pytest

from tests.app.cli.commands import relight
from tests.app.service.rollouts.support import HANDLER, deploy, metric, split, traffic
from tests.conformance import harness
from tests.support.server import KEY, Server, wait_for, write_mar

THREAD, PROCESS = {"isolation": "thread"}, {"isolation": "process"}
RULE = {"max_error_rate": 0.5, "min_requests": 4}


@pytest.fixture(scope="module")
def name(server):
    return deploy(server, THREAD, PROCESS, THREAD)


def send(server, name, version, *statuses):
    for status in statuses:
        order = {} if status == 200 else {"status": status}
        assert server.predict(f"{name}/{version}", json={version: order}).status_code == status


def rolled_back(server, name):
    return [each["version"] for each in traffic(server, name).get("rolled_back", [])]


def test_a_new_fault_rolls_a_version_back_whatever_its_past_and_says_why(server, name, tmp_path):
    def run(*words):
        return relight("split", name, *words, "--url", server.url, "--key", KEY, cwd=tmp_path).stdout

    split(server, name, weights={"2": 1})
    assert "over 50% of its last 4 requests" in run("--max-error-rate", "50%", "--min-requests", "4")
    assert metric(server, "relight_rolled_back", name, "2") == 0
    statuses = [*[200] * 30, *[400] * 5, 500, 503]
    for status in [*statuses, 500]:
        assert not rolled_back(server, name)
        reply = server.predict(name, json={"2": {"status": status} if status > 200 else {}})
        assert (reply.status_code, reply.headers["x-model-version"]) == (status, "2")
    assert server.predict(name, json={}).headers["x-model-version"] == "1"

    reason = "3 of its last 4 requests failed (75%), and max_error_rate is 50%. Its requests now go to 1"
    found = traffic(server, name)
    assert found["weights"] == {"1": 100} and found["rolled_back"][0]["reason"] == reason
    assert reason in run() and metric(server, "relight_rolled_back", name, "2") == 1
    server.wait_log(f"Rolled back, because {reason}")
    server.admin.delete(f"/traffic/{name}")
    assert traffic(server, name) == {"weights": {"1": 100}}


def test_it_waits_for_the_least_number_of_requests_and_keeps_the_rest_of_the_split(server, name):
    split(server, name, weights={"1": 5, "3": 1}, shadow="2", tolerance=0.5, **RULE)
    send(server, name, "3", 500, 500, 500)
    assert not rolled_back(server, name)
    send(server, name, "3", 200)
    found = traffic(server, name)
    assert (found["weights"], found["shadow"], found["tolerance"]) == ({"1": 100}, "2", 0.5)
    for _ in range(4):
        assert server.predict(name, json={"2": {"status": 500}}).text == "ok"
    wait_for(lambda: rolled_back(server, name) == ["3", "2"])
    assert "shadow" not in traffic(server, name)


def test_the_default_version_takes_over_even_if_it_was_the_shadow(server):
    name = deploy(server, PROCESS, THREAD)
    split(server, name, weights={"2": 1}, shadow="1", **RULE)
    send(server, name, "2", *[500] * 4)
    assert traffic(server, name).keys() == {"weights", "versions", "rolled_back"}
    assert server.predict(name, json={}).headers["x-model-version"] == "1"


def test_the_default_version_gives_way_only_to_one_that_does_better_meanwhile(server, name):
    split(server, name, weights={"1": 9, "3": 1}, **RULE)
    send(server, name, "3", *[200] * 8)
    send(server, name, "1", *[500] * 8)
    assert "it is the default version" in traffic(server, name)["warnings"][0]
    send(server, name, "3", *[200] * 4)
    send(server, name, "1", 500)
    assert traffic(server, name)["weights"] == {"3": 1} and rolled_back(server, name) == ["1"]

    send(server, name, "3", *[500] * 8)
    assert "no other version can take its requests" in traffic(server, name)["warnings"][0]
    server.wait_log("no other version can take its requests")
    send(server, name, "3", 200, 200)
    assert "warnings" not in traffic(server, name) and rolled_back(server, name) == ["1"]


def test_a_hang_counts_though_its_clients_gave_up_first(server, gate):
    name = deploy(server, THREAD, PROCESS | {"responseTimeout": 3})
    split(server, name, weights={"2": 1}, max_error_rate=0.5, min_requests=2)
    for _ in range(2):
        with pytest.raises(httpx.ReadTimeout):
            server.predict(name, json={"2": {"until": str(gate)}}, timeout=httpx.Timeout(30, read=0.2))
    wait_for(lambda: rolled_back(server, name) == ["2"])


def test_a_death_and_a_failed_load_count_and_zero_workers_do_not(server, gate):
    name = deploy(server, THREAD, PROCESS | {"broken_while": str(gate)}, THREAD)
    split(server, name, weights={"2": 1, "3": 10**9}, **RULE)
    server.admin.put(f"/models/{name}/3", params={"min_worker": 0, "synchronous": "true"})
    gate.touch()
    assert server.predict(name, json={"2": {"die": 1}}).status_code == 500
    wait_for(lambda: traffic(server, name)["versions"]["2"]["reason"] == "it failed to load")
    for _ in range(3):
        assert not rolled_back(server, name)
        assert server.predict(name, json={}).headers["x-model-version"] == "1"
    (found,) = traffic(server, name)["rolled_back"]
    assert found["version"] == "2" and found["reason"].startswith("it failed to load, so 4 of its last 4")
    assert name not in server.client.get("/readyz").text
    server.admin.delete(f"/traffic/{name}")
    assert f"{name}/2 has no worker" in server.client.get("/readyz").text
    server.admin.delete(f"/models/{name}/2").raise_for_status()


def write_versions(store):
    for version in "12":
        write_mar(store / f"m-{version}.mar", HANDLER, name="m", version=version, config=THREAD)


@pytest.mark.slow
def test_a_rollback_outlives_a_kill_and_beats_the_table_until_that_changes():
    server = Server({"traffic": {"m": {"weights": {"2": 1}, **RULE}}, "load_models": ["m-1.mar", "m-2.mar"]})
    write_versions(server.store)
    with server:
        send(server, "m", "2", *[500] * 4)
        before = traffic(server, "m")["rolled_back"]
        server.stop(signal.SIGKILL)
        server.start()
        assert server.predict("m", json={}).headers["x-model-version"] == "1"
        assert traffic(server, "m")["rolled_back"] == before
        assert metric(server, "relight_rolled_back", "m", "2") == 1
        server.stop()
        server.settings["traffic"]["m"]["weights"] = {"2": 2}
        server.start()
        assert server.predict("m", json={}).headers["x-model-version"] == "2" and not rolled_back(server, "m")


@pytest.mark.slow
def test_a_rollback_outlives_a_restart_of_the_torchserve_command():
    server = harness.Server({"load_models": "m-1.mar,m-2.mar"}, snapshots=True)
    write_versions(server.store)
    with server:
        server.management.put("/models/m/1/set-default").raise_for_status()
        server.management.put("/traffic/m", json={"weights": {"2": 1}, **RULE}).raise_for_status()
        send(server, "m", "2", *[500] * 4)
        server.stop()
        server.start(ts_config=False)
        assert server.management.get("/traffic/m").json()["rolled_back"][0]["version"] == "2"
