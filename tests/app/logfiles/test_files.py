"""Rotation, and what happens to lines that cannot be written."""

import fcntl
import gzip
import os
import subprocess
import sys
import threading
from datetime import datetime

from app.logfiles import files, writer
from tests.support.server import wait_for


def test_yesterdays_file_is_compressed_under_its_date(tmp_path):
    files.append(log := tmp_path / "logs/ts_log.log", "old\n")
    os.utime(log, (0, datetime(2020, 3, 7, 12).timestamp()))
    files.append(log, "new\n")
    wait_for((archive := log.with_name("ts_log.2020-03-07.1.log.gz")).exists, "the archive")
    assert (gzip.decompress(archive.read_bytes()), log.read_text()) == (b"old\n", "new\n")


def finish_rotating():
    for thread in threading.enumerate():
        if thread.name == "log-rotation":
            thread.join()


def archived(folder):
    return [line for path in folder.glob("*.gz") for line in gzip.decompress(path.read_bytes()).split()]


def test_no_archive_is_replaced_and_only_the_oldest_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1)
    (other := tmp_path / "b.2020-03-07.1.log.gz").write_bytes(gzip.compress(b""))
    for number in range(files.KEPT_ARCHIVES + 6):
        files.append(tmp_path / "a.log", f"{number}\n")
        finish_rotating()
    assert sorted(map(int, archived(tmp_path))) == list(range(5, files.KEPT_ARCHIVES + 5))
    assert other.exists() and len(list(tmp_path.iterdir())) == files.KEPT_ARCHIVES + 2


def test_processes_that_share_a_file_lose_no_line_to_rotation(tmp_path):
    script = """if True:
        import pathlib, sys
        from app.logfiles import files
        files.MAX_FILE_BYTES, files.LOCK_TIMEOUT_S = 400, 60
        sys.stdin.read()
        for number in range(500):
            files.append(pathlib.Path(sys.argv[1]), f"{sys.argv[2]}{number:03}\\n")
    """
    command = [sys.executable, "-c", script, tmp_path / "a.log"]
    writers = [subprocess.Popen([*command, name], stdin=subprocess.PIPE) for name in "abc"]
    for each in writers:
        each.stdin.close()
    assert [each.wait(60) for each in writers] == [0, 0, 0]
    lines = archived(tmp_path) + (tmp_path / "a.log").read_bytes().split()
    assert sorted(lines) == [f"{name}{number:03}".encode() for name in "abc" for number in range(500)]


def test_a_frozen_process_that_holds_the_file_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_S", 0.01)
    with (log := tmp_path / "a.log").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        files.append(log, "line\n")
    assert log.read_text() == "line\n"


def test_other_users_can_read_no_file_and_no_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1)
    for name in "a.log", "a.07-Mar.log.gz":
        (tmp_path / name).write_text("earlier\n")
        (tmp_path / name).chmod(0o644)
    files.append(tmp_path / "a.log", "line\n")
    finish_rotating()
    assert [path.stat().st_mode & 0o007 for path in tmp_path.iterdir()] == [0, 0, 0]


def test_a_full_file_is_rotated_but_a_link_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 4)
    (tmp_path / "linked.log").symlink_to(tmp_path / "target")
    for text in "first\n", "second\n":
        files.append(tmp_path / "full.log", text)
        files.append(tmp_path / "linked.log", text)
    assert (tmp_path / "full.log").read_text() == "second\n"
    assert (tmp_path / "target").read_text() == "first\nsecond\n"


def test_nobodys_text_can_pass_for_an_event():
    line = files.event_line(0, "WARNING", "main", "relight", "a\n2025 [ERROR] b\r\x1b[0m")
    assert line.endswith(" [WARN ] main relight - a\n    2025 [ERROR] b\\r\\x1b[0m\n")


def test_lines_past_the_limit_or_for_a_broken_disk_are_dropped_and_counted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_WAITING", 2)
    (blocker := tmp_path / "logs").write_text("")
    log = writer.LogFile(blocker / "a.log")
    for _ in range(5):
        log.add(str, "lost\n")
    log.flush()
    blocker.unlink()
    log.add(str, "kept\n")
    log.flush()
    assert log.path.read_text() == "kept\n"
    assert "Cannot write" in caplog.text and "5 events could not be written" in caplog.text
