"""The part of OpenAI's API that turns speech into text."""

import math
from collections.abc import AsyncGenerator
from typing import ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeFloat
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import event_stream, find, reply
from app.api.clients.forms import ClientForm, parse
from app.http.forms import refuse_repeats
from app.http.responses import event
from app.service.tasks import BadParameter
from workers.description import Json
from workers.messages import Field as Part

_TIMED = ("verbose_json", "srt", "vtt")


class TranscriptionRequest(ClientForm):
    ONLY: ClassVar = {
        "timestamp_granularities": ("segment",),
        "chunking_strategy": ("auto",),
        "language": ("",),
        "prompt": ("",),
    }

    model: str
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False


class _Segment(BaseModel, allow_inf_nan=False):
    text: str
    timestamp: tuple[NonNegativeFloat, NonNegativeFloat]


class _Transcription(BaseModel):
    text: str
    language: str | None = None
    chunks: list[_Segment] | None = None


async def transcribe(request: Request, fields: list[Part]) -> Response:
    """Turn speech into text, in the format of OpenAI's API."""
    file, form = _read_recording(fields)
    model = await find(request, form.model, "automatic-speech-recognition")
    parameters = form.given("language", "prompt")
    if form.temperature:
        parameters["temperature"] = form.temperature
    if form.prompt:  # OpenAI reads only the end of a long one, and clients send all the text so far.
        parameters |= model.cutting_by_default
    if timed := form.response_format in _TIMED:
        parameters["return_timestamps"] = True
    answer, usage = await model.run(parameters, file)
    answer = {"text": answer} if isinstance(answer, str) else answer
    transcript = model.shaped(answer, _Transcription, 'text, or with {"text", "chunks"}')
    if timed and transcript.chunks is None:
        raise BadParameter(
            "response_format", "this model gives no timestamps, so it supports only json or text"
        )
    if form.stream:
        response = await event_stream(_transcript_events(transcript.text), model)
    else:
        response = _formatted(form, transcript, usage.audio_s)
    response.raw_headers += usage.cut_headers
    return response


def _formatted(form: TranscriptionRequest, transcript: _Transcription, seconds: float) -> Response:
    phrases = transcript.chunks or []
    seconds = seconds or (phrases[-1].timestamp[1] if phrases else 0)
    document: Json = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    match form.response_format:
        case "json":
            return reply(document)
        case "verbose_json":
            language = transcript.language or form.language or ""
            details = {"task": "transcribe", "language": language, "duration": seconds}
            return reply(document | details | {"segments": _segments(phrases)})
        case "text":
            return Response(transcript.text + "\n", media_type="text/plain")
        case "srt":
            return Response(_subtitles(phrases, ","), media_type="text/plain")
        case "vtt":
            return Response("WEBVTT\n\n" + _subtitles(phrases, "."), media_type="text/vtt")


def _read_recording(fields: list[Part]) -> tuple[bytes, TranscriptionRequest]:
    file, values = None, {}
    fields = [field._replace(name=field.name.removesuffix("[]")) for field in fields]
    refuse_repeats(field for field in fields if field.name != "timestamp_granularities")
    for field in fields:
        if field.name == "file":
            file = field.data
        elif (text := field.data.decode(errors="replace")) not in TranscriptionRequest.ONLY.get(
            field.name, ()
        ):
            # A list repeats its name, and no later member may hide one that is refused.
            values[field.name] = text
    if file is None:
        raise BadParameter("file", "send the recording under this name, in a multipart form")
    form = parse(TranscriptionRequest, values)
    if form.stream and form.response_format in _TIMED:
        raise BadParameter("stream", "it goes only with a response_format of json or text")
    return file, form


async def _transcript_events(text: str) -> AsyncGenerator[bytes, None]:
    yield event({"type": "transcript.text.delta", "delta": text})
    yield event({"type": "transcript.text.done", "text": text})


def _segments(phrases: list[_Segment]) -> list[Json]:
    return [
        {"id": index, "start": phrase.timestamp[0], "end": phrase.timestamp[1], "text": phrase.text}
        for index, phrase in enumerate(phrases)
    ]


def _subtitles(phrases: list[_Segment], decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, millis = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{millis:03}"

    # A blank line or an arrow in the text would be read as the start of another cue.
    texts = [" ".join(phrase.text.replace("-->", "→").split()) for phrase in phrases]
    return "".join(
        f"{number}\n{' --> '.join(map(clock, phrase.timestamp))}\n{text}\n\n"
        for number, (phrase, text) in enumerate(zip(phrases, texts, strict=True), 1)
    )
