"""A folder, in which each file is a row."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from app.archives.unpack import Checkpoint
from app.files.digests import Excluded, digest_of, files_under
from app.files.inputs.table import MAX_ROW_BYTES, TOO_LARGE, Row, Table

NAME, CONTENTS = "file", "contents"
_SYSTEMS_OWN = ("Thumbs.db", "desktop.ini")  # Windows hides these without a dot.


class Folder(Table):
    cells = "file"

    def __init__(self, path: Path, checkpoint: Checkpoint, excluded: Excluded) -> None:
        self._excluded = excluded
        super().__init__(path, checkpoint)
        self.columns = [NAME]
        self.count = sum(1 for _ in self._files())

    def current_digest(self) -> str:
        digest = hashlib.sha256()
        for file in self._files():
            digest.update(bytes(file.relative_to(self.path)) + b"\0")
            with contextlib.suppress(OSError):  # Its row will say why it cannot be read.
                if not _why_not(file):
                    digest.update(digest_of(file, self._checkpoint).encode())
        return digest.hexdigest()

    def rows(self, start: int = 0) -> Iterator[Row]:
        for file in islice(self._files(), start, None):
            name = {NAME: bytes(file.relative_to(self.path)).decode(errors="backslashreplace")}
            try:
                error = _why_not(file)
                row = Row(name, error=error) if error else Row(name | {CONTENTS: file.read_bytes()})
            except OSError as failure:
                row = Row(name, error=f"The file cannot be read: {failure.strerror}")
            yield row

    def _files(self) -> Iterator[Path]:
        found = files_under(self.path)
        return (file for file in found if not (file.name in _SYSTEMS_OWN or self._excluded(file)))


def _why_not(file: Path) -> str:
    if not stat.S_ISREG((status := os.stat(file)).st_mode):
        return "This is not a regular file"
    return f"The file {TOO_LARGE}" if status.st_size > MAX_ROW_BYTES else ""
