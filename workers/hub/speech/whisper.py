"""Whisper, which moves through a recording by the timestamps that it writes.

transformers can do that too, but it needs all of the recording at once, and it invents words for silence.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from workers.formats.audio.recording import has_sound
from workers.hub import FinishReason
from workers.hub.forms import SpeechForm
from workers.hub.loader import Loader
from workers.hub.seq2seq.fast import FastSeq2Seq
from workers.hub.speech.transcripts import MAX_WINDOWS, Phrase, Prepared, Settings, Transcript
from workers.hub.task import in_groups, refusal, too_long
from workers.hub.text.lengths import counter, shorten

MAX_PROMPT_TOKENS = 180  # Whisper holds 448 tokens, and most of them must be left for the transcript.
_TICK = 0.02  # The seconds between two timestamps.
_BEAMS = 5  # As in OpenAI's own program, and in transformers' pipeline.
# By OpenAI's rule a window has no speech if Whisper says so, unless it is sure of the words that it wrote.
_NO_SPEECH_PROB = 0.6
_SURE_LOGPROB = -1.0


class _Heard(NamedTuple):
    """What the model made of one window."""

    language: str
    phrases: list[list[int]]
    written: list[int]  # All of its tokens, with the end token if it got that far.
    no_speech_prob: float
    avg_logprob: float  # It is NaN where neither the client nor the rule for silence reads it.


class _Progress:
    """How far one recording has been heard, and what was said until there."""

    def __init__(self, prepared: Prepared, window_size: int, always_timed: bool) -> None:
        self._recording, self.settings = prepared
        self._reader, self._stretches = self._recording.reader(), deque(self._recording.stretches)
        self._window_size = window_size
        is_long = any(len(each) > self._window_size for each in self._stretches)
        self.is_timed = self.settings.return_timestamps or is_long or always_timed
        self.language = self.settings.language  # If it is None, the first window with speech settles it.
        self.phrases: list[Phrase] = []
        self.finish_reason: FinishReason = "stop"

    def find_window(self) -> bool:
        """Move on to the next window that has sound, if there is one."""
        while self._stretches:
            window = self._stretches[0][: self._window_size]
            self.samples = self._reader.read(window.start, window.stop)
            self.start, self.end = window.start / self._recording.rate, window.stop / self._recording.rate
            if has_sound(self.samples, self._recording.rate):
                return True
            self.advance()
        return False

    def advance(self, seconds: float | None = None) -> None:
        """Pass all of the window, or so many seconds of it."""
        size = self._window_size if seconds is None else round(seconds * self._recording.rate)
        if rest := self._stretches.popleft()[size:]:
            self._stretches.appendleft(rest)

    def transcript(self) -> Transcript:
        text = "".join(phrase["text"] for phrase in self.phrases).strip()
        answer: Transcript = {"text": text}
        if self.language:
            answer["language"] = LANGUAGES.get(self.language, self.language)
        if self.settings.return_timestamps:
            answer["chunks"] = self.phrases
        return answer | {"finish_reason": self.finish_reason}


class Whisper:
    def __init__(self, loader: Loader) -> None:
        self._model = loader.model(transformers.AutoModelForSpeechSeq2Seq)
        self._extractor = loader.pretrained(transformers.AutoFeatureExtractor)
        self._tokenizer = loader.pretrained(transformers.AutoTokenizer)
        self._options = loader.options
        self.rate: int = self._extractor.sampling_rate
        self._config = config = self._model.generation_config
        config.max_new_tokens = config.no_speech_threshold = config.logprob_threshold = None  # Ours apply.
        known = config.lang_to_id if getattr(config, "is_multilingual", False) else {}
        self._languages: dict[str, int] = {name.strip("<|>"): token for name, token in known.items()}
        self._no_timestamps: int = self._tokenizer.convert_tokens_to_ids("<|notimestamps|>")
        self._no_speech = self._no_timestamps - 1  # Its name differs between releases.
        self._fast = FastSeq2Seq(loader.optimizer, self._model)

    def settings(self, form: SpeechForm) -> Settings:
        named = form.language or getattr(self._config, "language", None)  # A fine-tune may have its own.
        code = named and TO_LANGUAGE_CODE.get(named.lower(), named.lower().strip("<|>"))
        if self._languages:
            if code and code not in self._languages:
                raise refusal(f"language: this model does not know {named!r}; give a code such as en")
        elif code not in (None, "en"):
            raise refusal("language: this model knows only English")
        elif form.task == "translate":
            raise refusal("task: this model knows only English, so it cannot translate")
        return Settings(
            form.return_timestamps,
            code if self._languages else "en",
            form.task,
            *self._prompt(form),
            # Dividing by less can overflow, and gives the greedy text anyway.
            temperature=form.temperature if form.temperature >= 0.01 else 0,
            num_beams=form.num_beams or self._config.num_beams or _BEAMS,
        )

    def _prompt(self, form: SpeechForm) -> tuple[tuple[int, ...], bool]:
        """The prompt's tokens, and whether its start was cut off."""
        if not form.prompt:
            return (), False
        part = shorten(counter(self._tokenizer), form.prompt, MAX_PROMPT_TOKENS, side="left")
        try:
            start, *tokens = self._tokenizer.get_prompt_ids(part).tolist()
        except ValueError as error:  # It spells one of the model's special tokens.
            raise refusal(f"prompt: {error}") from None
        is_long = len(tokens) > MAX_PROMPT_TOKENS
        if is_long and not form.may_truncate(self._options):
            raise too_long("The prompt", len(tokens) if part == form.prompt else None, MAX_PROMPT_TOKENS)
        return (start, *tokens[-MAX_PROMPT_TOKENS:]), is_long

    def transcribe(self, batch: list[Prepared], report_progress: Callable[[], object]) -> list[Transcript]:
        always_timed, transcripts = bool(getattr(self._config, "return_timestamps", False)), []
        for start in range(0, len(batch), MAX_WINDOWS):
            some = batch[start : start + MAX_WINDOWS]
            recordings = [_Progress(each, self._extractor.n_samples, always_timed) for each in some]
            while rows := [each for each in recordings if each.find_window()]:
                # Rows of one pass may differ in their language, and in nothing else.
                in_groups(rows, lambda row: (row.is_timed, row.settings._replace(language=None)), self._hear)
                report_progress()
            transcripts += [each.transcript() for each in recordings]
        return transcripts

    @torch.inference_mode()
    def _hear(self, rows: list[_Progress]) -> list[_Progress]:
        """Take each recording through its next window."""
        inputs = self._extractor(
            [row.samples for row in rows],
            sampling_rate=self.rate,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        windows = self._fast.run(lambda model: self._decode(model, inputs, rows))
        for row, heard in zip(rows, windows, strict=True):
            if heard.no_speech_prob > _NO_SPEECH_PROB and heard.avg_logprob < _SURE_LOGPROB:
                row.advance()
            else:
                self._keep(row, heard)
        return rows

    def _decode(self, model: Any, inputs: Any, rows: list[_Progress]) -> list[_Heard]:
        """It leaves the rows as they are, since torch repeats it if the engine fails."""
        encoded = model.get_encoder()(inputs["input_features"]).last_hidden_state
        # Whisper's first token would name the language, or say that there is no speech.
        starts = torch.full((len(rows), 1), self._config.decoder_start_token_id, device=encoded.device)
        firsts = _logprobs(model, encoded, starts)[:, 0].cpu()
        languages = [
            row.language or self._likeliest_language(first) for row, first in zip(rows, firsts, strict=True)
        ]
        output = model.generate(
            attention_mask=inputs["attention_mask"],
            encoder_outputs=BaseModelOutput(encoded),
            **self._arguments(rows[0], languages),
            force_unique_generate_call=True,
            return_segments=True,
        )
        windows = []
        for index, (sequence, segments) in enumerate(
            zip(output["sequences"], output["segments"], strict=True)
        ):
            given = segments[0]["idxs"][0]
            written = self._until_the_end(sequence[given:].tolist())
            no_speech_prob, avg_logprob = firsts[index, self._no_speech].exp().item(), math.nan
            if no_speech_prob > _NO_SPEECH_PROB or rows[index].settings.return_timestamps:
                # One more pass is cheaper than having `generate` keep every score of every beam.
                logprobs = _logprobs(model, encoded[index, None], sequence[None, : given + len(written) - 1])
                avg_logprob = logprobs[0, given - 1 :][range(len(written)), written].mean().item()
            phrases = [each["tokens"].tolist() for each in segments]
            windows.append(_Heard(languages[index], phrases, written, no_speech_prob, avg_logprob))
        return windows

    def _arguments(self, row: _Progress, languages: list[str]) -> dict[str, Any]:
        settings = row.settings
        arguments: dict[str, Any] = {
            "return_timestamps": row.is_timed,
            "max_length": self._options.max_new_tokens,  # Whisper adds the prompt's, as far as it has room.
            "num_beams": settings.num_beams,
            "temperature": settings.temperature or None,
        }
        if self._languages:
            arguments |= {"task": settings.task, "language": [f"<|{code}|>" for code in languages]}
        if settings.prompt:
            arguments["prompt_ids"] = torch.tensor(settings.prompt, device=self._model.device)
        return arguments

    def _likeliest_language(self, logprobs: torch.Tensor) -> str:
        return max(self._languages, key=lambda code: logprobs[self._languages[code]].item())

    def _until_the_end(self, tokens: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens

    def _keep(self, row: _Progress, heard: _Heard) -> None:
        """Add a window's phrases to its recording, and move on."""
        row.language, phrases, written = heard.language, heard.phrases, heard.written
        whole = self._tokenizer.decode(written, skip_special_tokens=True).strip().encode()
        shared: Any = {
            "avg_logprob": heard.avg_logprob,
            "no_speech_prob": heard.no_speech_prob,
            "seek": round(row.start * self.rate / self._extractor.hop_length),
            "temperature": row.settings.temperature,
            "compression_ratio": len(whole) / len(zlib.compress(whole)),
        }
        for tokens in phrases:
            # A phrase that is cut off has no end, and Whisper may count the silence that pads a window.
            times = [min(row.start + each, row.end) for each in self._times(tokens) or [0]] + [row.end]
            if (text := self._tokenizer.decode(tokens, skip_special_tokens=True)).strip():
                timestamp = round(times[0], 3), round(times[1], 3)
                row.phrases.append(Phrase(text=text, timestamp=timestamp, tokens=tokens) | shared)
        # Two timestamps at the end stand before a phrase that was cut off, so the next window begins there.
        if len(last := self._times(phrases[-1][-2:])) == 2 and last[0] > 0:
            row.advance(last[0])
            return
        if written[-1] != self._tokenizer.eos_token_id:
            row.finish_reason = "length"
        row.advance()

    def _times(self, tokens: list[int]) -> list[float]:
        """The timestamps among these tokens, in seconds from the start of their window."""
        return [(token - self._no_timestamps - 1) * _TICK for token in tokens if token > self._no_timestamps]


def _logprobs(model: Any, encoded: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    output = model(encoder_outputs=(encoded,), decoder_input_ids=tokens, use_cache=False)
    return torch.log_softmax(output.logits, -1, torch.float32)
