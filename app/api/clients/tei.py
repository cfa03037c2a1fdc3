"""The API of Hugging Face's text-embeddings-inference."""

from typing import ClassVar

from pydantic import PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import ClientEndpoint
from app.api.clients.forms import ClientForm, parse
from app.api.clients.replies import Json, encode_rows, reply, with_headers
from app.api.clients.tasks import models, retrieval
from app.http.bodies import read_json
from app.http.routing import Endpoint, server_of
from app.service.access import Access
from workers import __version__
from workers.errors import QueueFull, ServingError, Unavailable
from workers.hub.forms import MAX_TEXTS, Text, Texts

_MODEL_TYPES = {"embeddings": "embedding", "reranking": "reranker"}


class _Form(ClientForm):
    model: str | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class EmbedRequest(_Form):
    ONLY: ClassVar = {"encoding_format": ("float",)}

    inputs: Texts
    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None

    def parameters(self) -> Json:
        return self.given("truncate", "truncation_direction", "dimensions", "prompt_name")


class RerankRequest(_Form):
    query: Text
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


async def embed(request: Request) -> Response:
    """Embed texts, in the format of text-embeddings-inference."""
    form = parse(EmbedRequest, await read_json(request))
    model = await models.find(request, form.model or request.query_params.get("model"), "embeddings")
    parameters = models.truncation_by_default(model) | form.parameters()
    vectors, tokens, headers = await retrieval.embed(
        request, model, form.inputs, parameters, form.normalize is not False
    )
    return with_headers(_counted(reply(await encode_rows(vectors)), tokens), headers)


async def rerank(request: Request) -> Response:
    """Rank texts against a query, in the format of text-embeddings-inference."""
    form = parse(RerankRequest, await read_json(request))
    model = await models.find(request, form.model or request.query_params.get("model"), "reranking")
    parameters = models.truncation_by_default(model) | form.given("truncate", "truncation_direction")
    scores, tokens, headers = await retrieval.rerank(
        request, model, form.query, form.texts, parameters, raw=form.raw_scores
    )
    ranks = [{**each, "text": form.texts[each["index"]]} if form.return_text else each for each in scores]
    return with_headers(_counted(reply(ranks), tokens), headers)


async def info(request: Request) -> Response:
    """What one model is and takes, in the format of text-embeddings-inference."""
    name = request.path_params.get("model_name") or request.query_params.get("model")
    model = await (models.find(request, name) if name else models.find(request, None, *_MODEL_TYPES))
    task, about = models.task_of(model) or "", await model.pool.described()
    return reply(
        {
            "model_id": models.hub_name(model) or model.name,
            "served_model_name": model.name,
            "model_dtype": about.dtype,
            "model_type": {_MODEL_TYPES.get(task, task): {}},
            "max_input_length": about.max_input_tokens,
            "max_client_batch_size": MAX_TEXTS,
            "max_batch_requests": model.spec.batch_size,
            "max_concurrent_requests": model.pool.queue.limit,
            "auto_truncate": task in _MODEL_TYPES and any(models.truncation_by_default(model).values()),
            "version": __version__,
        }
    )


async def health(request: Request) -> Response:
    """Whether the server is ready, in the format of text-embeddings-inference."""
    if reasons := server_of(request).health.why_not_ready():
        raise Unavailable("; ".join(reasons))
    return reply({"status": "Ready"})


def _counted(response: Response, tokens: int) -> Response:
    response.headers["x-compute-tokens"] = str(tokens)
    return response


def error_document(error: ServingError) -> Json:
    kind = "Validation" if error.status < 500 else "Backend"
    if isinstance(error, Unavailable):
        kind = "Overloaded" if isinstance(error, QueueFull) else "Unhealthy"
    return {"error": error.message, "error_type": kind}


routes: list[Endpoint] = [
    ClientEndpoint("/embed", embed, error_document),
    ClientEndpoint("/rerank", rerank, error_document),
    ClientEndpoint("/info", info, error_document, method="GET"),
    ClientEndpoint("/health", health, error_document, method="GET", access=Access.OPEN),
]
