"""What `huggingface_hub.InferenceClient` calls, when it is given `/hf/MODEL` as its model."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

from pydantic import FiniteFloat
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients import tei
from app.api.clients.endpoint import encode_rows, event_stream, find, reply
from app.api.clients.forms import ClientForm, GenerationForm, parse
from app.http.bodies import parse_json
from app.http.responses import event
from app.http.routing import server_of
from app.service.health import can_answer
from app.service.tasks import BadParameter, TaskModel, TextPiece, resolve_name
from workers.description import Json
from workers.errors import QueueFull, ServingError, Unavailable
from workers.formats import codec
from workers.hub import FINISH_HEADER
from workers.hub.forms import Text

_SPEECH = "automatic-speech-recognition"
_FILE_TASKS = {_SPEECH, "image-classification", "image-feature-extraction", "object-detection"}
_LABEL_TASKS = {"text-classification", "zero-shot-classification", "image-classification"}
_TEXT_KEYS = {"summarization": "summary_text", "translation": "translation_text", _SPEECH: "text"}
# The client's `generate_parameters` have transformers' names, and a hub model has its own for these.
_LENGTH_NAMES = {"max_length": "max_new_tokens", "min_new_tokens": "min_length"}
_TRUNCATES = {"do_not_truncate": False, "longest_first": True, "only_first": True}


async def infer(request: Request, body: bytes) -> Response:
    """Run a model for its task, in the formats of huggingface_hub's InferenceClient."""
    model = await find(request, request.path_params["model_name"])
    if model.task == "text-generation":
        return await _generate(model, parse_json(body))
    return await _run_pipeline(model, body, request.headers.get("content-type", ""))


async def health(request: Request) -> Response:
    """Whether one model is ready. One that is asleep counts as ready, and is not woken."""
    predictions = server_of(request).predictions
    model = await predictions.find(*await resolve_name(predictions, request.path_params["model_name"]))
    if not can_answer(model.pool):
        raise Unavailable(f"Model {model.name} has no worker that is ready")
    return reply({"status": "Ready"})


def error_document(error: ServingError) -> Json:
    """For text generation, the client raises a class of its own for each `error_type`."""
    kind = "validation" if error.status < 500 else "generation"
    return {"error": error.message, "error_type": "overloaded" if isinstance(error, QueueFull) else kind}


class _Parameters(GenerationForm):
    ONLY: ClassVar = {
        "best_of": (1,),
        "decoder_input_details": (False,),
        "top_n_tokens": (0,),
        "typical_p": (1,),
        "watermark": (False,),
        "stop": ([],),
    }

    details: bool = False
    return_full_text: bool = False


class _GenerateRequest(ClientForm):
    IGNORED: ClassVar = {"options"}

    inputs: Text
    parameters: _Parameters = _Parameters()
    stream: bool = False


async def _generate(model: TaskModel, values: Json) -> Response:
    """`text_generation`, whose format is that of text-generation-inference."""
    form = parse(_GenerateRequest, values)
    asked = {"prompt": form.inputs, **form.parameters.settings()}
    opening = form.inputs if form.parameters.return_full_text else ""
    if form.stream:
        return await event_stream(_events(model.stream(asked), opening, form.parameters), model)
    piece = await model.generate(asked)
    answer: Json = {"generated_text": opening + piece.text}
    if form.parameters.details:
        answer["details"] = _details(piece, form.parameters) | {"prefill": [], "tokens": []}
    # Without details the body has no room for this. A user's handler may have given any text as its reason.
    reason = b"length" if piece.finish_reason == "length" else b"stop"
    return reply([answer], [(FINISH_HEADER.encode(), reason)])


async def _events(
    pieces: AsyncGenerator[TextPiece, None], opening: str, parameters: _Parameters
) -> AsyncGenerator[bytes, None]:
    texts = [opening]
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            texts.append(piece.text)
            # A piece may hold several tokens, so it has no id or probability.
            token = {"id": None, "text": piece.text, "logprob": None, "special": not piece.text}
            whole = details = None
            if piece.finish_reason:
                whole = "".join(texts)
                details = _details(piece, parameters) | {"input_length": piece.prompt_tokens}
            index = len(texts) - 1
            yield event({"index": index, "token": token, "generated_text": whole, "details": details})


def _details(last: TextPiece, parameters: _Parameters) -> Json:
    reason = last.finish_reason
    if reason == "stop":
        reason = "stop_sequence" if last.stop_sequence else "eos_token"
    return {"finish_reason": reason, "generated_tokens": last.completion_tokens, "seed": parameters.seed}


class _Similarity(tei.EmbedRequest):
    source_sentence: Text


async def _run_pipeline(model: TaskModel, body: bytes, content_type: str) -> Response:
    """The other tasks. The client sends a file as it is, or in base64 if it has parameters to send."""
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
        taken = model.description.parameters
        for sent, own in _LENGTH_NAMES.items():
            if sent in values and own not in values and own in taken and sent not in taken:
                values[own] = values.pop(sent)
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
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    return [{"label": label, "score": scores[label]} for label in best_first]
