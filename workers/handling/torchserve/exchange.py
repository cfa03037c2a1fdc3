"""One request as a handler sees it through its context, and the reply made from what the handler did."""

from collections.abc import Callable
from typing import Any

from ts.context import RequestProcessor
from workers.formats import codec
from workers.handling.envelopes.opened import Opened
from workers.handling.headers import RequestHeaders, checked, combined
from workers.messages import Reply, Request


class Exchange(RequestProcessor):
    # One of these is made for every request, so what is rarely set lives on the class.
    row: Any = None  # What the handler is given, unless the request has an envelope.
    opened: Opened | None = None
    result: Any = None
    should_stop: Callable[[Any], bool | None] | None = None  # With continuousBatching, asked of the result.
    _headers: RequestHeaders | None = None

    def __init__(self, request: Request, sequence_headers: tuple[str, str, str]) -> None:
        super().__init__({})
        self.request = request
        self._sequence_headers = sequence_headers

    def get_request_properties(self) -> RequestHeaders:
        # Built on first use: most handlers never look.
        if self._headers is None:
            self._headers = headers = RequestHeaders()
            ours = self._made_up_headers()
            for name, value in combined(self.request.headers).items():
                if name not in ours:
                    headers[name if "_" in name else name.title()] = value
            headers.update({name: value for name, value in ours.items() if value is not None})
            for field in self.request.fields:
                headers.setdefault(field.name, {"content-type": field.content_type})
        return self._headers

    def _made_up_headers(self) -> dict[str, str | None]:
        """TorchServe's handlers read these as headers. A client's own header of such a name is dropped."""
        request = self.request
        ours = {
            "explain": str(request.operation == "explain"),
            "describe": "True" if request.operation == "describe" else None,
            "url_path": request.path,
        }
        if sequence := request.sequence:
            values = sequence.id.decode("latin-1"), sequence.start and "true", sequence.end and "true"
            ours |= {
                n.lower(): value for n, value in zip(self._sequence_headers, values, strict=True) if value
            }
        return ours

    def reply(self, result: Any, *, max_size: int, more: bool, keep_nan: bool) -> Reply:
        """Raises if the result, or the status or a header that the handler set, cannot be sent."""
        body, content_type = codec.encode(result, keep_nan=keep_nan)
        reply = Reply(body, content_type, int(self._status_code or 200), [], more)
        if more and content_type == codec.JSON:  # Several documents in a row are not JSON.
            reply.content_type = codec.LOOSE_JSON
        checked(reply, self._response_header.items(), max_size)
        if content_type == codec.LOOSE_JSON and "json" in reply.content_type.lower():
            reply.content_type = codec.LOOSE_JSON  # It holds NaN, whatever the handler calls it.
        return reply
