"""What a request may hold, for each task. The server reads these too, so they need no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from workers.hub.options import HubOptions

MAX_TEXTS = 2048  # In one request, as at OpenAI.
MAX_TEXT_CHARS = 1_000_000
MAX_HYPOTHESIS_CHARS = 500  # For a zero-shot label, and for its template.
MAX_BEAMS = 8


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which tokenizers choke on.
    return text


Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS), AfterValidator(_encodable)]


_List = Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS)]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Texts = Annotated[_List, BeforeValidator(_listed, json_schema_input_type=Text | _List)]


class Form(BaseModel):
    """A request's JSON object, with its `parameters` beside its inputs."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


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
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "input", "text"))
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


class RerankForm(Truncation):
    query: Text
    documents: Texts = Field(validation_alias=AliasChoices("documents", "texts"))
    top_k: PositiveInt | None = Field(None, validation_alias=AliasChoices("top_k", "top_n"))
    function_to_apply: Literal["sigmoid", "none"] | None = None  # None is the model's own.


Function = Literal["sigmoid", "softmax", "none"]


class LabelsForm(Form):
    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None


class ClassifyForm(LabelsForm, Truncation):
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "text"))
    text_pair: Texts | None = None


def _split_at_commas(value: Any) -> Any:
    return [label.strip() for label in value.split(",") if label.strip()] if isinstance(value, str) else value


_Phrase = Annotated[Text, Field(max_length=MAX_HYPOTHESIS_CHARS)]


class ZeroShotForm(Truncation):
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "text"))
    candidate_labels: Annotated[list[_Phrase], Field(min_length=1), BeforeValidator(_split_at_commas)]
    hypothesis_template: _Phrase = "This example is {}."
    multi_label: bool = False


class EntitiesForm(Form):
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "text"))
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "simple"
    ignore_labels: list[str] = Field(["O"], max_length=MAX_TEXTS)
    stride: NonNegativeInt | None = None  # The tokens that two windows over a long text share.


class QuestionForm(Form):
    question: Text
    context: Text
    top_k: int = Field(1, ge=1, le=100)
    max_answer_len: PositiveInt = 15  # In tokens, as are the next two.
    max_seq_len: PositiveInt | None = None
    doc_stride: NonNegativeInt | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


class Decoding(Form):
    """What a request may change of the model's own settings for `generate`."""

    max_new_tokens: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("max_new_tokens", "max_length")
    )
    min_length: NonNegativeInt | None = Field(
        None, validation_alias=AliasChoices("min_length", "min_new_tokens")
    )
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
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "text"))
    clean_up_tokenization_spaces: bool = False


class TranslationForm(SummaryForm):
    src_lang: str | None = Field(None, max_length=32)
    tgt_lang: str | None = Field(None, max_length=32)


class SpeechForm(Truncatable):
    return_timestamps: bool = False
    language: str | None = Field(None, max_length=32)  # None has Whisper detect it.
    task: Literal["transcribe", "translate"] = "transcribe"
    prompt: Text | None = None
    temperature: float = Field(0, ge=0, le=2)
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)


class DetectionForm(Form):
    threshold: float = Field(0.5, ge=0, le=1)
