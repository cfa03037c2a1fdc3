"""The routes below /failures. A failure's text, and searching in it, need the management key."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, TypeVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from app.failures.store import MAX_FAILURES, NotFound, Store
from app.failures.stored import Kind
from app.failures.tables import StoreError
from app.http.parameters import may_see_secrets
from app.http.responses import json_response
from app.http.routing import server_of
from app.service.access import Access
from app.service.documents import WITHHELD
from app.service.management import ReadArguments
from workers.errors import ServingError, Unavailable

T = TypeVar("T")
Text = Annotated[str, Field(max_length=1000)]


class FailureNotFound(ServingError):
    status = 404
    wire_type = "ResourceNotFoundException"


class Search(ReadArguments):
    q: Text | None = None
    model: Text | None = None
    version: Text | None = None
    kind: Kind | None = None
    request_id: Text | None = None
    since: datetime | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_FAILURES)] = 100
    offset: Annotated[int, Field(ge=0, le=MAX_FAILURES)] = 0


async def list_failures(request: Request) -> Response:
    """List the stored failures, the latest first, and say when the server started."""
    server, asked = server_of(request), Search.parse(request.query_params)
    secrets = may_see_secrets(request)
    if asked.q and not secrets:  # Whether a search matches would give the text away, a letter at a time.
        server.keys.check(Access.TRACEBACKS, request.headers.get("authorization"))
        raise ServingError("The parameter q searches the text, which is not shown on this port", status=403)
    since = asked.since and asked.since.replace(tzinfo=asked.since.tzinfo or UTC)

    def search(store: Store) -> Response:
        page = store.search(
            asked.q or "",
            model=asked.model or "",
            version=asked.version or "",
            kind=asked.kind or "",
            request=asked.request_id or "",
            since=since.timestamp() if since else 0,
            limit=asked.limit,
            offset=asked.offset,
        )
        document = {
            "failures": [failure.document(secrets=secrets) for failure in page.failures],
            "total": page.total,
            "server": server.failures.describe_server(store.ends()),
        }
        if warning := server.failures.warning:
            document["warning"] = warning if secrets else f"Trouble with the store of failures. {WITHHELD}"
        return json_response(document)

    return await _read(request, search)


async def describe_failure(request: Request) -> Response:
    """One failure, by its id or by the id of a request that met it."""
    failure = await _read(request, lambda store: store.get(request.path_params["failure_id"]))
    return json_response(failure.document(secrets=may_see_secrets(request)))


async def _read(request: Request, query: Callable[[Store], T]) -> T:
    try:
        return await server_of(request).failures.read(query)
    except NotFound as error:
        raise FailureNotFound(str(error)) from None
    except StoreError as error:
        cause = str(error) if may_see_secrets(request) else WITHHELD
        raise Unavailable(f"The store of failures cannot be read. {cause}") from None
