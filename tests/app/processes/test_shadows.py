"""Shadows and splits, whichever of the server's processes has a request or a worker."""

from tests.app.service.rollouts.support import compared, deploy, metric, split, traffic
from tests.support.server import ECHO, wait_for


def test_an_idle_shadow_moves_to_a_process_of_its_own(server):
    for version in "1234":  # Each has its worker in the next process.
        server.deploy("quiet", ECHO, version=version)

    def placements(version):
        return [worker["placement"] for worker in server.describe(f"quiet/{version}")["workers"]]

    for version in "234":
        assert placements(version) == ["thread"]
        assert server.admin.put("/traffic/quiet", json={"shadow": version}).status_code == 200
        wait_for(lambda version=version: placements(version) == ["process"], "the shadow to move")


def test_every_process_counts_towards_one_comparison(server, lines):
    name = deploy(server, {}, {"isolation": "process"})
    for _ in range(2):  # Setting the split again starts the counts afresh.
        split(server, name, shadow="2")
        for line in lines:
            line.json("POST", f"/predictions/{name}", {"1": {"say": "0.9"}, "2": {"say": "0.90001"}})
            line.json(
                "POST", f"/predictions/{name}", {"1": {"pieces": ["0."], "say": "9"}, "2": {"say": "0.1"}}
            )
        found = compared(server, name, 6)
        assert (found["same"], found["different"], found["largest"][2]["shadow"]) == (3, 3, 0.1)
        assert [each["requests"] for each in traffic(server, name)["versions"].values()] == [6, 6]
    assert metric(server, "relight_shadow_comparisons_total", name, "2", result="different") == 6


def test_errors_in_any_process_roll_a_version_back_in_all(server, lines):
    name = deploy(server, {}, {})
    split(server, name, weights={"2": 1}, max_error_rate=0.9, min_requests=3)
    for line in lines:  # The last is a follower's.
        assert "rolled_back" not in traffic(server, name)
        assert line.call("POST", f"/predictions/{name}", {"2": {"status": 500}}).status == 500
    server.wait_log("Rolled back, because 3 of its last 3 requests failed")
    assert lines[1].json("GET", f"/traffic/{name}")["rolled_back"][0]["version"] == "2"
    for line in lines:
        assert line.call("POST", f"/predictions/{name}", {"2": {"status": 500}}).body == "ok"
