"""A stored failure, and what the API and the commands show of it."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from app.failures.origin import Origin
from workers.failures import Failure

# The last two are the server's own. They name a model only if one is suspected.
Kind = Literal["load", "handler", "timeout", "death", "stall", "crash", "freeze"]
# A shadow's copy of a request, a step of a sequence, or a call that another model made.
Role = Literal["", "shadow", "sequence", "call"]
Document = dict[str, Any]


class StoredFailure(BaseModel):
    """A failure and its repeats. All but the count and the first time describe the latest of them."""

    id: str
    model: str = ""
    version: str = ""
    kind: Kind
    type: str
    message: str = ""
    location: str = ""  # "file:line". For a timeout, it is the line that the handler was stuck on.
    traceback: str = ""
    missing_package: str = ""
    time: float
    first_time: float
    count: int = 1
    request_ids: list[str] = []  # The guilty request's, or its whole batch's.
    client_request_ids: list[str] = []  # Their X-Request-ID headers.
    role: Role = ""
    versions: dict[str, str] = {}  # Of Python, relight and the main libraries.
    origin: Origin | None = None
    kept: int = 0  # For how many of the repeats the store has the requests.
    not_kept: str = ""  # Why it lacks those of the latest, as a sentence.

    @property
    def label(self) -> str:
        return f"{self.model}/{self.version}" if self.version else self.model

    def document(self, *, secrets: bool) -> Document:
        """`secrets` is for holders of the management key. It adds the text, the paths and the versions."""
        document: Document = {
            "id": self.id,
            "time": timestamp(self.time),
            "firstTime": timestamp(self.first_time),
            "count": self.count,
            **({"modelName": self.model} if self.model else {}),
            **({"modelVersion": self.version} if self.version else {}),
            "kind": self.kind,
            "type": self.type,
            **({"requestId": self.request_ids[0]} if self.request_ids else {}),
            "requestIds": self.request_ids,
            **({"role": self.role} if self.role else {}),
            "keptRequests": self.kept,
            **({"notKept": self.not_kept} if self.not_kept else {}),
        }
        if not secrets:
            return document
        return document | {
            **describe_cause(self),
            "clientRequestIds": self.client_request_ids,
            "versions": self.versions,
            **({"source": self.origin.source, "codeDigest": self.origin.digest} if self.origin else {}),
        }


def describe_cause(failure: Failure | StoredFailure) -> Document:
    """The fields that need the management key, as both `/failures` and a model's description give them."""
    file, _, line = failure.location.rpartition(":")
    return {
        "message": failure.message,
        **({"file": file, "line": int(line)} if line.isdecimal() else {}),
        **({"missingPackage": failure.missing_package} if failure.missing_package else {}),
        "traceback": failure.traceback,
    }


def timestamp(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
