"""TorchServe's inference API."""

from starlette.requests import Request
from starlette.responses import Response

from app.config.listen import Surface
from app.http.bodies import read_fields
from app.http.inputs import fit_fields
from app.http.replies import answer
from app.http.routing import Endpoint, server_of
from app.service.access import Access
from workers import messages
from workers.messages import Field, Operation
from workers.pools.pool import Pool

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]  # TorchServe predicts on any, and `curl -T` is a PUT.


async def predict(request: Request) -> Response:
    """Run a model on the request's body."""
    return await run_model(request, await read_fields(request), request.path_params["model_name"])


async def explain(request: Request) -> Response:
    """Ask a model to explain its prediction for the request's body."""
    fields = await read_fields(request)
    return await run_model(request, fields, request.path_params["model_name"], explain=True)


async def run_model(
    request: Request, fields: list[Field], name: str, *, explain: bool = False, envelope: str | None = None
) -> Response:
    version = request.path_params.get("model_version")
    pool, fields = await find_pool(request, fields, name, version, envelope)
    envelope = envelope if envelope and pool.takes_envelopes else None
    work = prediction_request(request, fields, explain=explain, envelope=envelope)
    return await answer(request, pool, work, version)


async def find_pool(
    request: Request, fields: list[Field], name: str, version: str | None, envelope: str | None
) -> tuple[Pool, list[Field]]:
    """The model's pool, and the fields as that model is to get them."""
    predictions = server_of(request).predictions
    model = await predictions.find(name, version)
    if len(fields) > 1 or "relight.encoded" in request.scope:
        fields = await fit_fields(request, fields, model.pool, envelope)
        if predictions.registry.listed(name, model.version) is not model:  # It was replaced meanwhile.
            model = await predictions.find(name, version)
    return model.pool, fields


def prediction_request(
    request: Request, fields: list[Field], *, explain: bool, envelope: str | None
) -> messages.Request:
    scope, path = request.scope, request.path_params.get("url_path", "")
    operation: Operation = "explain" if explain else "predict"
    return messages.Request(scope["relight.id"], fields, scope["headers"], envelope, operation, path)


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
