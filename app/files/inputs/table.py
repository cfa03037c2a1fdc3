"""What every kind of input gives: rows, in the same order each time."""

import abc
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from app.archives.unpack import Checkpoint
from app.files.digests import digest_of

MAX_ROW_BYTES = 64 * 2**20
TOO_LARGE = f"is larger than a row may be ({MAX_ROW_BYTES // 2**20} MiB)"

# What a row's value is: any JSON, a dict of texts, a dict of typed values, or a dict with a file's contents.
Cells = Literal["json", "text", "typed", "file"]


class Row(NamedTuple):
    value: Any
    line: bytes = b""  # The JSON that it was read from, if any.
    error: str = ""  # Why it cannot be sent. Its value then has whatever could be read.


class Table(abc.ABC):
    """Creating one reads the whole input, and raises Refused. All of it blocks."""

    cells: Cells
    columns: list[str]
    count: int
    digest: str

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self.notes: list[str] = []  # What the user should know of how it is read.
        self._checkpoint = checkpoint
        self.digest = self.current_digest()

    @abc.abstractmethod
    def rows(self, start: int = 0) -> Iterator[Row]: ...

    def current_digest(self) -> str:
        return digest_of(self.path, self._checkpoint)

    def has_column(self, name: str) -> bool:
        return name in self.columns

    def decimal_mark(self, numeric: Collection[str]) -> str:
        """What stands before the fractions in these columns. Raises Refused if that is in doubt."""
        return "."
