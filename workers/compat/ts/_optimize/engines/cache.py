"""The folder of converted models, which the workers of every server process share. It needs no torch."""

import contextlib
import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_FACTS, _CHECKSUMS, _LOCK, _DRAFT = "facts.json", "checksums.json", ".lock", ".draft"
NOTES = "notes.json"  # The one file of an entry that its users may write later. It has no checksum.
_CHUNK_BYTES = 2**20


class Entry(NamedTuple):
    folder: Path
    facts: dict[str, Any]  # What the conversion said about its files.


@dataclass(frozen=True)
class Cache:
    """An entry is a folder that appears whole and never changes, so a worker may map its files."""

    folder: Path
    max_bytes: int

    def find(self, key: str) -> Entry | None:
        """Reads all of the entry. One that is damaged counts as absent, and so is replaced."""
        entry = self.folder / key
        try:
            self._check_private()
            if json.loads((entry / _CHECKSUMS).read_bytes()) != _checksums(entry):
                return None
            os.utime(entry)
            return Entry(entry, json.loads((entry / _FACTS).read_bytes()))
        except (OSError, ValueError):
            return None

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder to work in. There is only one, so this waits for any other conversion."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        self._check_private()
        draft = self.folder / _DRAFT
        with (self.folder / _LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                shutil.rmtree(draft, ignore_errors=True)  # A worker that was killed leaves its own.
                draft.mkdir()
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                fcntl.flock(lock, fcntl.LOCK_UN)  # A handler's fork may have a copy of the descriptor.

    def add(self, key: str, files: Path, facts: dict[str, Any]) -> Entry:
        """Move a folder of the draft into the cache. The entries that were used longest ago make room."""
        (files / _FACTS).write_text(json.dumps(facts))
        (files / _CHECKSUMS).write_text(json.dumps(_checksums(files)))
        if (room := self.max_bytes - _size(files)) < 0:
            raise OSError(f"it takes {_size(files):,} bytes, and engine_cache_size is {self.max_bytes:,}")
        shutil.rmtree(self.folder / key, ignore_errors=True)
        for entry in sorted(self.folder.glob("[!.]*"), key=os.path.getmtime, reverse=True):
            if (room := room - _size(entry)) < 0:
                shutil.rmtree(entry, ignore_errors=True)
        return Entry(files.rename(self.folder / key), facts)

    def _check_private(self) -> None:
        """Whoever can write an entry decides what a model answers."""
        status = self.folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(f"{self.folder} must belong to the server's user, with mode 700")


def _checksums(entry: Path) -> dict[str, int]:
    return {file.name: _checksum(file) for file in entry.iterdir() if file.name not in (_CHECKSUMS, NOTES)}


def _checksum(file: Path) -> int:
    total = 0
    with file.open("rb") as source:
        while chunk := source.read(_CHUNK_BYTES):
            total = zlib.crc32(chunk, total)
    return total


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.glob("*"))
