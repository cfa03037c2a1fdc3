"""`relight run`, as a user runs it. `tests/app/files` has the details."""

import os
import signal
import subprocess

from tests.app.cli.commands import RELIGHT, relight, write
from tests.app.files.support import read_lines, write_lines
from tests.support.server import TIMEOUT_S, wait_for

WAITS = """
    import os, time

    def predict(n: int):
        while n >= int(os.environ.get("STOP_AT", 99)):
            time.sleep(0.05)
        return 10 // n
"""


def test_the_same_command_goes_on_after_a_kill_and_after_ctrl_c(tmp_path):
    write(tmp_path, {"waits.py": WAITS})
    write_lines(tmp_path / "in.jsonl", [{"id": f"r{n}", "n": n} for n in range(9)])
    arguments, partial = (
        ["run", "waits.py", "in.jsonl", "-o", "out.jsonl", "--keep", "id"],
        tmp_path / "out.jsonl.partial",
    )
    for rows, signum, status in (3, signal.SIGKILL, -signal.SIGKILL), (6, signal.SIGINT, 130):
        env = os.environ | {"STOP_AT": str(rows), "XDG_STATE_HOME": str(tmp_path)}
        with subprocess.Popen(
            [RELIGHT, *arguments], cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True
        ) as run:
            try:
                wait_for(lambda rows=rows: partial.exists() and partial.read_text().count("\n") == rows)
            finally:
                run.send_signal(signum)
            said = run.communicate(timeout=TIMEOUT_S)[1]
        assert run.returncode == status and not (tmp_path / "out.jsonl").exists()
    assert "6 of 9 rows are in out.jsonl.partial" in said
    done = relight(*arguments, cwd=tmp_path)
    assert done.returncode == 3 and "9 rows, 1 failed" in done.stdout
    first, *rest = read_lines(tmp_path / "out.jsonl")
    assert "ZeroDivisionError" in first["error"]
    assert rest == [{"index": n, "id": f"r{n}", "output": 10 // n} for n in range(1, 9)]
    again = relight(*arguments, cwd=tmp_path)
    assert again.returncode == 3 and "already done" in again.stdout


def test_a_model_that_does_not_load_leaves_its_cause_and_no_file(tmp_path):
    write(tmp_path, {"broken.py": "import absent\ndef predict(batch): ...", "in.jsonl": "1"})
    done = relight("run", "broken.py", "in.jsonl", "-o", "out.jsonl", cwd=tmp_path)
    assert done.returncode == 1 and "pip install absent" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["broken.py", "in.jsonl"]
