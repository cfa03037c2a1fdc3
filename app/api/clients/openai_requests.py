"""What OpenAI's clients send to generate text, and what a handler is given for it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from app.api.clients.forms import ClientForm, GenerationForm
from app.api.clients.openai import BOOKKEEPING
from app.service.tasks import BadParameter, TaskModel
from workers.description import Json
from workers.hub.forms import MAX_TEXTS, Text, one_of
from workers.hub.generation import forms
from workers.hub.generation.forms import Biases, ChatSettings, Object, ResponseFormat, TokenIds, TopCount

MAX_CHOICES = 128  # In one request: its prompts times `n`.

# A handler that lacks one of these parameters does what its value asks anyway.
_USUAL: Json = {"tool_choice": "auto", "parallel_tool_calls": True, "add_generation_prompt": True}
_UNDECLARED = "this model's handler does not declare it"
_MAX_TOKENS = AliasChoices("max_tokens", "max_completion_tokens")


class StreamOptions(ClientForm):
    IGNORED: ClassVar = {"include_obfuscation"}
    ONLY: ClassVar = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class SamplingRequest(GenerationForm):
    IGNORED: ClassVar = BOOKKEEPING
    ONLY: ClassVar = {
        "logit_bias": ({}, []),
        "logprobs": (False,),
        "response_format": ({"type": "text"},),
        "stop": ([], ""),
    }
    # These reach only a handler that declares them, since one that ignored them would answer wrongly.
    DECLARED: ClassVar[tuple[str, ...]] = ("logit_bias", "logprobs", "response_format")

    model: str | None = None
    max_new_tokens: PositiveInt | None = Field(None, validation_alias=_MAX_TOKENS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logit_bias: Biases | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def requests(self, model: TaskModel) -> list[tuple[int, Json]]:
        """What the handler is sent, each with the number of its first choice."""
        shared = self.settings() | self._declared(model)
        if model.declares("n") and self.n > 1:
            return [
                (at * self.n, each | shared | {"n": self.n}) for at, each in enumerate(self.inputs(model))
            ]
        if self.n > 1 and model.model.spec.sequence_batching:
            raise BadParameter(
                "n", "it cannot go with sequenceBatching, since each choice would be a further turn"
            )
        # Each choice is a request of its own, and with one seed they would all be the same.
        seeds = [{"seed": _next_seed(shared["seed"], n)} if "seed" in shared else {} for n in range(self.n)]
        return list(enumerate(each | shared | seed for each in self.inputs(model) for seed in seeds))

    def inputs(self, model: TaskModel) -> list[Json]:
        raise NotImplementedError

    def _declared(self, model: TaskModel) -> Json:
        given = self.model_dump(
            include=set(self.DECLARED), exclude_none=True, exclude_unset=True, by_alias=True
        )
        for tool in given.get("tools", ()):
            tool.setdefault("type", "function")
        if "tools" not in given:
            given = {
                name: given[name] for name in given if name not in ("tool_choice", "parallel_tool_calls")
            }
        for name in self.DECLARED:
            if name in given and not model.declares(name) and given.pop(name) != _USUAL.get(name):
                raise BadParameter(name, _UNDECLARED)
        return given


def _next_seed(seed: int, steps: int) -> int:
    return seed + steps if seed < 0 else (seed + steps) % 2**64


class _FunctionCall(ClientForm, forms.FunctionCall):
    IGNORED: ClassVar = {"parsed_arguments"}


class _ToolCall(ClientForm, forms.ToolCall):
    IGNORED: ClassVar = {"index"}

    function: _FunctionCall


_Parts = Annotated[list[Object], Field(max_length=MAX_TEXTS)]
_Content = Annotated[str | list[Json], one_of(str, _Parts, if_a=list)]


class ChatMessage(ClientForm):
    # A client may send back the very message that it was given.
    IGNORED: ClassVar = {"annotations", "provider_specific_fields", "cache_control", "parsed"}
    ONLY: ClassVar = {"tool_calls": ([],), "refusal": ("",), "reasoning_content": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Content | None, BeforeValidator(forms.joined_text)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = Field(None, max_length=forms.MAX_TOOLS)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("it needs content")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool's result needs the tool_call_id that it answers")
        return self

    def for_handler(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": ""} | self.model_dump(exclude={"role"}, exclude_none=True)


class ChatRequest(SamplingRequest, ChatSettings):
    IGNORED: ClassVar = SamplingRequest.IGNORED | {"tool_prompt"}  # InferenceClient's wording for tools.
    ONLY: ClassVar = SamplingRequest.ONLY | {
        "tools": ([],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "top_logprobs": (0,),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "verbosity": ("medium",),
        "modalities": (["text"],),
    }
    DECLARED: ClassVar = (*ChatSettings.model_fields, *SamplingRequest.DECLARED, "top_logprobs")

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_TEXTS)
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    @model_validator(mode="after")
    def _logprobs_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: it needs logprobs to be true")
        return self

    def inputs(self, model: TaskModel) -> list[Json]:
        """A typed handler's annotation says whether it takes pictures and calls. Others cannot say so."""
        for at, each in enumerate(self.messages) if model.description.reader != "typed" else ():
            if isinstance(each.content, list):
                try:
                    forms.only_text(each.content)
                except ValueError as error:
                    raise BadParameter(f"messages.{at}.content", str(error)) from None
            for name in each.given("tool_calls", "tool_call_id", "reasoning_content"):
                raise BadParameter(f"messages.{at}.{name}", _UNDECLARED)
        return [{"messages": [each.for_handler() for each in self.messages]}]


def _as_prompts(value: Any) -> Any:
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


_Prompt = Annotated[str | list[int], one_of(Text, TokenIds, if_a=list)]
_Prompts = Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_CHOICES)]


class CompletionRequest(SamplingRequest):
    ONLY: ClassVar = SamplingRequest.ONLY | {"best_of": (1,), "suffix": ("",)}

    prompt: Annotated[
        _Prompts, BeforeValidator(_as_prompts, json_schema_input_type=Text | TokenIds | _Prompts)
    ]
    max_new_tokens: NonNegativeInt | None = Field(None, validation_alias=_MAX_TOKENS)
    logprobs: TopCount | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if (choices := len(self.prompt) * self.n) > MAX_CHOICES:
            raise ValueError(
                f"n: with these prompts that makes {choices} choices; the limit is {MAX_CHOICES}"
            )
        if self.max_new_tokens == 0 and not self.echo:
            raise ValueError("max_tokens: it can be 0 only with echo")
        return self

    def inputs(self, model: TaskModel) -> list[Json]:
        has_ids = any(isinstance(each, list) for each in self.prompt)
        if has_ids and not (model.declares("prompt_token_ids") or model.declares("prompt")):
            raise BadParameter("prompt", "this model's handler takes text, and does not declare token ids")
        if self.echo and not model.declares("echo") and (has_ids or self.logprobs is not None):
            raise BadParameter("echo", "with logprobs or token ids, this model's handler must declare it")
        echo = {"echo": True} if self.echo and model.declares("echo") else {}
        for_ids = "prompt_token_ids" if model.declares("prompt_token_ids") else "prompt"
        return [{for_ids if isinstance(each, list) else "prompt": each, **echo} for each in self.prompt]
