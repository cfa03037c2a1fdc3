"""What `huggingface_hub.InferenceClient` calls, when it is given `/hf/MODEL` as its model."""

from starlette.requests import Request
from starlette.responses import Response

from app.api.clients import openai, tei
from app.api.clients.endpoint import ClientEndpoint
from app.api.clients.huggingface import generation, pipelines
from app.api.clients.replies import Json, reply
from app.api.clients.tasks import models
from app.http.routing import Endpoint
from workers.errors import QueueFull, ServingError, Unavailable
from workers.pools.pool import Status


async def infer(request: Request) -> Response:
    """Run a model for its task, in the formats of huggingface_hub's InferenceClient."""
    model = await models.find(request, request.path_params["model_name"])
    task = models.task_of(model) or ""
    if task == "text-generation":
        return await generation.generate(request, model)
    return await pipelines.run(request, model, task)


async def health(request: Request) -> Response:
    """Whether one model is ready."""
    model = await models.find(request, request.path_params["model_name"])
    if model.pool.status is not Status.READY:
        raise Unavailable(f"Model {model.name} has no worker that is ready")
    return reply({"status": "Ready"})


def error_document(error: ServingError) -> Json:
    """For text generation, the client raises a class of its own for each `error_type`."""
    kind = (
        "overloaded" if isinstance(error, QueueFull) else "validation" if error.status < 500 else "generation"
    )
    return {"error": error.message, "error_type": kind}


_MODEL = "/hf/{model_name:path}"  # A name on the hub holds a slash.

routes: list[Endpoint] = [
    ClientEndpoint(f"{_MODEL}/v1/chat/completions", openai.completions.chat, error_document),
    ClientEndpoint(f"{_MODEL}/info", tei.info, error_document, method="GET"),
    ClientEndpoint(f"{_MODEL}/health", health, error_document, method="GET"),
    ClientEndpoint(_MODEL, infer, error_document),
]
