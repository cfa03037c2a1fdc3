import itertools
import signal
from collections import Counter

import pytest

from tests.app.cli.commands import relight
from tests.app.metrics.exposition import Scrape
from tests.conformance import harness
from tests.support.faulty import error_of
from tests.support.server import KEY, Server, wait_for, write_mar

pytestmark = pytest.mark.slow

# It answers with its version. A request may tell one version what else to do.
HANDLER = """
    import time
    from pathlib import Path

    def handle(data, context):
        version = context.manifest["model"]["modelVersion"]
        if data is None:
            if Path(context.model_yaml_config.get("broken_while", "absent")).exists():
                raise OSError("no weights")
            return None
        order = (data[0]["body"] or {}).get(version, {})
        context.set_response_header(0, "x-sequence", context.get_sequence_id(0) or "")
        if "note" in order:
            Path(order["note"]).write_text(context.get_request_id(0))
        while "until" in order and not Path(order["until"]).exists():
            time.sleep(0.01)
        if "exit" in order:
            raise SystemExit
        return [version]
"""
THREAD = {"isolation": "thread"}
_numbers = itertools.count()


@pytest.fixture
def model(server):
    """Makes a model with versions 1 and 2, under a name of its own."""

    def deploy(first=THREAD, second=THREAD):
        name = f"m{next(_numbers)}"
        for version, config in ("1", first), ("2", second):
            server.deploy(name, HANDLER, version=version, config=config)
        return name

    return deploy


def split(server, name, **body):
    return server.admin.put(f"/traffic/{name}", json=body)


def answers(server, name, count=20, **request):
    replies = [server.predict(name, **{"json": {}} | request) for _ in range(count)]
    assert all(reply.text == reply.headers["x-model-version"] for reply in replies)
    return Counter(reply.text for reply in replies)


def copies(server, name):
    found = Scrape(server.client.get("/metrics").content)
    samples = found.find("relight_shadow_requests_total", model_name=name)
    return Counter({sample.labels["status"]: sample.value for sample in samples})


def test_weights_share_the_requests_that_name_no_version(server, model):
    name = model()
    assert server.client.get(f"/traffic/{name}").json() == {"weights": {"1": 100}}
    assert split(server, name, weights={"1": 1, "2": 4}).json() == {"weights": {"1": 1, "2": 4}}
    found = answers(server, name, 150)
    assert 0 < found["1"] < found["2"]
    assert answers(server, f"{name}/1").keys() == {"1"}
    assert server.admin.delete(f"/traffic/{name}").json() == {"weights": {"1": 100}}
    assert answers(server, name).keys() == {"1"}


def test_a_bad_split_is_refused_with_its_cause_and_changes_nothing(server, model):
    name = model()
    split(server, name, weights={"2": 1})
    for body, status, cause in [
        ({}, 400, "give weights"),
        ({"weights": {"1": 0}}, 400, "above 0"),
        ({"weights": {"1": -1}}, 400, "weights.1"),
        ({"weights": [1]}, 400, "weights"),
        ({"weight": {"1": 1}}, 400, "weight:"),
        ({"weights": {"1": 1}, "shadow": "1"}, 400, "cannot both"),
        ({"weights": {"1": 1, "9": 1}}, 404, "no version 9"),
        ({"shadow": "1"}, 409, "answers the requests"),
        ({"shadow": 2}, 409, "isolation = thread"),
    ]:
        assert cause in error_of(split(server, name, **body), status)
    error_of(split(server, "absent", weights={"1": 1}), 404)
    error_of(server.client.put(f"/traffic/{name}", json={"weights": {"1": 1}}), 401)
    assert answers(server, name).keys() == {"2"}


def test_traffic_never_goes_to_a_version_that_cannot_answer(server, model):
    name = model()
    split(server, name, weights={"1": 1, "2": 99})
    assert "takes traffic" in error_of(server.admin.delete(f"/models/{name}/2"), 409)
    server.admin.put(f"/models/{name}/2", params={"min_worker": 0, "synchronous": "true"})
    assert answers(server, name).keys() == {"1"}
    assert "no workers" in error_of(split(server, name, weights={"2": 1}), 409)
    server.admin.put(f"/models/{name}/1/set-default")
    assert server.client.get(f"/traffic/{name}").json() == {"weights": {"1": 100}}


def test_a_version_that_failed_to_wake_gets_its_share_back(server, model, gate):
    name = model(second={"idleTimeout": 0.2, "broken_while": str(gate)})
    split(server, name, weights={"2": 1})
    wait_for(lambda: server.describe(f"{name}/2")["status"] == "SLEEPING")
    gate.touch()
    error_of(server.predict(name, json={}), 503)
    gate.unlink()
    assert answers(server, name, 1).keys() == {"1"}
    wait_for(lambda: "2" in answers(server, name, 1), "it to answer again", timeout=30)


@pytest.mark.parametrize("invented", [False, True])
def test_a_sequence_stays_with_its_version_as_the_weights_change_and_end(server, model, invented):
    stateful = THREAD | {"sequenceBatching": True, "maxNumSequence": 8}
    name = model(stateful, stateful)
    split(server, name, weights={"2": 1})
    headers = {} if invented else {"ts_request_sequence_id": "a"}
    first = server.predict(name, json={}, headers=headers)
    if invented:
        headers = {"ts_request_sequence_id": first.headers["x-sequence"]}
    split(server, name, weights={"1": 1})
    assert answers(server, name, 3, headers=headers).keys() == {"2"}
    assert answers(server, name, 3, headers={"ts_request_sequence_id": "b"}).keys() == {"1"}
    server.admin.delete(f"/traffic/{name}")
    assert answers(server, name, 3, headers=headers).keys() == {"2"}


def test_a_shadow_gets_copies_and_neither_holds_up_nor_fails_the_real_requests(server, model, tmp_path):
    note, gate, broken = (tmp_path / each for each in ("note", "gate", "broken"))
    name = model(second={"broken_while": str(broken)})
    assert split(server, name, shadow="2").json() == {"weights": {"1": 100}, "shadow": "2"}
    wait_for(lambda: [w["placement"] for w in server.describe(f"{name}/2")["workers"]] == ["process"])
    real = server.predict(name, json={"2": {"note": str(note)}})
    wait_for(lambda: copies(server, name) == {"200": 1})
    assert note.read_text() == real.headers["x-request-id"] + "-shadow"

    try:
        assert answers(server, name, 30, json={"2": {"until": str(gate)}}) == {"1": 30}
    finally:
        gate.touch()
    wait_for(lambda: copies(server, name).total() == 31)
    assert 13 <= copies(server, name)["skipped"] <= 14

    broken.touch()
    assert answers(server, name, 1, json={"2": {"exit": 1}}) == {"1": 1}
    wait_for(lambda: server.describe(f"{name}/2")["status"] == "FAILED")
    assert answers(server, name, 3) == {"1": 3}
    assert server.client.get("/ping").status_code == server.client.get("/readyz").status_code == 200
    found = Scrape(server.client.get("/metrics").content)
    assert not any(s.value for s in found.find("relight_requests_total", model_name=name, model_version="2"))
    server.admin.delete(f"/models/{name}/2").raise_for_status()
    assert server.client.get(f"/traffic/{name}").json() == {"weights": {"1": 100}}


def test_a_client_is_never_routed_to_a_sequence_that_a_copy_opened(server, model):
    name = model(second={"sequenceBatching": True, "maxNumSequence": 8, "isolation": "process"})
    split(server, name, shadow="2").raise_for_status()
    for count, sequence in enumerate(["a", "a", "shadow-a"], 1):
        assert answers(server, name, 1, headers={"ts_request_sequence_id": sequence}) == {"1": 1}
        wait_for(lambda count=count: copies(server, name) == {"200": count})


def test_a_shadow_gets_no_copy_of_its_own_call(server, model):
    name = model()
    calls = f"import relight\ndef predict(batch): return [relight.model({name!r}).predict({{}})]"
    server.deploy(name, calls, version="3", config={"isolation": "process"})
    split(server, name, shadow="3").raise_for_status()
    for count in 1, 2:  # A copy of the first call would be counted before the second request's.
        assert answers(server, name, 1) == {"1": 1}
        wait_for(lambda count=count: copies(server, name).total() >= count)
    assert copies(server, name) == {"200": 2}


def test_a_lazy_shadow_wakes_in_a_process(server, model):
    name = model(second={"lazy": True})
    split(server, name, shadow="2").raise_for_status()
    assert answers(server, name, 1) == {"1": 1}
    wait_for(lambda: copies(server, name) == {"200": 1})
    assert [worker["placement"] for worker in server.describe(f"{name}/2")["workers"]] == ["process"]


def write_versions(store):
    for version in "1.0", "2.0":
        write_mar(store / f"m-{version}.mar", HANDLER, name="m", version=version, config=THREAD)


def test_the_apis_split_outlives_a_kill_and_beats_the_table_until_that_changes():
    # As TOML reads `weights = { 2.0 = 1 }`.
    server = Server({"traffic": {"m": {"weights": {"2": {"0": 1}}}, "absent": {"shadow": "1"}}})
    write_versions(server.store)
    with server:
        assert answers(server, "m").keys() == {"2.0"}
        assert "traffic of absent" in server.client.get("/models").json()["warnings"][0]
        split(server, "m", weights={"1.0": 3}).raise_for_status()
        server.stop(signal.SIGKILL)
        server.start()
        assert server.client.get("/traffic/m").json()["weights"] == {"1.0": 3}
        server.stop()
        server.settings["traffic"] = {"m": {"weights": {"2.0": 5}}}
        server.start()
        assert answers(server, "m").keys() == {"2.0"}


def test_a_split_outlives_a_restart_of_the_torchserve_command():
    server = harness.Server({"load_models": "m-1.0.mar,m-2.0.mar"}, snapshots=True)
    write_versions(server.store)
    with server:
        server.management.put("/traffic/m", json={"weights": {"2.0": 1}}).raise_for_status()
        server.stop()
        server.start(ts_config=False)
        assert server.predict("m").text == "2.0"


def test_the_subcommands_roll_a_version_out_and_back(server, tmp_path):
    def run(*words):
        done = relight(*words, "--url", server.url, "--key", KEY, cwd=tmp_path)
        return done.returncode, done.stdout + done.stderr

    write_versions(server.store)
    server.register("m-1.0.mar", initial_workers=1)
    assert "Version: 2.0 registered with 1" in run("register", "m-2.0.mar")[1]
    assert run("scale", "m/2.0", 2)[0] == 0 and len(server.describe("m/2.0")["workers"]) == 2
    assert run("split", "m", "1.0=9", "2.0=1") == (0, "m 1.0: 90%\nm 2.0: 10%\n")
    assert run("rollback", "m") == (0, "m 1.0: 100%\n")
    assert run("rollback", "m", "2.0") == (0, "m 2.0: 100%\n")
    status, output = run("split", "m", "3.0=1")
    assert status == 1 and "has no version 3.0" in output
