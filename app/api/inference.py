"""TorchServe's inference API."""

from starlette.requests import Request
from starlette.responses import Response

from app.http.bodies import read_fields
from app.http.disconnects import unless_client_leaves
from app.http.inputs import fit_fields
from app.http.responses import model_response
from app.service.predictions import Predictions
from workers import messages
from workers.messages import Field, Operation
from workers.pools.pool import Pool


async def predict(request: Request) -> Response:
    """Run a model on the request's body."""
    return await answer(request, *await find_work(request, await read_fields(request)))


async def explain(request: Request) -> Response:
    """Ask a model to explain its prediction for the request's body."""
    return await answer(request, *await find_work(request, await read_fields(request), "explain"))


async def find_work(
    request: Request,
    fields: list[Field],
    operation: Operation = "predict",
    envelope: str | None = None,
    name: str = "",
    consumed: str = "",
) -> tuple[Pool, messages.Request]:
    """The pool of the model that the path or `name` gives, and the request as that model is to get it."""
    scope = request.scope
    predictions: Predictions = scope["relight.server"].predictions
    in_path = scope["path_params"]
    name, version = in_path.get("model_name", name), in_path.get("model_version")
    model = await predictions.find(name, version)
    if len(fields) > 1 or consumed or "relight.encoded" in scope:
        fields = await fit_fields(request, fields, model.pool, envelope, consumed)
        if predictions.registry.listed(name, model.version) is not model:  # It was replaced meanwhile.
            model = await predictions.find(name, version)
    path = in_path.get("url_path", "")
    return model.pool, messages.Request(
        scope["relight.id"], fields, scope["headers"], envelope, operation, path
    )


async def answer(request: Request, pool: Pool, work: messages.Request) -> Response:
    """Submit the work, and wait for enough of the reply to know its status."""
    scope = request.scope
    waiting = scope["relight.server"].predictions.submit(
        pool, work, scope["path_params"].get("model_version")
    )
    job, first = await unless_client_leaves(request.receive, waiting)
    return model_response(job, first, pool.spec)
