"""Speech to text, through the steps of transformers' pipeline."""

import io
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
from typing_extensions import TypedDict

from relight import Request
from workers.hub import SECONDS_HEADER, TRUNCATED_HEADER, FinishReason
from workers.hub.forms import SpeechForm
from workers.hub.generating import finish_of, report_finish
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, add_to_header, in_groups, refusal, too_long

WINDOW_SECONDS = 30
MAX_WINDOWS = 8  # In one pass.
MAX_PROMPT_TOKENS = 180  # Whisper holds 448 tokens, and most of them must be left for the transcript.
_START_TOKENS = 4  # With these Whisper is told the language, the task and whether to write timestamps.

MIN_SECONDS = 0.1  # A model's first layers need about this much.
MAX_RATE = 768_000
_BLOCK_SAMPLES = 2**20


class Phrase(TypedDict):
    text: str
    timestamp: tuple[float, float]


class Transcript(TypedDict, total=False):
    text: str
    chunks: list[Phrase]
    finish_reason: FinishReason


class _Piece(NamedTuple):
    """What the model takes in one row: a window, or for Whisper the whole recording."""

    inputs: dict[str, Any]
    settings: tuple[tuple[str, Any], ...]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, torch.Tensor)}


class _Recording(NamedTuple):
    return_timestamps: bool
    pieces: list[_Piece]
    seconds: float
    truncated: bool  # Whether its prompt was cut.


class SpeechRecognition(HubHandler):
    def build(self, loader: Loader) -> None:
        config = loader.pretrained(transformers.AutoConfig)
        self._generates = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        kind = transformers.AutoModelForSpeechSeq2Seq if self._generates else transformers.AutoModelForCTC
        self._pipeline = transformers.AutomaticSpeechRecognitionPipeline(
            loader.model(kind),
            loader.pretrained(transformers.AutoFeatureExtractor),
            loader.pretrained(transformers.AutoTokenizer),
            device=loader.device,
        )
        self._is_whisper = self._pipeline.type == "seq2seq_whisper"
        self._rate: int = self._pipeline.feature_extractor.sampling_rate
        self._options = loader.options

    def prepare(self, form: SpeechForm) -> _Recording:
        settings = self._whisper_settings(form) if self._is_whisper else self._other_settings(form)
        prompt, truncated = self._prompt(form)
        samples = read_audio(form.inputs.data, self._rate, self._options.max_audio_seconds)
        seconds = len(samples) / self._rate
        long = seconds > WINDOW_SECONDS
        if self._is_whisper:
            # Whisper moves through a long recording by the timestamps that it writes.
            settings["return_timestamps"] = form.return_timestamps or long
            room = self._pipeline.model.config.max_target_positions - _START_TOKENS - len(prompt)
            settings["max_new_tokens"] = min(room, self._options.max_new_tokens)
        if prompt:
            settings["prompt_ids"] = prompt
        windows = self._pipeline.preprocess(samples, WINDOW_SECONDS if long and not self._is_whisper else 0)
        pieces = [_Piece(each, tuple(settings.items())) for each in windows]
        return _Recording(form.return_timestamps, pieces, seconds, truncated)

    def predict(self, batch: list[_Recording], requests: list[Request]) -> list[Transcript]:
        def run(pieces: list[_Piece]) -> list[dict[str, Any]]:
            passes = (pieces[start : start + MAX_WINDOWS] for start in range(0, len(pieces), MAX_WINDOWS))
            return [output for each in passes for output in self._forward(each, requests[0].report_progress)]

        # Only pieces of one length run together, since padding changes what some models hear.
        pieces = [piece for recording in batch for piece in recording.pieces]
        outputs = iter(in_groups(pieces, _kind, run))
        return [
            self._transcript(recording, request, [next(outputs) for _ in recording.pieces])
            for recording, request in zip(batch, requests, strict=True)
        ]

    def _transcript(self, prepared: _Recording, request: Request, output: list[dict[str, Any]]) -> Transcript:
        add_to_header(request, SECONDS_HEADER, prepared.seconds)
        if prepared.truncated:
            request.reply_headers[TRUNCATED_HEADER] = "true"
        reason = self._finish_reason(prepared, output) if self._generates else None
        timestamps = prepared.return_timestamps and (self._is_whisper or "word")
        found = self._pipeline.postprocess(output, return_timestamps=timestamps)
        answer: Transcript = {"text": found["text"].strip()}
        if timestamps:
            answer["chunks"] = [
                {"text": chunk["text"], "timestamp": _within(chunk["timestamp"], prepared.seconds)}
                for chunk in found["chunks"]
            ]
        if reason:
            answer["finish_reason"] = reason
            report_finish(request, reason)
        return answer

    def _finish_reason(self, prepared: _Recording, output: list[dict[str, Any]]) -> FinishReason:
        config, rows = self._pipeline.model.generation_config, [each["tokens"][0].tolist() for each in output]
        if not self._is_whisper:
            return "length" if "length" in (finish_of(row, config, len(row) - 1) for row in rows) else "stop"
        # Whisper's output has no end tokens. After a window that was cut it goes on from the last timestamp,
        # so words are lost only where one run of text filled the window. Special tokens follow the text's.
        settings = dict(prepared.pieces[0].settings)
        room = settings["max_new_tokens"] - settings["return_timestamps"]
        runs = itertools.groupby(rows[0], lambda token: token < self._pipeline.tokenizer.eos_token_id)
        return "length" if any(is_text and len(list(run)) >= room for is_text, run in runs) else "stop"

    @torch.inference_mode()
    def _forward(self, pieces: list[_Piece], progress: Callable[[], object]) -> list[dict[str, Any]]:
        batch: dict[str, Any] = {
            name: torch.cat([each.tensors[name] for each in pieces]) for name in pieces[0].tensors
        }
        if "stride" in pieces[0].inputs:
            batch["stride"] = [each.inputs["stride"] for each in pieces]
        settings = dict(pieces[0].settings)
        if "prompt_ids" in settings:
            settings["prompt_ids"] = torch.tensor(settings["prompt_ids"], device=self._pipeline.device)
        if self._is_whisper:
            settings["monitor_progress"] = lambda _: progress()
        output = self._pipeline.forward(batch | {"is_last": True}, **settings)
        progress()
        strides = [{"stride": stride} for stride in output.get("stride") or ()] or [{}] * len(pieces)
        return [
            {"tokens": row[None], **stride} for row, stride in zip(output["tokens"], strides, strict=True)
        ]

    def _whisper_settings(self, form: SpeechForm) -> dict[str, Any]:
        settings: dict[str, Any] = form.model_dump(include={"num_beams"}, exclude_none=True)
        named = form.language and form.language.lower()
        code = TO_LANGUAGE_CODE.get(named, named)
        config = self._pipeline.model.generation_config
        if getattr(config, "is_multilingual", False):
            if code and f"<|{code}|>" not in config.lang_to_id:
                raise refusal(f"language: this model does not know {form.language!r}; give a code such as en")
            settings |= {"task": form.task, "language": (code and f"<|{code}|>") or None}
        elif code not in (None, "en"):
            raise refusal("language: this model knows only English")
        elif form.task == "translate":
            raise refusal("task: this model knows only English, so it cannot translate")
        if form.temperature >= 0.01:  # Dividing by less can overflow, and gives the greedy text anyway.
            settings["temperature"] = form.temperature
        return settings

    def _prompt(self, form: SpeechForm) -> tuple[tuple[int, ...], bool]:
        """The tokens of Whisper's prompt, and whether its start was cut off."""
        if not form.prompt:
            return (), False
        try:
            start, *tokens = self._pipeline.tokenizer.get_prompt_ids(form.prompt).tolist()
        except ValueError as error:  # It spells one of the model's special tokens.
            raise refusal(f"prompt: {error}") from None
        is_long = len(tokens) > MAX_PROMPT_TOKENS
        if is_long and not form.may_truncate(self._options):
            raise too_long("The prompt", len(tokens), MAX_PROMPT_TOKENS)
        return (start, *tokens[-MAX_PROMPT_TOKENS:]), is_long

    def _other_settings(self, form: SpeechForm) -> dict[str, Any]:
        taken = {"truncate"} if self._generates else {"truncate", "return_timestamps"}
        if asked := form.model_dump(exclude_defaults=True, exclude={"inputs", *taken}):
            raise refusal(f"{next(iter(asked))}: this model does not take it, though Whisper's do")
        return {}


def _kind(piece: _Piece) -> Any:
    return piece.settings, "stride" in piece.inputs, tuple(each.shape for each in piece.tensors.values())


def _within(timestamp: tuple[float | None, float | None], seconds: float) -> tuple[float, float]:
    """Whisper gives no end to a phrase that is cut off, and may count the silence that pads a window."""
    start, end = timestamp
    return min(start or 0.0, seconds), seconds if end is None else min(end, seconds)


def read_audio(file: bytes, rate: int, max_seconds: float) -> np.ndarray:
    """Decode a recording into one channel of float32 at `rate`."""
    try:
        with soundfile.SoundFile(io.BytesIO(file)) as recording:
            samples = _resampled(recording, rate, max_seconds)
    except soundfile.LibsndfileError as error:
        raise refusal(f"The input is not a WAV, FLAC, MP3 or Ogg recording: {error.error_string}") from None
    if len(samples) < MIN_SECONDS * rate:
        raise refusal(f"The recording is shorter than {MIN_SECONDS} s")
    if not np.abs(samples).max() < 1e6:
        raise refusal("The recording has samples that are not numbers, or are far out of range")
    return samples


def _resampled(recording: Any, rate: int, max_seconds: float) -> np.ndarray:
    """A block at a time, since a small file can hold hours of many channels and its header may lie."""
    if recording.samplerate > MAX_RATE:
        raise refusal(
            f"The recording has {recording.samplerate} samples a second, and the most is {MAX_RATE}"
        )
    resampler = soxr.ResampleStream(recording.samplerate, rate, 1)
    pieces, frames = [], 0
    while len(block := recording.read(_BLOCK_SAMPLES // recording.channels, "float32", always_2d=True)):
        frames += len(block)
        if frames > max_seconds * recording.samplerate:
            raise refusal(f"The recording is longer than {max_seconds:g} s (config.hub.max_audio_seconds)")
        pieces.append(resampler.resample_chunk(block.mean(axis=1)))
    return np.concatenate([*pieces, resampler.resample_chunk(np.empty(0, np.float32), last=True)])
