"""What is kept of a job, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from app.failures.stored import timestamp
from workers.description import Json
from workers.errors import ServingError
from workers.messages import Headers

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

MAX_ATTEMPTS = 3  # Of a job that may be repeated, and whose server or worker keeps dying under it.
MAX_REPLY_BYTES = 2**29  # Both databases take a value of about twice this.
_WORKFLOW = "workflow:"  # No model's name has a colon.


class JobNotFound(ServingError):
    status = 404
    wire_type = "ResourceNotFoundException"

    def __init__(self) -> None:
        super().__init__("There is no such job: it has expired or been removed, or another key made it")


class Interrupted(ServingError):
    wire_type = "JobInterruptedException"

    @classmethod
    def because(cls, cause: str) -> "Interrupted":
        return cls(
            f"The job was interrupted: {cause}. It is not run again, since its handler may have acted on it. "
            "If the handler can safely run a request twice, set `splitFailedBatches: true`"
        )


class StorageFull(ServingError):
    status = 507
    wire_type = "InsufficientStorageException"


class Target(NamedTuple):
    """What a job waits for. With no version, the model's default or its split decides when the job starts."""

    name: str
    version: str | None = None
    is_workflow: bool = False

    @property
    def queue(self) -> str:
        """Its name in the store."""
        if self.is_workflow:
            return _WORKFLOW + self.name
        return self.name if self.version is None else f"{self.name}/{self.version}"

    @classmethod
    def of(cls, queue: str) -> "Target":
        name, slash, version = queue.partition("/")
        return cls(name.removeprefix(_WORKFLOW), version if slash else None, name.startswith(_WORKFLOW))


@dataclass(frozen=True)
class StoredRequest:
    id: str
    method: str
    path: str
    query: bytes
    headers: Headers  # None of them holds a key of the server's.
    body: bytes


@dataclass
class StoredReply:
    status: int = 0
    headers: Headers = field(default_factory=list)
    body: bytes = b""
    pieces: list[int] | None = None  # The length of each, if it was a stream.
    complete: bool = False  # A stream that broke off is not.


@dataclass(frozen=True)
class Submission:
    request: StoredRequest
    owner: str  # The name of the key that made it, or nothing.
    webhook: str | None
    # Digests of the Idempotency-Key and of the request, if it has that header.
    idempotency: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredJob:
    """A row of the table of jobs. Times are in seconds since the epoch."""

    number: int = 0  # Its place in the order of arrival.
    id: str
    owner: str
    queue: str
    request_id: str
    size: int  # In bytes: of its request until it ends, and then of its reply.
    created: float
    status: Status = "queued"
    started: float | None = None
    ended: float | None = None
    version: str | None = None  # The one that ran it.
    error: Json | None = None
    attempts: int = 0
    runner: str | None = None  # The server that is running it.
    repeatable: bool = False
    idempotency: str | None = None
    fingerprint: str | None = None
    webhook: str | None = None
    webhook_due: float | None = None
    webhook_attempts: int = 0
    webhook_error: str | None = None  # Of the last attempt.

    def document(self) -> Json:
        """As the API and a webhook show it."""
        target = Target.of(self.queue)
        document = {
            "id": self.id,
            "status": self.status,
            "workflow" if target.is_workflow else "model": target.name,
            "version": self.version or target.version,
            "request_id": self.request_id,
            "created_at": _as_text(self.created),
            "started_at": _as_text(self.started),
            "finished_at": _as_text(self.ended),
            "attempts": self.attempts,
            "error": self.error,
        }
        return document | {"webhook": self._delivery()} if self.webhook else document

    def _delivery(self) -> Json:
        is_over = self.ended is not None and self.webhook_due is None
        status = "pending" if not is_over else "failed" if self.webhook_error else "delivered"
        return {"status": status, "attempts": self.webhook_attempts, "error": self.webhook_error}


def _as_text(moment: float | None) -> str | None:
    return None if moment is None else timestamp(moment)
