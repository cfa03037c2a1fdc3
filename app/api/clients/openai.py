"""OpenAI's API: embeddings, the list of models, and its errors."""

import base64
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import for_task, model_reply
from app.api.clients.forms import TextsForm, not_token_ids, parse
from app.http.responses import json_response
from app.http.routing import server_of
from app.registry.model import Model
from app.service.concurrency import off_loop_if_large
from app.service.finding import adapters_in, resolve_name, task_of
from app.service.tasks import BadParameter, TaskModel
from workers.description import Json
from workers.errors import ModelNotFound, ServingError
from workers.hub.forms import Texts

# What OpenAI's clients say about the caller, and about storage and speed. None of it bears on the answer.
BOOKKEEPING = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    "drop_params",  # It is meant for LiteLLM's proxy, and RAGFlow sends it to any server.
}


class EmbeddingRequest(TextsForm):
    IGNORED: ClassVar = BOOKKEEPING
    ONLY: ClassVar = {"modality": ("text",)}  # It is infinity's.

    input: Annotated[Texts, not_token_ids("In LangChain, pass check_embedding_ctx_length=False")]
    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None


@for_task("embeddings")
async def embed(request: Request, values: Json, model: TaskModel) -> Response:
    """Embed texts, in the format of OpenAI's API."""
    form = parse(EmbeddingRequest, values)
    vectors, usage = await model.embed(form.input, form.parameters(), form.normalize)
    rows: Iterable[Any] = vectors
    if form.encoding_format == "base64":
        rows = await off_loop_if_large(
            usage.size, lambda: [base64.b64encode(row).decode() for row in vectors]
        )
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    tokens = {"prompt_tokens": usage.tokens, "total_tokens": usage.tokens}
    return await model_reply({"object": "list", "data": data, "model": model.name, "usage": tokens}, usage)


async def list_models(request: Request) -> Response:
    """The models, as KServe's v1 protocol lists them and as OpenAI's API does."""
    registry = server_of(request).registry
    models = sorted(filter(registry.is_default, registry.models()), key=lambda model: model.name)
    adapters = sorted(adapters_in(registry).items())
    data = [*map(model_entry, models), *(model_entry(base, name) for name, base in adapters)]
    return json_response({"models": [model.name for model in models], "object": "list", "data": data})


async def retrieve_model(request: Request) -> Response:
    """One model, by its name on the hub, in the format of OpenAI's API."""
    predictions = server_of(request).predictions
    name, version = await resolve_name(predictions, asked := request.path_params["model_name"])
    return json_response(model_entry(await predictions.look_up(name, version), asked))


def model_entry(model: Model, name: str = "") -> Json:
    """That of one of its adapters, if it has one of that name."""
    entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "relight", "task": task_of(model)}
    return entry | {"id": name, "parent": model.name} if name in model.spec.adapters else entry


def error_document(error: ServingError) -> Json:
    code = "model_not_found" if isinstance(error, ModelNotFound) else None
    if error.status == 401:
        code = "invalid_api_key"
    elif error.message.startswith(("The prompt has", "A text has")) and " takes " in error.message:
        code = "context_length_exceeded"  # LangChain and others shorten the conversation on this.
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    parameter = error.parameter if isinstance(error, BadParameter) else None
    return {"error": {"message": error.message, "type": kind, "param": parameter, "code": code}}
