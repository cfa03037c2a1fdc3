"""gzip and deflate, in requests and in replies."""

import zlib

import anyio.to_thread
from starlette.requests import Request

from app.http.routing import server_of
from workers.errors import BadRequest, TooLarge

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
CODINGS = _WINDOW_BITS.keys()
_NO_CODING = ("", "identity", "utf-8", "utf8")  # Many clients mistake the header for the charset.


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
