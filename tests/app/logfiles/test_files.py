"""Rotation, and what happens to lines that cannot be written."""

import gzip
import os
from datetime import datetime

from app.logfiles import files, writer
from tests.support.server import wait_for


def test_yesterdays_file_is_compressed_under_its_date(tmp_path):
    files.append(log := tmp_path / "logs/ts_log.log", "old\n")
    os.utime(log, (0, datetime(2020, 3, 7, 12).timestamp()))
    files.append(log, "new\n")
    wait_for((archive := log.with_name("ts_log.07-Mar.log.gz")).exists, "the archive")
    assert (gzip.decompress(archive.read_bytes()), log.read_text()) == (b"old\n", "new\n")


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
