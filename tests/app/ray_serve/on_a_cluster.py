"""The documented command, with two replicas. Only `test_cluster.py` runs this, inside its namespaces."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.conformance.harness import OneShotTransport
from tests.support.isolation import require_isolation
from tests.support.jobs import Job
from tests.support.server import KEY, wait_for

HANDLER = """
    import os, time

    def handle(data, context):
        if data is None:
            time.sleep(1)  # Ray checks health as soon as start-up ends.
            return None
        time.sleep(0.05)
        seen = {"batch": len(data), "pid": os.getpid(), "gpus": os.getenv("CUDA_VISIBLE_DEVICES")}
        return [{"echo": row["body"], **seen} for row in data]
"""
TYPED = """
    import relight

    def predict(n: int) -> int:
        return 2 * relight.model("apart").predict({"n": n})["echo"]["n"]
"""
CONFIG = f"""
    management_key = "{KEY}"

    [[models]]
    name = "echo"
    handler = "handler.py"
    isolation = "thread"
    split_failed_batches = true

    [[models]]
    name = "batched"
    handler = "handler.py"
    batch_size = 8
    max_batch_delay_ms = 3000
    strict_batch_delay = true

    [[models]]
    name = "apart"
    handler = "handler.py"
    isolation = "process"

    [[models]]
    name = "typed"
    handler = "typed.py"
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    folder = tmp_path_factory.mktemp("deployment")
    (folder / "handler.py").write_text(textwrap.dedent(HANDLER))
    (folder / "typed.py").write_text(textwrap.dedent(TYPED))
    (folder / "config.toml").write_text(textwrap.dedent(CONFIG))
    serve = [Path(sys.executable).with_name("serve"), "run", "app.ray_serve:build"]
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        require_isolation(patch)
        arguments = ["config=config.toml", "min_replicas=2", "max_replicas=2"]
        process = subprocess.Popen([*serve, *arguments], cwd=folder, stdout=log, stderr=log)

    def deployed():
        assert process.poll() is None, "serve run has ended"
        return "is ready at" in (folder / "log").read_text()

    transport = OneShotTransport()
    try:
        wait_for(deployed, "the deployment", 280)
        with httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, transport=transport) as client:
            yield client
    finally:
        process.send_signal(signal.SIGINT)
        print((folder / "log").read_text()[-20_000:])
        process.wait(120)


def ask(client, n, model="echo"):
    response = client.post(f"/predictions/{model}", json={"n": n})
    assert response.status_code == 200, response.text
    assert response.json()["echo"] == {"n": n}
    return response.json()


def burst(client, model="echo"):
    with ThreadPoolExecutor(24) as pool:
        return list(pool.map(lambda n: ask(client, n, model), range(24)))


def pids(answers):
    return {answer["pid"] for answer in answers}


def test_both_replicas_are_ready_and_form_batches_past_rays_default_limit_of_five(client):
    assert client.get("/readyz").status_code == 200
    full = []

    def both_have_filled_a_batch():
        full.extend(answer for answer in burst(client, "batched") if answer["batch"] == 8)
        return len(pids(full)) == 2

    wait_for(both_have_filled_a_batch, "full batches")


def test_a_replica_that_asked_for_no_gpu_sees_none(client):
    assert [ask(client, 0, model)["gpus"] for model in ("echo", "apart")] == ["", ""]


def test_a_typed_handler_checks_its_input_and_calls_another_model(client):
    assert client.post("/predictions/typed", json={"n": 21}).json() == 42
    refusal = client.post("/predictions/typed", json={"n": "many"})
    assert refusal.status_code == 422 and "integer" in refusal.text


def test_a_call_that_would_change_one_replica_is_refused(client):
    admin = {"Authorization": f"Bearer {KEY}"}
    response = client.delete("/models/echo", headers=admin)
    assert response.status_code == 403
    assert "only one replica" in response.json()["message"]
    assert len(burst(client)) == 24


def test_a_killed_replica_is_replaced_while_the_other_keeps_answering(client):
    victim, survivor = wait_for(lambda: len(found := pids(burst(client))) == 2 and found, "both replicas")
    children = psutil.Process(victim).children(recursive=True)
    wait_for(lambda: {child.pid for child in children} & pids(burst(client, "apart")), "the victim's worker")
    answers, failures, done = [], [], threading.Event()

    def load(n):
        while not done.is_set():
            try:
                answers.append(ask(client, n))
            except AssertionError as error:
                failures.append(error)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load, n) for n in range(4)]
        try:
            wait_for(lambda: pids(answers) == {victim, survivor}, "load on both replicas")
            jobs = [Job.submit(client, "/predictions/echo", json={"n": n}) for n in range(12)]
            os.kill(victim, signal.SIGKILL)
            killed_at = len(answers)
            (new,) = wait_for(lambda: pids(answers[:]) - {victim, survivor}, "a new replica", 240)
        finally:
            done.set()
    for each in clients:
        each.result()
    meanwhile = [answer["pid"] for answer in answers[killed_at:]]
    assert meanwhile[: meanwhile.index(new)].count(survivor) > len(clients)
    assert len(failures) <= len(clients), "only the requests that the victim held may fail"
    assert [job.answer()["echo"]["n"] for job in jobs] == list(range(12))
    assert not psutil.wait_procs(children, 60)[1], "the victim's worker outlived it"
