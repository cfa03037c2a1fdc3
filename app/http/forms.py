"""Cut a form, or a URL's query, into named inputs."""

import codecs
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote_to_bytes

from python_multipart.multipart import MultipartParser, parse_options_header

from workers.errors import BadRequest
from workers.messages import Field

MEDIA_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
MAX_FIELDS = 1000

_AROUND_JSON = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16  # In any of its encodings.
_FIRST_NAME = re.compile(rb"""[^\s="'<>{};,]+=""")
_BINARY = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_PADDED_BASE64 = re.compile(rb"[A-Za-z0-9+/_\r\n-]{32,}+==?")  # A shorter one may be an empty field.
_SOME_ESCAPES = re.compile(rb"%?[^%]*+(?:%[^%]*+){0,4096}+")


def parse_form(body: bytes, content_type: str) -> list[Field]:
    """`curl -d` and `--data-binary` call any body a form, so one that is no form stays whole."""
    if content_type.lower().startswith("multipart/"):
        return _parse_multipart(body, content_type)
    if (bare := body.strip(_AROUND_JSON))[:1] + bare[-1:] in (b"{}", b"[]"):
        return [Field("body", body, "application/json")]
    text = body.removeprefix(codecs.BOM_UTF8).lstrip().rstrip(b"\r\n")
    if _FIRST_NAME.match(text) and not (_BINARY.search(text) or _PADDED_BASE64.fullmatch(text.rstrip())):
        return parse_pairs(text)
    return [Field("body", body)]


def parse_pairs(text: bytes) -> list[Field]:
    if text.count(b"&") >= MAX_FIELDS:
        raise _too_many_fields()
    pairs = (pair.partition(b"=") for pair in text.replace(b"+", b" ").split(b"&"))
    return [
        Field(_unquote(name).decode(errors="replace"), _unquote(value))
        for name, equals, value in pairs
        if equals
    ]


def media_type_of(content_type: str) -> str:
    """It keeps the client's case, since TorchServe's handlers get the bytes of `Application/JSON`."""
    return content_type.partition(";")[0].strip()


def refuse_repeats(fields: Iterable[Field]) -> None:
    """For a reader that has one value for each name. The same text twice loses nothing. Raises BadRequest."""
    seen: dict[str, Field] = {}
    for field in fields:
        if field.name == "body" and not field.data:  # It stands for a request without a body.
            continue
        if (first := seen.setdefault(field.name, field)) is not field and (field.filename or field != first):
            raise BadRequest(
                f"The request has more than one value for {field.name!r:.80}, and only one would be read. "
                "Send each in a request of its own, or under a name of its own"
            )


def _unquote(text: bytes) -> bytes:
    """The standard library takes some 200 bytes for each escape, so it is given a piece at a time."""
    return b"".join(map(unquote_to_bytes, _SOME_ESCAPES.findall(text))) if b"%" in text else text


def _parse_multipart(body: bytes, content_type: str) -> list[Field]:
    """Not Starlette's `form()`, which turns a part without a filename into text and loses its bytes."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise BadRequest("The multipart Content-Type names no boundary")
    parts = _Parts()
    start = max(body.find(b"--" + boundary), 0)  # Whatever comes before is a preamble, and means nothing.
    try:
        MultipartParser(boundary, parts.callbacks).write(body[start:])
    except ValueError as error:
        raise BadRequest(f"The multipart body is malformed: {error}") from None
    if not parts.ended:
        raise BadRequest("The multipart body ends before its closing boundary")
    return parts.fields


class _Parts:
    def __init__(self) -> None:
        self.fields: list[Field] = []
        self.ended = False
        self._headers: dict[bytes, str] = {}
        self._name, self._value, self._data = bytearray(), bytearray(), bytearray()
        self.callbacks: Any = {
            "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_data": lambda data, start, end: self._data.extend(data[start:end]),
            "on_part_end": self._end_part,
            "on_end": self._end,
        }

    def _end_header(self) -> None:
        self._headers[bytes(self._name.lower())] = self._value.decode("latin-1")
        self._name.clear()
        self._value.clear()

    def _end_part(self) -> None:
        if len(self.fields) == MAX_FIELDS:
            raise _too_many_fields()
        options = parse_options_header(self._headers.get(b"content-disposition"))[1]
        if b"name" not in options:
            raise BadRequest("A part of the multipart body has no name in its Content-Disposition")
        # Only a file is decoded by its type.
        media_type = media_type_of(self._headers.get(b"content-type", "application/octet-stream"))
        name = options[b"name"].decode(errors="replace")
        filename = options.get(b"filename", b"").decode(errors="replace")
        media_type = media_type if b"filename" in options else ""
        self.fields.append(Field(name, bytes(self._data), media_type, filename))
        self._headers.clear()
        self._data.clear()

    def _end(self) -> None:
        self.ended = True


def _too_many_fields() -> BadRequest:
    return BadRequest(f"A form or a query may have at most {MAX_FIELDS} fields")
