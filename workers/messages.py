"""What goes to a handler and what comes back. Plain data, so it crosses to a child as it is."""

from dataclasses import dataclass, field
from typing import NamedTuple

Headers = list[tuple[bytes, bytes]]  # As in ASGI: lower-case names, Latin-1.


class Field(NamedTuple):
    """One named input. It stays bytes until it is in the worker, which decodes it by its type."""

    name: str
    data: bytes
    content_type: str = ""  # A media type without parameters.


@dataclass(slots=True)
class Request:
    id: str
    fields: list[Field]
    headers: Headers = field(default_factory=list)
    envelope: str | None = None  # Set by a route that has a format of its own, over the model's.
    alone: bool = False  # Never batched: handlers decide to explain or describe from a batch's first request.


@dataclass(slots=True)
class Reply:
    body: bytes
    content_type: str = ""
    status: int = 200
    headers: Headers = field(default_factory=list)
    more: bool = False  # This is a piece of a stream, and not its last.


class Sample(NamedTuple):
    """One value that a handler recorded through `context.metrics`."""

    name: str
    kind: str  # counter, gauge or histogram.
    unit: str
    labels: tuple[tuple[str, str], ...]
    value: float
