"""Appending to a log file, and rotating it. It blocks, and imports only the standard library."""

import contextlib
import fcntl
import functools
import gzip
import os
import re
import shutil
import stat
import threading
import time
from datetime import date
from pathlib import Path
from typing import BinaryIO

MAX_FILE_BYTES = 100 * 2**20
KEPT_ARCHIVES = 30  # Of each file.
FILE_MODE = 0o640  # Logs quote what clients sent. A log shipper can read them through their group.
LOCK_TIMEOUT_S = 0.5

_ARCHIVE = re.compile(r"(?P<stem>.+)\.(?P<day>\d{4}-\d\d-\d\d)\.(?P<number>\d+)\.log\.(gz|txt|partial)")


def stamp(moment: float) -> str:
    """The local time as log4j writes it, such as 2025-01-31T23:59:59,999."""
    return stamp_of_ms(int(moment * 1000))


@functools.lru_cache(maxsize=4)
def stamp_of_ms(epoch_ms: int) -> str:
    return f"{_second(epoch_ms // 1000)},{epoch_ms % 1000:03d}"


@functools.lru_cache(maxsize=4)
def _second(epoch_s: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(epoch_s))


def event_line(moment: float, level: str, thread: str, logger: str, text: str) -> str:
    """A line of ts_log.log or model_log.log. Further lines are indented, so that none passes for an event."""
    level = {"WARNING": "WARN", "CRITICAL": "FATAL"}.get(level, level)
    lines = (line if line.isprintable() else _escaped(line) for line in text.rstrip().split("\n"))
    return f"{stamp(moment)} [{level:<5}] {thread} {logger} - " + "\n    ".join(lines) + "\n"


def _escaped(line: str) -> str:
    return "".join(each if each.isprintable() or each == "\t" else ascii(each)[1:-1] for each in line)


def append_event(folder: Path, level: str, text: str) -> None:
    """Add an event to ts_log.log from outside the server. A file that cannot be written is left alone."""
    with contextlib.suppress(OSError):
        append(folder / "ts_log.log", event_line(time.time(), level, "main", "relight", text))


def append(file: Path, text: str) -> None:
    """The file is opened each time, since logrotate or another of our processes may have moved it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with _open(file) as output:
            # Images link these files to /dev/stdout.
            if not file.is_symlink() and _lock(output) and _make_way(file, os.fstat(output.fileno())):
                continue
            output.write(text.encode(errors="replace"))
            return


def _lock(output: BinaryIO) -> bool:
    """Have the file to ourselves until it is closed. If its holder is frozen, we only append."""
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)
            continue
        except OSError:  # This file system has no locks, and its files must still be rotated.
            pass
        return True
    return False


def _make_way(file: Path, opened: os.stat_result) -> bool:
    """Rotate the file if it is due. True if the file that was opened has gone, by whoever's hand."""
    try:
        if not os.path.samestat(opened, file.stat()):
            return True
    except FileNotFoundError:
        return True
    if not stat.S_ISREG(opened.st_mode):
        return False
    if opened.st_mode & stat.S_IRWXO:
        _close_to_others(file)
    day = date.fromtimestamp(opened.st_mtime)
    if opened.st_size >= MAX_FILE_BYTES or (opened.st_size and day != date.today()):
        with contextlib.suppress(OSError):  # The file may be a mount of its own.
            _rotate(file, day)
            return True
    return False


def _close_to_others(file: Path) -> None:
    """For a file, and its archives, that something else has made."""
    for each in file, *file.parent.glob(f"{file.stem}.*.log.gz"):
        with contextlib.suppress(OSError):
            each.chmod(stat.S_IMODE(each.stat().st_mode) & ~stat.S_IRWXO)


def _rotate(file: Path, day: date) -> None:
    """A day's archives are numbered from 1, so none replaces another."""
    number = 1 + max((number for when, number in _archives(file) if when == str(day)), default=0)
    moved = file.rename(file.with_name(f"{file.stem}.{day}.{number}.log.txt"))
    threading.Thread(target=_put_away, args=[file, moved], name="log-rotation", daemon=False).start()


def _archives(file: Path) -> dict[tuple[str, int], list[Path]]:
    """By day and number. An archive has several files while it is being compressed."""
    found: dict[tuple[str, int], list[Path]] = {}
    for path in file.parent.iterdir():
        if (name := _ARCHIVE.fullmatch(path.name)) and name["stem"] == file.stem:
            found.setdefault((name["day"], int(name["number"])), []).append(path)
    return found


def _put_away(file: Path, moved: Path) -> None:
    partial = moved.with_suffix(".partial")
    with contextlib.suppress(OSError):  # On a full disk, the lines are kept as they are.
        try:
            with moved.open("rb") as source, _open(partial) as raw, gzip.GzipFile("", "wb", 1, raw) as target:
                shutil.copyfileobj(source, target, 2**20)
            partial.rename(moved.with_suffix(".gz"))
            moved.unlink()
        finally:
            partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for _, paths in sorted(_archives(file).items())[:-KEPT_ARCHIVES]:
            for path in paths:
                path.unlink(missing_ok=True)


def _open(file: Path) -> BinaryIO:
    """Open a file to append to. A new one is closed to other users."""
    return open(file, "ab", opener=functools.partial(os.open, mode=FILE_MODE))
