"""Fit a request's inputs to its model, and refuse a request of which the handler would see only a part."""

from starlette.requests import Request

from app.http.forms import refuse_repeats
from app.http.transcoding import transcode
from ts._rows import PAYLOAD_NAMES
from workers.errors import BadRequest
from workers.messages import Field
from workers.pools.pool import Pool

_READ_BESIDE = ("parameters", "target")  # Hub models and explanations read these beside the payload.


async def fit_fields(request: Request, fields: list[Field], pool: Pool, envelope: str | None) -> list[Field]:
    """The fields as this model is to get them. `envelope` is the route's. Raises BadRequest."""
    if "relight.encoded" in request.scope:
        fields = [await transcode(request, fields[0], pool, envelope), *fields[1:]]
    if len(fields) <= 1:
        return fields
    try:
        row = _beside_whole_body(fields) if "relight.whole_body" in request.scope else fields
        refuse_repeats(row)
    except BadRequest:
        if (
            await pool.described()
        ).reader == "typed":  # A list parameter takes them all, and any other refuses them.
            return fields
        raise
    if (
        len(row) < len(fields) and (await pool.described()).reader == "typed"
    ):  # It may have a parameter named `body`.
        return fields
    await refuse_unread_files(row, pool)
    return row


async def refuse_unread_files(fields: list[Field], pool: Pool) -> None:
    """Built-in handlers, hub models and envelopes read only `data`, or else `body`. Raises BadRequest."""
    if not (payloads := [field.name for field in fields if field.name in PAYLOAD_NAMES and field.data]):
        return
    files = [field.name for field in fields if field.name not in _READ_BESIDE and _is_file(field)]
    if len(set(files)) < 2 or (reader := (await pool.described()).reader) == "typed":
        return
    if pool.spec.envelope or reader == "relight" or (reader == "plain" and "body" in payloads):
        unread = next(name for name in files if name != payloads[0])
        raise BadRequest(
            f"Model {pool.spec.label} reads one file, and the request has {unread!r:.80} beside "
            f"{payloads[0]!r}; send each in a request of its own"
        )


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
