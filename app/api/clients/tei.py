"""The API of Hugging Face's text-embeddings-inference."""

from typing import Any, ClassVar

from pydantic import PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import encode_rows, find, reply
from app.api.clients.forms import ClientForm, parse
from app.http.routing import server_of
from app.service.tasks import Reported, hub_name
from workers import __version__
from workers.description import Json
from workers.errors import QueueFull, ServingError, Unavailable
from workers.hub.forms import MAX_TEXTS, Text, Texts

_MODEL_TYPES = {"embeddings": "embedding", "reranking": "reranker"}


class _TeiRequest(ClientForm):
    model: str | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class EmbedRequest(_TeiRequest):
    ONLY: ClassVar = {"encoding_format": ("float",)}

    inputs: Texts
    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None

    def parameters(self) -> Json:
        return self.given("truncate", "truncation_direction", "dimensions", "prompt_name")


class RerankRequest(_TeiRequest):
    query: Text
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


async def embed(request: Request, values: Json) -> Response:
    """Embed texts, in the format of text-embeddings-inference."""
    form = parse(EmbedRequest, values)
    model = await find(request, form.model or request.query_params.get("model"), "embeddings")
    parameters = model.cutting_by_default | form.parameters()
    vectors, usage = await model.embed(form.inputs, parameters, form.normalize is not False)
    return _counted(await encode_rows(vectors), usage)


async def rerank(request: Request, values: Json) -> Response:
    """Rank texts against a query, in the format of text-embeddings-inference."""
    form = parse(RerankRequest, values)
    model = await find(request, form.model or request.query_params.get("model"), "reranking")
    parameters = model.cutting_by_default | form.given("truncate", "truncation_direction")
    scores, usage = await model.rerank(form.query, form.texts, parameters, raw=form.raw_scores)
    ranks = [{**each, "text": form.texts[each["index"]]} if form.return_text else each for each in scores]
    return _counted(ranks, usage)


async def info(request: Request) -> Response:
    """What one model is and takes, in the format of text-embeddings-inference."""
    name = request.path_params.get("model_name") or request.query_params.get("model")
    found = await (find(request, name) if name else find(request, None, *_MODEL_TYPES))
    model, task = found.model, found.task
    return reply(
        {
            "model_id": hub_name(model) or model.name,
            "served_model_name": model.name,
            "model_dtype": found.description.dtype,
            "model_type": {_MODEL_TYPES.get(task, task): {}},
            "max_input_length": found.description.max_input_tokens,
            "max_client_batch_size": MAX_TEXTS,
            "max_batch_requests": model.spec.batch_size,
            "max_concurrent_requests": model.pool.queue.limit,
            "auto_truncate": task in _MODEL_TYPES and any(found.cutting_by_default.values()),
            "version": __version__,
        }
    )


async def health(request: Request) -> Response:
    """Whether the server is ready, in the format of text-embeddings-inference."""
    if reasons := server_of(request).health.why_not_ready():
        raise Unavailable("; ".join(reasons))
    return reply({"status": "Ready"})


def _counted(document: Any, usage: Reported) -> Response:
    return reply(document, [(b"x-compute-tokens", b"%d" % usage.tokens), *usage.cut_headers])


def error_document(error: ServingError) -> Json:
    kind = "Validation" if error.status < 500 else "Backend"
    if isinstance(error, Unavailable):
        kind = "Overloaded" if isinstance(error, QueueFull) else "Unhealthy"
    return {"error": error.message, "error_type": kind}
