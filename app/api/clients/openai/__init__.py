"""OpenAI's API."""

from starlette.requests import Request
from starlette.responses import Response

from app.http.responses import json_response
from app.http.routing import server_of
from app.service.tasks import BadParameter, task_of
from workers.description import Json
from workers.errors import ModelNotFound, ServingError


async def list_models(request: Request) -> Response:
    """The models, as KServe's v1 protocol lists them and as OpenAI's API does."""
    registry = server_of(request).registry
    models = sorted(filter(registry.is_default, registry.models()), key=lambda model: model.name)
    data = [
        {"id": model.name, "object": "model", "created": 0, "owned_by": "relight", "task": task_of(model)}
        for model in models
    ]
    return json_response({"models": [model.name for model in models], "object": "list", "data": data})


def error_document(error: ServingError) -> Json:
    code = "model_not_found" if isinstance(error, ModelNotFound) else None
    if error.status == 401:
        code = "invalid_api_key"
    elif error.message.startswith(("The prompt has", "A text has")) and " takes " in error.message:
        code = "context_length_exceeded"  # LangChain and others shorten the conversation on this.
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    parameter = error.parameter if isinstance(error, BadParameter) else None
    return {"error": {"message": error.message, "type": kind, "param": parameter, "code": code}}
