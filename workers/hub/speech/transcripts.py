"""What the two kinds of speech model have in common."""

from typing import NamedTuple, NotRequired

from typing_extensions import TypedDict

from workers.formats.audio.recording import Recording
from workers.hub import FinishReason

MAX_WINDOWS = 8  # In one pass.


class Settings(NamedTuple):
    """What a request asks of the model."""

    return_timestamps: bool
    language: str | None = None
    task: str | None = None
    prompt: tuple[int, ...] = ()
    is_prompt_cut: bool = False
    temperature: float = 0
    num_beams: int | None = None


class Prepared(NamedTuple):
    recording: Recording
    settings: Settings


class Phrase(TypedDict):
    text: str
    timestamp: tuple[float, float]
    # Only Whisper gives these, which mean what they do in OpenAI's segments.
    seek: NotRequired[int]
    tokens: NotRequired[list[int]]
    temperature: NotRequired[float]
    avg_logprob: NotRequired[float]
    compression_ratio: NotRequired[float]
    no_speech_prob: NotRequired[float]


class Transcript(TypedDict, total=False):
    text: str
    language: str
    chunks: list[Phrase]
    finish_reason: FinishReason
