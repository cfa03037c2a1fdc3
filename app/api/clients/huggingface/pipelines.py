"""`InferenceClient`'s other tasks. Most already answer in its shapes, which are the pipelines' own."""

import contextlib
from typing import Any

from pydantic import FiniteFloat
from starlette.responses import Response

from app.api.clients import tei
from app.api.clients.forms import parse
from app.api.clients.replies import encode_rows, reply
from app.http.bodies import parse_json
from app.service.tasks import BadParameter, TaskModel
from workers.description import Json
from workers.formats import codec
from workers.hub.forms import Text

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


async def run(model: TaskModel, body: bytes, content_type: str) -> Response:
    """The client sends a file as it is, or in base64 if it has parameters to send."""
    if model.task in _FILE_TASKS and not content_type.lower().startswith(codec.JSON):
        answer, usage = await model.run({}, body)
    elif model.task in _FILE_TASKS:
        values = _values_in(body)
        answer, usage = await model.run(values, _file_in(values.pop("inputs", None)))
    elif model.task == "embeddings":
        return await _embed(model, _values_in(body))
    else:
        values = _values_in(body)
        if model.task in _TEXT_KEYS and "truncation" in values:
            values["truncate"] = _truncates(values.pop("truncation"))
        answer, usage = await model.run(values)
    return reply(_in_its_shape(model, answer), usage.cut_headers)


def _values_in(body: bytes) -> Json:
    """The inputs and the parameters, side by side. `options` were hints for Hugging Face's own hosting."""
    given = {name: each for name, each in parse_json(body).items() if name != "options" and each is not None}
    values = codec.flatten(given, "parameters", "generate_parameters", "generation_parameters", "inputs")
    if values.get("multi_label") is False:  # The client always sends it, and a handler need not know it.
        del values["multi_label"]
    return values


def _truncates(strategy: Any) -> bool:
    if not isinstance(strategy, str) or strategy not in _TRUNCATES:
        raise BadParameter("truncation", f"this server supports only {' or '.join(_TRUNCATES)}")
    return _TRUNCATES[strategy]


def _file_in(inputs: Any) -> bytes:
    with contextlib.suppress(ValueError):
        if isinstance(inputs, str):
            return codec.from_base64(inputs)
    raise BadParameter("inputs", "send the file in base64, or as the whole body")


async def _embed(model: TaskModel, values: Json) -> Response:
    if "source_sentence" in values:
        pair = parse(_Similarity, {"inputs": values.pop("sentences", None), **values})
        texts = [pair.source_sentence, *pair.inputs]
        vectors, usage = await model.embed(texts, pair.parameters(), normalize=True)
        return reply(vectors[1:] @ vectors[0], usage.cut_headers)
    form = parse(tei.EmbedRequest, values)
    vectors, usage = await model.embed(form.inputs, form.parameters(), form.normalize)
    rows = await encode_rows(vectors) if isinstance(values["inputs"], list) else vectors[0]
    return reply(rows, usage.cut_headers)


def _in_its_shape(model: TaskModel, answer: Any) -> Any:
    task = model.task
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


def _labels(model: TaskModel, answer: Any) -> list[Json]:
    listed = answer if isinstance(answer, list) else [answer]
    if all(map(_is_label, listed)):
        answer = {each["label"]: each.get("score") for each in listed}
    scores = model.shaped(answer, dict[str, FiniteFloat], "{label: score}")
    return [
        {"label": label, "score": scores[label]}
        for label in sorted(scores, key=scores.__getitem__, reverse=True)
    ]
