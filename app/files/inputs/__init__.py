"""Reading an input's rows. To read another format, add a `Table` and name it in `open_table`."""

import codecs
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from app.archives.unpack import Checkpoint
from app.config.settings import install_command
from app.files.digests import Excluded
from app.files.errors import Refused
from app.files.inputs.delimited import Delimited
from app.files.inputs.folder import Folder
from app.files.inputs.jsonl import JsonLines
from app.files.inputs.table import Table

Format = Literal["jsonl", "csv", "parquet"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_ADVICE = {
    ".json": "If it has a row on each line, add --format jsonl. `jq -c '.[]'` turns an array into that",
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save the sheet as CSV"),
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read the input. None leaves each choice to the file."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    decimal: str | None = None


def format_of(path: Path) -> Format | None:
    return _FORMATS.get(path.suffix.lower())


def require_pyarrow() -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise Refused(f"Parquet needs an extra: {install_command('parquet')}")


def open_table(path: Path, reading: Reading, excluded: Excluded, checkpoint: Checkpoint) -> Table:
    """`excluded` knows the files that a folder's rows leave out. Raises Refused."""
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    kind = "folder" if path.is_dir() else reading.format or format_of(plain)
    if not path.exists():
        raise Refused(f"{path} does not exist")
    if kind != "folder" and not path.is_file():
        raise Refused(f"{path} is not a file or a folder. A run must be able to read its input again")
    if kind is None:
        advice = _ADVICE.get(plain.suffix.lower(), "Add --format jsonl, csv or parquet")
        raise Refused(f"{path} is not named like a JSONL, CSV or Parquet file. {advice}")
    _check(reading, kind)
    try:
        if kind == "folder":
            return Folder(path, checkpoint, excluded)
        if kind == "jsonl":
            return JsonLines(path, checkpoint, reading.encoding)
        if kind == "csv":
            return Delimited(path, checkpoint, reading.encoding, reading.delimiter, reading.header_line)
        require_pyarrow()
        from app.files.inputs.parquet import Parquet

        return Parquet(path, checkpoint)
    except OSError as error:
        raise Refused(f"Cannot read {error.filename or path}: {error.strerror or error}") from None


def _check(reading: Reading, kind: str) -> None:
    takes = {"folder": [], "parquet": ["format"], "jsonl": ["format", "encoding"]}.get(kind, vars(reading))
    if stray := [name for name, value in vars(reading).items() if value is not None and name not in takes]:
        raise Refused(f"--{stray[0].replace('_', '-')} does not go with a {kind} input")
    if reading.delimiter is not None and (len(reading.delimiter) != 1 or reading.delimiter in '"\r\n'):
        raise Refused(f"--delimiter takes one character, such as ';' or '\\t', not {reading.delimiter!r}")
    try:
        "".encode(codecs.lookup(reading.encoding or "utf-8").name)  # This refuses codecs such as base64.
    except LookupError:
        raise Refused(f"The encoding {reading.encoding!r} is not known. Try utf-16 or cp1252") from None
