"""What the hub's forms make of a request. None of this needs the `hub` extra."""

import codecs
import json
from pathlib import Path

import pytest

from tests.workers.hub.tiny import InProcess
from workers.hub.forms import EmbedForm, QuestionForm, SpeechForm, ZeroShotForm
from workers.hub.generation.forms import GenerateForm
from workers.messages import Field
from workers.spec import ModelSpec

JSON, TEXT = "application/json", "text/plain"
SPELLINGS = [
    lambda value: json.dumps(value).encode(),
    lambda value: json.dumps(value, indent=2).encode(),
    lambda value: b"\r\n\t " + json.dumps(value, indent="\t").replace("\n", "\r\n").encode() + b"\r\n",
    lambda value: codecs.BOM_UTF8 + json.dumps(value, indent=1).encode(),
    lambda value: json.dumps(value, indent=1).encode("utf-16"),
]


def embed(form: EmbedForm):
    return form.model_dump(exclude_defaults=True)


def zero_shot(form: ZeroShotForm):
    return form.model_dump(exclude_defaults=True)


def answer(form: QuestionForm):
    return form.model_dump(exclude_defaults=True)


def generate(form: GenerateForm):
    return form.model_dump(exclude_defaults=True)


def transcribe(form: SpeechForm):
    return form.model_dump(exclude_defaults=True) | {"inputs": form.inputs.data.decode()}


def read(handler, *fields, **texts):
    """What the handler's form holds after a request with these fields."""
    name = f"{__name__}:{handler.__name__}"
    spec = ModelSpec(name="forms", model_dir=Path(__file__).parent, handler=name, task="embeddings")
    named = [Field(name, text.encode()) for name, text in texts.items()]
    return json.loads(InProcess(spec).send((*fields, *named))[0].body)


def body(value):
    return Field("body", json.dumps(value).encode(), JSON)


@pytest.mark.parametrize("spell", SPELLINGS)
def test_untyped_json_means_the_same_however_it_is_spelt(spell):
    def sent(handler, value):
        return read(handler, Field("body", spell(value)))

    assert sent(embed, ["a", "b"]) == {"inputs": ["a", "b"]}
    assert sent(embed, {"inputs": "a", "parameters": {"dimensions": 1}}) == {"inputs": "a", "dimensions": 1}
    heard = sent(transcribe, {"inputs": "QQ==", "parameters": {"language": "en"}})
    assert heard == {"inputs": "A", "language": "en"}


@pytest.mark.parametrize("content_type", ["", TEXT])
@pytest.mark.parametrize("text", ["Hello", " [1] A footnote", "{braces} are fine", '"Quoted"', "42"])
def test_plain_text_stays_one_text(text, content_type):
    assert read(embed, Field("body", text.encode(), content_type)) == {"inputs": text}
    assert read(generate, Field("body", text.encode(), content_type)) == {"prompt": text}


@pytest.mark.parametrize("sent", [Field("body", b"a", TEXT), Field("data", b"a"), body({"inputs": "a"})])
def test_a_query_or_a_form_gives_parameters(sent):
    embedded = read(embed, sent, truncate="false", dimensions="4")
    assert embedded == {"inputs": "a", "truncate": False, "dimensions": 4}
    generated = read(generate, sent, max_new_tokens="3", stop=".")
    assert generated == {"prompt": "a", "max_new_tokens": 3, "stop": ["."]}


@pytest.mark.parametrize(
    "fields",
    [
        [body({"inputs": "a", "candidate_labels": "b, c"})],
        [Field("data", b"a"), Field("candidate_labels", b"b, c")],
        [Field("data", b"a"), Field("candidate_labels", b"b"), Field("candidate_labels", b"c")],
    ],
)
def test_labels_may_be_listed_or_parted_by_commas(fields):
    assert read(zero_shot, *fields) == {"inputs": "a", "candidate_labels": ["b", "c"]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([Field("body", b"{'inputs': 'a'}", JSON)], "422 .*Invalid JSON"),
        ([Field("body", b'[ "a", ]', JSON)], "422 .*Invalid JSON"),
        ([body({"inputs": "a", "parameters": [1]})], "4.. .*parameters"),
        (
            [body({"inputs": "a", "dimensions": 1, "parameters": {"dimensions": 2}})],
            "400 dimensions: given both",
        ),
        ([body({"inputs": "a", "top_k": 1})], "422 .*top_k"),
        ([body({"inputs": "a"}), Field("top_k", b"1")], "422 .*top_k"),
        ([body({"inputs": ["a", 7]})], "422 inputs.1: Input should be a valid string $"),
        ([body({"inputs": "\ud800"}), Field("dimensions", b"1")], "422 inputs: .*unicode"),
        ([body({"inputs": []})], "422 inputs: .*at least 1"),
    ],
)
def test_a_request_that_cannot_be_read_whole_is_refused(fields, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        read(embed, *fields)


def test_inputs_may_be_an_object_and_a_null_parameter_is_left_out():
    asked = {"question": "a", "context": "b"}
    assert read(answer, body({"inputs": asked, "parameters": {"top_k": None}})) == asked


@pytest.mark.parametrize(
    "fields",
    [
        [Field("data", b"RIFF"), Field("parameters", b'{"language": "en"}')],
        [Field("body", b"RIFF", "audio/wav"), Field("language", b"en")],
        [Field("inputs", b"RIFF", "audio/wav", "talk.wav"), Field("parameters", b'{"language": "en"}', JSON)],
        [body({"inputs": "data:audio/wav;base64,UklGRg==", "language": "en"})],
    ],
)
def test_a_file_has_its_parameters_beside_it(fields):
    assert read(transcribe, *fields) == {"inputs": "RIFF", "language": "en"}


def test_a_file_under_another_name_is_refused():
    with pytest.raises(ValueError, match=r"^422 upload: No input takes this file"):
        read(transcribe, Field("upload", b"RIFF", "audio/wav", "talk.wav"))
