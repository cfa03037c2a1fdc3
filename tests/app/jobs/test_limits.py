"""The number, bytes and age of jobs, and a full disk."""

import itertools
import os
import resource
import shutil
import subprocess

import psutil
import pytest

from app.config.settings import Settings, SettingsError
from app.jobs.database import Database
from tests.support.faulty import error_of
from tests.support.jobs import ASYNC, Job, held_at, submit, with_faulty_models
from tests.support.server import ECHO, wait_for

LARGE = "def predict(size: int): return 'x' * size"
ENDLESS = """
    def predict():
        while True:
            yield "piece"
"""


def test_past_a_limit_new_jobs_are_refused_until_old_ones_are_removed():
    with with_faulty_models(
        {"max_jobs": 3, "max_job_storage": 10_000, "max_response_size": 20_000}
    ) as server:
        jobs = [submit(server, "once", headers={"Idempotency-Key": str(n)}) for n in range(3)]
        refusal = server.predict("once", headers=ASYNC)
        assert "max_jobs (3)" in error_of(refusal, 503) and refusal.headers["retry-after"]
        assert submit(server, "once", headers={"Idempotency-Key": "0"}).id == jobs[0].id
        for job in jobs:
            assert job.answer() and server.client.delete(job.path).json()["removed"]

        assert "max_job_storage" in error_of(server.predict("once", headers=ASYNC, content="x" * 10_000), 413)
        server.deploy("large", LARGE)
        server.admin.put("/models/once", params={"min_worker": 0, "synchronous": True})
        waiting, large = submit(server, "once"), Job.submit(server.client, "/predictions/large?size=15000")
        assert len(large.result().text) == 15_000
        assert "max_job_storage (10000 bytes)" in error_of(server.predict("once", headers=ASYNC), 503)
        server.admin.put("/models/once", params={"min_worker": 1, "synchronous": True})
        wait_for(lambda: "max_job_storage" in waiting.get().get("waiting_because", ""), "the reason")
        server.client.delete(large.path)
        assert waiting.answer()

        server.deploy("endless", ENDLESS)
        endless = Job.submit(server.client, "/predictions/endless")
        assert "max_response_size (20000 bytes)" in endless.ended()["error"]["message"]


def test_a_job_fails_after_job_timeout_and_is_removed_after_job_retention(gate):
    with with_faulty_models({"job_timeout": 1, "job_retention": 1e6}) as server:
        running, queued = submit(server, "once", "gate", gate=gate), submit(server, "once")
        for job in running, queued:
            assert "after job_timeout (1 s)" in error_of(job.result(), 504)
        gate.unlink(missing_ok=True)
        server.stop()
        server.settings["job_retention"] = 0.1
        server.start()
        wait_for(lambda: server.admin.get("/jobs").json() == {"jobs": []}, "the jobs to expire")


def test_with_max_jobs_0_a_job_is_refused_and_not_run_online():
    with with_faulty_models({"max_jobs": 0}) as server:
        assert "max_jobs is 0" in error_of(server.predict("once", json={}, headers=ASYNC), 403)


@pytest.mark.slow
def test_the_jobs_of_a_model_that_is_unregistered_for_good_fail(gate):
    with with_faulty_models() as server:
        for name in "once", "again":
            server.admin.put(f"/models/{name}", params={"min_worker": 0, "synchronous": True})
        gone, back = submit(server, "once"), submit(server, "again")
        for name in "once", "again":
            server.admin.delete(f"/models/{name}")
        server.register("again.mar", initial_workers=1)
        assert back.answer() and error_of(gone.result(), 404) == "Model not found: once"


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can limit another process")
def test_a_reply_that_cannot_be_written_is_kept_until_it_can(gate, tmp_path):
    with with_faulty_models() as server:
        running = held_at(gate, server, "once", n=1, seen=tmp_path / "seen")
        queued = submit(server, "once", n=2)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))

        assert "log has the cause" in error_of(server.predict("once", headers=ASYNC), 503)
        gate.unlink()
        assert server.predict("once", json={}).status_code == 200
        assert (running.get()["status"], queued.get()["status"]) == ("running", "queued")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

        assert (running.answer()["n"], queued.answer()["n"]) == (1, 2)
        assert (tmp_path / "seen").read_text() == "1\n" and "Cannot use the store of jobs" in server.log


@pytest.mark.slow
def test_a_full_disk_refuses_new_jobs_and_loses_none(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    server = with_faulty_models({"state_dir": tmp_path})
    mount = f'mount -t tmpfs -o size=4m tmpfs {tmp_path} && exec "$@"'
    server.command = ["unshare", "-rm", "sh", "-c", mount, "sh", *server.command]
    with server:
        server.deploy("echo", ECHO)
        server.admin.put("/models/echo", params={"min_worker": 0, "synchronous": True})
        accepted = {}
        for number in itertools.count():
            body = f"{number:05}" * 10_000
            if (response := server.predict("echo", content=body, headers=ASYNC)).status_code != 202:
                break
            accepted[body] = Job(server.client, response)
        assert "disk" in error_of(response, 507) and len(accepted) > 10

        filler = f"/proc/{server.process.pid}/root{tmp_path}/filler"
        with open(filler, "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(4096))
        server.admin.put("/models/echo", params={"min_worker": 1})
        assert "disk" in error_of(server.predict("echo", content="x", headers=ASYNC), 507)
        server.wait_log("disk is full")
        assert len(server.admin.get("/jobs").json()["jobs"]) == len(accepted)
        os.remove(filler)

        assert all(job.result().text == body for body, job in accepted.items())
        for job in accepted.values():
            server.client.delete(job.path)
        assert Job.submit(server.client, "/predictions/echo", content="x").result().text == "x"


@pytest.mark.parametrize(
    "url", ["mysql://me:hunter2@db/jobs", "me:hunter2@db", "postgresql://me:hunter2@db:x/"]
)
def test_a_wrong_job_database_stops_the_start_and_is_not_quoted(url):
    with pytest.raises(SettingsError, match="expected postgresql://") as raised:
        Database(Settings(job_database=url), print)
    assert "hunter2" not in str(raised.value)
