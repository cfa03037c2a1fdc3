import pytest

from tests.app.api.grpc.support import GrpcServer
from tests.app.cli.commands import relight
from tests.app.service.rollouts.support import compared, deploy, metric, split, traffic
from tests.support.faulty import error_of
from tests.support.server import KEY, wait_for

THREAD, PROCESS = {"isolation": "thread"}, {"isolation": "process"}


@pytest.fixture(scope="module")
def server():
    with GrpcServer() as running:
        yield running


@pytest.fixture(scope="module")
def deployed(server):
    return deploy(server, THREAD, PROCESS)


@pytest.fixture
def name(server, deployed):
    split(server, deployed, shadow="2")
    return deployed


def ask(server, name, live, shadow):
    return server.predict(name, json={"1": live, "2": shadow})


def test_a_shadow_that_answers_otherwise_shows_in_the_api_the_metrics_and_the_command(server, name, tmp_path):
    for count in range(1, 4):
        ask(server, name, {"say": '{"p": 0.5, "id": "ID"}'}, {"say": '{"id":"ID","p":0.50001}'})
        compared(server, name, count)
    ask(server, name, {"say": '{"secret": 0.6}'}, {"say": '{"secret": 0.4}'})
    worst = ask(server, name, {"say": '{"secret": 0.912345}'}, {"say": '{"secret": 0.087655}'})
    found = compared(server, name, 5)
    assert (found["same"], found["different"], found["not_compared"]) == (3, 2, {})
    assert all(0 < each["p50"] <= each["p99"] for each in found["latency_ms"].values())
    assert found["largest"][0] == {
        "request_id": worst.headers["x-request-id"],
        "version": "1",
        "where": "$.secret",
        "kind": "number",
        "amount": pytest.approx(0.82469),
        "live": 0.912345,
        "shadow": 0.087655,
        "summary": "$.secret differs by 0.825: 0.912345 became 0.087655",
    }

    public = server.client.get(f"/traffic/{name}")
    assert [each["amount"] for each in public.json()["comparison"]["largest"]] == [0.825, 0.2]
    for text in public.text, server.client.get("/metrics").text, server.client.get("/console/state").text:
        assert "secret" not in text and "0.912345" not in text
    assert metric(server, "relight_shadow_comparisons_total", name, "2", result="different") >= 2
    assert metric(server, "relight_shadow_largest_difference", name, "2") == 0.825
    for side in "live", "shadow":
        assert metric(server, "relight_shadow_response_seconds_count", name, "2", side=side) >= 5

    shown = relight("split", name, "--url", server.url, "--key", KEY, cwd=tmp_path).stdout
    assert "3 same, 2 different" in shown and "0.912345 became 0.087655" in shown
    assert f"{name} 2: shadow, 5 copies, 0 failed (0%), p50" in shown


def test_a_failing_shadow_has_its_own_errors(server, name):
    assert ask(server, name, {}, {"status": 500}).text == "ok"
    ask(server, name, {"status": 500}, {"status": 503})
    ask(server, name, {"status": 400}, {"status": 400})
    found = compared(server, name, 3)
    assert (found["same"], found["different"], found["not_compared"]) == (1, 1, {"both_failed": 1})
    assert found["largest"][0]["summary"] == "the status differs: 200 became 500"
    live, shadow = traffic(server, name)["versions"].values()
    assert (live["requests"], live["errors"], shadow["requests"], shadow["errors"]) == (3, 1, 3, 2)
    assert shadow["error_rate"] == 2 / 3 and shadow["latency_ms"]["mean"] > 0


def test_streams_are_compared_whole(server, name):
    assert ask(server, name, {"pieces": ["a", "b"], "say": "c"}, {"pieces": ["ab"], "say": "c"}).text == "abc"
    ask(server, name, {"pieces": ["a", "b"]}, {"pieces": ["x", "b"]})
    ask(server, name, {"pieces": ["a"]}, {"pieces": ["a"], "status": 500})
    found = compared(server, name, 3)
    assert found["same"] == 1
    assert {(each["live"], each["shadow"]) for each in found["largest"]} == {("abok", "xbok"), (200, 500)}


def test_counts_start_afresh_and_leave_out_what_began_before(server, name, gate):
    ask(server, name, {}, {})
    before = compared(server, name, 1) and traffic(server, name)
    ask(server, name, {}, {"until": str(gate), "say": "late"})
    assert split(server, name, **before | {"tolerance": 0.5}) == {
        "weights": {"1": 100},
        "shadow": "2",
        "tolerance": 0.5,
    }
    gate.touch()
    ask(server, name, {"say": "0.1"}, {"say": "0.4"})
    found = compared(server, name, 1)
    assert (found["same"], found["different"]) == (1, 0) and traffic(server, name)["since"] > before["since"]


def test_every_copy_that_is_not_compared_is_counted_with_its_reason(server, name, gate):
    for _ in range(20):
        assert ask(server, name, {}, {"until": str(gate)}).text == "ok"
    gate.touch()
    skipped = compared(server, name, 20)["not_compared"]["skipped"]
    ask(server, name, {"say": "x" * 5_000_000}, {})
    found = compared(server, name, 21)
    assert (found["same"], found["not_compared"]) == (20 - skipped, {"skipped": skipped, "too_large": 1})
    assert traffic(server, name)["versions"]["2"]["skipped"] == skipped


def test_envelopes_that_name_the_version_are_the_same_over_rest_and_grpc(server):
    import numpy as np
    import tritonclient.grpc
    import tritonclient.http

    for version, factor in ("1", 1), ("2", 1.000001):
        source = (
            f"import numpy\ndef predict(x: numpy.ndarray): return abs(x) * {factor} if {factor} > 1 else x"
        )
        server.deploy("tensors", source, version=version, config=PROCESS)
    split(server, "tensors", shadow="2")
    addresses = server.url.removeprefix("http://"), server.settings["grpc_inference_address"]
    for library, address in zip((tritonclient.http, tritonclient.grpc), addresses, strict=True):
        with library.InferenceServerClient(address) as client:
            for sign in 1, -1:
                given = library.InferInput("x", [1, 2], "FP32")
                given.set_data_from_numpy(np.array([[0.25, sign * 0.125]], "f4"))
                client.infer("tensors", [given])
    found = compared(server, "tensors", 4)
    assert (found["same"], found["different"]) == (2, 2)
    assert {each["where"] for each in found["largest"]} == {"$.outputs.output_0[0][1]"}


def test_the_real_shares_say_why_they_are_not_the_weights(server, deployed, tmp_path):
    split(server, deployed, weights={"1": 10, "2": 90})
    assert [each["share"] for each in traffic(server, deployed)["versions"].values()] == [10, 90]
    server.admin.put(f"/models/{deployed}/2", params={"min_worker": 0, "synchronous": "true"})
    try:
        found = [(each["share"], each["reason"]) for each in traffic(server, deployed)["versions"].values()]
        assert found == [(100, None), (0, "it has no workers")]
        shown = relight("split", deployed, "--url", server.url, cwd=tmp_path).stdout
        assert f"{deployed} 2: 0% (set to 90%), it has no workers" in shown
    finally:
        server.admin.put(f"/models/{deployed}/2", params={"min_worker": 1})
        wait_for(lambda: server.describe(f"{deployed}/2")["status"] == "READY")


def test_a_limit_that_cannot_apply_is_refused(server, name):
    for body, cause in [
        ({"weights": {"1": 1}, "tolerance": 0.1}, "there is no shadow"),
        ({"shadow": "2", "min_requests": 5}, "needs max_error_rate"),
        ({"shadow": "2", "max_error_rate": 5}, "max_error_rate"),
        ({"shadow": "2", "max_error_rate": False}, "max_error_rate"),
        ({"shadow": "2", "max_error_rate": 0.1, "min_requests": 0}, "min_requests"),
        ({"shadow": "2", "tolerance": -1}, "tolerance"),
        ({"shadow": "2", "ignore": "id"}, "ignore"),
    ]:
        assert cause in error_of(server.admin.put(f"/traffic/{name}", json=body), 400)
