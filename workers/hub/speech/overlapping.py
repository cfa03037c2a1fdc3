"""Models other than Whisper, which hear overlapping windows through the steps of transformers' pipeline."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from workers.formats.audio.recording import Recording
from workers.hub.forms import SpeechForm
from workers.hub.generating import finish_of
from workers.hub.loader import Loader
from workers.hub.speech.transcripts import MAX_WINDOWS, Phrase, Prepared, Settings, Transcript
from workers.hub.task import in_groups, refusal

_WINDOW_SECONDS = 30
_CONTEXT_SECONDS = 5  # On each side of a window, this much is heard for the sake of the rest.


class _Window(NamedTuple):
    place: tuple[int, range]  # Its recording's place in the batch, and the stretch that it is part of.
    tensors: dict[str, torch.Tensor]
    # Its samples, and how many of them are context at each end. It is None if the window is a whole stretch.
    stride: tuple[int, int, int] | None

    @property
    def kind(self) -> Any:
        """Only windows of one length run together, since padding changes what some models hear."""
        return self.stride is None, tuple(each.shape for each in self.tensors.values())


class Overlapping:
    def __init__(self, loader: Loader, config: Any) -> None:
        self._generates = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        kind = transformers.AutoModelForSpeechSeq2Seq if self._generates else transformers.AutoModelForCTC
        self._pipeline = transformers.AutomaticSpeechRecognitionPipeline(
            loader.model(kind),
            loader.pretrained(transformers.AutoFeatureExtractor),
            loader.pretrained(transformers.AutoTokenizer),
            device=loader.device,
        )
        self.rate: int = self._pipeline.feature_extractor.sampling_rate
        frame = self._pipeline._align_to  # The samples for which a CTC model gives one token.
        self._size, self._context = (
            round(each * self.rate / frame) * frame for each in (_WINDOW_SECONDS, _CONTEXT_SECONDS)
        )

    def settings(self, form: SpeechForm) -> Settings:
        if form.task == "translate":
            raise refusal("task: this model cannot translate, though Whisper can")
        taken = {"inputs", "truncate", "return_timestamps"}
        if asked := form.model_dump(exclude_defaults=True, exclude=taken):
            raise refusal(f"{next(iter(asked))}: this model does not take it, though Whisper's do")
        return Settings(form.return_timestamps)

    def transcribe(self, batch: list[Prepared], report_progress: Callable[[], object]) -> list[Transcript]:
        windows = (
            each for index, prepared in enumerate(batch) for each in self._windows(index, prepared.recording)
        )
        outputs = defaultdict(list)
        while some := list(itertools.islice(windows, MAX_WINDOWS)):
            for window, output in zip(some, in_groups(some, lambda each: each.kind, self._hear), strict=True):
                outputs[window.place].append(output)
            report_progress()
        return [
            self._transcript(settings, {stretch: outputs[index, stretch] for stretch in recording.stretches})
            for index, (recording, settings) in enumerate(batch)
        ]

    def _windows(self, index: int, recording: Recording) -> Iterator[_Window]:
        reader = recording.reader()
        for stretch in recording.stretches:
            for start in stretch[:: self._size - 2 * self._context]:
                stop = min(start + self._size, stretch.stop)
                (inputs,) = self._pipeline.preprocess(reader.read(start, stop))
                tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
                before, after = self._context * (start > stretch.start), self._context * (stop < stretch.stop)
                stride = (stop - start, before, after) if before or after else None
                yield _Window((index, stretch), tensors, stride)
                if not after:
                    break

    @torch.inference_mode()
    def _hear(self, windows: list[_Window]) -> list[dict[str, Any]]:
        inputs = {name: torch.cat([each.tensors[name] for each in windows]) for name in windows[0].tensors}
        strides = [each.stride for each in windows]
        output = self._pipeline.forward(inputs | {"is_last": True, "stride": strides if strides[0] else None})
        strides = output.get("stride", strides)  # For a CTC model, they now count tokens.
        return [
            {"tokens": row[None], "stride": stride}
            for row, stride in zip(output["tokens"], strides, strict=True)
        ]

    def _transcript(self, settings: Settings, outputs: dict[range, list[dict[str, Any]]]) -> Transcript:
        answer: Transcript = {}
        if self._generates:
            config = self._pipeline.model.generation_config
            rows = [each["tokens"][0].tolist() for each in itertools.chain(*outputs.values())]
            is_cut = any(finish_of(row, config, len(row) - 1) == "length" for row in rows)
            answer["finish_reason"] = "length" if is_cut else "stop"
        by_words = settings.return_timestamps and not self._generates
        texts, phrases = [], list[Phrase]()
        for stretch, output in outputs.items():
            found = self._pipeline.postprocess(output, return_timestamps=by_words and "word")
            if text := found["text"].strip():
                texts.append(text)
                # A model that generates tells no times, so its phrases last from pause to pause.
                whole = {"text": text, "timestamp": (0, len(stretch) / self.rate)}
                phrases += (_later(each, stretch.start / self.rate) for each in found.get("chunks", [whole]))
        if settings.return_timestamps:
            answer["chunks"] = phrases
        return {"text": " ".join(texts), **answer}


def _later(chunk: dict[str, Any], seconds: float) -> Phrase:
    start, end = (round(seconds + float(each), 3) for each in chunk["timestamp"])
    return {"text": chunk["text"], "timestamp": (start, end)}
