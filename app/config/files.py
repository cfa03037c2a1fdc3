"""Reading the small files that people edit, and writing the small files that must never be half there."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from app.config.settings import SettingsError

MAX_FILE_SIZE = 16 * 2**20
UNICODE = ("utf_8", "utf_16", "utf_32")
WESTERN = ("cp1252", "latin_1")  # Windows saves the first, and Java reads the second.


def decode_text(data: bytes, encodings: Sequence[str]) -> str | None:
    """Decode with the first of `encodings` that fits, and give plain newlines. None if it is not text."""
    # A setting need not look like prose, so no reading is refused for looking unlikely.
    fits = from_bytes(data, cp_isolation=list(encodings), threshold=99, preemptive_behaviour=False)
    text = str(min(fits, key=lambda fit: encodings.index(fit.encoding), default="\0"))
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(limit + 1)) > limit:
            raise OSError(errno.EFBIG, f"it is larger than the limit of {limit} bytes")
    return data


def read_text(path: Path) -> str:
    """Return a configuration file's text, however an editor saved it."""
    try:
        text = decode_text(read_bytes(path, MAX_FILE_SIZE), UNICODE + WESTERN)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}") from None
    if text is None:
        raise SettingsError(f"{path} is not a text file; save it as UTF-8")
    return text


def write_private(path: Path, text: str) -> None:
    """Write a file that only this user can read. A reader sees all of it or none, even after SIGKILL."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(".relight-*.partial"):  # Of a killed server, unless it is fresh.
        with contextlib.suppress(OSError):
            if leftover.stat().st_mtime < time.time() - 60:
                leftover.unlink()
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".relight-", suffix=".partial")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
