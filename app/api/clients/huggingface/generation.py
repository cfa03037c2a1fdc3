"""`InferenceClient.text_generation`, whose format is that of text-generation-inference."""

import contextlib
from collections.abc import AsyncGenerator
from typing import ClassVar

from starlette.responses import Response

from app.api.clients.forms import ClientForm, GenerationForm, parse
from app.api.clients.replies import event_stream, reply
from app.http.responses import event
from app.service.tasks import TaskModel, TextPiece
from workers.description import Json
from workers.hub import FINISH_HEADER
from workers.hub.forms import Text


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


async def generate(model: TaskModel, values: Json) -> Response:
    form = parse(_GenerateRequest, values)
    asked = {"prompt": form.inputs, **form.parameters.settings()}
    opening = form.inputs if form.parameters.return_full_text else ""
    if form.stream:
        return await event_stream(_events(model.stream(asked), opening, form.parameters), model)
    piece = await model.generate(asked)
    details: Json = _details(piece, form.parameters) | {"prefill": [], "tokens": []}
    answer = {"generated_text": opening + piece.text} | (
        {"details": details} if form.parameters.details else {}
    )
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
            document: Json = {
                "index": len(texts) - 1,
                "token": token,
                "generated_text": None,
                "details": None,
            }
            if piece.finish_reason:
                document["generated_text"] = "".join(texts)
                document["details"] = _details(piece, parameters) | {"input_length": piece.prompt_tokens}
            yield event(document)


def _details(last: TextPiece, parameters: _Parameters) -> Json:
    reason = last.finish_reason
    if reason == "stop":
        reason = "stop_sequence" if last.stop_sequence else "eos_token"
    return {"finish_reason": reason, "generated_tokens": last.completion_tokens, "seed": parameters.seed}
