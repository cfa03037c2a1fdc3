"""The part of OpenAI's API that turns speech into text."""

import math
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, Field, NonNegativeFloat, field_validator, model_validator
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
_LISTS = ("timestamp_granularities", "languages", "keywords", "include")  # A form repeats their names.


class _AudioRequest(ClientForm):
    IGNORED: ClassVar = {"user"}
    ONLY: ClassVar = {"chunking_strategy": ("auto",)}

    model: str | None = None
    prompt: str | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[str] = Field([])
    stream: bool = False

    @field_validator("timestamp_granularities")
    @classmethod
    def _only_segments(cls, asked: list[str]) -> list[str]:
        if set(asked) - {"segment"}:
            raise ValueError('this server supports only "segment"')
        return asked

    @property
    def needs_timestamps(self) -> bool:
        """LiteLLM asks every model for `verbose_json`, in which the segments are optional."""
        if self.response_format == "verbose_json":
            return bool(self.timestamp_granularities)
        return self.response_format in _TIMED


class TranscriptionRequest(_AudioRequest):
    language: str | None = None
    languages: list[str] = Field([], max_length=1)

    @model_validator(mode="after")
    def _one_language(self) -> Self:
        if self.language and self.languages:
            raise ValueError("Give either language or languages")
        self.language = next(iter(self.languages), self.language)
        return self


class TranslationRequest(_AudioRequest):
    pass


class _Segment(BaseModel, allow_inf_nan=False):
    text: str
    timestamp: tuple[NonNegativeFloat, NonNegativeFloat]
    # A client gets these only from a model that measures them.
    seek: int | None = None
    tokens: list[int] | None = None
    temperature: float | None = None
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None


class _Transcription(BaseModel):
    text: str
    language: str | None = None
    chunks: list[_Segment] | None = None


_Form = TypeVar("_Form", bound=_AudioRequest)


async def transcribe(request: Request, fields: list[Part]) -> Response:
    """Turn speech into text, in the format of OpenAI's API."""
    file, form = _read_recording(fields, TranscriptionRequest)
    return await _answer(request, file, form, form.given("language"))


async def translate(request: Request, fields: list[Part]) -> Response:
    """Turn speech in any language into English text, in the format of OpenAI's API."""
    file, form = _read_recording(fields, TranslationRequest)
    return await _answer(request, file, form, {"task": "translate"})


def _read_recording(fields: list[Part], kind: type[_Form]) -> tuple[bytes, _Form]:
    fields = [field._replace(name=field.name.removesuffix("[]")) for field in fields]
    refuse_repeats(field for field in fields if field.name not in _LISTS)
    file, values = None, dict[str, Any]()
    for field in fields:
        if field.name == "file":
            file = field.data
        elif text := field.data.decode(errors="replace"):  # A blank field asks for nothing.
            if field.name in _LISTS:
                values.setdefault(field.name, []).append(text)
            else:
                values[field.name] = text
    if file is None:
        raise BadParameter("file", "send the recording under this name, in a multipart form")
    form = parse(kind, values)
    if form.stream and form.response_format in _TIMED:
        raise BadParameter("stream", "it goes only with a response_format of json or text")
    return file, form


async def _answer(request: Request, file: bytes, form: _AudioRequest, asked: Json) -> Response:
    model = await find(request, form.model, "automatic-speech-recognition")
    parameters = asked | form.given("prompt")
    if form.temperature:
        parameters["temperature"] = form.temperature
    if form.prompt:  # OpenAI reads only the end of a long one, and clients send all the text so far.
        parameters |= model.cutting_by_default
    if form.response_format in _TIMED and not model.lacks("return_timestamps"):
        parameters["return_timestamps"] = True
    answer, usage = await model.run(parameters, file)
    answer = {"text": answer} if isinstance(answer, str) else answer
    transcript = model.shaped(answer, _Transcription, 'text, or with {"text", "chunks"}')
    if form.needs_timestamps and transcript.chunks is None:
        name = "timestamp_granularities" if form.timestamp_granularities else "response_format"
        raise BadParameter(name, "this model gives no timestamps")
    if form.stream:
        response = await event_stream(_transcript_events(transcript.text), model)
    else:
        response = _formatted(form, transcript, usage.audio_s)
    response.raw_headers += usage.cut_headers
    return response


def _formatted(form: _AudioRequest, transcript: _Transcription, seconds: float) -> Response:
    phrases = transcript.chunks or []
    seconds = seconds or (phrases[-1].timestamp[1] if phrases else 0)
    document: Json = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    match form.response_format:
        case "json":
            return reply(document)
        case "verbose_json":
            if isinstance(form, TranscriptionRequest):
                document |= {"task": "transcribe", "language": transcript.language or form.language or ""}
            else:
                document |= {"task": "translate", "language": "english"}
            if transcript.chunks is not None:
                document["segments"] = _segments(phrases)
            return reply(document | {"duration": seconds})
        case "text":
            return Response(transcript.text + "\n", media_type="text/plain")
        case "srt":
            return Response(_subtitles(phrases, ","), media_type="text/plain")
        case "vtt":
            return Response("WEBVTT\n\n" + _subtitles(phrases, "."), media_type="text/vtt")


async def _transcript_events(text: str) -> AsyncGenerator[bytes, None]:
    yield event({"type": "transcript.text.delta", "delta": text})
    yield event({"type": "transcript.text.done", "text": text})


def _segments(phrases: list[_Segment]) -> list[Json]:
    return [
        {"id": index, "start": phrase.timestamp[0], "end": phrase.timestamp[1]}
        | phrase.model_dump(exclude={"timestamp"}, exclude_none=True)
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
