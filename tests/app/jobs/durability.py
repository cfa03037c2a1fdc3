"""What both stores promise about a server that dies. `settings` choose the store."""

import signal

from tests.support.faulty import error_of
from tests.support.jobs import held_at, submit, with_faulty_models
from tests.support.server import wait_for


def outlast_sigkill(settings, tmp_path):
    seen = {name: tmp_path / f"seen-{name}" for name in ("once", "again")}
    with with_faulty_models(settings) as server:
        done = submit(server, "once", n="done")
        done.ended()
        running = {name: held_at(tmp_path / name, server, name, seen=seen[name], n=0) for name in seen}
        key = {"Idempotency-Key": "kept"}
        queued = [submit(server, "once", headers=key, seen=seen["once"], n=1)]
        queued += [submit(server, "once", seen=seen["once"], n=n) for n in (2, 3)]

        server.stop(signal.SIGKILL)
        (tmp_path / "again").unlink()
        server.start()

        assert done.answer()["n"] == "done"
        assert [job.answer()["n"] for job in queued] == [1, 2, 3]
        assert submit(server, "once", headers=key, seen=seen["once"], n=1).id == queued[0].id
        assert running["once"].ended()["error"]["type"] == "JobInterruptedException"
        assert "interrupted" in error_of(running["once"].result(), 500)
        wait_for((tmp_path / "again").exists, "the job to run again")
        (tmp_path / "again").unlink()
        assert (running["again"].answer()["n"], running["again"].get()["attempts"]) == (0, 2)
        assert {name: file.read_text().split() for name, file in seen.items()} == {
            "once": ["0", "1", "2", "3"],
            "again": ["0", "0"],
        }
