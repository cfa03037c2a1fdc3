"""Text generation."""

import codecs
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from pydantic import BaseModel, NonNegativeInt
from starlette.requests import Request

from app.api.clients.forms import ClientForm
from app.api.clients.tasks.calls import JSON, checked, json_fields, media_type, shaped, work_for, wrong_answer
from app.api.clients.tasks.models import is_built_in
from app.http.routing import server_of
from app.registry.model import Model
from workers.errors import TooLarge
from workers.formats import codec
from workers.hub.generation import EVENTS
from workers.hub.generation.form import Settings
from workers.messages import Reply

_DESCRIPTION = 'text, or with objects such as {"text": "..."}'


class GenerationForm(ClientForm, Settings):
    def settings(self) -> dict[str, Any]:
        """Many clients always send penalties of 0, which a handler need not know."""
        given = self.given(*Settings.model_fields)
        return {name: value for name, value in given.items() if value or "penalty" not in name}


class Piece(BaseModel):
    """Some new text. Only the last piece has a `finish_reason`, and any counts."""

    text: str
    finish_reason: str | None = None
    stop_sequence: str | None = None
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None


async def pieces(request: Request, model: Model, values: dict[str, Any]) -> AsyncGenerator[Piece, None]:
    """Pieces with text, as they come, and then one without that says how it ended."""
    work = work_for(request, model, json_fields(values), EVENTS)
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    ending: dict[str, Any] = {"finish_reason": "stop"}
    async with server_of(request).predictions.stream(model.pool, work) as replies:
        async for reply in replies:
            for piece in _read(model, checked(reply), decode(reply.body, not reply.more)):
                ending |= piece.model_dump(exclude={"text"}, exclude_none=True)
                if piece.text:
                    yield Piece(text=piece.text)
    yield Piece(text="", **ending)


async def whole(request: Request, model: Model, values: dict[str, Any]) -> Piece:
    texts, size, limit = [], 0, model.spec.max_response_size
    values = values | {"stream": False} if is_built_in(model) else values
    async with contextlib.aclosing(pieces(request, model, values)) as stream:
        async for piece in stream:
            texts.append(piece.text)
            if (size := size + len(piece.text)) > limit:
                raise TooLarge(
                    f"The reply is larger than max_response_size ({limit} bytes); stream it instead"
                )
    return piece.model_copy(update={"text": "".join(texts)})


def _read(model: Model, reply: Reply, text: str) -> list[Piece]:
    kind = media_type(reply)
    if kind not in (JSON, EVENTS):
        return [Piece(text=text)]
    try:
        documents = reply.body.splitlines() if kind == EVENTS else [reply.body]
        found = [codec.loads(document) for document in documents if document.strip()]
    except (ValueError, RecursionError):
        raise wrong_answer(model, _DESCRIPTION) from None
    found = [{"text": each} if isinstance(each, str) else each for each in found if each is not None]
    return shaped(model, found, list[Piece], _DESCRIPTION)
