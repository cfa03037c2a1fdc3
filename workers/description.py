"""What a model is, as its load reports it. This is plain data, so it crosses to other processes as it is."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
# Whose code makes sense of a request's body:
# - "handler": a TorchServe handler's own, so the bytes are left as they came.
# - "relight": that of a built-in handler in TorchServe's form.
# - "typed": relight's, by the annotations of a native handler.
# - "plain": relight's for JSON and text. A native handler with no annotation reads any other bytes itself.
Reader = Literal["handler", "plain", "relight", "typed"]


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What only a handler's `load` can know. It may return these, and they join the description."""

    example: Any = None  # A request that is worth sending.
    max_input_tokens: int | None = None
    dimensions: int | None = None
    dtype: str | None = None
    pooling: str | None = None  # How an embedding model makes one vector of its tokens, such as "mean".
    labels: tuple[str, ...] = ()  # A text classifier's or a reranker's, in the order of its outputs.
    truncates: bool | None = None  # The model's own setting for a text that is too long, if it has one.


@dataclass(frozen=True, kw_only=True)
class Description(Facts):
    entry: str  # Such as "class Handler in handler.py".
    task: str | None = None
    reader: Reader = "handler"

    # How the handler wants to be called.
    batches: bool = True  # Whether one call takes several requests.
    is_async: bool = False  # Whether it is a native `async def`. TorchServe's form needs a setting for that.
    prepares: bool = False  # Whether it is a native handler with a `prepare` stage.

    # What a request and a reply hold. Only annotations can tell.
    doc: str | None = None
    parameters: tuple[str, ...] = ()  # Every name under which it takes a value.
    input: Json | None = None  # A JSON Schema for each media type.
    output: Json | None = None
    query: Json | None = None  # A schema for each name that can go beside a bare body.
    example_is_made_up: bool = False  # It was made from the schema, so the model may still refuse it.
    template: Any = None  # In place of an example, a request that only shows the shape.
    tensors: Json = field(default_factory=dict)  # As the Open Inference Protocol's metadata has them.

    optimizations: Json = field(default_factory=dict)
    preprocess_workers: int | None = None
    unshared_weights: bool = False  # It would share its weights if the model had several workers.
    engine_bytes: int = 0  # The memory that its compiled engines have added since the load.
    splits_batches: bool = False  # Whether several helpers can share one batch.
    versions: dict[str, str] = field(default_factory=dict)  # Of the main libraries that its process imported.

    @property
    def native(self) -> bool:
        """Whether the handler has relight's own form, rather than TorchServe's."""
        return self.reader in ("plain", "typed")
