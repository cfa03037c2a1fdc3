"""Undo a prediction's compression and charset, unless its handler reads the body for itself.

TorchServe undoes neither, so handlers written for it do that on their own and must get the bytes as sent.
"""

import re

from starlette.requests import Request

from app.http.compression import decompress
from workers.errors import BadRequest
from workers.messages import Field
from workers.pools.pool import Pool

# Python has codecs that are no charsets, and some take quadratic time. UTF-8 needs nothing done.
_CHARSET = re.compile(
    r';\s*charset="?(utf-(?:16|32)(?:[lb]e)?|iso-8859-\d\d?|latin-?1|(?:windows-|cp)125\d|koi8-[ru]'
    r'|shift[_-]jis|euc-(?:jp|kr)|gbk|gb2312|gb18030|big5)"?\s*(?:;|$)',
    re.IGNORECASE,
)


async def transcode(request: Request, body: Field, pool: Pool, envelope: str | None) -> Field:
    """`envelope` is the route's."""
    is_text = body.content_type == "application/json" or body.content_type.startswith("text/")
    declared = _CHARSET.search(request.headers.get("content-type", "")) if is_text else None
    if not declared and "content-encoding" not in request.headers:
        return body
    if pool.spec.envelope in (None, "body"):
        reader = (await pool.described()).reader
        is_parsed = envelope or (is_text and pool.spec.decode_input)
        if reader == "handler" or (reader == "plain" and not is_parsed):
            return body
    data = await decompress(request, body.data)
    if declared:
        try:
            data = data.decode(declared[1]).encode()
        except (LookupError, UnicodeError):
            raise BadRequest(f"The body is not {declared[1]} text, as its Content-Type says") from None
    return body._replace(data=data)
