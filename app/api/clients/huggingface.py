"""What `huggingface_hub.InferenceClient` calls, when its model is `/hf/MODEL` or the bare address."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response

from app.api.clients import tei
from app.api.clients.endpoint import event_stream, find, model_reply, name_in, reply
from app.api.clients.forms import ClientForm, GenerationForm, parse
from app.http.bodies import parse_json
from app.http.responses import event
from app.http.routing import server_of
from app.service.concurrency import off_loop_if_large
from app.service.finding import ALL_TASKS, resolve_name
from app.service.health import can_answer
from app.service.pieces import TextPiece
from app.service.tasks import BadParameter, TaskModel, labels_one_input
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
    model = await find(request, None)
    if model.task in _FILE_TASKS and not _says_json(request):
        return await _run_pipeline(model, {}, body)
    return await _run(model, await parse_json(body))


async def infer_unnamed(request: Request, body: bytes) -> Response:
    """Run the only model that could answer, as Hugging Face's servers do for their one model.

    Embeddings, reranking and classification have the formats of text-embeddings-inference.
    """
    if not (_says_json(request) or body.lstrip().startswith(b"{")):  # `curl -d` calls its JSON a form.
        return await _run_pipeline(await find(request, None, *_FILE_TASKS), {}, body)
    values = await parse_json(body)
    if "query" in values:
        return await tei.rerank(request, values)
    if isinstance(values.get("inputs"), dict) and "source_sentence" in values["inputs"]:
        return await tei.similarity(request, values)
    name = name_in({"model": values.pop("model", None)})
    model = await find(request, name, *(task for task in ALL_TASKS if task != "reranking"))
    if model.task == "embeddings":
        return await tei.embed_with(model, parse(tei.EmbedRequest, _flat(values)))
    if model.task == "text-classification" and "parameters" not in values:  # InferenceClient always has them.
        return await tei.predict_with(model, parse(tei.PredictRequest, values), values)
    return await _run(model, values)


def _says_json(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(codec.JSON)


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


async def _run(model: TaskModel, values: Json) -> Response:
    if model.task == "text-generation":
        return await _generate(model, values)
    values = _flat(values)
    if model.task == "embeddings":
        return await _embed(model, values)
    if model.task in _FILE_TASKS:  # The client sends a file in base64 if it has parameters to send.
        return await _run_pipeline(model, values, await _file_in(values.pop("inputs", None)))
    if model.task in _TEXT_KEYS and "truncation" in values:
        values["truncate"] = _truncates(values.pop("truncation"))
    for sent, own in _LENGTH_NAMES.items():
        if sent in values and own not in values and model.lacks(sent) and not model.lacks(own):
            values[own] = values.pop(sent)
    return await _run_pipeline(model, values)


async def _run_pipeline(model: TaskModel, values: Json, file: bytes | None = None) -> Response:
    answer, usage = await model.run(values, file)
    return await model_reply(await off_loop_if_large(usage.size, _in_its_shape, model, answer), usage)


def _flat(values: Json) -> Json:
    """The inputs and the parameters, side by side. `options` were hints for Hugging Face's own hosting."""
    given = {name: each for name, each in values.items() if name != "options" and each is not None}
    values = codec.flatten(given, "parameters", "generate_parameters", "generation_parameters", "inputs")
    if values.get("multi_label") is False:  # The client always sends it, and a handler need not know it.
        del values["multi_label"]
    return values


def _truncates(strategy: Any) -> bool:
    if not isinstance(strategy, str) or strategy not in _TRUNCATES:
        raise BadParameter("truncation", f"this server supports only {' or '.join(_TRUNCATES)}")
    return _TRUNCATES[strategy]


async def _file_in(inputs: Any) -> bytes:
    with contextlib.suppress(ValueError):
        if isinstance(inputs, str):
            return await off_loop_if_large(len(inputs), codec.from_base64, inputs)
    raise BadParameter("inputs", "send the file in base64, or as the whole body")


async def _embed(model: TaskModel, values: Json) -> Response:
    if "source_sentence" in values:
        return await tei.compare_with(model, tei.Comparison.read(values), {})
    form = parse(tei.EmbedRequest, values)
    vectors, usage = await model.embed(form.inputs, form.parameters(), form.normalize)
    return await model_reply(vectors if isinstance(values["inputs"], list) else vectors[0], usage)


def _in_its_shape(model: TaskModel, answer: Any) -> Any:
    task = model.task
    if task in _LABEL_TASKS:
        rows = model.labels_in(answer)
        return rows[0] if labels_one_input(answer) and task != "text-classification" else rows
    if task in _TEXT_KEYS:
        answers = answer if isinstance(answer, list) else [answer]
        answers = [{_TEXT_KEYS[task]: each} if isinstance(each, str) else each for each in answers]
        return answer if not answers else answers[0] if task in _FILE_TASKS else answers
    return answer
