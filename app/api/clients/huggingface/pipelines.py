"""`InferenceClient`'s other tasks. Most already answer in its shapes, which are the pipelines' own."""

import base64
from typing import Any

from pydantic import FiniteFloat
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients import tei
from app.api.clients.forms import BadParameter, parse
from app.api.clients.replies import Json, encode_rows, reply, with_headers
from app.api.clients.tasks import calls, retrieval
from app.http.bodies import read_body, read_json
from app.registry.model import Model
from workers.hub import cut_headers
from workers.hub.forms import Text
from workers.messages import Field

_FILE_TASKS = {
    "automatic-speech-recognition",
    "image-classification",
    "image-feature-extraction",
    "object-detection",
}
_LABEL_TASKS = {"text-classification", "zero-shot-classification", "image-classification"}
_TEXT_KEYS = {
    "summarization": "summary_text",
    "translation": "translation_text",
    "automatic-speech-recognition": "text",
}
_TRUNCATES = {"do_not_truncate": False, "longest_first": True, "only_first": True}


class _Similarity(tei.EmbedRequest):
    source_sentence: Text


async def run(request: Request, model: Model, task: str) -> Response:
    if task in _FILE_TASKS:
        fields = await _file_fields(request, model)
    else:
        values = _flat(await read_json(request))
        if task == "embeddings":
            return await _embed(request, model, values)
        if task in _TEXT_KEYS and "truncation" in values:
            values["truncate"] = _truncates(values.pop("truncation"))
        fields = calls.json_fields(values)
    answer = await calls.ask(request, model, fields)
    return with_headers(
        reply(_in_its_shape(model, task, calls.value_of(model, answer))), cut_headers([answer])
    )


def _flat(document: Json) -> Json:
    """The inputs and the parameters, side by side. `options` were hints for Hugging Face's own hosting."""
    values = {name: value for name, value in document.items() if name != "options" and value is not None}
    for name in ("parameters", "generate_parameters", "generation_parameters", "inputs"):
        if isinstance(values.get(name), dict):
            for key, value in values.pop(name).items():
                if value is not None and values.setdefault(key, value) != value:
                    raise BadParameter(key, f"given both in {name} and beside it")
    if values.get("multi_label") is False:  # The client always sends it, and a handler need not know it.
        del values["multi_label"]
    return values


def _truncates(strategy: Any) -> bool:
    if not isinstance(strategy, str) or strategy not in _TRUNCATES:
        raise BadParameter("truncation", f"this server supports only {' or '.join(_TRUNCATES)}")
    return _TRUNCATES[strategy]


async def _file_fields(request: Request, model: Model) -> list[Field]:
    """The client sends the file as it is, or in base64 if it has parameters to send."""
    if not request.headers.get("content-type", "").lower().startswith(calls.JSON):
        return calls.file_fields(model, await read_body(request), {})
    values = _flat(await read_json(request))
    try:
        file = base64.b64decode(values.pop("inputs", None), validate=True)
    except (TypeError, ValueError):
        raise BadParameter("inputs", "send the file in base64, or as the whole body") from None
    return calls.file_fields(model, file, values)


async def _embed(request: Request, model: Model, values: Json) -> Response:
    if "source_sentence" in values:
        pair = parse(_Similarity, {"inputs": values.pop("sentences", None), **values})
        texts = [pair.source_sentence, *pair.inputs]
        vectors, _, headers = await retrieval.embed(request, model, texts, pair.parameters(), normalize=True)
        return with_headers(reply(vectors[1:] @ vectors[0]), headers)
    form = parse(tei.EmbedRequest, values)
    vectors, _, headers = await retrieval.embed(
        request, model, form.inputs, form.parameters(), form.normalize
    )
    rows = await encode_rows(vectors) if isinstance(values["inputs"], list) else vectors[0]
    return with_headers(reply(rows), headers)


def _in_its_shape(model: Model, task: str, answer: Any) -> Any:
    if task in _LABEL_TASKS:
        several = isinstance(answer, list) and not any(_is_label(each) for each in answer)
        rows = [_labels(model, each) for each in (answer if several else [answer])]
        return rows if several or task == "text-classification" else rows[0]
    if task in _TEXT_KEYS:
        answers = answer if isinstance(answer, list) else [answer]
        answers = [{_TEXT_KEYS[task]: each} if isinstance(each, str) else each for each in answers]
        return answer if not answers else answers[0] if task in _FILE_TASKS else answers
    return answer


def _is_label(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("label"), str)


def _labels(model: Model, answer: Any) -> list[Json]:
    listed = answer if isinstance(answer, list) else [answer]
    if all(map(_is_label, listed)):
        answer = {each["label"]: each.get("score") for each in listed}
    scores = calls.shaped(model, answer, dict[str, FiniteFloat], "{label: score}")
    return [
        {"label": label, "score": scores[label]}
        for label in sorted(scores, key=scores.__getitem__, reverse=True)
    ]
