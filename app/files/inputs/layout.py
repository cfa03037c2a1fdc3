"""Find a CSV's delimiter and header from its first lines. `csv.Sniffer` knows nothing of titles."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # A spreadsheet that saves one column leaves the other delimiters in it unquoted.
MAX_TITLE_ROWS = 10

NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d\s*")
_NAME = re.compile(r"[a-z_][a-z0-9_]*")


class Layout(NamedTuple):
    delimiter: str
    header_line: int  # From 1.


class _Record(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool

    @property
    def filled(self) -> list[int]:
        return [at for at, cell in enumerate(self.cells) if cell.strip()]


def find_layout(lines: Sequence[str], delimiter: str | None, header_line: int | None) -> Layout | None:
    """None if no line has anything on it."""
    skipped = (header_line or 1) - 1
    if len(stated := lines[0].strip().strip('"') if lines else "") >= 4 and stated[:4].lower() == "sep=":
        delimiter, skipped = delimiter or stated[4:5] or "\t", max(skipped, 1)
    best: tuple[tuple[float, int, int], Layout] | None = None
    for each in delimiter or DELIMITERS:
        if not (records := _records(lines, each, skipped)):
            continue
        at = 0 if header_line else _header_among(records)
        header, *rows = records[at:]
        width = len(header.cells)
        share = sum(len(row.cells) == width for row in rows) / len(rows) if rows else 1
        if (width > 1 or delimiter) and (best is None or (share, -at, width) > best[0]):
            best = (share, -at, width), Layout(each, header.line)
    if best:
        return best[1]
    if not (records := _records(lines, NO_DELIMITER, skipped)):
        return None
    # With one column, only a blank line after several words tells a title from a header.
    has_title = not header_line and len(records) > 2 and records[1].after_blank and " " in records[0].cells[0]
    is_spaced_out = all(record.after_blank for record in records[1:])
    return Layout(NO_DELIMITER, records[has_title and not is_spaced_out].line)


def _records(lines: Sequence[str], delimiter: str, skipped: int) -> list[_Record]:
    reader, records = csv.reader(lines[skipped:], delimiter=delimiter), []
    line, after_blank = skipped + 1, False
    for cells in reader:
        if is_filled := any(map(str.strip, cells)):
            records.append(_Record(line, cells, after_blank))
        line, after_blank = skipped + reader.line_num + 1, not is_filled
    return records


def _header_among(records: list[_Record]) -> int:
    """The first record that reaches as far as most do, if those above it look like titles. Else the first."""
    reaches = Counter(record.filled[-1] + 1 for record in records)
    usual = max(2, max(reaches, key=lambda reach: (reaches[reach], reach)))
    for at, record in enumerate(records[: MAX_TITLE_ROWS + 1]):
        filled = record.filled
        if filled[-1] + 1 < usual or 2 * len(filled) < filled[-1] + 1:
            continue
        if at == 0 or NUMBER.fullmatch(record.cells[0]):
            return 0
        return at if _are_titles(records[:at], records[at:]) else 0
    return 0


def _are_titles(above: list[_Record], table: list[_Record]) -> bool:
    first, header = above[0], table[0]
    is_regular = 2 * sum(len(each.cells) == len(header.cells) for each in table) > len(table)
    is_a_name = _NAME.fullmatch(first.cells[0])
    if header.after_blank and is_regular and not is_a_name:
        return True
    if any(len(title.filled) > 1 for title in above):
        return len(first.cells) == len(header.cells) > 2 * len(first.filled)
    if len(first.cells) > 1:  # A spreadsheet pads its title to the width of the table.
        return True
    # Or else this is one column, whose texts have commas in them.
    return is_regular and not is_a_name and not any(cell.startswith(" ") for cell in header.cells)
