"""What hosting platforms call: KServe's v1 protocol, whose paths name no version, and SageMaker's."""

from starlette.requests import Request
from starlette.responses import Response

from app.api.clients import openai
from app.api.inference import answer, find_work
from app.http.bodies import read_fields
from app.http.responses import json_response
from app.http.routing import server_of
from app.service.finding import adapters_in, task_of
from app.service.health import can_answer
from workers.errors import BadRequest
from workers.handling.envelopes import V1

_MAX_IN_FLIGHT_MB = 100  # SageMaker's limit on a payload's size times the number sent at once.


async def predict(request: Request) -> Response:
    """Run a model on a request of KServe's v1 protocol."""
    return await answer(request, *await find_work(request, await read_fields(request), "predict", V1))


async def explain(request: Request) -> Response:
    """Ask a model to explain its predictions for a request of KServe's v1 protocol."""
    return await answer(request, *await find_work(request, await read_fields(request), "explain", V1))


async def model_ready(request: Request) -> Response:
    """Whether a model has a worker that is ready. The status is 200 either way, as in TorchServe.

    OpenAI's API has the same path. Its fields are added for its clients, and for any model with a task.
    """
    name, predictions = request.path_params["model_name"], server_of(request).predictions
    model = adapters_in(predictions.registry).get(name) or await predictions.look_up(name)
    document = {"name": name, "ready": can_answer(model.pool)}
    if task_of(model) or "OpenAI/" in request.headers.get("user-agent", ""):
        document |= openai.model_entry(model, name)
    return json_response(document)


async def invoke(request: Request) -> Response:
    """Run the model that `model_name` names, or else the only one loaded at start-up, as SageMaker does."""
    fields = await read_fields(request)
    name = request.query_params.get("model_name")
    if name is None:
        registry = server_of(request).registry
        await registry.wait_started()
        names = {model.name for model in registry.models() if model.pool.at_startup}
        if len(names) != 1:
            names = {field.data.decode(errors="replace") for field in fields if field.name == "model_name"}
        if len(names) != 1:
            raise BadRequest(
                "The parameter model_name is needed unless just one model was loaded at start-up"
            )
        (name,) = names
    consumed = "model_name" if any(field.name == "model_name" for field in fields) else ""
    return await answer(request, *await find_work(request, fields, name=name, consumed=consumed))


async def execution_parameters(request: Request) -> Response:
    """What SageMaker's batch transform asks before it starts: how much to send, and how many at once."""
    server = server_of(request)
    await server.registry.wait_started()
    places = sum(
        max(model.pool.target, model.pool.min_workers) * model.spec.batch_size
        for model in server.registry.models()
    )
    payload_mb = min(max(server.settings.max_request_size // 2**20, 1), _MAX_IN_FLIGHT_MB)
    return json_response(
        {
            "MaxConcurrentTransforms": min(max(places, 1), _MAX_IN_FLIGHT_MB // payload_mb),
            "BatchStrategy": "MULTI_RECORD",
            "MaxPayloadInMB": payload_mb,
        }
    )
