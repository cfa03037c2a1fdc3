"""Reading the small files that people edit, and writing the small files that must never be half there."""

import codecs
import contextlib
import os
import tempfile
import time
from pathlib import Path

from app.config.settings import SettingsError

MAX_FILE_SIZE = 16 * 2**20


def read_text(path: Path) -> str:
    """Return the text with plain newlines, however an editor saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_SIZE:
        raise SettingsError(f"{path} is over the limit of {MAX_FILE_SIZE} bytes for a configuration file")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = _western(data)
    if "\0" in text:
        raise SettingsError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _western(data: bytes) -> str:
    """Java reads Latin-1. Windows saves the same, with quotes and € in place of its control characters."""
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return data.decode("latin-1")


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
