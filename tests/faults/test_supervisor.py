"""`relight serve` and `torchserve` come back when the server's process ends."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.app.cli.commands import SHOUT, Serve
from tests.support.faulty import Model, error_of
from tests.support.server import ECHO, wait_for


class Supervised(Serve):
    def __init__(self, **settings):
        super().__init__("shout.py", files={"shout.py": SHOUT}, settings=settings)
        self.settings["model_store"] = self.store


def is_refused(port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
    except ConnectionError:
        return True
    return False


def test_after_a_crash_connections_wait_and_the_same_models_answer_with_the_suspect_in_a_process():
    with Supervised() as server:
        culprit, pinned = Model(server), Model(server, isolation="thread")
        for model, placement in (culprit, "process"), (pinned, "thread"):
            model.wait_placed("thread")
            with pytest.raises(httpx.TransportError):
                model.ask("segfault")
            assert server.predict("shout", json="back").text == "BACK"  # With no retry.
            assert pinned.answer(n=1)["n"] == 1
            assert model.wait_logged("The server crashed (Segmentation fault)")
            assert model.wait_placed(placement)
        assert "The server was ended by signal 11 (Segmentation fault), and starts again" in server.log
        error_of(culprit.ask("segfault"), 500)
        assert server.stop() == 0
        assert list(server.tmp.iterdir()) == []


def test_clients_keep_their_tokens_across_a_restart():
    with Supervised(authorization="tokens", management_key=None) as server:
        file = server.state / "key_file.json"
        keys = json.loads(file.read_text())
        server.server_processes()[0].kill()
        server.wait_log("starts again")
        headers = {"Authorization": f"Bearer {keys['inference']['key']}"}
        assert server.predict("shout", json="a", headers=headers).text == "A"
        assert json.loads(file.read_text()) == keys


def test_a_split_outlives_a_restart_even_without_snapshots():
    with Supervised(snapshots=False) as server:
        for version in "1", "2":
            server.deploy("m", ECHO, version=version)
        server.admin.put("/traffic/m", json={"weights": {"2": 1}}).raise_for_status()
        server.server_processes()[0].kill()
        server.wait_log("starts again")
        assert server.predict("m", json="a").headers["x-model-version"] == "2"


def test_the_supervisor_imports_no_server_and_takes_the_server_with_it():
    with Supervised() as server:
        supervisor = psutil.Process(server.process.pid)
        if psutil.LINUX:
            mapped = " ".join(region.path for region in supervisor.memory_maps())
            assert not any(name in mapped for name in ("torch", "pydantic", "uvloop", "numpy"))
        supervisor.kill()
        assert wait_for(lambda: is_refused(server.port), "the server to go")


def test_a_killed_supervisors_folder_is_swept_by_the_next_and_a_running_ones_is_not():
    with Supervised() as first:
        (kept,) = first.tmp.glob("relight-run-*")
        (left_over := first.tmp / "relight-run-left").mkdir()
        second = Supervised()
        second.env["TMPDIR"] = first.tmp
        with second:
            assert kept.is_dir() and not left_over.exists()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_whole_group_closes_the_port_and_lets_the_running_request_finish(signum, gate):
    with Supervised() as server, ThreadPoolExecutor() as pool:
        running = pool.submit(Model(server).ask, "gate", gate=gate)
        wait_for(gate.exists)
        os.killpg(server.process.pid, signum)
        wait_for(lambda: is_refused(server.port), "the port to close")
        gate.unlink()
        assert running.result().status_code == 200
        assert server.process.wait() == 0 and "Traceback" not in server.log


def test_a_hangup_is_ignored_under_nohup():
    server = Supervised()
    server.command = ["nohup", *server.command]
    with server:
        os.killpg(server.process.pid, signal.SIGHUP)
        server.server_processes()[0].kill()
        server.wait_log("starts again")  # So the supervisor has had its signal, and is not stopping.
        assert server.predict("shout", json="a").text == "A"


def test_one_ctrl_c_that_reaches_the_server_after_the_supervisor_is_not_taken_for_two(gate):
    with Supervised() as server, ThreadPoolExecutor() as pool:
        running = pool.submit(Model(server).ask, "gate", gate=gate)
        wait_for(gate.exists)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: is_refused(server.port), "the port to close")
        server.server_processes()[0].send_signal(signal.SIGINT)
        gate.unlink()
        assert running.result().status_code == 200
        assert server.process.wait() == 0 and "Traceback" not in server.log


def test_a_second_ctrl_c_does_not_wait(gate):
    with Supervised(shutdown_timeout=600) as server, ThreadPoolExecutor() as pool:
        pool.submit(Model(server).ask, "gate", gate=gate)
        wait_for(gate.exists)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: is_refused(server.port), "the port to close")
        assert server.stop(signal.SIGINT) == 0 and "so it is killed" not in server.log


@pytest.mark.slow
def test_a_server_that_keeps_dying_backs_off_and_in_the_end_exits_non_zero(gate):
    source = "import ctypes, os\nif os.path.exists({!r}): ctypes.string_at(0)\ndef predict(batch): ..."
    with Supervised() as server:
        Model(server, source.format(str(gate)), isolation="thread")
        gate.touch()
        server.server_processes()[0].kill()
        assert server.process.wait(120) == 128 + signal.SIGSEGV
        server.wait_log("After 6 in a row, relight exits")
        assert all(f"starts again {when}" in server.log for when in ("now", "in 1 s", "in 8 s"))
