"""One line for each event, tagged, whatever a handler does to logging."""

import json
import re

import pytest

from tests.support.faulty import Model
from tests.support.server import Server, wait_for

TALKER = """
    import logging, sys
    logging.basicConfig(level=logging.ERROR, format="THEIRS %(message)s", force=FORCE)
    log = logging.getLogger(__name__)

    def handle(data, context):
        for job in [row["body"] for row in data or []]:
            if job["do"] == "fail":
                raise ValueError("first\\nsecond")
            print("printed", job.get("text", ""), sep=":")
            print("complained", file=sys.stderr)
            print("10%\\r100%")
            log.debug("debugged")
            log.info("informed")
            log.warning("warned %s", job.get("text", ""))
            log.error("finished")
        return data and [1]
"""
MEEK, FORCEFUL = TALKER.replace("FORCE", "False"), TALKER.replace("FORCE", "True")
EVENT = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z (\w+) +model=(\S+) worker=\d+ request=(\S+) (.*)")
EXPECTED = [
    ("INFO", "printed:"),
    ("WARNING", "complained"),
    ("INFO", "100%"),
    ("INFO", "informed"),
    ("WARNING", "warned"),
    ("ERROR", "finished"),
]


@pytest.fixture(scope="module")
def json_server():
    with Server({"log_format": "json", "access_log": True}) as server:
        yield server


def json_events(server, **wanted):
    # uvicorn writes two lines before the app has read its settings.
    events = [json.loads(line) for line in server.log.split("\n")[2:-1]]
    return [event for event in events if wanted.items() <= event.items()]


def test_prints_and_levels_come_through_tagged(deploy, isolation):
    model = deploy(MEEK, isolation=isolation)
    request_id = model.ask().headers["x-request-id"]
    model.wait_logged("finished")
    events = [EVENT.fullmatch(line).groups() for line in model.logged("request=")]
    assert events == [(level, f"{model.name}/1.0", request_id, text) for level, text in EXPECTED]


def test_as_json_each_line_is_one_event_with_its_traceback_inside(json_server, isolation):
    model = Model(json_server, MEEK, isolation=isolation)
    request_id = model.ask().headers["x-request-id"]
    wait_for(lambda: json_events(json_server, request=request_id, message="finished"))
    events = json_events(json_server, request=request_id, model=f"{model.name}/1.0")
    assert [(event["level"].upper(), event["message"].strip()) for event in events] == EXPECTED
    failed = model.ask("fail").headers["x-request-id"]
    (event,) = wait_for(lambda: json_events(json_server, request=failed, level="error"))
    assert event["traceback"].endswith("ValueError: first\nsecond\n") and event["worker"] >= 9000


def test_the_access_log_leaves_out_the_query(json_server):
    request_id = json_server.client.get("/ping?signature=secret").headers["x-request-id"]
    (event,) = wait_for(lambda: json_events(json_server, request=request_id))
    assert event["message"] == "GET /ping 200" and "secret" not in json_server.log


def test_a_good_request_logs_nothing(server, deploy, isolation):
    model = deploy(isolation=isolation)
    quiet = model.ask().headers["x-request-id"]
    server.wait_log(model.ask("fail").headers["x-request-id"])
    assert quiet not in server.log and "/predictions" not in server.log


def test_a_handlers_basic_config_changes_neither_our_log_nor_another_models(deploy, isolation):
    loud = deploy(FORCEFUL, isolation=isolation)
    other = deploy(MEEK)
    loud.ask("fail"), loud.ask(), other.ask()
    assert "THEIRS" not in loud.wait_logged("Prediction failed") + other.wait_logged("informed")
    loud.wait_logged("finished")


def test_a_forced_basic_config_while_serving_gets_a_process(deploy):
    source = "import logging\ndef handle(data, context): return [logging.basicConfig(force=True)]"
    assert "reconfigures logging" in deploy(source).wait_placed("process")


@pytest.mark.parametrize(
    "mark", ["\x1e50 forged\x1f", "\x1e" + "9" * 5000 + " \x1f"], ids=["level", "digits"]
)
def test_a_clients_text_cannot_pass_for_an_event_or_drive_a_terminal(server, deploy, isolation, mark):
    model = deploy(MEEK, isolation=isolation, responseTimeout=20)
    model.answer(text=f"\x1b[2J{mark}x\n2026-01-01T00:00:00.000Z ERROR   forged")
    model.wait_logged("finished")
    assert "\x1b" not in server.log and "\n2026-01-01T00:00:00.000Z" not in server.log
    assert model.logged("CRITICAL") == []


def test_log_level_applies_to_handlers_too():
    with Server({"log_level": "warning"}) as server:
        for isolation in "thread", "process":
            model = Model(server, MEEK, isolation=isolation)
            model.answer()
            model.wait_logged("finished")
            assert [EVENT.fullmatch(line)[4] for line in model.logged("")] == [
                "complained",
                "warned",
                "finished",
            ]
