"""One request as a handler sees it through its context, and the reply made from what the handler did."""

import re
from typing import Any

from ts.context import RequestProcessor
from workers.formats import codec
from workers.messages import Headers, Reply, Request

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_FRAMING = {"content-length", "transfer-encoding", "connection"}  # These are the server's to set.
_PSEUDO = {"explain", "url_path", "describe"}  # TorchServe's own, which handlers know in lower case.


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


class Exchange(RequestProcessor):
    def __init__(self, request: Request) -> None:
        super().__init__({})
        self._request = request
        self._headers: RequestHeaders | None = None

    def get_request_properties(self) -> RequestHeaders:
        # Built on first use: most handlers never look.
        if self._headers is None:
            self._headers = headers = RequestHeaders()
            for raw_name, value in self._request.headers:
                name = raw_name.decode("latin-1").lower()
                headers[name if name in _PSEUDO or "_" in name else name.title()] = value.decode("latin-1")
            for field in self._request.fields:
                headers.setdefault(field.name, {"content-type": field.content_type})
        return self._headers

    def reply(self, result: Any, *, max_size: int, more: bool = False) -> Reply:
        """Raises if the result, or the status or a header that the handler set, cannot be sent."""
        body, content_type = codec.encode(result)
        if len(body) > max_size:
            raise OverflowError(f"the reply is {len(body)} bytes, and max_response_size is {max_size}")
        headers: Headers = []
        for name, value in self.get_response_headers().items():
            name, value = str(name).lower(), str(value).strip()
            if not _HEADER_NAME.fullmatch(name) or _CONTROL.search(value):
                raise ValueError(f"the response header {name!r} holds characters that HTTP does not allow")
            if name == "content-type":
                content_type = value
            elif name not in _FRAMING:
                headers.append((name.encode(), value.encode()))
        status = int(self.get_response_status_code() or 200)
        if not 200 <= status <= 599:
            raise ValueError(f"{status} is not an HTTP status that a reply can have")
        return Reply(body, content_type, status, headers, more)
