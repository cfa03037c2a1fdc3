"""A model in a running server. We go through no proxy and follow no redirect."""

import contextlib
import ssl
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import httpx

from app.config.address import Address
from app.files import values
from app.files.digests import Excluded
from app.files.errors import Refused, Stopped
from app.files.model import ONE_AT_A_TIME, Answer, Busy, Model
from app.files.requests import FORM, Body
from app.files.signature import Signature
from app.service.predictions import MAX_QUOTED_BYTES
from workers.errors import Unavailable
from workers.formats import codec

MAX_CONNECTIONS = 96  # Below the default job_queue_size.
MAX_REPLY_BYTES = 256 * 2**20
TIMEOUT = httpx.Timeout(30, read=3600)  # A request of low priority may wait long for its turn.
_KEEP_ALIVE_S = 2  # Less than a server's, so that it never closes a connection under a request.
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.WriteTimeout)
_PROXIES_BUSY = (429, 502, 503, 504)


class RemoteModel(Model):
    """`target` is NAME or NAME/VERSION. Usable inside `running()`."""

    def __init__(
        self, address: Address, target: str, key: str, trust: ssl.SSLContext, *, may_repeat: bool
    ) -> None:
        super().__init__()
        if not (key.isascii() and key.isprintable()):
            raise Refused("A key is one line of ASCII")
        self._address, self._trust, self._may_repeat = address, trust, may_repeat
        self._base = "http://localhost" if address.path else str(address)
        self._name, _, self._version = target.partition("/")
        self._headers = {"X-Priority": "low"} | ({"Authorization": f"Bearer {key}"} if key else {})
        # A client for each connection: the cost of httpx's pool grows with the square of its size.
        self._idle: list[httpx.AsyncClient] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as self._clients:
            yield

    async def identify(self, excluded: Excluded) -> dict[str, Any]:
        name = quote(self._name, safe="")
        asked = f"/{quote(self._version, safe='')}" if self._version else ""
        # The management API may have a port and a key of its own, so we can do without it.
        described = await self._document("GET", f"/models/{name}{asked}", optional=True)
        self._described: dict[str, Any] = described[0] if isinstance(described, list) and described else {}
        metadata = await self._document("GET", f"/v2/models/{name}{asked and f'/versions{asked}'}")
        versions = metadata["versions"]
        if not (chosen := self._version or self._described.get("modelVersion")) and len(versions) > 1:
            example = f"{self._name}/{versions[-1]}"
            raise Refused(f"{self._name} has the versions {', '.join(versions)}. Name one, as in {example}")
        self._version = str(chosen or versions[0])
        self._path = f"/{name}/{quote(self._version, safe='')}"
        self._inputs = [each["name"] for each in metadata.get("inputs", ())]
        return {"where it runs": "in a server", "its name": self._name, "its version": self._version}

    async def load(self) -> None:
        document = await self._document("OPTIONS", f"/predictions{self._path}")
        operation = document["paths"].get(f"/predictions{self._path}", {}).get("post", {})
        takes = (
            operation.get("requestBody", {}).get("content", {})
            if "models" in operation.get("tags", ())
            else {}
        )
        self.signature = Signature.of(self._inputs, takes.get(codec.JSON, {}).get("schema"), document)
        if self._described:  # Only now is the model sure to have loaded.
            (self._described,) = await self._document("GET", f"/models{self._path}")
        known, handler = self._described, self._described.get("handler", {})
        size = known.get("batchSize", MAX_CONNECTIONS) if handler.get("batches", True) else 1
        self._splits = bool(handler.get("repeatable"))
        self.repeatable = self._splits or self._may_repeat
        self._together = size > 1 or bool(handler.get("overlaps"))
        wanted = MAX_CONNECTIONS if handler.get("overlaps") else 4 * size * max(known.get("maxWorkers", 1), 1)
        self.in_flight = min(wanted, MAX_CONNECTIONS)
        if known.get("stateful"):
            raise Refused(
                f"{self._name} has sequences, which take no requests of low priority. Leave out --url"
            )
        if self._together and not self.repeatable:
            self.in_flight = 1
            self.notes.append(ONE_AT_A_TIME)

    async def predict(self, body: Body) -> Answer:
        options: dict[str, Any] = {"params": [(each.name, each.data.decode()) for each in body.query]}
        headers = {}
        if body.content_type == FORM:
            options["files"] = [
                (each.name, (each.filename or None, each.data, each.content_type or None))
                for each in body.fields
            ]
        else:
            options["content"], headers["Content-Type"] = body.fields[0].data, body.content_type
        response = None
        try:
            async with self._request(
                "POST", f"/predictions{self._path}", headers=headers, **options
            ) as response:
                content = await _read(response)
        except _UNSENT as error:
            raise Busy(f"No server answers at {self._address} ({_cause(error)})") from None
        except httpx.HTTPError as error:
            return self._broken_off(error, had_begun=response is not None)
        if content is None:
            return Answer(error=f"The reply is larger than {MAX_REPLY_BYTES} bytes", status=413)
        if response.status_code < 300:
            return Answer(*values.from_reply(content, response.headers.get("content-type", "")))
        return self._refusal(response, content)

    def _broken_off(self, error: Exception, *, had_begun: bool) -> Answer:
        if had_begun:
            return Answer(error=f"The server broke off its reply: {_cause(error)}", status=500, shared=True)
        cause = f"The server at {self._address} dropped the connection ({_cause(error)})"
        if not self.repeatable:  # Its handler may have seen the row, so only the user can send that again.
            raise Stopped(f"{cause}. If a row crashes that server each time, add --split-failed-batches")
        return Answer(error=cause, status=500, shared=True)

    def _refusal(self, response: httpx.Response, content: bytes) -> Answer:
        status, (kind, message) = response.status_code, _error_in(content)
        from_model = "x-model-version" in response.headers
        if kind == Unavailable.wire_type or (status in _PROXIES_BUSY and not from_model and self.repeatable):
            raise Busy(f"{self._address} answered {status}: {message}")
        if not from_model and status != 413:
            raise Stopped(self._complaint(status, kind, message))
        shared = status in (500, 504) if self._splits else status not in (413, 422)
        return Answer(error=message or f"Status {status}", status=status, shared=shared and self._together)

    async def _document(self, method: str, path: str, *, optional: bool = False) -> Any:
        try:
            async with self._request(method, path) as response:
                content = await _read(response) or b""
        except httpx.HTTPError as error:
            raise Stopped(f"No server answers at {self._address} ({_cause(error)})") from None
        if response.status_code == 200 and codec.is_json(content):
            return codec.loads(content)
        if optional:
            return None
        raise Stopped(self._complaint(response.status_code, *_error_in(content)))

    def _complaint(self, status: int, kind: str, message: str) -> str:
        remedies = {
            "InvalidKeyException": "; pass it with --key",
            "ModelNotFoundException": "; with --url, MODEL is a name that `relight models` lists",
            "": "; is it a relight server?",
        }
        return f"{self._address} answered {status}: {message:.500}{remedies.get(kind, '')}"

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        if self._idle:
            client = self._idle.pop()
        else:
            limits = httpx.Limits(keepalive_expiry=_KEEP_ALIVE_S)
            transport = httpx.AsyncHTTPTransport(
                verify=self._trust, uds=self._address.path or None, limits=limits
            )
            client = httpx.AsyncClient(transport=transport, headers=self._headers, timeout=TIMEOUT)
            self._clients.push_async_callback(client.aclose)
        try:
            async with client.stream(method, self._base + path, **options) as response:
                yield response
        finally:
            self._idle.append(client)


async def _read(response: httpx.Response) -> bytes | None:
    """None if it is too large."""
    chunks, size = [], 0
    async for chunk in response.aiter_bytes():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            return None
    return b"".join(chunks)


def _error_in(content: bytes) -> tuple[str, str]:
    """The error's type and message. A handler or a proxy may send any other body."""
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        document = codec.loads(content)
        return str(document["type"]), str(document["message"])
    return "", content[:MAX_QUOTED_BYTES].decode(errors="replace")


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__
