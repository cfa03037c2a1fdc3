"""gzip and deflate, which clients of the Open Inference Protocol may use in both directions."""

import zlib

import anyio.to_thread

from workers.errors import BadRequest, TooLarge

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
CODINGS = _WINDOW_BITS.keys()


async def decompress(body: bytes, coding: str, limit: int) -> bytes:
    """`limit` is on the result, which is never built beyond it."""
    if coding not in CODINGS:
        raise BadRequest(f"Content-Encoding must be gzip or deflate, not {coding!r:.40}", status=415)
    inflater = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        body = await anyio.to_thread.run_sync(inflater.decompress, body, limit + 1)
    except zlib.error as error:
        raise BadRequest(f"The body is not {coding}, as its Content-Encoding says: {error}") from None
    if len(body) > limit:
        raise TooLarge(f"Once decompressed, the body is larger than max_request_size ({limit} bytes)")
    if not inflater.eof or inflater.unused_data:
        raise BadRequest(f"The body is not one whole {coding} stream")
    return body


async def compress(body: bytes, coding: str) -> bytes:
    return await anyio.to_thread.run_sync(zlib.compress, body, zlib.Z_BEST_SPEED, _WINDOW_BITS[coding])
