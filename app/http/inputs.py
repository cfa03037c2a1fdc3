"""Fit a request's inputs to its model, and refuse a request of which the handler would see only a part."""

import functools
from encodings import aliases, normalize_encoding

from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from app.http.bodies import decompress
from app.http.forms import refuse_repeats
from app.service.concurrency import off_loop_if_large
from app.service.predictions import described
from ts._rows import PAYLOAD_NAMES
from workers.errors import BadRequest
from workers.messages import Field
from workers.pools.pool import Pool

_READ_BESIDE = ("parameters", "target")  # They go with the payload, and are no second file.
# Python's own table of charsets. Its other codecs, such as punycode, can take quadratic time.
_CHARSETS = {name: name for name in (*aliases.aliases.values(), "koi8_u")} | aliases.aliases


async def fit_fields(
    request: Request, fields: list[Field], pool: Pool, envelope: str | None = None, consumed: str = ""
) -> list[Field]:
    """The fields as this model is to get them. Raises BadRequest.

    `envelope` is the route's, and `consumed` is a field that the route has read for itself.
    """
    if "relight.encoded" in request.scope:
        fields = [await _transcode(request, fields[0], pool, envelope), *fields[1:]]
    if consumed and (known := await described(pool)).native and consumed not in known.parameters:
        fields = [field for field in fields if field.name != consumed]
    if len(fields) <= 1:
        return fields
    try:
        row = _beside_whole_body(fields) if "relight.whole_body" in request.scope else fields
        refuse_repeats(row)
    except BadRequest:
        if await _is_typed(pool):  # A list parameter takes them all, and any other refuses them.
            return fields
        raise
    if len(row) < len(fields) and await _is_typed(pool):  # It may have a parameter named `body`.
        return fields
    await refuse_unread_files(row, pool)
    return row


async def refuse_unread_files(fields: list[Field], pool: Pool) -> None:
    """Built-in handlers and envelopes read only `data`, or else `body`. Raises BadRequest."""
    if not (payloads := [field.name for field in fields if field.name in PAYLOAD_NAMES and field.data]):
        return
    files = [field.name for field in fields if field.name not in _READ_BESIDE and _is_file(field)]
    if len(set(files)) < 2 or (reader := (await described(pool)).reader) == "typed":
        return
    if pool.spec.envelope or reader == "relight" or (reader == "plain" and "body" in payloads):
        unread = next(name for name in files if name != payloads[0])
        raise BadRequest(
            f"Model {pool.spec.label} reads one file, and the request has {unread!r:.80} beside "
            f"{payloads[0]!r}; send each in a request of its own"
        )


async def _is_typed(pool: Pool) -> bool:
    return (await described(pool)).reader == "typed"


async def _transcode(request: Request, body: Field, pool: Pool, envelope: str | None) -> Field:
    """Undo the body's compression and charset, unless the handler reads the body for itself.

    TorchServe undoes neither, so handlers written for it do that on their own and must get the bytes as sent.
    """
    is_text = body.content_type == "application/json" or body.content_type.startswith("text/")
    charset = _charset_in(request.headers["content-type"]) if is_text else ""
    if not charset and "content-encoding" not in request.headers:
        return body
    if pool.spec.envelope in (None, "body"):
        reader = (await described(pool)).reader
        is_parsed = envelope or (is_text and pool.spec.decode_input)
        if reader == "handler" or (reader == "plain" and not is_parsed):
            return body
    data = await decompress(request, body.data)
    if charset:
        data = await off_loop_if_large(len(data), _as_utf8, data, charset)
    return body._replace(data=data)


def _as_utf8(data: bytes, charset: str) -> bytes:
    try:
        return data.decode(_CHARSETS[normalize_encoding(charset)]).encode()
    except LookupError:
        raise BadRequest(f"The charset {charset!r:.40} is not known; send UTF-8", status=415) from None
    except UnicodeError:
        raise BadRequest(f"The body is not {charset} text, as its Content-Type says") from None


@functools.lru_cache(maxsize=32)
def _charset_in(content_type: str) -> str:
    """It is empty if the text is UTF-8 already."""
    charset = parse_options_header(content_type)[1].get(b"charset", b"").decode("latin-1").lower()
    return "" if _CHARSETS.get(normalize_encoding(charset)) in ("utf_8", "ascii") else charset


def _beside_whole_body(fields: list[Field]) -> list[Field]:
    """A body that is no form, and the query. TorchServe's clients count on the body to win over `?body=`."""
    body, *query = fields
    if any(field.name == "data" for field in query):  # Handlers read `data` before `body`.
        raise BadRequest("The query's 'data' would take the place of the request's body; send only one")
    return [body, *(field for field in query if field.name != "body")]


def _is_file(field: Field) -> bool:
    if field.filename or field.name in PAYLOAD_NAMES:
        return bool(field.data)
    try:
        field.data.decode()
    except UnicodeDecodeError:  # gRPC's inputs have no file names.
        return True
    return False
