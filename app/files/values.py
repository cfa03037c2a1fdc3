"""A row's values and a model's replies as JSON."""

import base64
import datetime
import json
import re
from typing import Any

from workers.formats import codec
from workers.handling.native.results import BINARY, JSON_LINES

_LINE_BREAKS = re.compile(rb"[\r\n]\s*")  # No string of JSON holds a bare line break.
_EXACT = json.JSONDecoder(parse_float=codec.Numeral, parse_constant=codec.Numeral)
_EXACT_AND_STRICT = json.JSONDecoder(parse_float=codec.Numeral)  # A plain NaN is written as null.


def exactly(line: bytes, *, keep_nan: bool = True) -> Any:
    """The value of a line of JSON, with numbers that are written again just as they were spelt."""
    return (_EXACT if keep_nan else _EXACT_AND_STRICT).decode(line.decode())


def for_request(value: Any) -> bytes:
    """NaN stays NaN, as a handler would get it over HTTP."""
    return json.dumps(value, default=_simpler).encode()


def for_output(value: Any) -> bytes:
    """One line of strict JSON, in which NaN is null."""
    return codec.compact(value, _simpler)


def from_reply(body: bytes, content_type: str) -> tuple[bytes, bool]:
    """A whole reply as one line of JSON, and whether that is a `data:` URL which stands for bytes."""
    media_type = content_type.partition(";")[0].strip().lower()
    try:
        if media_type == JSON_LINES:
            return b"[%b]" % b",".join(_strict(line) for line in body.splitlines() if line.strip()), False
        if media_type == codec.JSON or media_type.endswith("+json"):
            return _strict(body), False
    except (ValueError, RecursionError):
        media_type = ""  # A TorchServe handler's stream is several documents in a row, which stay text.
    if not media_type or media_type.startswith("text/"):
        try:
            return codec.compact(body.decode()), False
        except UnicodeDecodeError:
            pass
    return codec.compact(f"data:{media_type or BINARY};base64,{base64.b64encode(body).decode()}"), True


def bytes_in(url: str) -> bytes:
    return base64.b64decode(url.rpartition(",")[2])


def _strict(data: bytes) -> bytes:
    if not codec.is_json(data):
        return codec.compact(codec.loads(data))
    return _LINE_BREAKS.sub(b"", data) if 0x0A in data or 0x0D in data else data


def _simpler(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return codec.plain(value) if hasattr(value, "tolist") else str(value)  # Decimals keep every digit.
