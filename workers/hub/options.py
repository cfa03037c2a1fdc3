"""The `hub` table of a model's configuration, which the server settles and the handler reads."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from relight.tasks import TaskName

MAX_ADAPTERS = 64  # On one engine. Every token is multiplied by all of their matrices.

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=128)]
_Source = Annotated[str, Field(min_length=1)]  # A folder, or hf:ORG/NAME.


class HubOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    task: TaskName | None = None  # None is what the model says.
    trust_remote_code: bool = False
    download_kernels: bool = False
    dtype: Literal["auto", "float32", "float16", "bfloat16"] | None = None  # None is float32 on the CPU.
    truncate: bool | None = None  # For a request that does not say. None leaves it to the protocol.
    top_k: PositiveInt = 5  # Labels in a classifier's answer.
    max_new_tokens: PositiveInt = 1024  # The default, and the most. Text generation keeps to it only if set.
    context_tokens: PositiveInt | None = None  # A shorter context than a generation model's own.
    cache_tokens: PositiveInt | None = None  # In a generation model's KV cache. None suits the device.
    max_audio_seconds: PositiveInt = 1800  # The longest recording that one request may send.
    base: _Source | None = None  # An adapter's base. None is the one that the adapter names.
    adapters: dict[_Name, _Source] = Field({}, max_length=MAX_ADAPTERS)  # They share the model's engine.
