"""What a handler can be given besides its inputs, and what it can answer with besides a result."""

import http
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class HTTPError(Exception):
    """Answers a request with this status and message. Raise it, or return it in one item's place.

    It is an answer and not a failure, so nothing is logged and the worker carries on.
    """

    def __init__(self, status: int, message: str = "", headers: Mapping[str, str] | None = None) -> None:
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValueError(f"HTTPError takes a status from 400 to 599 and then a message, not {status!r}")
        self.status = int(status)
        self.message = str(message) or next((each.phrase for each in http.HTTPStatus if each == status), "")
        self.headers = dict(headers or {})
        super().__init__(self.status, self.message)

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


class Upload:
    """A file. As a parameter's type it takes an upload, and as a result it sets the Content-Type."""

    def __init__(
        self, data: bytes, content_type: str = "application/octet-stream", filename: str = ""
    ) -> None:
        self.data = data
        self.content_type = content_type
        self.filename = filename  # The client chose it, so never use it as a path.

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """This lets a pydantic model have an upload as a field, with no configuration."""
        return {"type": "is-instance", "cls": cls}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Upload) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"<Upload {self.filename!r}: {len(self.data)} bytes of {self.content_type}>"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a parameter named `request` is given. In a test, make one with the fields that matter."""

    id: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)  # From the server, names match in any case.
    deadline: float = math.inf  # A model that called this one gives up then, by `time.monotonic`.
    reply_headers: dict[str, str] = field(default_factory=dict)  # For the handler to fill.
    has_left: Callable[[], bool] = field(default=bool, repr=False)
    # Starts `responseTimeout` again, so that only a real hang in a long call runs out of time.
    report_progress: Callable[[], object] = field(default=bool, repr=False)
    # `reserve(numbers=0, size=0)` announces that the reply will hold this many more float32 numbers and
    # other bytes. It raises a 400 if the reply could then pass `max_response_size`, before work is wasted.
    reserve: Callable[..., None] = field(default=lambda numbers=0, size=0: None, repr=False)
    # What a hub model has counted in the request's earlier instances.
    _totals: dict[str, float] = field(default_factory=dict, repr=False, compare=False)

    @property
    def disconnected(self) -> bool:
        """Whether nobody waits for the answer any longer."""
        return self.has_left()
