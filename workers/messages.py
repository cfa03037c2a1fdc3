"""What goes to a handler and what comes back. Plain data, so it crosses to a child as it is."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Headers = list[tuple[bytes, bytes]]  # As in ASGI: lower-case names, Latin-1.
Operation = Literal["predict", "explain", "describe"]


class Field(NamedTuple):
    """One named input. It stays bytes until it is in the worker, which decodes it by its type."""

    name: str
    data: bytes
    content_type: str = ""  # A media type without parameters.
    filename: str = ""  # Of an upload, as the client gave it.


class InSequence(NamedTuple):
    """A request's place in a sequence."""

    id: bytes = b""
    start: bool = False
    end: bool = False


@dataclass(slots=True)
class Request:
    id: str
    fields: list[Field]
    headers: Headers = field(default_factory=list)  # The client's own. None of them steers the server.
    envelope: str | None = None  # Set by a route that has a format of its own, over the model's.
    operation: Operation = "predict"
    path: str = ""  # What follows the model's version in the URL.
    sequence: InSequence | None = None
    callers: tuple[str, ...] = ()  # The models whose handlers wait for this request, outermost first.
    deadline: float = math.inf  # When a calling model stops waiting.
    background: bool = False  # Nobody waits for its answer, so it gives way to every other request.
    low_priority: bool = False  # It goes after the requests of online clients, but is never dropped for them.

    @property
    def alone(self) -> bool:
        """Handlers decide to explain or describe from a batch's first request, so these are never batched."""
        return self.operation != "predict"

    @property
    def low(self) -> bool:
        """Whether it is in the low-priority class. A shadow's copy of such a request is lower still."""
        return self.low_priority and not self.background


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
