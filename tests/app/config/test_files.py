import os

from app.config.files import write_private


def test_a_write_sweeps_what_a_killed_server_left_and_nothing_else(tmp_path):
    kept = {".relight-fresh.partial", ".users-own.partial"}
    for name in (*kept, ".relight-stale.partial"):
        (tmp_path / name).touch()
        if "fresh" not in name:
            os.utime(tmp_path / name, (0, 0))
    write_private(tmp_path / "key", "text")
    assert {file.name for file in tmp_path.iterdir()} == {*kept, "key"}
