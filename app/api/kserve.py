"""KServe's v1 protocol. Its paths name no version."""

from starlette.requests import Request
from starlette.responses import Response

from app.api.inference import answer, find_work
from app.http.bodies import read_fields
from app.http.responses import json_response
from app.http.routing import server_of
from app.service import oip as oip_service
from workers.handling.envelopes import V1


async def predict(request: Request) -> Response:
    """Run a model on a request of KServe's v1 protocol."""
    return await answer(request, *await find_work(request, await read_fields(request), "predict", V1))


async def explain(request: Request) -> Response:
    """Ask a model to explain its predictions for a request of KServe's v1 protocol."""
    return await answer(request, *await find_work(request, await read_fields(request), "explain", V1))


async def model_ready(request: Request) -> Response:
    """Whether a model has a worker that is ready. The status is 200 either way, as in TorchServe."""
    name = request.path_params["model_name"]
    ready = await oip_service.model_ready(server_of(request).predictions, name, None)
    return json_response({"name": name, "ready": ready})
