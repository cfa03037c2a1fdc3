"""An accepted job outlasts its server."""

import contextlib
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest

from tests.app.jobs.durability import outlast_sigkill
from tests.support.faulty import error_of
from tests.support.jobs import ASYNC, held_at, submit, with_faulty_models
from tests.support.server import wait_for

FIXTURES = Path(__file__).parent / "fixtures"


def test_after_sigkill_only_a_handler_that_may_be_repeated_runs_a_job_again(tmp_path):
    outlast_sigkill({}, tmp_path)


def test_a_shutdown_lets_a_running_job_finish_and_keeps_the_rest(gate):
    with with_faulty_models() as server:
        running, queued = held_at(gate, server, "once", n=1), submit(server, "once", n=2)
        # Quick jobs that may be repeated join the pool's queue ahead of their turn.
        submit(server, "again").ended()
        ahead = [held_at(gate.with_name("ahead"), server, "again", n=3), submit(server, "again", n=4)]
        server.process.terminate()
        server.wait_log("Waiting for application shutdown")
        gate.unlink()
        gate.with_name("ahead").unlink()
        server.process.wait(60)
        server.stop()
        server.start()

        assert [job.answer()["n"] for job in (running, queued, *ahead)] == [1, 2, 3, 4]
        assert running.answer()["pid"] != queued.answer()["pid"] == ahead[1].answer()["pid"]
        assert ahead[1].get()["attempts"] == queued.get()["attempts"] == 1


def test_a_job_that_outlasts_the_shutdown_timeout_is_interrupted_or_run_again(tmp_path):
    with with_faulty_models({"shutdown_timeout": 0.1}) as server:
        once, again = (held_at(tmp_path / name, server, name) for name in ("once", "again"))
        server.stop()
        (tmp_path / "again").unlink()
        server.start()

        assert "interrupted: the server is shutting down" in once.ended()["error"]["message"]
        wait_for((tmp_path / "again").exists, "the job to run again")
        (tmp_path / "again").unlink()
        assert (again.ended()["status"], again.get()["attempts"]) == ("succeeded", 1)


@pytest.mark.slow
def test_a_job_that_ends_its_server_does_so_three_times(tmp_path):
    with with_faulty_models() as server:
        held_at(tmp_path / "gate", server, "again", n="first")
        killer, after = submit(server, "again", "os_exit", seen=tmp_path / "seen"), submit(server, "again")
        (tmp_path / "gate").unlink()
        for _ in range(3):
            server.process.wait(60)
            server.stop()
            with contextlib.suppress(RuntimeError):  # It may have died again already.
                server.start()

        assert "interrupted 3 times" in killer.ended()["error"]["message"]
        assert after.answer() and len((tmp_path / "seen").read_text().split()) == 3


def test_the_jobs_of_a_missing_model_wait_for_it_and_say_so(gate):
    with with_faulty_models() as server:
        held_at(gate, server, "once")
        job = submit(server, "once", n=1)
        server.stop(signal.SIGKILL)
        server.settings["load_models"] = []
        server.start()

        assert job.get()["waiting_because"] == "Model not found: once"
        server.register("once.mar", initial_workers=1)
        assert job.answer()["n"] == 1


def test_a_second_server_with_the_same_state_folder_leaves_the_jobs_alone(gate):
    with with_faulty_models() as first:
        job = held_at(gate, first, "once")
        with with_faulty_models({"state_dir": first.state}) as second:
            assert "its own state_dir" in error_of(second.predict("once", headers=ASYNC), 503)
            gate.unlink()
            assert job.answer()["pid"] == first.process.pid
            first.stop()
            wait_for(lambda: second.client.get(job.path).status_code == 200, "the second to take over")


def test_a_store_of_format_1_opens_whole_and_one_of_a_later_format_is_left_alone():
    server = with_faulty_models()
    (file := server.state / "jobs" / "jobs.db").parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "format-1.db", file)
    server.settings |= {"job_timeout": 1e10, "job_retention": 1e10}
    with server:
        ids = [job["id"] for job in server.admin.get("/jobs").json()["jobs"]][::-1]
        results = [server.admin.get(f"/jobs/{each}/result", params={"wait": 100}) for each in ids]
        assert [result.status_code for result in results] == [200, 422, 410, 500, 200]
        assert (results[0].json()["n"], results[4].json()["n"]) == ("done", "queued")
        assert submit(server, "once", headers={"Idempotency-Key": "kept"}, n="queued").id == ids[4]

        server.stop()
        with contextlib.closing(sqlite3.connect(file)) as database, database:
            database.execute("UPDATE relight_job_format SET format = 2")
            before = list(database.iterdump())
        server.start()
        assert "has format 2" in error_of(server.predict("once", headers=ASYNC), 503)
        assert server.predict("once", json={}).status_code == 200
        server.stop()
        with contextlib.closing(sqlite3.connect(file)) as database:
            assert list(database.iterdump()) == before
