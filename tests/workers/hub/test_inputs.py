"""What a hub model makes of a request's body. None of this needs the `hub` extra."""

import codecs
import json
from typing import get_args

import jsonschema
import pytest

from ts.utils.util import PredictionException
from workers.hub.forms import LabelsForm, SpeechForm
from workers.hub.inputs import as_file, as_object
from workers.hub.options import TaskName
from workers.hub.schemas import about

SPELLINGS = [
    lambda value: json.dumps(value).encode(),
    lambda value: json.dumps(value, indent=2).encode(),
    lambda value: b"\r\n\t " + json.dumps(value, indent="\t").replace("\n", "\r\n").encode() + b"\r\n",
    lambda value: codecs.BOM_UTF8 + json.dumps(value, indent=1).encode(),
    lambda value: json.dumps(value, indent=1).encode("utf-16"),
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_untyped_json_means_the_same_however_it_is_spelt(spell):
    def row(value):
        return {"body": bytearray(spell(value))}

    assert as_object(row(["a", "b"]), "inputs") == {"inputs": ["a", "b"]}
    assert as_object(row({"inputs": "a", "parameters": {"top_k": 1}}), "inputs") == {
        "inputs": "a",
        "top_k": 1,
    }
    assert as_file(row({"inputs": "QQ==", "parameters": {"top_k": 1}}), LabelsForm) == ("QQ==", {"top_k": 1})


@pytest.mark.parametrize("text", ["Hello", " [1] A footnote", "{braces} are fine", '"Quoted"', "42"])
def test_plain_text_stays_text(text):
    assert as_object({"body": bytearray(text.encode())}, "inputs") == {"inputs": text}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (bytearray(b'{\n  "inputs": "a"'), "looks like JSON, but is not valid"),
        (bytearray(b'[ "a", ]'), "looks like JSON, but is not valid"),
        ({"inputs": "a", "parameters": [1]}, "parameters: Input should be a JSON object"),
        ({"top_k": 1, "parameters": {"top_k": 2}}, "top_k: given both in parameters and beside it"),
    ],
)
def test_a_body_that_cannot_be_read_is_refused(body, message):
    with pytest.raises(PredictionException, match=message):
        as_object({"body": body}, "inputs")


def test_inputs_may_be_an_object_and_a_null_parameter_is_left_out():
    body = {"inputs": {"question": "a", "context": "b"}, "parameters": {"top_k": None}}
    assert as_object({"body": body}, "question") == {"question": "a", "context": "b"}


@pytest.mark.parametrize(
    "row",
    [
        {"data": bytearray(b"RIFF"), "parameters": bytearray(b'{"language": "en"}')},
        {"data": bytearray(b"RIFF"), "language": bytearray(b"en"), "comment": bytearray(b"ignored")},
        {"inputs": bytearray(b"RIFF"), "parameters": {"language": "en"}},
        {"body": {"inputs": b"RIFF", "language": "en"}},
    ],
)
def test_a_file_has_its_parameters_beside_it(row):
    assert as_file(row, SpeechForm) == (b"RIFF", {"language": "en"})


def test_a_file_under_another_name_is_refused():
    with pytest.raises(PredictionException, match="has no file"):
        as_file({"upload": bytearray(b"RIFF")}, SpeechForm)


@pytest.mark.parametrize("task", sorted(set(get_args(TaskName)) - {"text-generation"}))
def test_each_tasks_example_fits_its_schema(task):
    described = about(task)
    jsonschema.validate(described.get("example", {"inputs": "QQ=="}), described["input"]["application/json"])
    jsonschema.Draft202012Validator.check_schema(described["output"]["application/json"])
