"""The one place where an error becomes a gRPC status."""

import re
from collections.abc import Iterable

from grpc import StatusCode

from app.registry.errors import ModelApiOff
from app.service.access import InvalidKey
from workers.errors import Header, ServingError

# Clients refuse more than 8 KiB of trailers, and percent-encoding can triple the text.
MAX_DETAILS_BYTES = 2000
MAX_HEADERS_BYTES = 1500

_METADATA_NAME = re.compile(rb"(?!grpc-|content-|(?:te|connection|transfer-encoding)$)[a-z0-9_.-]+(?<!-bin)")
_METADATA_VALUE = re.compile(rb"[ -~]*")

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.ABORTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    416: StatusCode.OUT_OF_RANGE,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
    507: StatusCode.RESOURCE_EXHAUSTED,  # Out of memory, and what a handler's 413 becomes.
}


def code_of(error: ServingError) -> StatusCode:
    # TorchServe's clients expect this for both, though over HTTP they are 405 and 400.
    if isinstance(error, ModelApiOff) or (isinstance(error, InvalidKey) and error.status != 401):
        return StatusCode.PERMISSION_DENIED
    # A PredictionException has the server's type whatever its status, and its clients know it by `other`.
    if error.status in (415, 422) and error.wire_type != ServingError.wire_type:
        return StatusCode.INVALID_ARGUMENT
    other = StatusCode.FAILED_PRECONDITION if 400 <= error.status < 500 else StatusCode.INTERNAL
    return _CODES.get(error.status, other)


def trailers_of(headers: Iterable[Header]) -> list[tuple[str, str]]:
    """A handler's headers, as far as gRPC's metadata can hold them."""
    trailers, room = [], MAX_HEADERS_BYTES
    for name, value in headers:
        cost = len(name) + len(value) + 32  # HTTP/2 counts a header so.
        if _METADATA_NAME.fullmatch(name) and _METADATA_VALUE.fullmatch(value) and cost <= room:
            trailers.append((name.decode(), value.decode()))
            room -= cost
    return trailers


def details_of(error: ServingError) -> str:
    """Never empty, since Triton's streams take an empty message for success."""
    text = (error.message or error.wire_type).encode(errors="replace")
    if len(text) > MAX_DETAILS_BYTES:
        half = MAX_DETAILS_BYTES // 2
        text = text[:half] + b" ... " + text[-half:]  # The end has the request's id.
    return text.decode(errors="ignore")
