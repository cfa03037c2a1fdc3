"""TorchServe's inference API."""

from starlette.requests import Request
from starlette.responses import Response

from app.http.bodies import read_fields
from app.http.replies import answer
from app.http.routing import Endpoint, Surface, server_of
from app.service.access import Access
from workers.handling.envelopes import can_open
from workers.messages import Field, Headers
from workers.messages import Request as Work

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]  # TorchServe predicts on any, and `curl -T` is a PUT.


async def predict(request: Request) -> Response:
    """Run a model on the request's body."""
    return await run_model(request, await read_fields(request), request.path_params["model_name"])


async def explain(request: Request) -> Response:
    """Ask a model to explain its prediction for the request's body."""
    return await run_model(
        request, await read_fields(request), request.path_params["model_name"], explain=True
    )


async def run_model(
    request: Request, fields: list[Field], name: str, *, explain: bool = False, envelope: str | None = None
) -> Response:
    version = request.path_params.get("model_version")
    pool = (await server_of(request).find_model(name, version)).pool
    envelope = envelope if envelope and can_open(pool.spec) else None
    return await answer(request, pool, work_for(request, fields, explain=explain, envelope=envelope), version)


def work_for(request: Request, fields: list[Field], *, explain: bool, envelope: str | None) -> Work:
    headers: Headers = request.scope["headers"]
    pseudo = [
        (b"explain", b"True" if explain else b"False"),
        (b"url_path", request.path_params.get("url_path", "").encode()),
    ]
    alone = explain or (b"describe", b"True") in headers
    return Work(request.scope["relight.id"], fields, headers + pseudo, envelope, alone=alone)


routes = [
    Endpoint(path, handler, methods=METHODS, surface=Surface.INFERENCE, access=Access.PREDICT)
    for path, handler in [
        ("/predictions/{model_name}", predict),
        ("/predictions/{model_name}/{model_version}", predict),
        ("/predictions/{model_name}/{model_version}/{url_path:path}", predict),
        ("/explanations/{model_name}", explain),
        ("/explanations/{model_name}/{model_version}", explain),
    ]
]
