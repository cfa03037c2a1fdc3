"""OpenAI's chat completions, and its older completions of a prompt."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.forms import CALLER_DETAILS, BadParameter, ClientForm, not_token_ids, parse
from app.api.clients.replies import EventStream, Json, event, reply
from app.api.clients.tasks import generation, models
from app.api.clients.tasks.generation import GenerationForm, Piece
from app.http.bodies import read_json
from app.registry.model import Model
from workers.errors import ServingError
from workers.hub.forms import MAX_TEXTS, Texts

MAX_PROMPTS = 32


class StreamOptions(ClientForm):
    IGNORED: ClassVar = {"include_obfuscation"}

    include_usage: bool = False


class _Form(GenerationForm):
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


class ChatRequest(_Form):
    IGNORED: ClassVar = _Form.IGNORED | {"parallel_tool_calls"}
    ONLY: ClassVar = _Form.ONLY | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "store": (False,),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_TEXTS)


class CompletionRequest(_Form):
    ONLY: ClassVar = _Form.ONLY | {"best_of": (1,), "suffix": ("",), "logprobs": (False,)}

    prompt: Annotated[Texts, Field(max_length=MAX_PROMPTS), not_token_ids()]
    echo: bool = False


async def chat(request: Request) -> Response:
    """Continue a conversation, in the format of OpenAI's API."""
    values = await read_json(request)
    # Under /hf the path names the model, and the client fills `model` with a placeholder.
    named = {"model": request.path_params["model_name"]} if request.path_params else {}
    if values.get("max_completion_tokens") is not None:  # It is the newer name, and some clients send both.
        values.pop("max_tokens", None)
    form = parse(ChatRequest, values | named)
    model = await models.find(request, form.model, "text-generation")
    messages = [
        {"role": "system" if each.role == "developer" else each.role, **each.given("content", "name")}
        for each in form.messages
    ]
    asked = {"messages": messages, **form.settings()}
    head = _head(request, "chatcmpl", form)
    if form.stream:
        chunks = _chat_chunks(request, model, asked)
        events = _events(head | {"object": "chat.completion.chunk"}, chunks, form, values)
        return EventStream(events, model.spec.response_timeout_s)
    with _in_the_clients_words(values):
        piece = await generation.whole(request, model, asked)
    choice = _choice(0, piece, message={"role": "assistant", "content": piece.text, "refusal": None})
    return reply(head | {"object": "chat.completion", "choices": [choice], "usage": _usage([piece])})


async def complete(request: Request) -> Response:
    """Continue one or more prompts, in the format of OpenAI's API."""
    values = await read_json(request)
    form = parse(CompletionRequest, values)
    model = await models.find(request, form.model, "text-generation")
    asked = [{"prompt": prompt, **form.settings()} for prompt in form.prompt]
    head = _head(request, "cmpl", form) | {"object": "text_completion"}
    if form.stream:
        events = _events(head, _text_chunks(request, model, asked, form.echo), form, values)
        return EventStream(events, model.spec.response_timeout_s)
    calls = [asyncio.ensure_future(generation.whole(request, model, each)) for each in asked]
    try:
        with _in_the_clients_words(values):
            pieces = await asyncio.gather(*calls)
    finally:
        for call in calls:
            call.cancel()
    choices = [
        _choice(index, piece, text=prompt + piece.text if form.echo else piece.text)
        for index, (prompt, piece) in enumerate(zip(form.prompt, pieces, strict=True))
    ]
    return reply(head | {"choices": choices, "usage": _usage(pieces)})


_Chunks = AsyncGenerator[tuple[Json, Piece], None]  # Each choice, with the piece that it was made from.


async def _chat_chunks(request: Request, model: Model, asked: Json) -> _Chunks:
    opening = {"role": "assistant", "content": ""}
    async with contextlib.aclosing(generation.pieces(request, model, asked)) as pieces:
        async for piece in pieces:
            delta, opening = opening | ({"content": piece.text} if piece.text else {}), {}
            yield _choice(0, piece, delta=delta), piece


async def _text_chunks(request: Request, model: Model, asked: list[Json], echo: bool) -> _Chunks:
    for index, values in enumerate(asked):
        opening = values["prompt"] if echo else ""
        async with contextlib.aclosing(generation.pieces(request, model, values)) as pieces:
            async for piece in pieces:
                text, opening = opening + piece.text, ""
                yield _choice(index, piece, text=text), piece


async def _events(head: Json, chunks: _Chunks, form: _Form, values: Json) -> AsyncGenerator[bytes, None]:
    endings = []
    with _in_the_clients_words(values):
        async with contextlib.aclosing(chunks):
            async for choice, piece in chunks:
                endings += [piece] if piece.finish_reason else []
                yield event(head | {"choices": [choice]})
    if form.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": _usage(endings)})
    yield b"data: [DONE]\n\n"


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


def _head(request: Request, prefix: str, form: _Form) -> Json:
    return {"id": f"{prefix}-{request.scope['relight.id']}", "created": int(time.time()), "model": form.model}


def _choice(index: int, piece: Piece, **content: Any) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": piece.finish_reason}


def _usage(pieces: list[Piece]) -> Json:
    """A handler that counts no tokens has used 0."""
    prompt = sum(piece.prompt_tokens or 0 for piece in pieces)
    completion = sum(piece.completion_tokens or 0 for piece in pieces)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
