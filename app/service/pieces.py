"""What a handler that generates text answers with, piece by piece, and those pieces put together."""

import json
import secrets
import string
from typing import Annotated, Any, NotRequired

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, model_validator
from typing_extensions import TypedDict

_ID_LENGTH = 9  # Mistral's templates take nine letters and digits, and nothing else.


class Alternative(TypedDict):
    token: str
    logprob: FiniteFloat | None  # A prompt's first token has none.
    bytes: NotRequired[list[Annotated[int, Field(ge=0, le=255)]] | None]


class Logprob(Alternative):
    top_logprobs: NotRequired[list[Alternative]]


class CallPart(BaseModel):
    """A tool call, or a part of one. Parts with the same `index` are one call, and the first has its name."""

    index: NonNegativeInt | None = None
    id: str | None = None
    name: str | None = None
    arguments: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, call: Any) -> Any:
        """It may be in OpenAI's shape, and its arguments may be an object."""
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call = call | call["function"]
        if isinstance(call, dict) and isinstance(call.get("arguments"), dict):
            call = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        return call


class TextPiece(BaseModel):
    """Some more of one choice. Only its last piece has a `finish_reason`, and any counts."""

    text: str
    index: NonNegativeInt = 0  # Which choice, if there are several.
    reasoning_content: str = ""
    tool_calls: list[CallPart] = []
    logprobs: list[Logprob] = []

    finish_reason: str | None = None
    stop_sequence: str | None = None
    prompt_tokens: NonNegativeInt | None = None
    cached_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_text(cls, piece: Any) -> Any:
        has_calls = isinstance(piece, dict) and piece.get("tool_calls")
        return piece | {"text": piece.get("text") or ""} if has_calls else piece

    @property
    def says_something(self) -> bool:
        return bool(self.text or self.reasoning_content or self.tool_calls or self.logprobs)


_ENDING = ("finish_reason", "stop_sequence", "prompt_tokens", "cached_tokens", "completion_tokens")


class Choice:
    """Puts one choice's pieces in order: its calls get numbers and ids, and its ending comes last."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._ending: dict[str, Any] = {}
        self._calls: dict[object, int] = {}

    def take(self, piece: TextPiece) -> None:
        """Take the piece's ending off it, and number its calls. Raises ValueError for one with no name."""
        for name in piece.model_fields_set.intersection(_ENDING):
            if (value := getattr(piece, name)) is not None:
                self._ending[name] = value
                setattr(piece, name, None)
        for part in piece.tool_calls:
            key = object() if part.index is None else part.index
            if key in self._calls:
                part.id = part.name = None
            elif part.name:
                part.id = part.id or _new_id()
            else:
                raise ValueError("a tool call has no name")
            part.index = self._calls.setdefault(key, len(self._calls))

    def ending(self) -> TextPiece:
        reason = self._ending.pop("finish_reason", "stop")
        reason = "tool_calls" if reason == "stop" and self._calls else reason
        return TextPiece(text="", index=self._index, finish_reason=reason, **self._ending)


def joined(pieces: list[TextPiece]) -> TextPiece:
    """All of one choice, from its pieces in order."""
    parts: dict[int | None, list[CallPart]] = {}
    for part in (part for piece in pieces for part in piece.tool_calls):
        parts.setdefault(part.index, []).append(part)
    calls = [
        same[0].model_copy(update={"arguments": "".join(part.arguments for part in same)})
        for same in parts.values()
    ]
    whole = {
        "text": "".join(piece.text for piece in pieces),
        "reasoning_content": "".join(piece.reasoning_content for piece in pieces),
        "tool_calls": calls,
        "logprobs": [each for piece in pieces for each in piece.logprobs],
    }
    return pieces[-1].model_copy(update=whole)


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
