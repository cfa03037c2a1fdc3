"""CSV and its kin, as spreadsheets save them. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from app.archives.unpack import Checkpoint
from app.files.errors import Refused
from app.files.inputs.layout import NUMBER, find_layout
from app.files.inputs.numbers import mark_in
from app.files.inputs.table import MAX_ROW_BYTES, TOO_LARGE, Row, Table
from app.files.inputs.text import ENCODING_ADVICE, opened

SAMPLE_LINES = 200


class Delimited(Table):
    cells = "text"

    def __init__(
        self,
        path: Path,
        checkpoint: Checkpoint,
        encoding: str | None,
        delimiter: str | None,
        header_line: int | None,
    ) -> None:
        super().__init__(path, checkpoint)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        self._encoding = encoding or "utf-8"
        sample, size = [], 0
        for line in islice(self._lines(), SAMPLE_LINES + (header_line or 0)):
            if (size := size + len(line)) > MAX_ROW_BYTES:
                break
            sample.append(line)
        if sample and "\0" in sample[0]:
            raise Refused(f"{path} has NUL bytes, as UTF-16 does. {ENCODING_ADVICE}")
        if (layout := find_layout(sample, delimiter, header_line)) is None:
            raise Refused(f"{path} has no header: its first {len(sample)} lines are empty")
        self._layout = layout
        records = self._records()
        _, header, error = next(records)
        names = [cell.strip() for cell in header]
        self._check_header(names, error, is_given=header_line is not None)
        self._width = len(names)
        self.count, unused = 0, {at for at, name in enumerate(names) if not name}
        too_long = 0
        for _, cells, _ in records:
            self.count += 1
            too_long += any(map(str.strip, cells[self._width :]))
            if unused:
                unused -= {at for at in unused if at < len(cells) and cells[at].strip()}
            if self.count % 4096 == 0:
                checkpoint()
        if too_long == self.count > 1:
            raise Refused(
                f"Every row of {path} has more cells than line {layout.header_line}, which was taken for its "
                "header. Pass --header-line or --delimiter, or give each column a name"
            )
        self._places = {name or f"column_{at + 1}": at for at, name in enumerate(names) if at not in unused}
        self.columns = list(self._places)
        if any(line.strip() and line[:4] != "sep=" for line in sample[: layout.header_line - 1]):
            self.notes.append(
                f"The header is on line {layout.header_line}, with the columns {', '.join(self.columns)}. "
                "If that is wrong, pass --header-line."
            )

    def rows(self, start: int = 0) -> Iterator[Row]:
        places, width = self._places.items(), self._width
        needed = max(self._places.values()) + 1
        for line, cells, error in islice(self._records(), start + 1, None):
            if not error and (len(cells) < needed or any(map(str.strip, cells[width:]))):
                remedy = "; a cell that holds the delimiter needs quotes" * (len(cells) > width)
                error = f"Line {line} has {len(cells)} cells, and the header has {width}{remedy}"
            yield Row({name: cells[at] for name, at in places if at < len(cells)}, error=error)

    def decimal_mark(self, numeric: Collection[str]) -> str:
        if self._layout.delimiter == "," or not numeric:
            return "."
        seen: dict[str, str] = {}
        for index, row in enumerate(self.rows()):
            for name in () if row.error else numeric:
                seen.setdefault(mark_in(row.value[name]), row.value[name])
            if index % 4096 == 0:
                self._checkpoint()
        if "?" in seen and ("," in seen) == ("." in seen):
            raise Refused(
                f"{self.path} has the number {seen['?']}, whose mark may stand before a fraction or between "
                "thousands. Say what stands before a fraction: --decimal , or --decimal ."
            )
        return "," if "," in seen and "." not in seen else "."

    def _check_header(self, names: list[str], error: str, *, is_given: bool) -> None:
        if error:
            raise Refused(f"The header of {self.path} cannot be read. {error}")
        named = [name or f"column_{at + 1}" for at, name in enumerate(names)]
        if twice := [name for name, count in Counter(named).items() if count > 1]:
            raise Refused(
                f"The header of {self.path}, on line {self._layout.header_line}, has the name "
                f"{twice[0]!r:.80} more than once. Give each column a name of its own"
            )
        if not is_given and all(NUMBER.fullmatch(name) for name in names if name):
            raise Refused(
                f"{self.path} seems to have no header, since line {self._layout.header_line} has only "
                f"numbers. Add one, or pass --header-line {self._layout.header_line} if these are the names"
            )

    def _records(self) -> Iterator[tuple[int, list[str], str]]:
        """From the header on, each that is not empty: its first line, its cells, and any error."""
        skipped = self._layout.header_line - 1
        reader = csv.reader(
            islice(self._lines(), skipped, None), delimiter=self._layout.delimiter, strict=True
        )
        while True:
            line = skipped + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if skipped + reader.line_num > line:  # Nobody can tell where the rows after it begin.
                    cause = (
                        f"and the cell {TOO_LARGE}" if "field limit" in str(error) else "where a cell ends"
                    )
                    raise Refused(
                        f"A quote on line {line} of {self.path} is not closed {cause}. "
                        "Close it, and write each quote inside a cell twice"
                    ) from None
                yield line, [], f"Line {line} has a stray quote; write each quote inside a quoted cell twice"
            else:
                if any(map(str.strip, cells)):
                    yield line, cells, ""

    def _lines(self) -> Iterator[str]:
        with opened(self.path, self._encoding) as file:
            number = 0
            while line := file.readline(MAX_ROW_BYTES + 1):
                number += 1
                if len(line) > MAX_ROW_BYTES:
                    raise Refused(f"Line {number} of {self.path} {TOO_LARGE}")
                yield line.removeprefix("\ufeff") if number == 1 else line
