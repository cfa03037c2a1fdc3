"""Under bare uvicorn, a server that a thread ends or freezes says why, and the next one knows the suspect."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.faulty import FAULTY, Model, error_of, line_of
from tests.support.server import Server, wait_for


@pytest.mark.parametrize(
    ("do", "signum", "cause", "line"),
    [
        ("segfault", signal.SIGSEGV, "crashed (Segmentation fault)", "string_at"),
        ("overflow", signal.SIGSEGV, "crashed (Segmentation fault)", "hash(tree)"),
        ("backtrack", signal.SIGKILL, "froze for 5 s", "re.match"),
    ],
)
def test_the_log_has_the_cause_at_once_and_the_suspect_gets_a_process(do, signum, cause, line):
    with Server() as server:
        culprit, innocent = Model(server, responseTimeout=2), Model(server)
        culprit.wait_placed("thread")
        with pytest.raises(httpx.TransportError):
            culprit.ask(do)
        assert server.process.wait() == -signum
        assert "ERROR" in culprit.wait_logged(f"The server {cause} while this model was running")
        server.wait_log(f'handler.py", line {line_of(FAULTY, line)} in {do}')
        server.stop()

        server.start()
        assert "crashed" in culprit.wait_placed("process")
        innocent.wait_placed("thread")
        assert culprit.logged(f"The last server {cause}") and innocent.logged("ERROR") == []
        error_of(culprit.ask(do), 504 if do == "backtrack" else 500)


def test_a_kill_keeps_what_was_running_out_of_threads_for_the_next_start_only(gate):
    with Server({"log_format": "json"}) as server, ThreadPoolExecutor() as pool:
        running, idle = Model(server), Model(server)
        pool.submit(running.ask, "gate", gate=gate)
        wait_for(gate.exists)
        slow = Model(server, isolation="process", responseTimeout=0.3)
        error_of(slow.ask("sleep"), 504)  # So the watchdog has ticked since.
        server.process.kill()
        server.wait_log("was killed")
        (event,) = [json.loads(line) for line in server.log.split("\n") if "was killed" in line]
        assert (event["level"], event["model"]) == ("error", f"{running.name}/1.0")
        for placement in "process", "thread":
            server.stop()
            server.start()
            running.wait_placed(placement)
            idle.wait_placed("thread")


def test_a_monitor_that_dies_is_replaced():
    def monitors():
        children = psutil.Process(server.process.pid).children()
        return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

    with Server() as server:
        model = Model(server)
        (first,) = monitors()
        first.kill()
        wait_for(lambda: set(monitors()) - {first}, "another monitor")
        model.answer()
        with pytest.raises(httpx.TransportError):
            model.ask("segfault")
        assert model.wait_logged("The server crashed")
