"""One request as a handler sees it through its context, and the reply made from what the handler did."""

import re
from collections.abc import Sequence
from typing import Any

from ts.context import RequestProcessor
from workers.formats import codec
from workers.messages import Headers, Reply, Request

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_FRAMING = {"content-length", "transfer-encoding", "connection"}  # These are the server's to set.


class RequestHeaders(dict[str, Any]):
    """Keys read as they are usually spelt, such as Content-Type, and are found in any case."""

    def __missing__(self, key: str) -> Any:
        if isinstance(key, str):
            for name, value in self.items():
                if name.lower() == key.lower():
                    return value
        raise KeyError(key)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


def combined(headers: Headers) -> dict[str, str]:
    """By lower-case name. The values of a repeated header are joined, as RFC 9110 section 5.3 has it."""
    values: dict[str, list[str]] = {}
    for name, value in headers:
        values.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
    return {name: ("; " if name == "cookie" else ", ").join(each) for name, each in values.items()}


class Exchange(RequestProcessor):
    def __init__(self, request: Request, sequence_headers: tuple[str, str, str]) -> None:
        super().__init__({})
        self.request = request
        self._sequence_headers = sequence_headers
        self._headers: RequestHeaders | None = None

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

    def reply(
        self,
        result: Any,
        *,
        max_size: int,
        more: bool = False,
        keep_nan: bool = False,
        more_headers: Sequence[tuple[str, str]] = (),
    ) -> Reply:
        """Raises if the result, or the status or a header that the handler set, cannot be sent."""
        body, content_type = codec.encode(result, keep_nan=keep_nan)
        has_nan = content_type == codec.LOOSE_JSON
        if more and content_type == codec.JSON:  # Several documents in a row are not JSON.
            content_type = codec.LOOSE_JSON
        if len(body) > max_size:
            raise OverflowError(f"the reply is {len(body)} bytes, and max_response_size is {max_size}")
        headers: Headers = []
        for name, value in (*self.get_response_headers().items(), *more_headers):
            name, value = str(name).lower(), str(value).strip()
            if not _HEADER_NAME.fullmatch(name) or _CONTROL.search(value):
                raise ValueError(f"the response header {name!r} holds characters that HTTP does not allow")
            if name == "content-type":
                content_type = codec.LOOSE_JSON if has_nan and "json" in value.lower() else value
            elif name not in _FRAMING:
                headers.append((name.encode(), value.encode()))
        status = int(self.get_response_status_code() or 200)
        if not 200 <= status <= 599:
            raise ValueError(f"{status} is not an HTTP status that a reply can have")
        return Reply(body, content_type, status, headers, more)
