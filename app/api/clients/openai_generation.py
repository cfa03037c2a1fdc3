"""OpenAI's API for generating text: chat, and the older completions."""

import codecs
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterator

from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import event_stream, for_task, model_reply
from app.api.clients.forms import named_in, parse
from app.api.clients.openai_requests import ChatRequest, CompletionRequest, SamplingRequest
from app.http.responses import event
from app.service.concurrency import interleaved, off_loop_if_large
from app.service.pieces import Alternative, CallPart, Logprob, TextPiece, joined
from app.service.predictions import too_large_to_join
from app.service.tasks import BadParameter, Reported, TaskModel
from workers import __version__
from workers.description import Json
from workers.errors import BadRequest, ServingError

_CHOICES_AT_ONCE = 32  # Of one request, so that it leaves room in the model's queue.
_LOGPROB_BYTES = 80  # About what one token's takes in JSON.

# Words a piece, or a whole choice. Each choice has its own, since it may remember the pieces before.
Wording = Callable[[TextPiece], Json]


@for_task("text-generation")
async def chat(request: Request, values: Json, model: TaskModel) -> Response:
    """Continue a conversation, in the format of OpenAI's API."""
    if values.get("max_completion_tokens") is not None:  # It is the newer name, and some clients send both.
        values.pop("max_tokens", None)
    form = parse(ChatRequest, values)
    head = _head(request, "chatcmpl", "chat.completion.chunk" if form.stream else "chat.completion", model)
    return await _answer(model, form, values, head, lambda _: _Deltas() if form.stream else _message)


@for_task("text-generation")
async def complete(request: Request, values: Json, model: TaskModel) -> Response:
    """Continue one or more prompts, in the format of OpenAI's API."""
    form = parse(CompletionRequest, values)

    def wording(index: int) -> Wording:
        text = prompt if isinstance(prompt := form.prompt[index // form.n], str) else ""
        if form.echo:
            return _Text("" if model.declares("echo") else text, 0)
        return _Text("", len(text))

    return await _answer(model, form, values, _head(request, "cmpl", "text_completion", model), wording)


async def _answer(
    model: TaskModel, form: SamplingRequest, values: Json, head: Json, wording: Callable[[int], Wording]
) -> Response:
    endings: list[TextPiece] = []
    wordings: dict[int, Wording] = {}

    async def pieces_of(first: int, asked: Json) -> AsyncGenerator[TextPiece, None]:
        with _in_the_clients_words(values):
            async with contextlib.aclosing(model.stream(asked, whole=not form.stream)) as pieces:
                async for piece in pieces:
                    piece.index += first
                    if piece.finish_reason:
                        endings.append(piece)
                    yield piece

    def choice(piece: TextPiece) -> Json:
        if piece.index not in wordings:
            wordings[piece.index] = wording(piece.index)
        return {"index": piece.index, **wordings[piece.index](piece), "finish_reason": piece.finish_reason}

    async def events() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(every):
            async for piece in every:
                yield event(head | {"choices": [choice(piece)]})
        if form.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": _usage(endings, form.n)})
        yield b"data: [DONE]\n\n"

    every = interleaved([pieces_of(*each) for each in form.requests(model)], _CHOICES_AT_ONCE)
    if form.stream:
        return await event_stream(events(), model)
    gathered, size = await _by_choice(every, model.model.spec.max_response_size)
    choices = await off_loop_if_large(size, lambda: [choice(joined(pieces)) for pieces in gathered])
    whole = head | {"choices": choices, "usage": _usage(endings, form.n)}
    return await model_reply(whole, Reported(0, 0, [], size))


async def _by_choice(every: AsyncGenerator[TextPiece, None], limit: int) -> tuple[list[list[TextPiece]], int]:
    """Each choice's pieces, and about how many bytes they will take."""
    gathered: dict[int, list[TextPiece]] = defaultdict(list)
    size = 0
    async with contextlib.aclosing(every):
        async for piece in every:
            gathered[piece.index].append(piece)
            logprobs = sum(1 + len(each.get("top_logprobs", ())) for each in piece.logprobs)
            if (size := size + len(piece.text) + logprobs * _LOGPROB_BYTES) > limit:
                raise too_large_to_join(limit)
    return [gathered[index] for index in sorted(gathered)], size


def _message(whole: TextPiece) -> Json:
    content = whole.text or (None if whole.tool_calls else "")
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if whole.reasoning_content:
        message["reasoning_content"] = whole.reasoning_content
    if whole.tool_calls:
        message["tool_calls"] = list(map(_call, whole.tool_calls))
    return {"message": message, "logprobs": _chat_logprobs(whole.logprobs)}


class _Deltas:
    """Words the pieces of one streamed message."""

    def __init__(self) -> None:
        self._is_first = True

    def __call__(self, piece: TextPiece) -> Json:
        delta: Json = {}
        if self._is_first:
            delta, self._is_first = {"role": "assistant", "content": None if piece.tool_calls else ""}, False
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning_content:
            delta["reasoning_content"] = piece.reasoning_content
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": part.index, **_call(part)} for part in piece.tool_calls]
        return {"delta": delta, "logprobs": _chat_logprobs(piece.logprobs)}


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


def _chat_logprobs(logprobs: list[Logprob]) -> Json | None:
    content = [{"bytes": None, "top_logprobs": [], **each} for each in logprobs]
    return {"content": content, "refusal": None} if content else None


class _Text:
    """Words the pieces of one completion. `offset` is where its first token starts, in characters."""

    def __init__(self, opening: str, offset: int) -> None:
        self._opening, self._offset = opening, offset
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def __call__(self, piece: TextPiece) -> Json:
        text, self._opening = self._opening + piece.text, ""
        logprobs = piece.logprobs and {
            "tokens": [each["token"] for each in piece.logprobs],
            "token_logprobs": [each["logprob"] for each in piece.logprobs],
            "top_logprobs": list(map(_by_token, piece.logprobs)),
            "text_offset": list(map(self._place, piece.logprobs)),
        }
        return {"text": text, "logprobs": logprobs or None}

    def _place(self, token: Logprob) -> int:
        start = self._offset
        self._offset += len(self._decode(bytes(token["bytes"] or ())) if "bytes" in token else token["token"])
        return start


def _by_token(token: Logprob) -> Json | None:
    """The chosen token is always among them. Of several that read alike, the likeliest is kept."""
    if token["logprob"] is None:
        return None
    listed: list[Alternative] = [*token.get("top_logprobs", ()), token]
    top: Json = {}
    for each in listed:
        top.setdefault(each["token"], each["logprob"])
    return top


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
            raise named_in(error, values) from None
        raise BadParameter(name, error.message.removeprefix("max_new_tokens").lstrip(": ")) from None


def _head(request: Request, prefix: str, kind: str, model: TaskModel) -> Json:
    return {
        "id": f"{prefix}-{request.scope['relight.id']}",
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": f"relight-{__version__}",
    }


def _usage(endings: Collection[TextPiece], n: int) -> Json:
    """A prompt counts once, however many choices it has. A handler that counts no tokens has used 0."""
    firsts = [piece for piece in endings if piece.index % n == 0]
    prompt = sum(piece.prompt_tokens or 0 for piece in firsts)
    completion = sum(piece.completion_tokens or 0 for piece in endings)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(piece.cached_tokens or 0 for piece in firsts)},
    }
