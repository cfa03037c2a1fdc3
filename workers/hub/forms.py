"""What a request may hold, for each task. The server imports this file too, so it must not import torch."""

import itertools
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    model_validator,
)

from relight import Upload
from workers.formats.validation import validator_for
from workers.hub.options import HubOptions

MAX_TEXTS = 2048  # In one request, as at OpenAI.
MAX_TEXT_CHARS = 1_000_000
MAX_HYPOTHESIS_CHARS = 500  # For a zero-shot label, and for its template.
MAX_BEAMS = 8

# With a limit on its length, pydantic also refuses half of a surrogate pair, which tokenizers choke on.
Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS)]
_List = Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS)]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def like(inputs: str | list[str], answers: Any) -> Any:
    """A list of texts gets a list of answers, and a single text gets a single answer."""
    return answers if isinstance(inputs, list) else answers[0]


def one_of(usual: Any, other: Any, *, if_a: type) -> PlainValidator:
    """For a union of two types. A plain one would report every mistake twice, once for each member."""
    validators = validator_for(usual), validator_for(other)

    def validate(value: Any) -> Any:
        return validators[isinstance(value, if_a)].validate_python(value)

    return PlainValidator(validate, json_schema_input_type=usual | other)


Texts = Annotated[_List, BeforeValidator(listed, json_schema_input_type=Text | _List)]  # Always a list.
TextOrTexts = Annotated[str | list[str], one_of(Text, _List, if_a=list)]

_ADA = "Ada Lovelace lived in London."
_TOWER = (
    "The tower is 330 metres tall. It was finished in 1889, and was the tallest structure in the world until "
    "the Chrysler Building was built in 1930."
)


class Form(BaseModel, extra="forbid", allow_inf_nan=False, protected_namespaces=()):
    """A request's inputs and parameters, side by side. Any other name is refused."""


class Truncatable(Form):
    """A text that is longer than the model takes is refused, unless the request or the model asks to cut."""

    truncate: bool | None = None

    def may_truncate(self, options: HubOptions) -> bool:
        return bool(options.truncate if self.truncate is None else self.truncate)


class Truncation(Truncatable):
    truncation_direction: Annotated[
        Literal["left", "right"] | None, BeforeValidator(lambda value: value and str(value).lower())
    ] = None


class EmbedForm(Truncation):
    inputs: TextOrTexts = Field(examples=["Hello, world"])
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


class RerankForm(Truncation):
    query: Text = Field(examples=["Where is Oslo?"])
    documents: Texts = Field(examples=[["Cats purr.", "Oslo is in Norway."]])
    top_k: PositiveInt | None = None
    function_to_apply: Literal["sigmoid", "none"] | None = None  # None is the model's own.


Function = Literal["sigmoid", "softmax", "none"]


class LabelsForm(Form):
    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None


class ClassifyForm(LabelsForm, Truncation):
    inputs: TextOrTexts = Field(examples=["What a wonderful film"])
    text_pair: Texts | None = None


_Phrase = Annotated[Text, Field(max_length=MAX_HYPOTHESIS_CHARS)]
_Phrases = Annotated[list[_Phrase], Field(min_length=1, max_length=MAX_TEXTS)]
_PHRASES = validator_for(_Phrases)


def _split_at_commas(value: Any) -> list[str]:
    """Labels may come as one string, in a query or from an older huggingface_hub."""
    if isinstance(value, str):
        found = re.finditer(r"[^,\s][^,]*", value)
        value = [label[0].rstrip() for label in itertools.islice(found, MAX_TEXTS + 1)]
    labels: list[str] = _PHRASES.validate_python(value)
    return labels


_Labels = Annotated[str | list[str], PlainValidator(_split_at_commas, json_schema_input_type=_Phrases | str)]


class ZeroShotForm(Truncation):
    inputs: TextOrTexts = Field(examples=["The match went to penalties"])
    candidate_labels: _Labels = Field(examples=[["sport", "cooking"]])
    hypothesis_template: _Phrase = "This example is {}."
    multi_label: bool = False


class EntitiesForm(Form):
    inputs: TextOrTexts = Field(examples=[_ADA])
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "simple"
    ignore_labels: list[str] = Field(["O"], max_length=MAX_TEXTS)
    stride: NonNegativeInt | None = None  # The tokens that two windows over a long text share.


class QuestionForm(Form):
    question: Text = Field(examples=["Where did Ada live?"])
    context: Text = Field(examples=[_ADA])
    top_k: int = Field(1, ge=1, le=100)
    max_answer_len: PositiveInt = 15  # In tokens, as are the next two.
    max_seq_len: PositiveInt | None = None
    doc_stride: NonNegativeInt | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


class Decoding(Form):
    """What a request may change of the model's own settings for `generate`."""

    max_new_tokens: PositiveInt | None = None
    min_length: NonNegativeInt | None = None
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)
    length_penalty: float | None = Field(None, ge=-10, le=10)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=100)
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0.01, le=100)
    top_k: int | None = Field(None, ge=1, le=10_000)
    top_p: float | None = Field(None, gt=0, le=1)

    @model_validator(mode="after")
    def _sampling_is_implied(self) -> Self:
        if self.do_sample is None and (self.temperature or self.top_k or self.top_p):
            self.do_sample = True
        return self


class SummaryForm(Decoding, Truncatable):
    inputs: TextOrTexts = Field(examples=[_TOWER])
    clean_up_tokenization_spaces: bool = False


class TranslationForm(SummaryForm):
    inputs: TextOrTexts = Field(examples=["The house is wonderful."])
    src_lang: str | None = Field(None, max_length=32)
    tgt_lang: str | None = Field(None, max_length=32)


class SpeechForm(Truncatable):
    inputs: Upload
    return_timestamps: bool = False
    language: str | None = Field(None, max_length=32)  # None has Whisper detect it.
    task: Literal["transcribe", "translate"] = "transcribe"
    prompt: Text | None = None
    temperature: float = Field(0, ge=0, le=2)
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)
