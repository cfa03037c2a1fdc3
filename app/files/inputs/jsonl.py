"""JSON Lines: a row is any JSON value on a line of its own."""

import codecs
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from app.archives.unpack import Checkpoint
from app.files.errors import Refused
from app.files.inputs.table import MAX_ROW_BYTES, TOO_LARGE, Row, Table
from app.files.inputs.text import ENCODING_ADVICE, opened
from workers.formats import codec

SAMPLE_ROWS = 200


class JsonLines(Table):
    cells = "json"

    def __init__(self, path: Path, checkpoint: Checkpoint, encoding: str | None) -> None:
        super().__init__(path, checkpoint)
        self._encoding = encoding
        self._check_start()
        names, objects = Counter[str](), 0
        for row in islice(self.rows(), SAMPLE_ROWS):
            if isinstance(row.value, dict):
                names.update(row.value.keys())
                objects += 1
        # A name that few rows have may be a mistake in those rows, which must not decide for the others.
        self.columns = [name for name, count in names.items() if 2 * count > objects]
        self.count = 0
        for self.count, _ in enumerate(self._lines(), 1):  # noqa: B020
            if self.count % 4096 == 0:
                checkpoint()

    def rows(self, start: int = 0) -> Iterator[Row]:
        for number, line in islice(self._lines(), start, None):
            if len(line) > MAX_ROW_BYTES:
                yield Row(None, error=f"Line {number} {TOO_LARGE}")
                continue
            try:
                line.decode()  # JSON's parser would also take UTF-16, and half a surrogate pair.
                row = Row(codec.loads(line), line)
            except UnicodeDecodeError as error:
                row = Row(None, error=f"Line {number} is not UTF-8 ({error}). {ENCODING_ADVICE}")
            except (ValueError, RecursionError) as error:
                row = Row(None, error=f"Line {number} is not JSON: {getattr(error, 'msg', error)}")
            yield row

    def has_column(self, name: str) -> bool:
        return name in self.columns or any(
            type(row.value) is dict and name in row.value for row in self.rows()
        )

    def _check_start(self) -> None:
        first = [line for _, line in islice(self._lines(), 2)]
        if first and 0 in first[0]:
            raise Refused(f"{self.path} has NUL bytes, as UTF-16 does. {ENCODING_ADVICE}")
        if first and first[0] in (b"[", b"{", b"[{"):
            raise Refused(
                f"{self.path} is JSON that spreads over several lines, and JSONL has a row on each line. "
                "`jq -c '.[]'` turns an array into that"
            )

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Each that is not blank, with its number. Of one that is too large, only a little too much."""
        with opened(self.path, self._encoding) as file:
            number, ends = 0, ("\n", "\r") if self._encoding else b"\n"
            while line := file.readline(MAX_ROW_BYTES + 1):
                number += 1
                data = line.encode() if self._encoding else line
                if len(data) > MAX_ROW_BYTES:
                    while line and not line.endswith(ends):
                        line = file.readline(MAX_ROW_BYTES)
                    yield number, data
                elif data := data.removeprefix(codecs.BOM_UTF8).strip():  # Joined files have several marks.
                    yield number, data
