"""What a model is, as its load reports it. This is plain data, so it crosses to other processes as it is."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
# Whose code makes sense of a request's body. Bytes that a handler reads for itself are left as they came.
Reader = Literal["handler", "plain", "relight", "typed"]


@dataclass(frozen=True, kw_only=True)
class Description:
    entry: str  # Such as "class Handler in handler.py".
    task: str | None = None
    reader: Reader = "handler"
    batches: bool = True  # Whether one call takes several requests.

    # What a request and a reply hold. TorchServe's handlers do not say.
    doc: str | None = None
    input: Json | None = None  # A JSON Schema for each media type.
    output: Json | None = None
    query: Json | None = None  # A schema for each name that can go beside a bare body.
    example: Any = None  # A request that is worth sending.
    template: Any = None  # A request that only shows the shape.

    max_input_tokens: int | None = None
    dimensions: int | None = None
    dtype: str | None = None

    optimizations: Json = field(default_factory=dict)
    preprocess_workers: int | None = None
