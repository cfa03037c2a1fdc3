"""One request on its way through a native handler: what the handler sees of it, and its reply's form."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import relight
from workers import clock
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.v2 import V2Request
from workers.handling.headers import RequestHeaders, checked, combined
from workers.handling.native import results
from workers.handling.native.annotations import is_response
from workers.messages import Reply, Request
from workers.outcome import Channel

_FRAMING_BYTES = 256  # Room for a NumPy file's header, or an envelope's own fields.
_NO_BUFFERING = (("cache-control", "no-cache"), ("x-accel-buffering", "no"))  # Proxies must not hold events.


@dataclass(slots=True)
class Pending:
    request: Request
    opened: Opened
    max_size: int  # Of the reply.
    position: int = 0  # In its batch.
    result: Any = None
    stream_type: str | None = None  # The Content-Type of the stream so far, once the handler has begun one.
    reserved_bytes: int = _FRAMING_BYTES
    kept_bytes: int = 0

    @property
    def is_bare(self) -> bool:
        """Whether its one result is the whole reply. Only such a request can get a stream or a NumPy file."""
        return type(self.opened) is Opened

    @property
    def accept(self) -> str:
        found = (value for name, value in self.request.headers if name == b"accept")
        return next(found, b"").decode("latin-1").lower()

    def for_handler(self, channel: Channel | None = None) -> relight.Request:
        """`prepare` has no channel, since it may run in another process."""
        request = self.request
        return relight.Request(
            id=request.id,
            headers=RequestHeaders(combined(request.headers)),
            deadline=clock.to_monotonic(request.deadline),
            reply_headers=self.opened.reply_headers,
            has_left=lambda: channel is not None and self.position in channel.departed(),
            report_progress=partial(channel.send, {}) if channel else bool,
            reserve=self._reserve,
        )

    def reply(self) -> Reply:
        """The whole reply, or the end of its stream. Raises if the result cannot be sent."""
        result, headers = self.result, self.opened.reply_headers.items()
        if self.stream_type is not None:
            return self._piece(b"", self.stream_type or results.TEXT, more=False)
        if not is_response(result):
            body, content_type = results.encode(result, self.accept if hasattr(result, "dtype") else "")
            return checked(Reply(body, content_type), headers, self.max_size)
        if not hasattr(result, "body"):
            raise TypeError(f"in place of a {type(result).__name__}, return a path, or yield the pieces")
        reply = Reply(bytes(result.body), results.BINARY, int(result.status_code))
        return checked(reply, [*headers, *result.headers.items()], self.max_size)

    def piece(self, value: Any) -> Reply:
        body, content_type = results.frame(value, self.accept, self.stream_type or "")
        self.stream_type = self.stream_type or content_type
        return self._piece(body, content_type, more=True)

    def count_kept(self, piece: Any) -> None:
        """Raises if the pieces that wait to be joined are too large already, as an endless stream's get."""
        self.kept_bytes += len(results.encode(piece)[0]) or 1
        if self.kept_bytes > self.max_size:
            raise OverflowError(f"the reply's pieces are more than max_response_size ({self.max_size} bytes)")

    def _piece(self, body: bytes, content_type: str, *, more: bool) -> Reply:
        headers = list(self.opened.reply_headers.items())
        if results.EVENTS in self.accept:
            content_type, headers = results.EVENTS, [*_NO_BUFFERING, *headers]
        return checked(Reply(body, content_type, more=more), headers, self.max_size)

    def _reserve(self, numbers: int = 0, size: int = 0) -> None:
        if self.is_bare and results.NPY in self.accept:
            width = 4
        else:  # The longest float32 with its comma. KServe v2 writes a float64's digits.
            width = 25 if isinstance(self.opened, V2Request) else 17
        self.reserved_bytes += numbers * width + size
        if self.reserved_bytes > self.max_size:
            raise relight.HTTPError(
                400,
                f"The answer could take {self.reserved_bytes} bytes, and max_response_size is "
                f"{self.max_size}; send less in one request",
            )
