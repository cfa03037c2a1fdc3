"""The API of Hugging Face's text-embeddings-inference."""

import contextlib
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients import cohere
from app.api.clients.endpoint import find, model_reply, reply
from app.api.clients.forms import TextsForm, not_token_ids, parse
from app.http.routing import RouteNotFound, server_of
from app.service.finding import hub_name
from app.service.tasks import Reported, TaskModel
from workers import __version__
from workers.description import Json
from workers.errors import ModelNotFound, QueueFull, ServingError, Unavailable
from workers.formats import codec
from workers.hub.forms import MAX_TEXT_CHARS, MAX_TEXTS, Text, Texts, listed

UNSERVED = {
    "/embed_all": "a vector for each token",
    "/embed_sparse": "sparse vectors",
    "/tokenize": "a text's tokens",
    "/decode": "the text of token ids",
}
_MODEL_TYPES = {"embeddings": "embedding", "reranking": "reranker", "text-classification": "classifier"}
_UNKNOWN = "unknown"  # The schema requires a text, and a user's handler does not report these things.


class EmbedRequest(TextsForm):
    IGNORED: ClassVar = {"options"}  # These were hints for Hugging Face's own hosting.
    ONLY: ClassVar = {"encoding_format": ("float",)}

    inputs: Annotated[Texts, not_token_ids()]
    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None


async def embed(request: Request, values: Json) -> Response:
    """Embed texts, in the format of text-embeddings-inference."""
    form = parse(EmbedRequest, codec.flatten(values, "parameters"))
    return await embed_with(await find(request, form.model, "embeddings"), form)


async def embed_with(model: TaskModel, form: EmbedRequest) -> Response:
    parameters = model.cutting_by_default | form.parameters()
    vectors, usage = await model.embed(form.inputs, parameters, form.normalize is not False)
    return await _counted(vectors, usage)


class Comparison(EmbedRequest):
    """Its `inputs` are the sentences that are compared with the source."""

    source_sentence: Text

    @staticmethod
    def read(values: Json) -> "Comparison":
        values = codec.flatten(values, "parameters", "inputs")
        return parse(Comparison, {"inputs": values.pop("sentences", None), **values})


async def similarity(request: Request, values: Json) -> Response:
    """Compare sentences with a source, in the format of text-embeddings-inference."""
    form = Comparison.read(values)
    model = await find(request, form.model, "embeddings")
    return await compare_with(model, form, model.cutting_by_default)


async def compare_with(model: TaskModel, form: Comparison, defaults: Json) -> Response:
    texts = [form.source_sentence, *form.inputs]
    vectors, usage = await model.embed(texts, defaults | form.parameters(), normalize=True)
    return await _counted(vectors[1:] @ vectors[0], usage)


class RerankRequest(cohere.RankingForm):
    texts: Texts
    return_text: bool = False


async def rerank(request: Request, values: Json) -> Response:
    """Rank texts against a query, in the format of text-embeddings-inference.

    A request with `documents` in place of `texts` is answered as on /v1/rerank, as vLLM and infinity do.
    """
    if values.get("documents") is not None:
        return await cohere.rerank(request, values)
    form = parse(RerankRequest, values)
    scores, usage = await form.best(await find(request, form.model, "reranking"), form.texts)
    ranks = [{**each, "text": form.texts[each["index"]]} if form.return_text else each for each in scores]
    return await _counted(ranks, usage)


_TextOrPair = Annotated[list[Text], Field(min_length=1, max_length=2)]
_Batch = Annotated[list[_TextOrPair], Field(min_length=1, max_length=MAX_TEXTS)]


def _is_batch(inputs: Any) -> bool:
    """A list of two texts is one pair, so a batch is a list of lists."""
    return isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], list)


def _as_batch(inputs: Any) -> Any:
    if _is_batch(inputs):
        return inputs
    if len(texts := listed(inputs)) > 2:
        raise ValueError('a list of texts is one pair, so send several texts as [["a"], ["b"], ["c"]]')
    return [texts]


class PredictRequest(TextsForm):
    ONLY: ClassVar = {"parameters": ({},)}

    inputs: Annotated[_Batch, BeforeValidator(_as_batch, json_schema_input_type=Text | _TextOrPair | _Batch)]
    raw_scores: bool = False


async def predict(request: Request, values: Json) -> Response:
    """Classify texts or pairs of texts, in the format of text-embeddings-inference."""
    form = parse(PredictRequest, values)
    return await predict_with(await find(request, form.model, "text-classification"), form, values)


async def predict_with(model: TaskModel, form: PredictRequest, values: Json) -> Response:
    parameters = model.cutting_by_default | form.parameters()
    rows, usage = await model.classify(form.inputs, parameters, raw=form.raw_scores)
    return await _counted(rows if _is_batch(values["inputs"]) else rows[0], usage)


async def unserved(request: Request) -> Response:
    """A route of text-embeddings-inference that this server does not have. It says so with a 404."""
    path = request.scope["route"].path
    raise RouteNotFound(f"{path}: this server does not give {UNSERVED[path]}; a handler of your own can")


async def info(request: Request) -> Response:
    """What one model is and takes, in the format of text-embeddings-inference."""
    found = await _model_to_describe(request)
    model, task, facts = found.model, found.task, found.description
    max_tokens = facts.max_input_tokens or MAX_TEXT_CHARS
    return reply(
        {
            "model_id": hub_name(model) or model.name,
            "served_model_name": model.name,
            "model_dtype": facts.dtype or _UNKNOWN,
            "model_type": {_MODEL_TYPES.get(task, task): _outputs(found)},
            "max_input_length": max_tokens,
            "max_client_batch_size": MAX_TEXTS,
            "max_batch_requests": model.spec.batch_size,
            "max_batch_tokens": model.spec.batch_size * MAX_TEXTS * max_tokens,
            "max_concurrent_requests": model.pool.queue.limit,
            "tokenization_workers": max(model.pool.target, 1) * (facts.preprocess_workers or 1),
            "auto_truncate": task in _MODEL_TYPES and any(found.cutting_by_default.values()),
            "version": __version__,
        }
    )


async def _model_to_describe(request: Request) -> TaskModel:
    """The one that is named. Otherwise it is the embedding model, the reranker, or else the only other."""
    if not (request.path_params or request.query_params.get("model")):
        for task in "embeddings", "reranking":
            with contextlib.suppress(ModelNotFound):
                return await find(request, None, task)
    return await find(request, None)


def _outputs(model: TaskModel) -> Json:
    if model.task == "embeddings":
        return {"pooling": model.description.pooling or _UNKNOWN}
    if model.task not in _MODEL_TYPES:
        return {}
    numbered = list(enumerate(model.description.labels))
    return {
        "id2label": {str(number): label for number, label in numbered},
        "label2id": {label: number for number, label in numbered},
    }


async def health(request: Request) -> Response:
    """Whether the server is ready, in the format of text-embeddings-inference."""
    if reasons := server_of(request).health.why_not_ready():
        raise Unavailable("; ".join(reasons))
    return reply({"status": "Ready"})


async def _counted(document: Any, usage: Reported) -> Response:
    return await model_reply(document, usage, (b"x-compute-tokens", b"%d" % usage.tokens))


def error_document(error: ServingError) -> Json:
    kind = "Validation" if error.status < 500 else "Backend"
    if isinstance(error, Unavailable):
        kind = "Overloaded" if isinstance(error, QueueFull) else "Unhealthy"
    return {"error": error.message, "error_type": kind}
