"""Embeddings and reranking."""

import io
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import FiniteFloat
from starlette.requests import Request
from typing_extensions import TypedDict

from app.api.clients.forms import BadParameter
from app.api.clients.tasks.calls import JSON, ask, json_fields, media_type, number_in, shaped, wrong_answer
from app.api.clients.tasks.models import is_built_in
from app.registry.model import Model
from workers import hub
from workers.formats import codec
from workers.messages import Headers, Reply

if TYPE_CHECKING:
    import numpy as np

# A long request is sent in parts, so that no answer passes max_response_size and other clients get a turn.
# At the default size, these allow vectors of 6,000 numbers. A user's handler answers in bulkier JSON.
_TEXTS_IN_A_PART = 256
_TEXTS_IN_A_JSON_PART = 32


class Embedded(NamedTuple):
    vectors: "np.ndarray"  # A row of float32 for each text.
    tokens: int
    headers: Headers  # They say whether a text was cut.


class Scored(TypedDict):
    index: int
    score: FiniteFloat


class Ranking(NamedTuple):
    scores: list[Scored]  # The best comes first.
    tokens: int
    headers: Headers


async def embed(
    request: Request,
    model: Model,
    texts: list[str],
    parameters: dict[str, Any],
    normalize: bool | None = None,
) -> Embedded:
    """If `normalize` is None, the vectors are as the model gives them."""
    import numpy as np

    size, accept = _TEXTS_IN_A_JSON_PART, JSON
    if is_built_in(model):
        size, accept, parameters = _TEXTS_IN_A_PART, hub.NPY, parameters | {"normalize": normalize}
    parts, replies = [], []
    for start in range(0, len(texts), size):
        part = texts[start : start + size]
        reply = await ask(request, model, json_fields({"inputs": part, **parameters}), accept)
        parts.append(_vectors(model, reply, len(part)))
        replies.append(replace(reply, body=b""))
    if len({part.shape[1] for part in parts}) > 1:
        raise wrong_answer(model, "vectors of one length")
    vectors = np.concatenate(parts)
    if parameters.get("dimensions") not in (None, vectors.shape[1]):
        raise BadParameter("dimensions", f"this model's vectors have {vectors.shape[1]}")
    if normalize and not is_built_in(model):  # A hub model's worker has done it.
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    tokens = sum(int(number_in(reply, hub.TOKENS_HEADER)) for reply in replies)
    return Embedded(vectors, tokens, hub.cut_headers(replies))


async def rerank(
    request: Request,
    model: Model,
    query: str,
    texts: list[str],
    parameters: dict[str, Any],
    *,
    raw: bool = False,
) -> Ranking:
    """The scores are from 0 to 1, unless `raw`."""
    if is_built_in(model):
        parameters = parameters | {"function_to_apply": "none" if raw else "sigmoid"}
    reply = await ask(request, model, json_fields({"query": query, "documents": texts, **parameters}))
    description = 'a score for each document, as numbers or as [{"index", "score"}]'
    found = _json(reply)
    if isinstance(found, list) and not any(isinstance(each, dict) for each in found):
        found = [{"index": index, "score": score} for index, score in enumerate(found)]
    scores = sorted(shaped(model, found, list[Scored], description), key=lambda each: -each["score"])
    if sorted(each["index"] for each in scores) != list(range(len(texts))):
        raise wrong_answer(model, description)
    if not raw and not all(0 <= each["score"] <= 1 for each in scores):
        for each in scores:
            # This is the sigmoid, in a form that cannot overflow.
            each["score"] = (1 + math.tanh(each["score"] / 2)) / 2
    return Ranking(scores, int(number_in(reply, hub.TOKENS_HEADER)), hub.cut_headers([reply]))


def _vectors(model: Model, reply: Reply, count: int) -> "np.ndarray":
    import numpy as np

    try:
        found = np.load(io.BytesIO(reply.body)) if media_type(reply) == hub.NPY else _json(reply)
        vectors = np.asarray(found, dtype="<f4")
    except (ValueError, TypeError, OverflowError, EOFError):
        vectors = np.empty(0, dtype="<f4")
    if vectors.ndim != 2 or len(vectors) != count or not vectors.size or not np.isfinite(vectors).all():
        raise wrong_answer(model, "a vector of finite numbers for each of the inputs")
    return vectors


def _json(reply: Reply) -> Any:
    """Whatever its content type, since many handlers call `json.dumps` themselves."""
    try:
        return codec.loads(reply.body)
    except (ValueError, RecursionError):
        return None
