"""Children do not depend on the launcher, and can do whatever a thread can."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.faulty import Model, error_of
from tests.support.server import Server, wait_for


def test_starting_a_child_never_changes_the_servers_environment():
    reading = "import os\ndef predict(batch): return [dict(os.environ)]"
    with Server() as server, ThreadPoolExecutor() as pool:
        reader = Model(server, reading, isolation="thread")
        before, starting = reader.answer(), pool.submit(Model, server, isolation="process")
        while not starting.done():
            assert reader.answer() == before
        assert starting.result().answer()["pid"] != server.process.pid and reader.answer() == before


def test_a_child_outlives_its_launcher_and_a_swept_temporary_folder(server, deploy, gate):
    model = deploy(isolation="process")
    pid = model.answer()["pid"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(model.answer, "gate", gate=gate)
        wait_for(gate.exists)
        launcher = psutil.Process(pid).parent()
        assert launcher.pid != server.process.pid
        launcher.kill()
        wait_for(lambda: psutil.Process(pid).ppid() != launcher.pid)
        gate.unlink()
    assert running.result()["pid"] == model.answer()["pid"] == pid
    for folder in server.tmp.glob("pymp-*"):
        shutil.rmtree(folder)
    assert "launcher died" in error_of(model.ask("os_exit"), 500)
    assert model.answer()["pid"] != pid


def test_sigterm_to_every_process_lets_the_running_request_finish(gate):
    with Server() as server, ThreadPoolExecutor() as pool:
        running = pool.submit(Model(server, isolation="process").ask, "gate", gate=gate)
        wait_for(gate.exists)
        parent = psutil.Process(server.process.pid)
        for process in *parent.children(recursive=True), parent:
            process.terminate()
        server.wait_log("Shutting down")
        gate.unlink()
        assert running.result().status_code == 200


def test_sigterm_to_one_child_replaces_it_without_failing_a_request(deploy):
    model = deploy(isolation="process")
    pid = model.answer()["pid"]
    psutil.Process(pid).terminate()
    wait_for(lambda: model.answer()["pid"] != pid)
    assert model.describe()["failures"] == []


def test_a_handler_may_use_subclasses_of_plain_types_wherever_it_runs(deploy, isolation):
    source = """
        import enum
        class Word(str, enum.Enum):
            CALLS = "calls"
        class Status(enum.IntEnum):
            MADE = 201
        def handle(data, context):
            if data:
                context.metrics.add_counter(Word.CALLS, Status.MADE)
                context.set_response_header(0, "X-Word", Word.CALLS)
                context.set_response_status(Status.MADE, "", 0)
            return ["ok"]
    """
    model = deploy(source, isolation=isolation)
    response = model.ask()
    assert (response.status_code, response.text) == (201, "ok")
    assert model.describe()["failures"] == []


def test_a_child_is_a_multiprocessing_child_with_its_own_arguments_and_path(deploy):
    source = """
        import argparse, multiprocessing, os, subprocess, sys
        argparse.ArgumentParser().parse_args()
        def predict(batch):
            found = subprocess.run([sys.executable, "-P", "-c", "import helper"], cwd="/").returncode == 0
            return [[found, bool(multiprocessing.parent_process()), os.environ["TS_DECODE_INPUT_REQUEST"]]]
    """
    assert deploy({"handler.py": source, "helper.py": ""}).answer() == [True, True, "true"]


def test_a_child_can_turn_decoding_off_for_itself(deploy):
    source = """
        import os
        os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
        def handle(data, context):
            return data and [[isinstance(data[0]["body"], dict)]]
    """
    assert deploy(source, isolation="process").answer() == [False]
