"""Reading the small files that people edit, and writing the small files that must never be half there."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from app.config.settings import Settings, SettingsError

MAX_FILE_SIZE = 16 * 2**20
UNICODE = ("utf_8", "utf_16", "utf_32")
WESTERN = ("cp1252", "latin_1")  # Windows saves the first, and Java reads the second.


def decode_text(data: bytes, encodings: Sequence[str]) -> str | None:
    """Decode with the first of `encodings` that fits, if any does."""
    # With no sample to judge, a setting is never misread because another reading looks more like prose.
    fits = from_bytes(data, steps=1, chunk_size=0, cp_isolation=list(encodings), preemptive_behaviour=False)
    return str(fits[0]) if fits else None


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(limit + 1)) > limit:
            raise OSError(errno.EFBIG, f"it is larger than the limit of {limit} bytes")
    return data


def read_text(path: Path) -> str:
    """Return a configuration file's text, however an editor saved it."""
    try:
        return decode_text(read_bytes(path, MAX_FILE_SIZE), UNICODE + WESTERN) or ""  # Latin-1 always fits.
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}") from None


def read_secret(settings: Settings, name: str) -> str | None:
    """One of `SECRETS`, from its own setting or from its file."""
    if file := getattr(settings, f"{name}_file"):
        return read_text(file).strip()
    given = getattr(settings, name)
    return None if given is None else str(given.get_secret_value().strip())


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
