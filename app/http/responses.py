"""JSON responses, and the one place where an error becomes one."""

from typing import Any

from starlette.responses import Response

from app.http.pacing import RETRY_AFTER_S
from app.http.routing import MethodNotAllowed
from workers.errors import ServingError, Unavailable, client_error_type
from workers.formats import codec

_NEW_ROUTES = ("/v2/", "/console/")
_OURS = (b"content-type", b"content-length", b"transfer-encoding", b"connection")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(codec.dumps(value) + b"\n", status, media_type="application/json")


def error_response(error: ServingError, path: str) -> Response:
    document: dict[str, Any] = {"code": error.status, "type": error.wire_type, "message": error.message}
    # A handler's refusal has TorchServe's misleading type, which only TorchServe's own routes keep.
    if error.status < 500 and error.wire_type == ServingError.wire_type and path.startswith(_NEW_ROUTES):
        document["type"] = client_error_type(error.status)
    if path.startswith("/v2"):
        document["error"] = error.message  # Where clients of the Open Inference Protocol look.
    response = json_response(document, error.status)
    response.raw_headers += [header for header in error.headers if header[0] not in _OURS]
    if isinstance(error, Unavailable):
        response.headers.setdefault("retry-after", str(RETRY_AFTER_S))
    elif isinstance(error, MethodNotAllowed):
        response.headers["allow"] = ", ".join(error.allowed)
    elif error.status == 401:
        response.headers.setdefault("www-authenticate", "Bearer")
    return response
