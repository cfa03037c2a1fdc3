"""OpenAI's audio routes, as its published description and its stock clients have them."""

from importlib import import_module

import openai
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

from tests.app.api.clients import handlers
from tests.app.api.clients.test_frameworks import QUIET

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of translations.

TASK = "automatic-speech-recognition"
FILE = ("a.wav", b"hallo")
PLAIN = """
    def predict(audio: bytes) -> str:
        return audio.decode()
"""
MEASURES = {
    "seek": 0,
    "tokens": [7],
    "temperature": 0,
    "avg_logprob": -0.5,
    "compression_ratio": 1,
    "no_speech_prob": 0.25,
}
FULL = f"""
    def predict(audio: bytes, task: str = "transcribe", language: str = "german"):
        phrase = {{"text": task, "timestamp": [0, 2], **{MEASURES}}}
        return {{"text": task, "language": language, "chunks": [phrase]}}
"""


@pytest.fixture(scope="module")
def server():
    with handlers.serving(plain=(TASK, PLAIN), full=(TASK, FULL)) as server:
        yield server


@pytest.fixture(scope="module")
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.audio


def test_verbose_answers_have_every_field_of_openais_description(audio):
    asked = {"model": "full", "file": FILE, "response_format": "verbose_json"}
    heard = TranscriptionVerbose.model_validate_json(
        audio.with_raw_response.transcriptions.create(**asked).text
    )
    english = TranslationVerbose.model_validate_json(
        audio.with_raw_response.translations.create(**asked).text
    )
    assert (heard.text, heard.language, english.text, english.language) == (
        "transcribe",
        "german",
        "translate",
        "english",
    )
    assert heard.segments[0].model_dump() == {"id": 0, "start": 0, "end": 2, "text": "transcribe", **MEASURES}


def test_a_translation_has_each_format(audio):
    def translate(**options):
        return audio.translations.create(model="full", file=FILE, **options)

    assert translate(temperature=0, prompt="").text == "translate"
    assert translate(response_format="text") == "translate\n"
    assert translate(response_format="srt") == "1\n00:00:00,000 --> 00:00:02,000\ntranslate\n\n"


def test_a_handler_that_cannot_translate_refuses_by_name(audio):
    with pytest.raises(openai.BadRequestError, match="task"):
        audio.translations.create(model="plain", file=FILE)


def test_what_changes_nothing_is_accepted(audio):
    nothing = {"chunking_strategy": "auto", "temperature": 0, "stream": False, "language": "", "include": []}
    heard = audio.transcriptions.create(model="plain", file=FILE, response_format="verbose_json", **nothing)
    assert (heard.text, heard.segments) == ("hallo", None)


def test_a_list_of_one_language_is_that_language(audio):
    options = {"response_format": "verbose_json", "extra_body": {"languages": ["fr"]}}
    assert audio.transcriptions.create(model="full", file=FILE, **options).language == "fr"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("timestamp_granularities", ["segment"]),
        ("include", ["logprobs"]),
        ("keywords", ["park", "weather"]),
        ("languages", ["en", "fr"]),
        ("known_speaker_names", ["agent", "customer"]),
        ("chunking_strategy", {"type": "server_vad"}),
        ("response_format", "diarized_json"),
        ("response_format", "vtt"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(audio, name, value):
    with pytest.raises(openai.BadRequestError, match=name):
        audio.transcriptions.create(
            model="plain", file=FILE, extra_body={"response_format": "verbose_json", name: value}
        )


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(server, provider, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    options = {"file": FILE, "api_base": f"{server.url}/v1", "api_key": "unused"}
    assert import_module("litellm").transcription(f"{provider}/plain", **options).text == "hallo"
