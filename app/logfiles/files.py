"""Appending to a log file, and rotating it. It blocks, and imports only the standard library."""

import contextlib
import functools
import gzip
import os
import shutil
import threading
import time
from datetime import date
from pathlib import Path

MAX_FILE_BYTES = 100 * 2**20


def stamp(moment: float) -> str:
    """The local time as log4j writes it, such as 2025-01-31T23:59:59,999."""
    return f"{_second(int(moment))},{int(moment % 1 * 1000):03d}"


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
    try:
        status = file.stat()
    except FileNotFoundError:
        file.parent.mkdir(parents=True, exist_ok=True)
    else:
        day = date.fromtimestamp(status.st_mtime)
        full = status.st_size >= MAX_FILE_BYTES or (status.st_size and day != date.today())
        if full and not file.is_symlink():  # Images link these files to /dev/stdout.
            _rotate(file, day)
    with file.open("ab") as output:
        output.write(text.encode(errors="replace"))


def _rotate(file: Path, day: date) -> None:
    """As in TorchServe, a day has one archive, which a later one of that day replaces."""
    moved = file.with_name(f".{file.name}.{time.time_ns()}")
    archive = file.with_name(f"{file.stem}.{day:%d}-{day.ctime()[4:7]}.log.gz")  # `%b` follows the locale.
    with contextlib.suppress(OSError):  # Another process was first, or the file is a mount of its own.
        file.rename(moved)
        threading.Thread(target=_compress, args=[moved, archive], name="log-rotation", daemon=False).start()


def _compress(moved: Path, archive: Path) -> None:
    partial = Path(f"{moved}.gz")
    with contextlib.suppress(OSError):
        try:
            with moved.open("rb") as source, gzip.open(partial, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target, 2**20)
            os.replace(partial, archive)
        except OSError:  # On a full disk, the lines are kept as they are.
            partial.unlink(missing_ok=True)
            moved.replace(archive.with_suffix(""))
        else:
            moved.unlink()
