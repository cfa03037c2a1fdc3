"""A request for generated text."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from workers.hub.forms import MAX_TEXT_CHARS, MAX_TEXTS, Form, Text, listed

MAX_STOPS = 16
MAX_STOP_CHARS = 256

_StopList = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]], Field(max_length=MAX_STOPS)
]
_Stops = Annotated[_StopList, BeforeValidator(listed, json_schema_input_type=str | _StopList)]


class GenerationSettings(Form):
    """How to generate. None leaves a setting to the model."""

    max_new_tokens: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _Stops | None = None


class PromptMessage(Form):
    role: Text
    content: str = Field(max_length=MAX_TEXT_CHARS)  # It may be empty, since an earlier reply may have been.
    name: str | None = Field(None, max_length=256)  # The speaker's, for a template that shows it.


class GenerateForm(GenerationSettings):
    prompt: Text | None = None
    messages: list[PromptMessage] | None = Field(None, min_length=1, max_length=MAX_TEXTS)
    stream: bool = True

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("Give either prompt or messages")
        return self
