"""Deliver the body of a request that offers to upgrade its connection.

Java's HttpClient and `curl --http2` add `Upgrade: h2c` on plain HTTP. httptools then skips the body, and
uvicorn passes the request on without it. Under `uvicorn app.main:app` we cannot choose another parser, so
we mend this one: it declines the offer and parses the request again without it.
"""

import functools
import sys
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


@functools.cache
def decline_upgrades() -> None:
    protocol: Any = HttpToolsProtocol
    receive, is_websocket = protocol.data_received, protocol._should_upgrade
    upgrade_websocket = protocol.handle_websocket_upgrade

    def data_received(self: Any, data: bytes) -> None:
        self.received = data
        receive(self, data)
        self.received = b""

    def upgrade(self: Any) -> None:
        stop = sys.exception()
        if is_websocket(self) or not isinstance(stop, httptools.HttpParserUpgrade):
            upgrade_websocket(self)
            return
        head = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.scope["http_version"].encode())]
        head += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*head, b"", self.received[stop.args[0] :]]))

    protocol.data_received = data_received
    protocol._should_upgrade = lambda self: any(name == b"upgrade" for name, _ in self.headers)
    protocol.handle_websocket_upgrade = upgrade
