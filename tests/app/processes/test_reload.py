"""Reloading and workflows reach every process."""

import shutil

import pytest

from tests.app.service.rollouts.support import compared, split, traffic
from tests.app.workflows.support import NODES, write_war
from tests.support.server import wait_for, write_mar
from tests.support.several import Several

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Several(reload=True) as running:
        yield running


def test_an_edit_reaches_every_process_without_a_failed_request(server, lines):
    def answers():
        found = {line.call("POST", "/predictions/shout", "a").body for line in lines for _ in range(3)}
        assert found <= {"A", "edited"}
        return found

    lines[1].json("PUT", "/models/shout?min_worker=3&synchronous=true")
    before = {worker["id"] for worker in server.wait_ready("shout", 3)["workers"]}
    assert answers() == {"A"}
    (server.home / "shout.py").write_text("def predict(batch):\n    return ['edited'] * len(batch)\n")
    wait_for(
        lambda: answers() and not before & {worker["id"] for worker in server.describe("shout")["workers"]}
    )
    assert answers() == {"edited"}


def test_a_workflow_answers_through_every_process_until_it_is_unregistered(server, lines):
    write_mar(server.store / "node.mar", NODES)
    write_war(server.store / "flow.war", "{models: {m: {url: node.mar}}, dag: {first: [m], m: [last]}}")
    lines[1].json("POST", "/workflows?url=flow.war")
    for line in lines:
        assert line.json("POST", "/wfpredict/flow", {})["path"] == ["first", "m", "last"]
    lines[2].json("DELETE", "/workflows/flow")
    assert {line.call("POST", "/wfpredict/flow", {}).status for line in lines} == {404}


def test_an_edit_of_the_shadow_starts_its_comparison_afresh(server, lines):
    def ask_all():
        for line in lines:
            assert line.json("POST", "/predictions/edited", {}) == 1
        found = compared(server, "edited", 3)
        return found["same"], found["different"]

    def write(version, answer):
        (server.store / version / "handler.py").write_text(f"def handle(data, context): return [{answer}]")

    for version in "12":
        mar = write_mar(
            server.tmp / "m.mar", "", name="edited", version=version, config={"isolation": "process"}
        )
        shutil.unpack_archive(mar, server.store / version, "zip")
        write(version, version)
        server.register(version, initial_workers=1).raise_for_status()
    split(server, "edited", shadow="2")
    assert ask_all() == (0, 3)
    write("2", "1.0")
    wait_for(lambda: not traffic(server, "edited")["comparison"]["different"], "the counts to start afresh")
    assert ask_all() == (3, 0)
