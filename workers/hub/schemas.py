"""What each task takes and gives, for the API's description and the printed examples. Needs no model."""

from typing import Any, NamedTuple

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from workers.hub import FinishReason, forms
from workers.hub.generation.form import GenerateForm

_JSON = "application/json"
_INPUT_FIELDS = {"inputs", "query", "documents", "question", "context"}  # The other fields are parameters.


class Ranked(TypedDict):
    index: int
    score: float


class Entity(TypedDict, total=False):
    entity_group: str
    entity: str  # With `index`, when tokens are not grouped.
    index: int
    score: float
    word: str
    start: int
    end: int


class Span(TypedDict):
    answer: str
    score: float
    start: int
    end: int


class Summary(TypedDict):
    summary_text: str
    finish_reason: FinishReason


class Translated(TypedDict):
    translation_text: str
    finish_reason: FinishReason


class Phrase(TypedDict):
    text: str
    timestamp: tuple[float, float]


class Transcript(TypedDict, total=False):
    text: str
    chunks: list[Phrase]
    finish_reason: FinishReason


class Detection(TypedDict):
    score: float
    label: str
    box: dict[str, int]


class _Shape(NamedTuple):
    form: type[forms.Form]
    answer: Any
    example: Any = None
    file: str = ""  # The media type, for a task whose input is a file.


_Scores = dict[str, float]
_ADA = "Ada Lovelace lived in London."
_TOWER = (
    "The tower is 330 metres tall. It was finished in 1889, and was the tallest structure in the world until "
    "the Chrysler Building was built in 1930."
)
_SHAPES = {
    "embeddings": _Shape(forms.EmbedForm, list[float] | list[list[float]], {"inputs": "Hello, world"}),
    "reranking": _Shape(
        forms.RerankForm,
        list[Ranked],
        {"query": "Where is Oslo?", "documents": ["Cats purr.", "Oslo is in Norway."]},
    ),
    "text-classification": _Shape(
        forms.ClassifyForm, _Scores | list[_Scores], {"inputs": "What a wonderful film"}
    ),
    "zero-shot-classification": _Shape(
        forms.ZeroShotForm,
        _Scores | list[_Scores],
        {"inputs": "The match went to penalties", "parameters": {"candidate_labels": ["sport", "cooking"]}},
    ),
    "token-classification": _Shape(forms.EntitiesForm, list[Entity] | list[list[Entity]], {"inputs": _ADA}),
    "question-answering": _Shape(
        forms.QuestionForm, Span | list[Span], {"question": "Where did Ada live?", "context": _ADA}
    ),
    "summarization": _Shape(forms.SummaryForm, Summary | list[Summary], {"inputs": _TOWER}),
    "translation": _Shape(
        forms.TranslationForm, Translated | list[Translated], {"inputs": "The house is wonderful."}
    ),
    "automatic-speech-recognition": _Shape(forms.SpeechForm, Transcript, file="audio/*"),
    "image-classification": _Shape(forms.LabelsForm, _Scores, file="image/*"),
    "object-detection": _Shape(forms.DetectionForm, list[Detection], file="image/*"),
    "image-feature-extraction": _Shape(forms.Form, list[float], file="image/*"),
}


def about(task: str) -> dict[str, Any]:
    """The task's name, an example where JSON can show one, and a schema for each media type in and out."""
    if task == "text-generation":
        return _about_generation()
    if (shape := _SHAPES.get(task)) is None:
        return {"task": task}
    fields = shape.form.model_json_schema()["properties"]
    inputs = {name: schema for name, schema in fields.items() if name in _INPUT_FIELDS}
    parameters = {
        "type": "object",
        "properties": {name: fields[name] for name in fields if name not in inputs},
    }
    if shape.file:
        inputs = {"inputs": {"type": "string", "contentEncoding": "base64"}}
    body = {"type": "object", "properties": inputs | {"parameters": parameters}, "required": list(inputs)}
    file = {shape.file: {"type": "string", "format": "binary"}} if shape.file else {}
    return {
        "task": task,
        **({"example": shape.example} if shape.example else {}),
        "input": file | {_JSON: body},
        "output": {_JSON: TypeAdapter(shape.answer).json_schema()},
    }


def _about_generation() -> dict[str, Any]:
    body = GenerateForm.model_json_schema()
    # It is placed inside a larger document, where a reference to its own definitions would lead nowhere.
    body["properties"]["messages"] = {"type": "array", "items": body.pop("$defs")["Message"]}
    text = {"text/plain": {"type": "string"}}
    example = {"prompt": "Once upon a time"}
    return {"task": "text-generation", "example": example, "input": {_JSON: body} | text, "output": text}
