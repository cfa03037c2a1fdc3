"""HTTP written by hand, for what a client library would not send."""

import http.client
import socket

from tests.support.server import TIMEOUT_S


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S)


def head(path, *headers, method="POST", version="1.1"):
    return "\r\n".join([f"{method} {path} HTTP/{version}", "Host: localhost", *headers, "", ""]).encode()


def read_response(sock):
    """The next response, with its text as `body`."""
    response = http.client.HTTPResponse(sock)
    response.begin()
    response.body = response.read().decode()
    return response


def is_closed(sock):
    """Waits for the server to close the connection, or to send more."""
    try:
        return sock.recv(1) == b""
    except ConnectionError:
        return True
