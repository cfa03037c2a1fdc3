"""Reloading and workflows reach every process."""

import pytest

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
