"""Read a request's body within the limits, and cut it into the inputs that TorchServe would."""

import asyncio
import codecs
import re
from typing import Any
from urllib.parse import unquote_to_bytes

import anyio
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from app.http.on_uvicorn.shortcuts import body_has_arrived
from app.http.routing import server_of
from workers.errors import BadRequest, ClientLeft, TimedOut, TooLarge, Unavailable
from workers.messages import Field

MAX_FIELDS = 1000
MAX_UPLOADS = 256  # Unfinished bodies may together hold this many times max_request_size.
_PARSE_INLINE_BYTES = 2**16  # A larger form is parsed off the event loop.
_URLENCODED = "application/x-www-form-urlencoded"
_STARTS_LIKE_A_FORM = re.compile(rb"[^\x00-\x20=]+=")

_uploading_bytes = 0


async def read_body(request: Request) -> bytes:
    settings = server_of(request).settings
    limit = settings.max_request_size
    if body_has_arrived(request.receive):
        return await _gather(request, limit)
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    try:
        async with asyncio.timeout(settings.upload_timeout):
            return await _gather(request, limit)
    except TimeoutError:
        message = f"The body did not arrive within upload_timeout ({settings.upload_timeout:g} s)"
        raise TimedOut(message, status=408) from None


async def _gather(request: Request, limit: int) -> bytes:
    global _uploading_bytes
    chunks, size = [], 0
    try:
        while True:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            chunks.append(chunk := message.get("body", b""))
            size += len(chunk)
            _uploading_bytes += len(chunk)
            if size > limit:
                raise _too_large(limit)
            if not message.get("more_body"):
                request.scope["relight.body_read"] = True
                return b"".join(chunks)
            if _uploading_bytes > MAX_UPLOADS * limit:
                raise Unavailable(f"Unfinished uploads already hold {MAX_UPLOADS} times max_request_size")
    finally:
        _uploading_bytes -= size


async def read_fields(request: Request) -> list[Field]:
    """The body's inputs, and then the query's parameters, which never displace them."""
    body = await read_body(request)
    content_type = dict(request.scope["headers"]).get(b"content-type", b"").decode("latin-1")
    media_type = _media_type(content_type)
    if not body or media_type.lower() not in (_URLENCODED, "multipart/form-data"):
        fields = [Field("body", body, media_type)]
    elif len(body) > _PARSE_INLINE_BYTES:
        fields = await anyio.to_thread.run_sync(parse_form, body, content_type)
    else:
        fields = parse_form(body, content_type)
    if query := request.scope["query_string"]:
        # Handlers read `data` before `body`.
        taken = {field.name for field in fields} | ({"data", "body"} if body else set())
        fields += [field for field in _parse_pairs(query) if field.name not in taken]
    return fields


def parse_form(body: bytes, content_type: str) -> list[Field]:
    if content_type.lower().startswith("multipart/"):
        return _parse_multipart(body, content_type)
    # `curl -d` and `--data-binary` call any body a form.
    stripped = body.removeprefix(codecs.BOM_UTF8).strip()
    if stripped[:1] + stripped[-1:] in (b"{}", b"[]"):
        return [Field("body", body, "application/json")]
    return _parse_pairs(body) if _STARTS_LIKE_A_FORM.match(body) else [Field("body", body)]


def _media_type(content_type: str) -> str:
    """In the client's case: TorchServe's handlers get the bytes of an `Application/JSON` body."""
    return content_type.partition(";")[0].strip()


def _parse_pairs(text: bytes) -> list[Field]:
    if text.count(b"&") >= MAX_FIELDS:
        raise _too_many_fields()
    pairs = (pair.partition(b"=") for pair in text.replace(b"+", b" ").split(b"&"))
    return [
        Field(unquote_to_bytes(name).decode(errors="replace"), unquote_to_bytes(value))
        for name, equals, value in pairs
        if equals
    ]


def _parse_multipart(body: bytes, content_type: str) -> list[Field]:
    """Not Starlette's `form()`, which turns a part without a filename into text and loses its bytes."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise BadRequest("The multipart Content-Type names no boundary")
    parts = _Parts()
    try:
        MultipartParser(boundary, parts.callbacks).write(body)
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
        media_type = _media_type(self._headers.get(b"content-type", "application/octet-stream"))
        name = options[b"name"].decode(errors="replace")
        self.fields.append(Field(name, bytes(self._data), media_type if b"filename" in options else ""))
        self._headers.clear()
        self._data.clear()

    def _end(self) -> None:
        self.ended = True


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"The body is larger than max_request_size ({limit} bytes)")


def _too_many_fields() -> BadRequest:
    return BadRequest(f"A form or a query may have at most {MAX_FIELDS} fields")
