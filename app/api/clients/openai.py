"""OpenAI's API: chat and the older completions, embeddings, and the list of models."""

import base64
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import event_stream, for_task, model_reply, reply
from app.api.clients.forms import ClientForm, GenerationForm, TextsForm, not_token_ids, parse
from app.http.responses import event, json_response
from app.http.routing import server_of
from app.registry.model import Model
from app.service.concurrency import failing_together, off_loop_if_large
from app.service.finding import resolve_name, task_of
from app.service.tasks import BadParameter, TaskModel, TextPiece
from workers import __version__
from workers.description import Json
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.hub.forms import MAX_TEXTS, Texts

MAX_PROMPTS = 32

# What OpenAI's clients say about the caller, and about storage and speed. None of it bears on the answer.
_BOOKKEEPING = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    "drop_params",  # It is meant for LiteLLM's proxy, and RAGFlow sends it to any server.
}


class StreamOptions(ClientForm):
    IGNORED: ClassVar = {"include_obfuscation"}
    ONLY: ClassVar = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class _SamplingRequest(GenerationForm):
    IGNORED: ClassVar = _BOOKKEEPING
    ONLY: ClassVar = {"n": (1,), "logit_bias": ({}, []), "stop": ([], "")}

    model: str | None = None
    max_new_tokens: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"this server supports only parts of type text, not {kind!r:.40}")
    return "\n".join(part["text"] for part in content)


class ChatMessage(ClientForm):
    # A client may send back the very message that it was given.
    IGNORED: ClassVar = {"annotations", "provider_specific_fields", "cache_control"}
    ONLY: ClassVar = {"tool_calls": ([],), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[Json])]
    name: str | None = None


class ChatRequest(_SamplingRequest):
    IGNORED: ClassVar = _SamplingRequest.IGNORED | {"parallel_tool_calls", "tool_prompt"}  # They need tools.
    ONLY: ClassVar = _SamplingRequest.ONLY | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "verbosity": ("medium",),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_TEXTS)


class CompletionRequest(_SamplingRequest):
    ONLY: ClassVar = _SamplingRequest.ONLY | {"best_of": (1,), "suffix": ("",), "logprobs": (False,)}

    prompt: Annotated[Texts, Field(max_length=MAX_PROMPTS), not_token_ids()]
    echo: bool = False


@for_task("text-generation")
async def chat(request: Request, values: Json, model: TaskModel) -> Response:
    """Continue a conversation, in the format of OpenAI's API."""
    if values.get("max_completion_tokens") is not None:  # It is the newer name, and some clients send both.
        values.pop("max_tokens", None)
    form = parse(ChatRequest, values)
    messages = [
        {"role": "system" if each.role == "developer" else each.role, **each.given("content", "name")}
        for each in form.messages
    ]
    asked = [{"messages": messages, **form.settings()}]

    def content(index: int, text: str, is_first: bool) -> Json:
        if not form.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        if is_first:
            return {"delta": {"role": "assistant", "content": text}}
        return {"delta": {"content": text} if text else {}}

    head = _head(request, "chatcmpl", "chat.completion.chunk" if form.stream else "chat.completion", model)
    return await _answer(model, asked, form, values, head, content)


@for_task("text-generation")
async def complete(request: Request, values: Json, model: TaskModel) -> Response:
    """Continue one or more prompts, in the format of OpenAI's API."""
    form = parse(CompletionRequest, values)
    asked = [{"prompt": prompt, **form.settings()} for prompt in form.prompt]

    def content(index: int, text: str, is_first: bool) -> Json:
        return {"text": form.prompt[index] + text if form.echo and is_first else text}

    return await _answer(
        model, asked, form, values, _head(request, "cmpl", "text_completion", model), content
    )


async def _answer(
    model: TaskModel,
    asked: list[Json],
    form: _SamplingRequest,
    values: Json,
    head: Json,
    content: Callable[[int, str, bool], Json],
) -> Response:
    """A choice for each of `asked`, whole or streamed. `content` words a choice's text, or a piece of it."""
    endings = [TextPiece(text="")] * len(asked)

    def choice(index: int, piece: TextPiece, is_first: bool = True) -> Json:
        ending = {"logprobs": None, "finish_reason": piece.finish_reason}
        return {"index": index, **content(index, piece.text, is_first), **ending}

    async def events() -> AsyncGenerator[bytes, None]:
        for index, each in enumerate(asked):
            is_first = True
            with _in_the_clients_words(values):
                async with contextlib.aclosing(model.stream(each)) as pieces:
                    async for piece in pieces:
                        yield event(head | {"choices": [choice(index, piece, is_first)]})
                        endings[index], is_first = piece, False
        if form.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": _usage(endings)})
        yield b"data: [DONE]\n\n"

    async def generate(index: int) -> None:
        with _in_the_clients_words(values):
            endings[index] = await model.generate(asked[index])

    if form.stream:
        return await event_stream(events(), model)
    async with failing_together() as tasks:
        for index in range(len(asked)):
            tasks.start_soon(generate, index)
    return reply(head | {"choices": [choice(*each) for each in enumerate(endings)], "usage": _usage(endings)})


@contextlib.contextmanager
def _in_the_clients_words(values: Json) -> Iterator[None]:
    """A handler's refusal names `max_new_tokens`, which the client knows by another name."""
    try:
        yield
    except ServingError as error:
        name = "max_completion_tokens" if values.get("max_completion_tokens") else "max_tokens"
        if error.status == 400 and "parameter 'max_new_tokens'" in error.message:
            raise BadRequest(error.message.replace("max_new_tokens", name)) from None
        if error.status != 400 or not error.message.startswith("max_new_tokens"):
            raise
        raise BadParameter(name, error.message.removeprefix("max_new_tokens").lstrip(": ")) from None


def _head(request: Request, prefix: str, kind: str, model: TaskModel) -> Json:
    return {
        "id": f"{prefix}-{request.scope['relight.id']}",
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": f"relight-{__version__}",
    }


def _usage(pieces: list[TextPiece]) -> Json:
    """A handler that counts no tokens has used 0."""
    prompt = sum(piece.prompt_tokens or 0 for piece in pieces)
    completion = sum(piece.completion_tokens or 0 for piece in pieces)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class EmbeddingRequest(TextsForm):
    IGNORED: ClassVar = _BOOKKEEPING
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
    data = list(map(model_entry, models))
    return json_response({"models": [model.name for model in models], "object": "list", "data": data})


async def retrieve_model(request: Request) -> Response:
    """One model, by its name on the hub, in the format of OpenAI's API."""
    predictions = server_of(request).predictions
    name, version = await resolve_name(predictions, request.path_params["model_name"])
    return json_response(model_entry(await predictions.look_up(name, version)))


def model_entry(model: Model) -> Json:
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "relight", "task": task_of(model)}


def error_document(error: ServingError) -> Json:
    code = "model_not_found" if isinstance(error, ModelNotFound) else None
    if error.status == 401:
        code = "invalid_api_key"
    elif error.message.startswith(("The prompt has", "A text has")) and " takes " in error.message:
        code = "context_length_exceeded"  # LangChain and others shorten the conversation on this.
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    parameter = error.parameter if isinstance(error, BadParameter) else None
    return {"error": {"message": error.message, "type": kind, "param": parameter, "code": code}}
