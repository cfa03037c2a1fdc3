"""OpenAI's chat completions, and its older completions of a prompt."""

import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import find
from app.api.clients.forms import CALLER_DETAILS, ClientForm, GenerationForm, not_token_ids, parse
from app.api.clients.replies import event_stream, reply
from app.http.responses import event
from app.service.concurrency import failing_together
from app.service.tasks import BadParameter, TaskModel, TextPiece
from workers.description import Json
from workers.errors import ServingError
from workers.hub.forms import MAX_TEXTS, Texts

MAX_PROMPTS = 32


class StreamOptions(ClientForm):
    IGNORED: ClassVar = {"include_obfuscation"}

    include_usage: bool = False


class _SamplingRequest(GenerationForm):
    IGNORED: ClassVar = CALLER_DETAILS
    ONLY: ClassVar = {"n": (1,), "logit_bias": ({},), "stop": ([], "")}

    model: str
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
    IGNORED: ClassVar = {"annotations", "refusal"}
    ONLY: ClassVar = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[Json])]
    name: str | None = None


class ChatRequest(_SamplingRequest):
    IGNORED: ClassVar = _SamplingRequest.IGNORED | {"parallel_tool_calls"}
    ONLY: ClassVar = _SamplingRequest.ONLY | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "store": (False,),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_TEXTS)


class CompletionRequest(_SamplingRequest):
    ONLY: ClassVar = _SamplingRequest.ONLY | {"best_of": (1,), "suffix": ("",), "logprobs": (False,)}

    prompt: Annotated[Texts, Field(max_length=MAX_PROMPTS), not_token_ids()]
    echo: bool = False


async def chat(request: Request, values: Json) -> Response:
    """Continue a conversation, in the format of OpenAI's API."""
    # Under /hf the path names the model, and the client fills `model` with a placeholder.
    named = {"model": request.path_params["model_name"]} if request.path_params else {}
    if values.get("max_completion_tokens") is not None:  # It is the newer name, and some clients send both.
        values.pop("max_tokens", None)
    form = parse(ChatRequest, values | named)
    model = await find(request, form.model, "text-generation")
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

    head = _head(request, "chatcmpl", "chat.completion.chunk" if form.stream else "chat.completion", form)
    return await _answer(model, asked, form, values, head, content)


async def complete(request: Request, values: Json) -> Response:
    """Continue one or more prompts, in the format of OpenAI's API."""
    form = parse(CompletionRequest, values)
    model = await find(request, form.model, "text-generation")
    asked = [{"prompt": prompt, **form.settings()} for prompt in form.prompt]

    def content(index: int, text: str, is_first: bool) -> Json:
        return {"text": form.prompt[index] + text if form.echo and is_first else text}

    return await _answer(model, asked, form, values, _head(request, "cmpl", "text_completion", form), content)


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
        if error.status != 400 or not error.message.startswith("max_new_tokens"):
            raise
        name = "max_completion_tokens" if values.get("max_completion_tokens") else "max_tokens"
        raise BadParameter(name, error.message.removeprefix("max_new_tokens").lstrip(": ")) from None


def _head(request: Request, prefix: str, kind: str, form: _SamplingRequest) -> Json:
    reply_id = f"{prefix}-{request.scope['relight.id']}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": form.model}


def _usage(pieces: list[TextPiece]) -> Json:
    """A handler that counts no tokens has used 0."""
    prompt = sum(piece.prompt_tokens or 0 for piece in pieces)
    completion = sum(piece.completion_tokens or 0 for piece in pieces)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
