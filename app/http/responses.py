"""JSON responses, and the one place where an error becomes one."""

from typing import Any

from starlette.responses import Response

from app.http.pacing import RETRY_AFTER_S
from app.http.routing import MethodNotAllowed
from workers.errors import ServingError, Unavailable
from workers.formats import codec


def json_response(value: Any, status: int = 200) -> Response:
    return Response(codec.dumps(value) + b"\n", status, media_type="application/json")


def error_response(error: ServingError, path: str) -> Response:
    document: dict[str, Any] = {"code": error.status, "type": error.wire_type, "message": error.message}
    if path.startswith("/v2"):
        document["error"] = error.message  # Where clients of the Open Inference Protocol look.
    response = json_response(document, error.status)
    if isinstance(error, Unavailable):
        response.headers["retry-after"] = str(RETRY_AFTER_S)
    elif isinstance(error, MethodNotAllowed):
        response.headers["allow"] = ", ".join(error.allowed)
    elif error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response
