"""Servers that share their jobs through a real PostgreSQL."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.jobs.durability import outlast_sigkill
from tests.support.faulty import error_of
from tests.support.jobs import ASYNC, Job, held_at, submit, with_faulty_models
from tests.support.postgres import PASSWORD, Postgres
from tests.support.server import ECHO, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture
def settings(postgres):
    return {"job_database": postgres.new_database(), "job_takeover_after": 3}


@pytest.fixture
def replicas(settings):
    """They start together, so both find the database empty."""
    servers = [with_faulty_models(settings) for _ in range(2)]
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda server: server.start(), servers))
        yield servers
    finally:
        for server in servers:
            server.close()


def seen_from(server, job):
    job.client = server.client
    return job


def test_after_sigkill_only_a_handler_that_may_be_repeated_runs_a_job_again(settings, tmp_path):
    outlast_sigkill(settings, tmp_path)


def test_any_replica_answers_for_any_job_and_each_runs_once(replicas, tmp_path, gate):
    def submit_to_both(n):
        key = {"Idempotency-Key": str(n)}
        return [
            submit(each, "once", "sleep", key, seconds=0.01, seen=tmp_path / "seen", n=n) for each in replicas
        ]

    with ThreadPoolExecutor(8) as pool:
        pairs = list(pool.map(submit_to_both, range(60)))
    answers = [[job.answer() for job in pair] for pair in pairs]
    assert [(one["n"], one == other) for one, other in answers] == [(n, True) for n in range(60)]
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(60))
    assert {one["pid"] for one, _ in answers} == {server.process.pid for server in replicas}
    assert not any((server.state / "jobs").exists() for server in replicas)

    one, other = replicas
    one.deploy("only", "def predict():\n    while True:\n        __import__('time').sleep(0.01); yield '.'")
    endless = Job.submit(one.client, "/predictions/only")
    wait_for(lambda: endless.get()["status"] == "running", "the job to begin")
    assert other.client.delete(endless.path).json()["status"] == "cancelled"
    wait_for(
        lambda: 'busy_workers{model_name="only",model_version="1.0"} 0' in one.admin.get("/metrics").text
    )

    one.deploy("echo", ECHO)
    binary = Job.submit(one.client, "/predictions/echo", {"X-Own": b"\xff"}, content=b"\x00\xff")
    assert seen_from(other, binary).result().content == b"\x00\xff"
    assert len(other.admin.get("/jobs", params={"model": "once", "status": "succeeded"}).json()["jobs"]) == 60


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_the_jobs_of_a_replica_that_dies_or_freezes_are_taken_over(replicas, tmp_path, end):
    one, other = replicas
    for name in "once", "again":
        other.admin.put(f"/models/{name}", params={"min_worker": 0, "synchronous": True})
    once, again = (held_at(tmp_path / name, one, name) for name in ("once", "again"))
    queued = submit(one, "once")
    one.process.send_signal(end)
    (tmp_path / "again").unlink()
    for name in "once", "again":
        other.admin.put(f"/models/{name}", params={"min_worker": 1})

    assert "interrupted" in error_of(seen_from(other, once).result(), 500)
    wait_for((tmp_path / "again").exists, "the job to run again")
    if end is signal.SIGSTOP:  # Its handlers finish after all, and must change nothing.
        one.process.send_signal(signal.SIGCONT)
    for name in "once", "again":
        (tmp_path / name).unlink()
    assert {seen_from(other, job).answer()["pid"] for job in (again, queued)} == {other.process.pid}
    if end is signal.SIGSTOP:
        other.stop()
        assert submit(one, "once").answer() and seen_from(one, once).get()["status"] == "failed"


def test_no_job_is_lost_or_taken_over_while_the_database_is_away(postgres, replicas, gate):
    one, other = replicas
    running = held_at(gate, one, "once", n=1)
    postgres.stop()
    try:
        assert "log has the cause" in error_of(one.predict("once", headers=ASYNC), 503)
        gate.unlink()
        assert one.predict("once", json={}).status_code == one.client.get("/readyz").status_code == 200
    finally:
        postgres.start()

    assert (seen_from(other, running).answer()["n"], submit(other, "once", n=2).answer()["n"]) == (1, 2)
    assert "Cannot use the store of jobs" in one.log and PASSWORD not in one.log
