"""Nothing waits for ever, and nothing fails quietly."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty import error_of
from tests.support.server import ROOT, wait_for
from tests.support.wire import connect, head

STREAMS = """
    import time
    from ts.handler_utils.utils import send_intermediate_predict_response as send

    def handle(data, context):
        while data and data[0]["body"] == b"ever":
            send(["token"], context.request_ids, "", 200, context)
            time.sleep(0.05)
        for _ in range(500 if data and data[0]["body"] == b"long" else 0):
            send([bytes(65536)], context.request_ids, "", 200, context)
        return [{}]
"""


@pytest.mark.parametrize("split", [True, False])
def test_a_request_that_ends_its_worker_fails_alone_if_batches_may_split(deploy, gate, isolation, split):
    model = deploy(isolation=isolation, batchSize=8, maxBatchDelay=1, splitFailedBatches=split)
    jobs = [{"n": n, "do": "sys_exit" if n == 2 else "nothing"} for n in range(5)]
    with model.queued(gate, jobs) as futures:
        pass
    statuses = [future.result().status_code for future in futures]
    assert statuses == ([200, 200, 500, 200, 200] if split else [500] * 5)
    assert all(future.result().json()["n"] == n for n, future in enumerate(futures) if statuses[n] == 200)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_a_request_that_kills_each_child_before_it_is_seen_is_requeued_only_so_often(server, deploy):
    source = """
        import resource, psutil
        def load():
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**21,) * 2)
        def predict(batch): return [{}]
    """
    model = deploy(source, isolation="process")
    assert "Worker died" in error_of(server.predict(model.name, content=bytes(6_000_000)), 500)
    assert model.answer() == {}


def test_a_stream_that_nobody_receives_stops_renewing_its_deadline(server, deploy, isolation):
    model = deploy(STREAMS, isolation=isolation, responseTimeout=0.5)
    with connect(server) as sock:
        sock.sendall(head(f"/predictions/{model.name}", "Content-Length: 4") + b"ever")
        assert sock.recv(12).endswith(b"200")
    assert model.last_failure()["kind"] == "timeout" and model.answer() == {}


def test_a_client_that_stops_reading_gives_way_to_one_that_waits(server, deploy):
    model = deploy(STREAMS, responseTimeout=600)
    with connect(server) as sock:
        sock.sendall(head(f"/predictions/{model.name}", "Content-Length: 4") + b"long")
        assert sock.recv(12).endswith(b"200")
        assert model.answer() == {}


def test_a_model_that_keeps_requests_waiting_past_its_startup_timeout_is_not_ready(server, deploy, gate):
    # Each child dies after its load, before it has seen a request. So no load fails, and nobody is refused.
    source = f"""
        import os, threading
        if os.path.exists({str(gate)!r}):
            threading.Timer(0.2, os._exit, [1]).start()
        def handle(data, context):
            return data and [os._exit(1) if data[0]["body"]["do"] == "exit" else {{}}]
    """
    model = deploy(source, startupTimeout=1)
    gate.touch()
    error_of(model.ask("exit"), 500)
    wait_for(lambda: model.describe()["restarts"] >= 3)  # By now it waits seconds between tries.
    with ThreadPoolExecutor() as pool:
        gate.unlink()
        waiting = pool.submit(model.answer)
        wait_for(lambda: "no ready worker" in server.client.get("/readyz").text, timeout=30)
    assert waiting.result() == {} and server.client.get("/readyz").status_code == 200


def test_a_log_that_nobody_reads_blocks_nobody_and_counts_what_it_drops():
    code = """if True:
        import logging, sys
        from app.logfiles.standard_error import Lines, output
        output.setFormatter(Lines(as_json=False))
        logging.root.addHandler(output)
        for number in range(20_000):
            logging.warning("%d %s", number, "x" * 1000)
        print(output.dropped, flush=True)
        sys.stdin.read()
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes) as process:
        dropped, numbers = int(process.stdout.readline()), []
        while "were dropped" not in (line := process.stderr.readline()):
            numbers.append(int(line.split()[2]))
    assert f" {dropped} lines of the log were dropped" in line
    assert dropped > 0 and numbers == list(range(20_000 - dropped))
