"""Listening sockets: bound here, or inherited from the supervisor."""

import contextlib
import os
import resource
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from app.config.address import Address
from app.config.settings import SettingsError

BACKLOG = 2048

_inherited: dict[str, socket.socket] = {}


def raise_open_file_limit() -> None:
    """Each connection takes a descriptor, and each child several. A Mac starts us with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65_536, 10_240):  # macOS has a ceiling of its own, below an unlimited `hard`.
        if 0 <= soft < wanted <= 65_536:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return


def inherit(descriptors: Mapping[str, int]) -> None:
    """From now on `bind` gives these, by their addresses."""
    for address, descriptor in descriptors.items():
        os.set_inheritable(descriptor, False)
        # asyncio only turns off Nagle's algorithm for sockets that name their protocol.
        protocol = 0 if Address.parse(address).scheme == "unix" else socket.IPPROTO_TCP
        _inherited[address] = socket.socket(proto=protocol, fileno=descriptor)


@contextlib.contextmanager
def bind(address: Address) -> Iterator[socket.socket]:
    """Listen on an address, or raise a SettingsError that says why not."""
    if sock := _inherited.pop(str(address), None):
        with sock:
            yield sock
        return
    try:
        sock = _listen_on_path(address.path) if address.scheme == "unix" else _listen_on_port(address)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot listen on {address}: {error}") from None
    try:
        yield sock
    finally:
        sock.close()
        if address.scheme == "unix":
            with contextlib.suppress(OSError):
                _remove_if_stale(address.path)


def _listen_on_port(address: Address) -> socket.socket:
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    # asyncio only turns off Nagle's algorithm for sockets that name their protocol.
    with _closed_on_error(socket.socket(family, kind, protocol)) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(where)
        sock.listen(BACKLOG)
    return sock


def _listen_on_path(path: str) -> socket.socket:
    _remove_if_stale(path)
    with _closed_on_error(socket.socket(socket.AF_UNIX)) as sock:
        sock.bind(path)
        sock.listen(BACKLOG)
    return sock


def _remove_if_stale(path: str) -> None:
    """A killed server leaves its socket behind. A live server's, or any other file, stays."""
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)


@contextlib.contextmanager
def _closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise
