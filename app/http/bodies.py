"""Read a request's body within the limits, undo its compression, and cut it into TorchServe's inputs."""

import functools
import zlib
from typing import Any

import anyio.to_thread
from starlette.requests import Request

from app.http import forms
from app.http.on_uvicorn.shortcuts import take_whole_body
from app.http.routing import server_of
from app.service.concurrency import off_loop_if_large
from workers import clock
from workers.errors import BadRequest, ClientLeft, TimedOut, TooLarge, Unavailable
from workers.formats import codec, outline
from workers.messages import Field

MAX_UPLOADS = 256  # Unfinished bodies may together hold this many times max_request_size.
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
CODINGS = _WINDOW_BITS.keys()
_NO_CODING = ("", "identity", "utf-8", "utf8")  # Many clients mistake the header for the charset.
_FEWER_VALUES = (
    "Send fewer items at a time, and text in place of token ids. "
    "In LangChain, pass check_embedding_ctx_length=False"
)

_uploading_bytes = 0


async def read_body(request: Request) -> bytes:
    """The body without its Content-Encoding, for a route that makes sense of it itself."""
    return await decompress(request, await read_raw_body(request))


async def parse_json(body: bytes) -> dict[str, Any]:
    return await off_loop_if_large(len(body), _parse_json, body)


def _parse_json(body: bytes) -> dict[str, Any]:
    outline.refuse_many_values(body, _FEWER_VALUES)
    return codec.json_object(body, "The body is not valid JSON")


async def read_fields(request: Request, *, always_decompress: bool = False) -> list[Field]:
    """The body's inputs, and then the query's parameters. Some may share a name: see `inputs`.

    A body that is no form may be for the handler to read, so it is left compressed: see `inputs`.
    """
    body, scope = await read_raw_body(request), request.scope
    headers = dict(scope["headers"])
    content_type, media_type, is_form = _kind_of(headers.get(b"content-type", b""))
    if is_form or always_decompress:
        body = await decompress(request, body)
    if not body or not is_form:
        fields = [Field("body", body, media_type)]
        if body and (b"content-encoding" in headers or media_type != content_type):
            scope["relight.encoded"] = True
    else:
        fields = await off_loop_if_large(len(body), forms.parse_form, body, content_type)
    if scope["query_string"]:
        if body and fields and fields[0].data is body:
            scope["relight.whole_body"] = True
        fields += forms.parse_pairs(scope["query_string"])
    return fields


@functools.lru_cache(maxsize=32)
def _kind_of(header: bytes) -> tuple[str, str, bool]:
    """The Content-Type as text, its media type, and whether that is a form's."""
    media_type = forms.media_type_of(content_type := header.decode("latin-1"))
    return content_type, media_type, media_type.lower() in forms.MEDIA_TYPES


async def read_raw_body(request: Request) -> bytes:
    """The body as it was sent."""
    settings = request.scope["relight.server"].settings
    limit = settings.max_request_size
    if (body := take_whole_body(request.receive)) is not None:
        request.scope["relight.body_read"] = True
        if len(body) > limit:
            raise _too_large(limit)
        return body
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    try:
        with clock.fail_after(settings.upload_timeout):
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


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"The body is larger than max_request_size ({limit} bytes)")


async def decompress(request: Request, body: bytes) -> bytes:
    """Undo any Content-Encoding, and take it out of the headers so that no handler undoes it again.

    The result is never built beyond max_request_size.
    """
    headers = request.scope["headers"]
    named = [
        value.decode("latin-1").strip().lower() for name, value in headers if name == b"content-encoding"
    ]
    coding = ", ".join(each for each in named if each not in _NO_CODING).replace("x-gzip", "gzip")
    if not coding or not body:
        return body
    if coding not in CODINGS:
        raise BadRequest(f"Content-Encoding must be gzip or deflate, not {coding!r:.40}", status=415)
    inflater, limit = zlib.decompressobj(_WINDOW_BITS[coding]), server_of(request).settings.max_request_size
    try:
        body = await anyio.to_thread.run_sync(inflater.decompress, body, limit + 1)
    except zlib.error as error:
        raise BadRequest(f"The body is not {coding}, as its Content-Encoding says: {error}") from None
    if len(body) > limit:
        raise TooLarge(f"Once decompressed, the body is larger than max_request_size ({limit} bytes)")
    if not inflater.eof or inflater.unused_data:
        raise BadRequest(f"The body is not one whole {coding} stream")
    kept = [header for header in headers if header[0] not in (b"content-encoding", b"content-length")]
    request.scope["headers"] = [*kept, (b"content-length", b"%d" % len(body))]
    return body


async def compress(body: bytes, coding: str) -> bytes:
    return await anyio.to_thread.run_sync(zlib.compress, body, zlib.Z_BEST_SPEED, _WINDOW_BITS[coding])
