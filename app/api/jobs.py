"""Jobs over HTTP: `Prefer: respond-async` on any prediction, and the routes below /jobs."""

import hashlib
import logging
from collections.abc import Sequence

from python_multipart.multipart import parse_options_header
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match

from app.config.listen import Surface
from app.http.bodies import read_raw_body
from app.http.disconnects import unless_client_leaves
from app.http.errors import error_response
from app.http.parameters import query_only
from app.http.replay import Replayed, capture, offline_request
from app.http.responses import json_response
from app.http.routing import Endpoint, RouteNotFound, path_of, preferences, server_of, surfaces_of
from app.jobs import webhooks
from app.jobs.job import MAX_REPLY_BYTES, StoredJob, StoredReply, StoredRequest, Submission, Target
from app.jobs.service import Listing, Wait
from app.server import Server
from app.service.access import Access
from app.service.concurrency import off_loop_if_large
from app.service.management import Arguments
from app.service.predictions import MAX_QUOTED_BYTES
from app.tracing.records import RequestRecord, current_record
from workers.errors import BadRequest, ClientLeft, ServingError, TooLarge, unexpected

log = logging.getLogger("relight.jobs")

MAX_IDEMPOTENCY_KEY_CHARS = 255
# An engine that is given these might make a job of its own.
_NOT_STORED = (b"prefer", webhooks.HEADER.lower().encode())
# A reply may be a page, and the console shares its origin.
_INERT = [(b"content-security-policy", b"sandbox"), (b"x-content-type-options", b"nosniff")]


class _Found(Exception):
    """Stops a route once it knows its model."""


async def submit(request: Request) -> Response:
    """Answers in place of a prediction's own route."""
    jobs, submission = server_of(request).jobs, await _read_submission(request)
    jobs.check(submission)
    try:
        job = await jobs.submit(submission, await _target_of(request, submission.request))
    except ServingError as error:  # A retry gets its job even if the model has gone since.
        if error.status != 404 or not (earlier := await jobs.earlier(submission)):
            raise
        job = earlier
    response = json_response(jobs.document(job), 202)
    location = f"{request.scope.get('root_path', '')}/jobs/{job.id}"
    response.headers.update({"location": location, "preference-applied": "respond-async"})
    return response


async def list_jobs(request: Request) -> Response:
    """List the jobs that this key made, newest first. The management key sees all."""
    if (viewer := _viewer(request)) == "":
        raise ServingError("With authorization off, jobs are listed only on the management port", status=403)
    return json_response(await server_of(request).jobs.list(Listing.parse(request.query_params), viewer))


async def describe_job(request: Request) -> Response:
    """A job's status, times, version and error."""
    return json_response(server_of(request).jobs.document(await _after_waiting(request)))


async def job_result(request: Request) -> Response:
    """The reply that the job's request would have had."""
    job_id = (await _after_waiting(request)).id
    job, reply = await server_of(request).jobs.result(job_id, _viewer(request))
    if reply:
        reply.headers += _INERT
        return Replayed(reply)
    if job.error:
        error = ServingError(job.error["message"], status=job.error["code"])
        error.wire_type = job.error["type"]
        raise error
    if job.status == "cancelled":
        raise ServingError("The job was cancelled, and has no result", status=410)
    raise ServingError(f"The job is still {job.status}; add ?wait=SECONDS to wait for it", status=409)


async def delete_job(request: Request) -> Response:
    """Cancel a job, or remove one that has ended."""
    Arguments.parse(await query_only(request))
    job, removed = await server_of(request).jobs.delete(request.path_params["job_id"], _viewer(request))
    return json_response(job.document() | {"removed": removed})


async def perform(
    server: Server, routes: Sequence[Endpoint], stored: StoredRequest, record: RequestRecord
) -> tuple[StoredReply, ServingError | None]:
    """Run a job's request through its route, as the gateway would have."""
    request, status = _as_request(server, stored), ClientLeft.status
    error: ServingError | None = None
    current_record.set(record)
    try:
        try:
            response = await _route_of(request, routes).endpoint(request)
            limit = record.spec.max_response_size if record.spec else server.settings.max_response_size
            reply = await capture(response, request, min(limit, MAX_REPLY_BYTES))
            if len(reply.body) > MAX_REPLY_BYTES:
                raise TooLarge(f"A job's reply may have at most {MAX_REPLY_BYTES} bytes")
            error = _failure_in(reply, request)
        except Exception as raised:
            error = raised if isinstance(raised, ServingError) else _logged(raised, stored.id)
            reply = await capture(error_response(error, request.scope), request, MAX_REPLY_BYTES)
        status = error.status if error else reply.status
    finally:
        job = record.job
        server.predictions.finish(record, status)
        record.job = job  # The runner asks it whether a handler saw the request.
    if record.spec and b"x-model-version" not in dict(reply.headers):
        reply.headers.append(record.reply_headers()[-1])
    return reply, error


def _logged(error: Exception, request_id: str) -> ServingError:
    log.error("Failed to run a job", exc_info=error, extra={"request": request_id})
    return unexpected(error, request_id)


def _failure_in(reply: StoredReply, request: Request) -> ServingError | None:
    if not reply.complete:
        cause: ServingError = request.scope["relight.broken_off"]
        return cause
    if reply.status >= 400:
        said = reply.body[:MAX_QUOTED_BYTES].decode(errors="replace")
        return ServingError(said or f"The handler answered {reply.status}", status=reply.status)
    return None


async def _read_submission(request: Request) -> Submission:
    scope, keys, headers = request.scope, server_of(request).keys, request.headers
    body = await read_raw_body(request)
    kept = [header for header in keys.without_keys(scope["headers"]) if header[0] not in _NOT_STORED]
    stored = StoredRequest(
        scope["relight.id"], request.method, path_of(scope), scope["query_string"], kept, body
    )
    owner, webhook = keys.name_of(headers.get("authorization")), headers.get(webhooks.HEADER)
    if (key := headers.get("idempotency-key")) is None:
        return Submission(stored, owner, webhook)
    if not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_CHARS:
        raise BadRequest(f"An Idempotency-Key has from 1 to {MAX_IDEMPOTENCY_KEY_CHARS} characters")
    # Behind a gateway, clients that have no key of ours may still have credentials of their own.
    idempotency = _digest(owner.encode(), dict(kept).get(b"authorization", b""), key.encode())
    fingerprint = await off_loop_if_large(len(body), _fingerprint, stored, webhook or "")
    return Submission(stored, owner, webhook, idempotency, fingerprint)


def _fingerprint(request: StoredRequest, webhook: str) -> str:
    """A client that sends a form again makes up a new boundary for it."""
    media_type, options = parse_options_header(dict(request.headers).get(b"content-type", b""))
    body = request.body.replace(options.get(b"boundary", b""), b"")
    return _digest(
        request.method.encode(), request.path.encode(), request.query, media_type, webhook.encode(), body
    )


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


async def _target_of(request: Request, stored: StoredRequest) -> Target:
    """Each protocol names its model in its own way, so the route runs until it has found it."""
    server, scope = server_of(request), request.scope
    if name := request.path_params.get("workflow_name"):
        return Target((await server.workflows.find(name)).name, is_workflow=True)

    def stop(name: str, version: str | None) -> None:
        raise _Found(Target(name, version))

    trial = _as_request(server, stored)
    trial.scope.update(route=scope["route"], path_params=scope["path_params"])
    record = RequestRecord("", "", [], stored.id)
    record.on_found = stop
    token = current_record.set(record)
    try:
        await scope["route"].endpoint(trial)
    except _Found as found:
        target: Target = found.args[0]
        return target
    finally:
        current_record.reset(token)
    raise BadRequest("This request runs no model, so it cannot be a job")


def _as_request(server: Server, stored: StoredRequest) -> Request:
    scope = {
        "type": "http",
        "method": stored.method,
        "path": stored.path,
        "query_string": stored.query,
        "headers": stored.headers,
        "relight.server": server,
        "relight.id": stored.id,
        "relight.surfaces": ~Surface(0),
    }
    return offline_request(scope, stored.body)


def _route_of(request: Request, routes: Sequence[Endpoint]) -> Endpoint:
    for route in routes:
        if route.as_job and (found := route.matches(request.scope))[0] is Match.FULL:
            request.scope.update(found[1], route=route)
            return route
    raise RouteNotFound("This release has no route for the job's request")


async def _after_waiting(request: Request) -> StoredJob:
    preferred = {"wait": preferences(request.scope).get("wait")}
    wait_s = Wait.parse(preferred | dict(request.query_params)).wait
    waiting = server_of(request).jobs.get(request.path_params["job_id"], _viewer(request), wait_s)
    return await (unless_client_leaves(request.receive, waiting) if wait_s else waiting)


def _viewer(request: Request) -> str | None:
    """The name of the caller's key, or None for management. With no keys, whoever reaches its port is."""
    keys = server_of(request).keys
    if keys.allows(Access.CHANGE, None):
        return None if Surface.MANAGEMENT in surfaces_of(request.scope) else ""
    return None if (name := keys.name_of(request.headers.get("authorization"))) == "management" else name
