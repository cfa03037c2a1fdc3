"""What a request for generation may hold. The server imports this file too, so it must not import torch."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    model_validator,
)

from workers.description import Json
from workers.hub.forms import MAX_TEXT_CHARS, MAX_TEXTS, Form, Text, listed, one_of

MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_TOOLS = 128  # As at OpenAI, as is the next.
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_DEPTH = 64  # Of the objects and lists in a schema, a tool call's arguments or a template's variables.

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
_StopList = Annotated[list[_Stop], Field(max_length=MAX_STOPS)]
_Stops = Annotated[_StopList, BeforeValidator(listed, json_schema_input_type=str | _StopList)]

Name = Annotated[str, Field(min_length=1, max_length=256)]
Content = Annotated[str, Field(max_length=MAX_TEXT_CHARS)]  # It may be empty, as a reply may have been.
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenIds = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=MAX_TEXT_CHARS)]
Biases = Annotated[
    dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=MAX_BIASES)
]


def as_plain_json(value: Any) -> Any:
    """Raises ValueError for what is too deep, and for what only a lenient parser has let in."""
    groups: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = (each for group in groups for each in (group.values() if isinstance(group, dict) else group))
        groups = [each for each in level if isinstance(each, dict | list)]
    if groups:
        raise ValueError(f"it is nested too deeply; the limit is {MAX_DEPTH} objects and lists")
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise ValueError("it holds a number that is not finite, or half a surrogate pair") from None
    return value


Object = Annotated[Json, AfterValidator(as_plain_json)]


class GenerationSettings(Form):
    """How to generate. None leaves a setting to the model."""

    max_new_tokens: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _Stops | None = None


class NamedSchema(Form):
    name: Name | None = None
    description: Content | None = None
    definition: Object = Field({}, alias="schema")
    strict: bool | None = None  # A reply keeps to its schema either way.


class ResponseFormat(Form):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs a json_schema, and no other type takes one")
        return self


class Function(Form):
    name: Name
    description: Content | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Form):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Form):
    name: Name


class NamedTool(Form):
    type: Literal["function"] = "function"
    function: FunctionName


_Mode = Literal["none", "auto", "required"]
_AS_SENT = PlainSerializer(lambda choice: choice if isinstance(choice, str) else choice.model_dump())
ToolChoice = Annotated[_Mode | NamedTool, one_of(_Mode, NamedTool, if_a=dict), _AS_SENT]


class FunctionCall(FunctionName):
    arguments: Content  # JSON, as the model wrote it.


class ToolCall(Form):
    id: Name | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatSettings(Form):
    """What only a conversation can ask for."""

    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Object | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _choices_agree(self) -> Self:
        names = [tool.function.name for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise ValueError(f"tools: two of them are named {max(names, key=names.count)!r}")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice: a call is required, but the request has no tools")
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError(f"tool_choice: none of the tools is named {self.tool_choice.function.name!r}")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("add_generation_prompt: it cannot go with continue_final_message")
        return self

    @property
    def offered(self) -> list[Tool]:
        """The tools that the model is told of."""
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")


def joined_text(content: Any) -> Any:
    """A message's parts as one text, if they are all text."""
    is_text = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )
    return "\n".join(part["text"] for part in content) if is_text else content


def only_text(content: Any) -> Any:
    if isinstance(content := joined_text(content), list):
        kinds = (part.get("type") if isinstance(part, dict) else part for part in content)
        other = next((kind for kind in kinds if kind != "text"), "one with no text")
        raise ValueError(f"this model takes only parts of type text, not {other!r:.40}")
    return content


class PromptMessage(Form):
    role: Text
    content: Annotated[Content | None, BeforeValidator(only_text, json_schema_input_type=str | None)] = None
    name: Name | None = None  # The speaker's, for a template that shows it.
    reasoning_content: Content | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: Name | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise ValueError("a message needs content, or tool_calls")
        return self


class GenerateForm(ChatSettings, GenerationSettings):
    prompt: Text | None = None
    prompt_token_ids: TokenIds | None = None
    messages: list[PromptMessage] | None = Field(None, min_length=1, max_length=MAX_TEXTS)
    max_new_tokens: NonNegativeInt | None = None  # With `echo`, 0 only reads the prompt.
    response_format: ResponseFormat | None = None
    logit_bias: Biases | None = None
    # A number also stands for `top_logprobs`, as in OpenAI's completions.
    logprobs: Annotated[bool | TopCount, one_of(TopCount, bool, if_a=bool)] = False
    top_logprobs: TopCount = 0
    echo: bool = False
    adapter: str | None = Field(None, max_length=128)  # One of `config.hub.adapters`.
    stream: bool = True

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if [self.prompt, self.prompt_token_ids, self.messages].count(None) != 2:
            raise ValueError("Give either prompt or messages, or else prompt_token_ids")
        for name in () if self.messages else ChatSettings.model_fields:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} needs messages in place of a prompt")
        if self.echo and self.messages:
            raise ValueError("echo needs a prompt in place of messages")
        if self.max_new_tokens == 0 and not self.echo:
            raise ValueError("max_new_tokens can be 0 only with echo")
        if self.top_logprobs and self.logprobs is not True:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens are listed beside each one. None if no logprobs are wanted."""
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs else None
        return self.logprobs

    @property
    def reply_schema(self) -> Json | None:
        """The JSON Schema that the reply must keep to."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        named = self.response_format.json_schema
        return named.definition if named else {"type": "object"}

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar decides what the model may write."""
        is_strict = any(tool.function.strict for tool in self.offered)
        return is_strict or self.must_call or self.reply_schema is not None
