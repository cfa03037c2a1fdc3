"""Errors that a client can be told about. Each knows its status and TorchServe's name for it."""

import re
from collections.abc import Sequence
from http.client import responses
from typing import Any

Header = tuple[bytes, bytes]

MAX_PROBLEMS = 10  # The most that one refusal names. The rest are counted.


class ServingError(Exception):
    """The message goes to the caller as it is, so for a prediction it holds no traceback or path."""

    status = 500
    wire_type = "InternalServerException"  # TorchServe clients match on these strings.

    def __init__(self, message: str, *, status: int | None = None, headers: Sequence[Header] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.headers = headers  # For the response, where the protocol has headers.
        if status is not None:
            self.status = status
        if 400 <= self.status < 500 and self.wire_type == ServingError.wire_type:
            self.wire_type = client_error_type(self.status)

    def document(self) -> dict[str, Any]:
        """As TorchServe's API writes an error."""
        return {"code": self.status, "type": self.wire_type, "message": self.message}


def unexpected(error: BaseException, request_id: str = "") -> ServingError:
    """What a client is told of a fault in the server itself. The caller logs the cause."""
    which = f" (request {request_id})" if request_id else ""
    return ServingError(f"The server met an unexpected {type(error).__name__}{which}")


def client_error_type(status: int) -> str:
    """The name of a 4xx that has no class of its own, such as TooManyRequestsException."""
    return re.sub(r"\W", "", responses.get(status, "Bad Request").title()) + "Exception"


class BadRequest(ServingError):
    status = 400
    wire_type = "BadRequestException"


class InvalidModel(ServingError):
    """An archive or its configuration cannot be used."""

    status = 400
    wire_type = "InvalidModelException"


class ModelNotFound(ServingError):
    status = 404
    wire_type = "ModelNotFoundException"


class SequenceLost(ServingError):
    """Not a 503, which clients retry: this sequence will never be served again."""

    status = 409
    wire_type = "ConflictStatusException"


class TooLarge(ServingError):
    status = 413
    wire_type = "RequestEntityTooLargeException"


class ClientLeft(ServingError):
    status = 499
    wire_type = "ClientClosedRequestException"

    def __init__(self) -> None:
        super().__init__("The client closed the connection")


class WorkerDied(ServingError):
    """The request was in hand, and may or may not be the cause."""


class ProcessLost(ServingError):
    def __init__(self, request_id: str = "") -> None:
        which = f"request {request_id}" if request_id else "this request"
        super().__init__(f"The server process that had {which} has died; the log has the cause")


class Unavailable(ServingError):
    """The model cannot take the request now. The handler never saw it, so it is safe to retry."""

    status = 503
    wire_type = "ServiceUnavailableException"


class QueueFull(Unavailable):
    """The model works, and has more to do than it can take."""


class Preempted(Unavailable):
    """For a background request."""

    def __init__(self) -> None:
        super().__init__("The request gave way to a client's")


class TimedOut(ServingError):
    status = 504
    wire_type = "RequestTimeoutException"
