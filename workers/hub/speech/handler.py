"""The handler for `automatic-speech-recognition`."""

import transformers

from relight import Request
from workers.formats.audio import BadRecording
from workers.formats.audio.recording import scan
from workers.hub import SECONDS_HEADER, TRUNCATED_HEADER
from workers.hub.forms import SpeechForm
from workers.hub.generating import report_finish
from workers.hub.loader import Loader
from workers.hub.speech.overlapping import Overlapping
from workers.hub.speech.transcripts import Prepared, Transcript
from workers.hub.speech.whisper import Whisper
from workers.hub.task import HubHandler, add_to_header, add_up, refusal


class SpeechRecognition(HubHandler):
    def build(self, loader: Loader) -> None:
        config = loader.pretrained(transformers.AutoConfig)
        self._model = Whisper(loader) if config.model_type == "whisper" else Overlapping(loader, config)
        self._max_seconds = loader.options.max_audio_seconds

    def prepare(self, form: SpeechForm, request: Request) -> Prepared:
        """All of the recording is checked here, so that a bad one fails alone and costs no pass."""
        settings = self._model.settings(form)
        try:
            recording = scan(form.inputs.data, self._model.rate, self._max_seconds)
        except BadRecording as error:
            raise refusal(str(error)) from None
        if add_up(request, "seconds", recording.seconds) > self._max_seconds:
            limit = f"{self._max_seconds} s (config.hub.max_audio_seconds)"
            raise refusal(f"The request's recordings are together longer than {limit}")
        return Prepared(recording, settings)

    def predict(self, batch: list[Prepared], requests: list[Request]) -> list[Transcript]:
        transcripts = self._model.transcribe(batch, requests[0].report_progress)
        for (recording, settings), transcript, request in zip(batch, transcripts, requests, strict=True):
            add_to_header(request, SECONDS_HEADER, recording.seconds)
            if settings.is_prompt_cut:
                request.reply_headers[TRUNCATED_HEADER] = "true"
            if reason := transcript.get("finish_reason"):
                report_finish(request, reason)
        return transcripts
