"""Cohere's reranking, in both versions of its API, with what Jina, vLLM and infinity have added to it."""

from typing import Any, ClassVar

from pydantic import Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import for_task, reply
from app.api.clients.forms import TextsForm, parse
from app.service.tasks import BadParameter, Reported, Scored, TaskModel
from workers.description import Json
from workers.errors import ServingError
from workers.hub.forms import MAX_TEXTS, Text


class RankingForm(TextsForm):
    ONLY: ClassVar = {"top_n": (0,)}  # To vLLM, that is all of them.

    query: Text
    top_n: PositiveInt | None = None
    raw_scores: bool = False

    async def best(self, model: TaskModel, texts: list[str]) -> tuple[list[Scored], Reported]:
        parameters = model.cutting_by_default | self.parameters()
        scores, usage = await model.rerank(self.query, texts, parameters, raw=self.raw_scores)
        return scores[: self.top_n], usage


class CohereRerankRequest(RankingForm):
    IGNORED: ClassVar = {"priority", "request_id", "user", "return_len"}  # Every reply has its length.
    ONLY: ClassVar = RankingForm.ONLY | {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
        "truncate_prompt_tokens": (-1,),
        "truncation_side": ("right",),
        "instruction": ("",),
    }

    documents: list[Any] = Field(min_length=1, max_length=MAX_TEXTS)
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=32)
    return_documents: bool = False
    max_tokens_per_doc: PositiveInt | None = None


@for_task("reranking")
async def rerank(request: Request, values: Json, model: TaskModel) -> Response:
    """Rank documents against a query, in the format of Cohere's API."""
    form = parse(CohereRerankRequest, values)
    documents = [{"text": each} if isinstance(each, str) else each for each in form.documents]
    texts = [_text(index, each, form.rank_fields) for index, each in enumerate(form.documents)]
    _check_cut(model, form.max_tokens_per_doc, texts)
    scores, usage = await form.best(model, texts)
    results = [
        {"index": each["index"], "relevance_score": each["score"]}
        | ({"document": documents[each["index"]]} if form.return_documents else {})
        for each in scores
    ]
    version = "2" if request.scope["route"].path == "/v2/rerank" else "1"
    document = {
        "id": request.scope["relight.id"],
        "results": results,
        "meta": {"api_version": {"version": version}, "tokens": {"input_tokens": usage.tokens}},
        # The clients of the other three services read these two.
        "model": model.name,
        "usage": {"prompt_tokens": usage.tokens, "total_tokens": usage.tokens},
    }
    return reply(document, usage.cut_headers)


def _text(index: int, document: Any, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    if not isinstance(document, dict) or not all(isinstance(document.get(name), str) for name in fields):
        raise BadParameter(f"documents.{index}", f"send text, or an object with text under {fields!r:.200}")
    return "\n".join(document[name] for name in dict.fromkeys(fields))


def _check_cut(model: TaskModel, most: int | None, texts: list[str]) -> None:
    """A model cuts documents at its own length, so only a limit that would cut nothing more can be kept."""
    own = model.description.max_input_tokens
    if most is None or (own and own <= most):
        return
    if any(len(text.encode(errors="replace")) > most for text in texts):
        raise BadParameter("max_tokens_per_doc", "this server cuts documents only at the model's own length")


def error_document(error: ServingError) -> Json:
    return {"message": error.message}
