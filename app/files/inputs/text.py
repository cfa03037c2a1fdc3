"""Opening a text file, which may be compressed."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.files.errors import Refused

ENCODING_ADVICE = (
    "Save it as UTF-8, or name its encoding: --encoding utf-16 for a spreadsheet's Unicode text or "
    "PowerShell's output, or --encoding cp1252 for a plain CSV from Windows in Western Europe or America"
)


@contextlib.contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[Any]:
    """As text with its own line ends, or with no encoding as bytes. Raises Refused."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield io.TextIOWrapper(file, encoding, newline="") if encoding else file
    except UnicodeError as error:
        raise Refused(f"{path} is not {encoding} text ({error}). {ENCODING_ADVICE}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Refused(f"{path} is not a whole gzip file: {error}") from None
