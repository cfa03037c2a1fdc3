"""What `huggingface_hub.InferenceClient` calls, when it is given `/hf/MODEL` as its model."""

from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import find
from app.api.clients.huggingface import generation, pipelines
from app.api.clients.replies import reply
from app.http.bodies import parse_json
from app.http.routing import server_of
from app.service.health import can_answer
from app.service.tasks import resolve_name
from workers.description import Json
from workers.errors import QueueFull, ServingError, Unavailable


async def infer(request: Request, body: bytes) -> Response:
    """Run a model for its task, in the formats of huggingface_hub's InferenceClient."""
    model = await find(request, request.path_params["model_name"])
    if model.task == "text-generation":
        return await generation.generate(model, parse_json(body))
    return await pipelines.run(model, body, request.headers.get("content-type", ""))


async def health(request: Request) -> Response:
    """Whether one model is ready. One that is asleep counts as ready, and is not woken."""
    predictions = server_of(request).predictions
    model = await predictions.find(*await resolve_name(predictions, request.path_params["model_name"]))
    if not can_answer(model.pool):
        raise Unavailable(f"Model {model.name} has no worker that is ready")
    return reply({"status": "Ready"})


def error_document(error: ServingError) -> Json:
    """For text generation, the client raises a class of its own for each `error_type`."""
    kind = (
        "overloaded" if isinstance(error, QueueFull) else "validation" if error.status < 500 else "generation"
    )
    return {"error": error.message, "error_type": kind}
