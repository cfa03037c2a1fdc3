"""One request from its arrival to the end of its reply, whatever protocol it came by."""

import functools
import logging
import random
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

from workers.errors import ClientLeft
from workers.job import Job
from workers.messages import Headers
from workers.spec import ModelSpec

log = logging.getLogger("relight")

_CLIENT_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
# Our own generator: a handler's `random.seed` cannot repeat ids, and unlike uuid4 it keeps the GIL.
_random = random.Random()


def new_request_id() -> str:
    """A version 4 UUID."""
    text = _random.getrandbits(128).to_bytes(16).hex()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}"


class RequestRecord:
    """The protocol makes it current, `Predictions` fills it in, and metrics, traces and the log read it."""

    # One is made for every request, so what starts out empty lives on the class.
    client_id = ""  # The client's X-Request-ID. Handlers never get it as their id: it may not be unique.
    spec: ModelSpec | None = None  # The version that was chosen to answer.
    submitted = 0  # How many of its parts got as far as a queue, which may have refused them.
    job: Job | None = None  # The last that a queue accepted.
    first_piece_s = 0.0  # It stays 0 unless the reply is a stream.
    parent: "RequestRecord | None" = None  # Of a workflow's node, the workflow's.
    low_priority: bool = False  # It holds for each request that is submitted under this record.
    # If set, it is told the model's name and any version that the client named, once they have been found.
    on_found: Callable[[str, str | None], None] | None = None
    span: Any = None
    # The pattern that an HTTP request's path matched, and its scheme. They are set only for traces.
    route = scheme = ""

    def __init__(self, method: str, path: str, headers: Headers, request_id: str = "") -> None:
        self.method = method
        self.path = path
        self.headers = headers
        self.id = request_id or new_request_id()
        self.arrived = time.monotonic()
        for name, value in headers:
            if name == b"x-request-id" and _CLIENT_ID.fullmatch(value):
                self.client_id = value.decode()
            elif name == b"x-priority" and value.strip().lower() == b"low":
                self.low_priority = True  # Other values are ignored: clients may have their own use for them.

    def reply_headers(self) -> Headers:
        headers = [(b"x-request-id", (self.client_id or self.id).encode())]
        if self.client_id:
            headers.append((b"x-relight-request-id", self.id.encode()))
        if self.spec is not None:
            headers.append((b"x-model-version", _as_header(self.spec.version)))
        return headers

    def final_status(self, sent: int, complete: bool) -> int:
        """A stream's status goes out before its fate is known. This is the one that it would have had."""
        error = self.job and self.job.error
        if sent >= 400 or (complete and (error is None or isinstance(error, ClientLeft))):
            return sent
        return error.status if error else ClientLeft.status

    def explains_failure(self, status: int) -> bool:
        """Whether to log it even with no access log. A failure's own line lacks the client's id."""
        return bool(self.client_id and status >= 500 and (self.job or status == 500))

    def log(self, status: int) -> None:
        seconds = {"duration_ms": time.monotonic() - self.arrived, "first_piece_ms": self.first_piece_s}
        if self.job is not None:
            seconds |= {"queue_ms": self.job.queue_s, "handler_ms": self.job.handler_s}
        fields: dict[str, object] = {"status": status}
        if self.spec is not None:
            fields |= {"model_name": self.spec.name, "model_version": self.spec.version}
        fields |= {name: round(value * 1000, 2) for name, value in seconds.items() if value}
        if self.client_id:
            fields["client_request_id"] = self.client_id
        if self.span is not None:
            fields["trace_id"] = f"{self.span.get_span_context().trace_id:032x}"
        # The query is left out, since it may hold a signed URL.
        log.info("%s %s %d", self.method, self.path, status, extra={"request": self.id, "fields": fields})


current_record: ContextVar[RequestRecord | None] = ContextVar("relight.record", default=None)


@functools.lru_cache(maxsize=4096)
def _as_header(version: str) -> bytes:
    """A version may be any printable text. It is given as it would stand in a URL's path."""
    return quote(version, safe="+:@=,").encode()
